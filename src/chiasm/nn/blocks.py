"""Transformer blocks over packed tokens."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.attention import Attention, AttentionPlan
from chiasm.nn.dropout import dropout
from chiasm.nn.linear import Linear
from chiasm.nn.packing import round_rows, to_device

Activation = Literal["gelu", "gelu_tanh", "relu"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda values: F.gelu(values, approximate="tanh"),
    "relu": F.relu,
}


class StackShape(BaseModel, frozen=True, extra="forbid"):
    width: int
    layers: int
    heads: int
    inner_width: int
    activation: Activation = "gelu"
    norm_eps: float = 1e-12
    pre_norm: bool = False


class Block(nn.Module):
    """Attention, then a feed-forward layer. The residual stream stays in fp32 under autocast."""

    def __init__(self, shape: StackShape, dropout_rate: float) -> None:
        super().__init__()
        self.shape, self.dropout_rate = shape, dropout_rate
        self.attention = Attention(shape.width, shape.heads, dropout_rate)
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.expand = Linear(shape.width, shape.inner_width)
        self.contract = Linear(shape.inner_width, shape.width)
        self.feed_forward_norm = nn.LayerNorm(shape.width, shape.norm_eps)

    def forward(self, tokens: Tensor, plan: AttentionPlan, rows: np.ndarray | None = None) -> Tensor:
        """[T, W] -> [T, W], or only the ascending `rows` of that (and spare ones), at less cost."""
        seen = self._before(tokens, self.attention_norm)
        if rows is None:
            update = self.attention(seen, plan)
        else:
            index = to_device(rows, tokens.device)
            tokens, queries = (round_rows(each.index_select(0, index)) for each in (tokens, seen))
            update = self.attention(queries, plan.only(rows), context=seen)
        tokens = self._after(tokens, update, self.attention_norm)
        inner = self.expand(self._before(tokens, self.feed_forward_norm))
        update = self.contract(inner, ACTIVATIONS[self.shape.activation])
        return self._after(tokens, update, self.feed_forward_norm)

    def _before(self, tokens: Tensor, norm: nn.LayerNorm) -> Tensor:
        return norm(tokens) if self.shape.pre_norm else tokens

    def _after(self, tokens: Tensor, update: Tensor, norm: nn.LayerNorm) -> Tensor:
        tokens = tokens + dropout(update, self.dropout_rate if self.training else 0.0)
        return tokens if self.shape.pre_norm else norm(tokens)


class Stack(nn.Module):
    def __init__(self, shape: StackShape, dropout_rate: float) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(shape, dropout_rate) for _ in range(shape.layers))
        self.final_norm = nn.LayerNorm(shape.width, shape.norm_eps) if shape.pre_norm else nn.Identity()

    def forward(self, tokens: Tensor, plan: AttentionPlan, rows: np.ndarray) -> Tensor:
        """[T, W] -> the final states of `rows`, in their order. The last block skips all others."""
        *blocks, last = self.blocks
        tokens = round_rows(tokens)
        for block in blocks:
            tokens = block(tokens, plan)
        ascending, order = np.unique(rows, return_inverse=True)
        states = self.final_norm(last(tokens, plan, ascending))
        return states.index_select(0, to_device(order, states.device))


@torch.no_grad()
def initialise(module: nn.Module) -> None:
    """BERT's start, for `Module.apply`."""
    if isinstance(module, nn.Linear | nn.Embedding):
        module.weight.normal_(std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        module.bias.zero_()
