"""Sequences laid end to end with no padding. Their bookkeeping stays on the host, in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.nn.hardware import product_dtype


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """[B] lengths -> [B] index of each sequence's first token."""
    return np.cumsum(lengths) - lengths


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """[B] lengths -> [T] index of each token's sequence."""
    return np.repeat(np.arange(len(lengths)), lengths)


def positions_of(lengths: np.ndarray) -> np.ndarray:
    """[B] lengths -> [T] place of each token within its sequence."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def round_rows(values: Tensor) -> Tensor:
    """Add a few rows of zeros, for the caller to cut off again, so that row counts are round.

    On a CPU each new shape of a bf16 product compiles kernels, and a ragged one compiles more of them.
    """
    if values.device.type != "cpu" or torch.compiler.is_exporting():
        return values
    step = 32 if len(values) > 256 else 8
    return F.pad(values, (0, 0, 0, spare)) if (spare := -len(values) % step) else values


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    # Only CUDA stages pageable memory before it returns; elsewhere the array could be freed mid-copy.
    return torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Tokens:
    values: Tensor  # [T, W]
    lengths: np.ndarray  # [B], summing to T


def padded(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """[B, longest, W], and [B, longest] that is true at real tokens. Equal lengths need no copy."""
    lengths, device = tokens.lengths, tokens.values.device
    present = np.arange(lengths.max()) < lengths[:, None]
    values = tokens.values
    if not present.all():
        values = values[to_device((np.cumsum(present) - 1).clip(0), device)]
    return values.unflatten(0, present.shape), to_device(present, device)


def stack_rows(arrays: Sequence[np.ndarray], device: torch.device, narrow: bool = False) -> Tensor:
    """Stored [n, W] arrays end to end: in fp32, or if `narrow` in the precision that products run in."""
    return to_device(np.concatenate(arrays), device).to(product_dtype(device) if narrow else torch.float32)


def join(parts: Sequence[Tokens]) -> tuple[Tokens, list[np.ndarray]]:
    """Concatenate sequence by sequence. Also returns where each part's tokens went."""
    lengths = np.sum([part.lengths for part in parts], axis=0)
    free = starts_of(lengths)
    places = []
    for part in parts:
        places.append(np.repeat(free, part.lengths) + positions_of(part.lengths))
        free = free + part.lengths
    values = torch.cat([part.values for part in parts])
    order = to_device(np.argsort(np.concatenate(places)), values.device)
    return Tokens(values.index_select(0, order), lengths), places
