"""Padded batches for the packed layers.

Packing keeps its books in NumPy, which a trace would fix at one batch. Here each sequence has the same
number of rows and a mask marks the real ones, so the layers run unchanged and every size stays open.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Context, Stack
from chiasm.nn.layout import Layout

UNREAD: Any = None  # for the fields of a packed batch that a padded one has no use for

_UNSEEN = -1e9  # Finite, so that a sequence with no real token gives numbers to ignore, and not NaN.


@dataclass(frozen=True)
class Padded:
    values: Tensor  # [B, L, ...]
    mask: Tensor  # [B, L], true at real tokens; there may be gaps between them

    @classmethod
    def whole(cls, values: Tensor) -> "Padded":
        return cls(values, torch.ones(values.shape[:2], dtype=torch.bool))

    @classmethod
    def of_rows(cls, rows: Tensor, mask: Tensor) -> "Padded":
        return cls(rows.unflatten(0, mask.shape), mask)

    @classmethod
    def joined(cls, *parts: "Padded") -> "Padded":
        return cls(torch.cat([part.values for part in parts], 1), torch.cat([part.mask for part in parts], 1))

    @property
    def rows(self) -> Tensor:
        """[B * L, W], as the layers take them."""
        return self.values.flatten(0, 1)

    @property
    def lengths(self) -> Tensor:
        """[B, 1]"""
        return self.mask.sum(1, keepdim=True)

    @property
    def filled(self) -> Tensor:
        """[B, 1]: whether a sequence has any real token."""
        return self.lengths > 0

    @property
    def positions(self) -> Tensor:
        """[B, L]: each real token's place among the real ones."""
        return (self.mask.cumsum(1) - 1).clamp(min=0)

    def single(self, value: Tensor, present: Tensor | None = None) -> "Padded":
        """A part to join to these: the [W] `value` once for each sequence, or for those where `present`."""
        values = value.expand(self.mask.shape[0], 1, *value.shape)
        return Padded.whole(values) if present is None else Padded(values, present)

    def mapped(self, layer: nn.Module) -> "Padded":
        return Padded(layer(self.values), self.mask)

    def through(self, stack: Stack) -> "Padded":
        """As `Stack.over`."""
        if not stack.blocks:
            return self
        states = stack.through(self.rows, PaddedPlan(self.mask), slice(None))
        return Padded.of_rows(stack.final_norm(states), self.mask)


class PaddedLayout(Layout):
    """One group, which holds every sequence."""

    def __init__(self, batch: int, length: int) -> None:
        self.batch, self.length = batch, length

    def spread(self, packed: Tensor, parts: int, heads: int) -> list[list[Tensor]]:
        shape = self.batch, self.length, parts * heads, packed.shape[1] // (parts * heads)
        return [list(packed.view(shape).transpose(1, 2).split(heads, 1))]

    def pack(self, grouped: list[Tensor], rows: int) -> Tensor:
        return grouped[0].transpose(1, 2).reshape(rows, grouped[0].shape[1] * grouped[0].shape[3])


class PaddedPlan(AttentionPlan):
    def __init__(self, seen: Tensor, query_count: int | None = None) -> None:
        """`seen` is [B, keys], or [B, queries, keys] if a sequence's queries differ in what they see."""
        self.seen = seen if seen.ndim == 3 else seen[:, None]
        self.bias = torch.where(self.seen, 0.0, _UNSEEN)[:, None]
        self.keys = self.queries = PaddedLayout(seen.shape[0], seen.shape[-1])
        if query_count is not None:
            self.queries = PaddedLayout(seen.shape[0], query_count)

    def only(self, rows: Any) -> "PaddedPlan":
        """`rows` is a tensor, with as many from each sequence."""
        assert isinstance(self.queries, PaddedLayout)
        batch, length = self.queries.batch, self.queries.length
        seen = self.seen.expand(-1, length, -1).flatten(0, 1)[rows].view(batch, -1, self.seen.shape[2])
        return PaddedPlan(seen, seen.shape[1])

    def biases(self, dtype: torch.dtype) -> list[Tensor]:
        return [self.bias]


def states_at(
    stack: Stack,
    tokens: Padded,
    places: Tensor,
    plan: PaddedPlan | None = None,
    context: Context | None = None,
    start: int = 0,
) -> Tensor:
    """[B, k, W]: the final states at [B, k] `places`. The last block skips all others."""
    plan, (batch, length) = plan or PaddedPlan(tokens.mask), tokens.mask.shape
    rows = (places + length * torch.arange(batch)[:, None]).flatten()
    states = stack.through(tokens.rows, plan, slice(start, -1), context)
    states = stack.blocks[-1](states, plan, rows, context) if start < len(stack.blocks) else states[rows]
    return stack.final_norm(states).unflatten(0, places.shape)


def as_stored(values: Tensor) -> Tensor:
    """Rounded as an extractor's output is, before any model reads it."""
    largest = torch.finfo(torch.float16).max
    return values.clamp(-largest, largest).half().float()
