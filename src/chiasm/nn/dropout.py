"""Dropout that is cheap on a CPU, where torch's own takes as long as the matrix product before it."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


def dropout(values: Tensor, rate: float) -> Tensor:
    if rate == 0 or values.device.type != "cpu":
        return F.dropout(values, rate)
    return (values * _keep_mask(values.numel(), rate).view(values.shape)).mul_(1 / (1 - rate))


def _keep_mask(count: int, rate: float) -> Tensor:
    """One random byte for each element. Seeded by torch, so `torch.manual_seed` fixes it."""
    bits = np.random.SFC64(int(torch.randint(2**62, ())))
    # A byte has 256 levels; rounding the threshold at random keeps each element's chance exact.
    threshold = int(rate * 256 + np.random.Generator(bits).random())
    kept = bits.random_raw(-(-count // 8)).view(np.uint8)[:count] >= threshold
    return torch.from_numpy(kept.view(np.uint8))  # torch converts uint8 ten times faster than bool
