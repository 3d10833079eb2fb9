"""The two towers of SigLIP and CLIP, on our blocks: patches and words to vectors in one space.

A tower can be built without its lower layers. Those then run once for each photo or text, in the
extractor, and the tower goes on from their stored states.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.attention import Attention, AttentionPlan
from chiasm.nn.blocks import ACTIVATIONS, Stack, StackShape
from chiasm.nn.hardware import full_precision
from chiasm.nn.linear import Linear
from chiasm.nn.packing import Tokens, padded, positions_of, starts_of, to_device


class PixelRules(BaseModel, frozen=True, extra="forbid"):
    """How a checkpoint wants its photos."""

    size: int  # the side of the square that its position table covers
    patch: int
    # squash: to that square. crop: the middle of it, once the short side is `short_side`.
    # flexible: the photo's own proportions, in at most `most_patches` (SigLIP 2's NaFlex).
    fit: Literal["squash", "crop", "flexible"] = "squash"
    short_side: int = 0
    most_patches: int = 0
    resample: int = 2  # Pillow's number for the filter
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)


class TextRules(BaseModel, frozen=True, extra="forbid"):
    """How a checkpoint wants its word pieces."""

    vocabulary: int
    length: int
    opening: tuple[int, ...]
    closing: tuple[int, ...]
    # SigLIP attends to its padding and reads the last position, so it cannot do without.
    padding: int | None

    @property
    def room(self) -> int:
        return self.length - len(self.opening) - len(self.closing)

    def frame(self, pieces: np.ndarray) -> np.ndarray:
        ids = [*self.opening, *pieces[: self.room].tolist(), *self.closing]
        return np.array(ids if self.padding is None else ids + [self.padding] * (self.length - len(ids)))


class TowersShape(BaseModel, frozen=True, extra="forbid"):
    family: Literal["siglip", "clip"]
    vision: StackShape
    text: StackShape
    vector_width: int
    pixels: PixelRules
    words: TextRules


class PatchEmbedding(nn.Module):
    def __init__(self, shape: TowersShape) -> None:
        super().__init__()
        self.rules, width, clip = shape.pixels, shape.vision.width, shape.family == "clip"
        self.side = self.rules.size // self.rules.patch
        self.patches = Linear(3 * self.rules.patch**2, width)
        self.positions = nn.Embedding(self.side**2 + clip, width)
        self.class_token = nn.Parameter(torch.zeros(width)) if clip else None
        self.norm = nn.LayerNorm(width, shape.vision.norm_eps) if clip else nn.Identity()

    def forward(self, patches: Tensor, grid: tuple[int, int] | None = None) -> Tokens:
        tokens = self.by_photo(patches, grid)
        return Tokens(tokens.flatten(0, 1), np.full(len(tokens), tokens.shape[1]))

    def by_photo(self, patches: Tensor, grid: tuple[int, int] | None = None) -> Tensor:
        """[B, patches, patch * patch * 3] from 0 to 255, the channels last, in a grid of rows x columns."""
        mean, std = (255 * torch.tensor(v, device=patches.device) for v in (self.rules.mean, self.rules.std))
        repeats = self.rules.patch**2
        pixels = (patches.flatten(0, 1).float() - mean.repeat(repeats)) / std.repeat(repeats)
        tokens = self.patches(pixels).unflatten(0, patches.shape[:2]).float()  # [B, patches, W]
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], 1, -1), tokens], 1)
        positions = self.positions.weight
        if grid not in (None, (self.side, self.side)):
            square = positions.T.reshape(1, -1, self.side, self.side)
            positions = F.interpolate(square, grid, mode="bilinear", antialias=True).flatten(2)[0].T
        return self.norm(tokens + positions)


class WordEmbedding(nn.Module):
    def __init__(self, shape: TowersShape) -> None:
        super().__init__()
        self.words = nn.Embedding(shape.words.vocabulary, shape.text.width)
        self.positions = nn.Embedding(shape.words.length, shape.text.width)

    def forward(self, texts: Sequence[np.ndarray]) -> Tokens:
        """`texts` are framed ids."""
        lengths, device = np.array([len(ids) for ids in texts]), self.positions.weight.device
        words = self.words(to_device(np.concatenate(texts), self.words.weight.device)).to(device)
        return Tokens(words + self.positions(to_device(positions_of(lengths), device)), lengths)


class AttentionPool(nn.Module):
    """SigLIP's image head: one learnt query reads the patches."""

    def __init__(self, shape: StackShape) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[shape.activation]
        self.probe = nn.Parameter(torch.empty(shape.width).normal_(std=0.02))
        self.attention = Attention(shape.width, shape.heads, 0.0)
        self.feed_forward_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.expand = Linear(shape.width, shape.inner_width)
        self.contract = Linear(shape.inner_width, shape.width)

    def forward(self, patches: Tokens) -> Tensor:
        return self.pool(*padded(patches))

    def pool(self, tokens: Tensor, present: Tensor) -> Tensor:  # [B, N, W], [B, N]
        """With one fixed query, the key and value maps can be applied to it and to the pooled patches
        instead of to every patch, for a twentieth of the arithmetic."""
        to_query, to_key, to_value = self.attention.qkv.weight.unflatten(0, (3, self.attention.heads, -1))
        query_bias, _, value_bias = self.attention.qkv.bias.view(3, *to_query.shape[:2])
        with full_precision(tokens):
            query = (to_query.float() @ self.probe + query_bias) * to_query.shape[1] ** -0.5  # [H, D]
            looks_for = torch.einsum("hd,hdw->hw", query, to_key.float())
        scores = F.linear(tokens, looks_for).float().masked_fill(~present[..., None], -torch.inf)  # [B, N, H]
        values = torch.einsum("bhw,hdw->bhd", scores.mT.softmax(2) @ tokens, to_value) + value_bias
        pooled = self.attention.out(values.flatten(1)).float()
        return pooled + self.contract(self.expand(self.feed_forward_norm(pooled)), self.activation)


class ClassTokenHead(Linear):
    """CLIP's image head."""

    def forward(self, patches: Tokens) -> Tensor:  # type: ignore[override]
        first = to_device(starts_of(patches.lengths), patches.values.device)
        return super().forward(patches.values[first]).float()


def vision_head(shape: TowersShape) -> nn.Module:
    """Final patch states -> [B, vector width]."""
    if shape.family == "siglip":
        return AttentionPool(shape.vision)
    return ClassTokenHead(shape.vision.width, shape.vector_width)


class Tower(nn.Module, ABC):
    """`top` is how many layers to build, counted from the output. None builds the embedding too."""

    embedding: nn.Module
    head: nn.Module

    def __init__(self, shape: StackShape, top: int | None) -> None:
        super().__init__()
        self.stack = Stack(shape if top is None else shape.model_copy(update={"layers": top}), 0.0)

    def plan(self, tokens: Tokens) -> AttentionPlan:
        return AttentionPlan(tokens.lengths, tokens.values.device)

    def below(self, tokens: Tokens, top: int) -> Tokens:
        """The states that enter the `top` layers."""
        return Tokens(self.stack.below(tokens.values, self.plan(tokens), top), tokens.lengths)

    @abstractmethod
    def forward(self, tokens: Tokens) -> tuple[Tensor, Tokens | None]:
        """[B, vector width] in fp32, not normalised; and the final states, if they are of use."""


class VisionTower(Tower):
    embedding: PatchEmbedding

    def __init__(self, shape: TowersShape, top: int | None = None) -> None:
        super().__init__(shape.vision, top)
        if top is None:
            self.embedding = PatchEmbedding(shape)
        self.head = vision_head(shape)

    def forward(self, tokens: Tokens) -> tuple[Tensor, Tokens]:
        states = Tokens(self.stack(tokens.values, self.plan(tokens)), tokens.lengths)
        return self.head(states), states


class TextTower(Tower):
    embedding: WordEmbedding

    def __init__(self, shape: TowersShape, top: int | None = None) -> None:
        super().__init__(shape.text, top)
        self.causal = shape.family == "clip"
        if top is None:
            self.embedding = WordEmbedding(shape)
        self.head = Linear(shape.text.width, shape.vector_width)

    def plan(self, tokens: Tokens) -> AttentionPlan:
        if self.causal:
            return AttentionPlan.prefix(tokens.lengths, np.zeros_like(tokens.lengths), tokens.values.device)
        return super().plan(tokens)

    def forward(self, tokens: Tokens) -> tuple[Tensor, None]:
        last = self.stack(tokens.values, self.plan(tokens), np.cumsum(tokens.lengths) - 1)
        return self.head(last).float(), None
