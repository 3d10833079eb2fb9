"""Weights for logits, such that their chances are borne out on held-out rows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.nn.minimise import minimise

# A pull on the log of each weight, worth this share of one row. It settles what the rows leave open.
_PULL = 0.05


@dataclass(frozen=True)
class Calibration:
    weights: list[float]  # one for each branch, never negative
    shift: float
    loss: float


def calibrate(branches: Tensor, truth: Tensor, exclusive: bool) -> Calibration:
    """[N, classes, branches] logits, [N, classes] of bool. `exclusive` classes share one softmax.

    As in Platt's scaling the targets stop short of certainty, by what N rows can show: a model that got
    twenty rows right has not shown that it never errs.
    """
    rows, classes, count = branches.shape
    branches, doubt = branches.double(), 1 / (rows + 2)
    logs, shift = (torch.zeros(size, dtype=torch.double, requires_grad=True) for size in (count, ()))
    if exclusive:
        # The doubt goes to the likeliest wrong class. Spread evenly, it would flatten all the others.
        rival = branches.sum(2).masked_fill(truth, -torch.inf).argmax(1)
        targets = (1 - doubt) * truth + doubt * F.one_hot(rival, classes) * truth.any(1, keepdim=True)
    else:
        targets = torch.where(truth, 1 - 1 / (truth.sum() + 2), 1 / ((~truth).sum() + 2))

    def loss_of() -> Tensor:
        logits = branches @ logs.exp() + shift
        loss = F.cross_entropy if exclusive else F.binary_cross_entropy_with_logits
        return (loss(logits, targets.double(), reduction="sum") + _PULL * logs.square().sum()) / rows

    if not branches.isfinite().all():  # Training has diverged, which the loop will say.
        return Calibration([1.0] * count, 0.0, torch.nan)
    loss = minimise(loss_of, [logs, shift], 40)
    return Calibration(logs.exp().tolist(), 0.0 if exclusive else shift.item(), loss)
