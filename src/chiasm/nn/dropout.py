"""Dropout that is cheap on a CPU, where torch's own takes longer than the matrix product before it."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SPARE = 1 << 22


def dropout(values: Tensor, rate: float) -> Tensor:
    """Each mask is a window, at a random place, on one long mask that is drawn once.

    Within a call the elements drop independently, as ever. A window costs nothing to draw or to keep
    for the backward pass, and `torch.manual_seed` fixes its place.
    """
    if rate == 0:
        return values
    if values.device.type != "cpu":
        return F.dropout(values, rate)
    count = values.numel()
    spare = max(1 << count.bit_length(), _LEAST_SPARE)
    start = int(torch.randint(spare, ()))
    return values * _long_mask(2 * spare, rate, values.dtype)[start : start + count].view(values.shape)


@lru_cache(maxsize=8)
def _long_mask(length: int, rate: float, dtype: torch.dtype) -> Tensor:
    draws = torch.from_numpy(np.random.default_rng(length).random(length, np.float32))
    # bf16 cannot hold 1 / (1 - rate). Jitter of one unit in the last place makes its rounding unbiased.
    scale = 1 / (1 - rate)
    last_place = torch.finfo(dtype).eps * 2 ** int(np.log2(scale))
    kept = draws >= rate
    return draws.sub_((1 + rate) / 2).mul_(scale * last_place).add_(scale).mul_(kept).to(dtype)
