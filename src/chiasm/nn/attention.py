"""Self, cross and prefix attention over packed tokens."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.dropout import dropout
from chiasm.nn.layout import Layout
from chiasm.nn.linear import Linear, linear
from chiasm.nn.memory import remember
from chiasm.nn.packing import owners_of, positions_of, to_device

# Lengths are rounded up to these, and equal ones form a group. A CPU wants whole vectors and
# little filler; a GPU wants few launches.
_CPU_LENGTH_STEP = 16
_GPU_LENGTH_STEP = 64


class AttentionPlan:
    """Who attends to whom in one batch. Made once, used by every layer.

    A query sees the first `reach` keys of its own sequence. That one rule covers padding,
    cross-attention, causal masks and prefix masks.
    """

    def __init__(
        self,
        key_lengths: np.ndarray,  # [B]
        device: torch.device,
        query_lengths: np.ndarray | None = None,  # [B]; None when the keys are the queries
        reach: np.ndarray | None = None,  # one for each query; None to see all
    ) -> None:
        if key_lengths.min() < 1:
            raise ValueError("Every sequence needs a key to attend to.")
        step = _CPU_LENGTH_STEP if device.type == "cpu" else _GPU_LENGTH_STEP
        steps = np.where(key_lengths > 4 * step, 2 * step, step)  # Long ones are few; each group has a price.
        rounded = -(-key_lengths // steps) * steps
        sizes = np.unique(rounded).tolist()
        groups = [np.flatnonzero(rounded == size) for size in sizes]
        self.keys = self.queries = Layout(key_lengths, groups, sizes, device)
        if query_lengths is not None:
            query_sizes = [max(int(query_lengths[group].max()), 1) for group in groups]
            self.queries = Layout(query_lengths, groups, query_sizes, device)
        self._reach = reach
        self._biases: dict[torch.dtype, list[Tensor]] = {}

    @classmethod
    def prefix(cls, lengths: np.ndarray, prefix_lengths: np.ndarray, device: torch.device) -> "AttentionPlan":
        """The prefix sees itself whole; each later token sees the prefix and what precedes it."""
        reach = np.maximum(prefix_lengths[owners_of(lengths)], positions_of(lengths) + 1)
        return cls(lengths, device, reach=reach)

    @classmethod
    def within(cls, lengths: np.ndarray, device: torch.device, causal: bool = False) -> "AttentionPlan":
        return cls.prefix(lengths, np.zeros_like(lengths), device) if causal else cls(lengths, device)

    @property
    def reach(self) -> np.ndarray:
        """How many keys each query sees."""
        return np.repeat(self.keys.lengths, self.queries.lengths) if self._reach is None else self._reach

    def only(self, rows: np.ndarray) -> "AttentionPlan":
        """The same attention for just these queries, given in ascending order."""
        lengths = self.queries.lengths
        counts = np.bincount(owners_of(lengths)[rows], minlength=len(lengths))
        reach = None if self._reach is None else self._reach[rows]
        return AttentionPlan(self.keys.lengths, self.keys.device, counts, reach)

    def biases(self, dtype: torch.dtype) -> list[Tensor]:
        """For each group, [G, 1, 1 or Lq, Lk] to add to the scores: 0 where seen, else -inf."""
        if dtype not in self._biases:
            self._biases[dtype] = []
            for group, size, queries in zip(
                self.keys.groups, self.keys.sizes, self.queries.tokens, strict=True
            ):
                reach = self.keys.lengths[group, None] if self._reach is None else self._reach[queries]
                bias = np.where(np.arange(size) < reach[:, None, :, None], np.float32(0), -np.inf)
                self._biases[dtype].append(to_device(bias, self.keys.device).to(dtype))
        return self._biases[dtype]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout_rate: float, inner_width: int | None = None) -> None:
        super().__init__()
        self.heads, self.dropout_rate = heads, dropout_rate
        self.qkv = Linear(width, 3 * (inner_width or width))
        self.out = Linear(inner_width or width, width)

    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        context: Tensor | None = None,
        partner: "Attention | None" = None,
    ) -> Tensor:
        """[Tq, W] -> [Tq, W]. Keys and values come from `context` if it is given, by a `partner`'s weights
        if that is."""
        if context is None:
            projected = self.qkv(tokens)
            grouped = plan.keys.spread(projected, 3, self.heads)
            read = projected[:, projected.shape[1] // 3 :]
        else:
            queries = plan.queries.spread(self.queries(tokens), 1, self.heads)
            read = linear(context, *(partner or self)._split()[1])
            keys_values = plan.keys.spread(read, 2, self.heads)
            grouped = [query + key_value for query, key_value in zip(queries, keys_values, strict=True)]
        remember(self, read, plan.keys)
        mixed = [
            self.mix(query, key, value, bias)
            for (query, key, value), bias in zip(grouped, plan.biases(grouped[0][0].dtype), strict=True)
        ]
        return self.out(plan.queries.pack(mixed, tokens.shape[0]))

    def queries(self, tokens: Tensor) -> Tensor:
        return linear(tokens, *self._split()[0])

    def mix(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        by_products = query.device.type == "cpu" and not torch.compiler.is_exporting()
        attend = attend_by_products if by_products else attend_fused
        return attend(query, key, value, bias, self.dropout_rate if self.training else 0.0)

    def _split(self) -> list[tuple[Tensor, Tensor]]:
        """The weight and bias of the queries, and those of the keys and values."""
        third = len(self.qkv.bias) // 3
        return list(
            zip(*(each.split([third, 2 * third]) for each in (self.qkv.weight, self.qkv.bias)), strict=True)
        )


def attend_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, bias, dropout_p=rate)


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float) -> Tensor:
    """At caption lengths this is three times as fast as torch's fused CPU kernel."""
    scores = torch.baddbmm(  # [G * H, Lq, Lk]
        bias.expand(-1, query.shape[1], -1, -1).flatten(0, 1),
        query.flatten(0, 1),
        key.flatten(0, 1).mT,
        alpha=query.shape[-1] ** -0.5,
    )
    return torch.bmm(dropout(scores.softmax(-1), rate), value.flatten(0, 1)).view_as(query)
