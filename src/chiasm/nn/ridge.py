"""Linear maps fitted in closed form, as starting points for training."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

_SHRINKAGE = 0.5  # of the mean variance, added to every direction


def ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """[N, F], [N, W] -> the [W, F] map between the two, both centred.

    The penalty is one input's mean squared length, so the fit does not depend on their scale.
    """
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    gram = inputs.T @ inputs
    gram.diagonal().add_(inputs.square().sum(1).mean() + 1e-6)
    return torch.linalg.solve(gram, inputs.T @ targets).T


def correlate(chunks: Iterable[tuple[Tensor, Tensor]], width: int) -> list[tuple[Tensor, Tensor]]:
    """Canonical correlation of paired rows, [N, A] and [N, B]: each side's mean, and its [A or B, width] map.

    A direction is weighted by its correlation, so that those which are noise count for little.
    """
    count, totals = 0, list[Tensor]()
    for left, right in chunks:
        parts = [left.sum(0), right.sum(0), left.T @ left, right.T @ right, left.T @ right]
        count, totals = (
            count + len(left),
            [a + b for a, b in zip(totals, parts, strict=True)] if totals else parts,
        )
    left_mean, right_mean, *products = (total.cpu().double() / count for total in totals)
    roots = []
    for mean, product in (left_mean, products[0]), (right_mean, products[1]):
        covariance = product - mean.outer(mean)
        covariance.diagonal().add_(_SHRINKAGE * covariance.trace() / len(mean) + 1e-7)
        roots.append(torch.linalg.cholesky(covariance))
    cross = torch.linalg.solve_triangular(roots[0], products[2] - left_mean.outer(right_mean), upper=False)
    cross = torch.linalg.solve_triangular(roots[1], cross.T, upper=False).T
    left_turn, correlations, right_turn = torch.linalg.svd(cross.float(), full_matrices=False)
    sides = []
    for mean, root, turn in (left_mean, roots[0], left_turn), (right_mean, roots[1], right_turn.T):
        strongest = (turn * correlations**2)[:, :width].double()
        mapping = torch.linalg.solve_triangular(root.T, strongest, upper=True)
        mapping = F.pad(mapping, (0, width - mapping.shape[1])).contiguous()
        sides.append((mean.to(totals[0]), mapping.to(totals[0])))
    return sides
