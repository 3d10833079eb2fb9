"""Linear maps fitted in closed form, as starting points for training."""

import torch
from torch import Tensor


def ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """[N, F], [N, W] -> the [W, F] map between the two, both centred.

    The penalty is one input's mean squared length, so the fit does not depend on their scale.
    """
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    gram = inputs.T @ inputs
    gram.diagonal().add_(inputs.square().sum(1).mean() + 1e-6)
    return torch.linalg.solve(gram, inputs.T @ targets).T
