"""Transformer blocks over packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.attention import Attention, AttentionPlan
from chiasm.nn.continuation import Continuation
from chiasm.nn.dropout import dropout
from chiasm.nn.linear import Linear
from chiasm.nn.packing import Tokens, round_rows, to_device

Activation = Literal["gelu", "gelu_tanh", "gelu_sigmoid", "relu"]

Shortcut = Callable[[Tensor, AttentionPlan, int], Tensor]  # tokens, their plan, how many blocks

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda values: F.gelu(values, approximate="tanh"),
    "gelu_sigmoid": lambda values: values * torch.sigmoid(1.702 * values),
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
    attention_width: int | None = None  # of the queries, keys and values, if it is not `width`


@dataclass(frozen=True)
class Context:
    """What a block's cross-attention reads. Several sequences may share one run of its tokens."""

    values: Tensor  # [Tk, W]
    plan: AttentionPlan


class Block(nn.Module):
    """Attention, cross-attention if asked for, then a feed-forward layer. The residual stream is fp32."""

    def __init__(self, shape: StackShape, dropout_rate: float, crossed: bool = False) -> None:
        super().__init__()
        self.shape, self.dropout_rate = shape, dropout_rate
        self.attention = Attention(shape.width, shape.heads, dropout_rate, shape.attention_width)
        self.attention_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        if crossed:
            self.cross_attention = Attention(shape.width, shape.heads, dropout_rate)
            self.cross_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.expand = Linear(shape.width, shape.inner_width)
        self.contract = Linear(shape.inner_width, shape.width)
        self.feed_forward_norm = nn.LayerNorm(shape.width, shape.norm_eps)

    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        rows: np.ndarray | None = None,
        context: Context | None = None,
    ) -> Tensor:
        """[T, W] -> [T, W], or only the ascending `rows` of that (and spare ones), at less cost."""
        seen = self._before(tokens, self.attention_norm)
        if rows is None:
            update = self.attention(seen, plan)
        else:
            index = to_device(rows, tokens.device)
            tokens = round_rows(tokens.index_select(0, index))
            queries = self._before(tokens, self.attention_norm)
            update = self.attention(queries, plan.only(rows), context=seen)
        tokens = self._after(tokens, update, self.attention_norm)
        if context:
            across = context.plan if rows is None else context.plan.only(rows)
            update = self.cross_attention(self._before(tokens, self.cross_norm), across, context.values)
            tokens = self._after(tokens, update, self.cross_norm)
        return self._feed_forward(tokens)

    def across(self, tokens: Tensor, plan: AttentionPlan, partner: "Block", theirs: Tensor) -> Tensor:
        """Co-attention: the tokens read the keys and values of another stream's block, not their own."""
        queries, seen = (
            self._before(tokens, self.attention_norm),
            partner._before(theirs, partner.attention_norm),
        )
        update = self.attention(queries, plan, seen, partner.attention)
        return self._feed_forward(self._after(tokens, update, self.attention_norm))

    def resume(self, tokens: Tensor, after: Continuation, across: bool = False) -> Tensor:
        """`forward`, or `across`, for tokens that follow a prefix that this block has seen."""
        attend = after.read if across else after.attend
        update = attend(self.attention, self._before(tokens, self.attention_norm))
        tokens = self._after(tokens, update, self.attention_norm)
        if hasattr(self, "cross_attention"):
            update = after.read(self.cross_attention, self._before(tokens, self.cross_norm))
            tokens = self._after(tokens, update, self.cross_norm)
        return self._feed_forward(tokens)

    def _feed_forward(self, tokens: Tensor) -> Tensor:
        inner = self.expand(self._before(tokens, self.feed_forward_norm))
        update = self.contract(inner, ACTIVATIONS[self.shape.activation])
        return self._after(tokens, update, self.feed_forward_norm)

    def _before(self, tokens: Tensor, norm: nn.LayerNorm) -> Tensor:
        return norm(tokens) if self.shape.pre_norm else tokens

    def _after(self, tokens: Tensor, update: Tensor, norm: nn.LayerNorm) -> Tensor:
        tokens = tokens + dropout(update, self.dropout_rate if self.training else 0.0)
        return tokens if self.shape.pre_norm else norm(tokens)


class Stack(nn.Module):
    # A faster way through its first blocks, for inference: see `nn/int8.py`.
    shortcut: Shortcut | None = None

    def __init__(self, shape: StackShape, dropout_rate: float, crossed: bool = False) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(shape, dropout_rate, crossed) for _ in range(shape.layers))
        self.final_norm = nn.LayerNorm(shape.width, shape.norm_eps) if shape.pre_norm else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        plan: AttentionPlan,
        rows: np.ndarray | None = None,
        context: Context | None = None,
        start: int = 0,
    ) -> Tensor:
        """[T, W] -> the final states; or those of `rows`, in their order, and the last block skips others."""
        if rows is None or start == len(self.blocks):
            states = self.final_norm(self.through(tokens, plan, slice(start, None), context)[: len(tokens)])
            return states if rows is None else states.index_select(0, to_device(rows, states.device))
        ascending, order = np.unique(rows, return_inverse=True)
        states = self.blocks[-1](
            self.through(tokens, plan, slice(start, -1), context), plan, ascending, context
        )
        return self.final_norm(states).index_select(0, to_device(order, states.device))

    def over(self, tokens: Tokens, causal: bool = False) -> Tokens:
        """The final states of each sequence on its own. Empty ones cost nothing."""
        if not self.blocks or not tokens.lengths.any():
            return tokens
        plan = AttentionPlan.within(tokens.lengths[tokens.lengths > 0], tokens.values.device, causal)
        return Tokens(self(tokens.values.float(), plan), tokens.lengths)

    def resume(self, tokens: Tensor, after: Continuation, start: int = 0, stop: int | None = None) -> Tensor:
        """[T, W] -> [T, W], for tokens that follow a prefix. Without a `stop`, these are final states."""
        for block in list(self.blocks)[start:stop]:
            tokens = cast(Block, block).resume(tokens, after)
        return self.final_norm(tokens) if stop is None else tokens

    def below(self, tokens: Tensor, plan: AttentionPlan, top: int) -> Tensor:
        """[T, W] through all but the `top` blocks."""
        return self.through(tokens, plan, slice(len(self.blocks) - top))[: len(tokens)]

    def through(
        self, tokens: Tensor, plan: AttentionPlan, blocks: slice, context: Context | None = None
    ) -> Tensor:
        """[T, W] -> [T and spare rows, W]."""
        if self.shortcut and not blocks.start and (depth := len(self.blocks[blocks])):
            return self.shortcut(tokens, plan, depth)
        tokens = round_rows(tokens)
        for block in self.blocks[blocks]:
            tokens = block(tokens, plan, context=context)
        return tokens


class Prelude(Stack):
    """Blocks over one modality's embeddings. They start by changing nothing, so that the pretrained layers
    after them still get what they know."""

    def __init__(self, shape: StackShape, layers: int, dropout_rate: float) -> None:
        super().__init__(shape.model_copy(update={"layers": layers, "pre_norm": True}), dropout_rate)
        self.final_norm = nn.Identity()

    def silence(self) -> None:
        for name, weight in self.named_parameters():
            if name.endswith(("out.weight", "contract.weight")):
                nn.init.zeros_(weight)


@torch.no_grad()
def initialise(module: nn.Module) -> None:
    """BERT's start, for `Module.apply`."""
    if isinstance(module, nn.Linear | nn.Embedding):
        module.weight.normal_(std=0.02)
    if isinstance(module, nn.Linear) and module.bias is not None:
        module.bias.zero_()
