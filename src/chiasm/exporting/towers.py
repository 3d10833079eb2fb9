"""Two towers from their raw inputs: the extractor's frozen layers, and then the run's own."""

import copy
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.patches import TowerExtractor, cell_boxes, cut_patches
from chiasm.encoders.towers import AttentionPool, TextTower, VisionTower
from chiasm.exporting.framing import frame_for_tower
from chiasm.exporting.padding import Padded, PaddedPlan, as_stored, states_at
from chiasm.models.known_words import KnownWords
from chiasm.models.tower_space import TowerSpace
from chiasm.nn.linear import Linear

_M = TypeVar("_M", bound=nn.Module)


@dataclass(frozen=True)
class Reading:
    vectors: Tensor  # [N, E] of unit length
    stored: Tensor  # what the extractor would hand the fusion layers: [N, patches, F], or a text's [N, F]


class PhotoTower:
    def __init__(self, space: TowerSpace, extractor: TowerExtractor) -> None:
        self.rules, self.top, self.share = space.shape.pixels, space.top, float(space.share)
        self.frozen, self.trained = None if self.top is None else extractor.vision, space.vision

    def __call__(self, pixels: Tensor) -> Reading:
        stored = cut_patches(pixels, self.rules.patch).float()
        if self.frozen is None:
            assert isinstance(self.trained, VisionTower)
            return Reading(self._top(self.trained.embedding.by_photo(stored)), stored)
        tokens, stack = Padded.whole(self.frozen.embedding.by_photo(stored)), self.frozen.stack
        if self.top:
            below = stack.through(tokens.rows, PaddedPlan(tokens.mask), slice(len(stack.blocks) - self.top))
            stored = as_stored(Padded.of_rows(below, tokens.mask).values)
            return Reading(self._top(stored), stored)
        states = tokens.through(stack).values
        stored, vectors = as_stored(states), _pooled(self.frozen.head, states)
        if self.share:
            vectors = F.normalize(vectors.lerp(_pooled(self.trained, stored), self.share))
        return Reading(vectors, stored)

    def boxes(self, patches: Tensor, sizes: Tensor | None) -> Tensor:
        """[N, patches, 4]. Those of cropped photos depend on their [N, 2] `sizes`; see `placed`."""
        side = self.rules.size // self.rules.patch
        with_whole = patches.shape[1] > side**2
        cells = torch.tensor(cell_boxes(side, side, with_whole).tolist())
        if sizes is None:
            return cells.expand(patches.shape[0], -1, -1)
        sides = sizes.float().repeat(1, 2)[:, None]
        kept = (self.rules.size / self.rules.short_side * sides.amin(2, True) / sides).clamp(max=1)
        return cells.where(
            torch.arange(len(cells))[:, None] < with_whole, as_stored(0.5 + (cells - 0.5) * kept)
        )

    def _top(self, states: Tensor) -> Tensor:
        assert isinstance(self.trained, VisionTower)
        return _pooled(self.trained.head, Padded.whole(states).through(self.trained.stack).values)


class WordTower:
    def __init__(self, space: TowerSpace, extractor: TowerExtractor) -> None:
        self.rules, self.top, self.share = space.shape.words, space.top, float(space.share)
        self.frozen, self.trained = None if self.top is None else extractor.text, space.text
        self.adapter, self.offsets = space.text_adapter, space.word_offsets

    def __call__(self, text: Padded) -> Reading:
        """A text with no piece gives zeros."""
        lower, upper = self.frozen or self.trained, self.trained or self.frozen
        assert isinstance(lower, TextTower) and isinstance(upper, TextTower)
        framed = frame_for_tower(text, self.rules)
        values = lower.embedding.words(framed.ids) + lower.embedding.positions(framed.positions)
        earlier = framed.positions[:, None] <= framed.positions[..., None]
        plan, last = PaddedPlan(earlier if lower.causal else framed.mask), framed.lengths - 1
        if self.top:
            below = lower.stack.through(values.flatten(0, 1), plan, slice(len(lower.stack.blocks) - self.top))
            values = as_stored(below.view_as(values))
        raw = upper.head(states_at(upper.stack, Padded(values, framed.mask), last, plan)[:, 0])
        vectors = F.normalize(raw)
        if self.share:
            trained = self.adapter(raw)
            if self.offsets:
                trained = trained + with_padded_bags(self.offsets).forward(text)
            vectors = F.normalize(vectors.lerp(trained, self.share))
        stored = values[torch.arange(values.shape[0]), last[:, 0]] if self.top else raw
        return Reading(vectors * text.filled, stored * text.filled)


class PaddedBags:
    """As `KnownWords.bags`."""

    def __init__(self, known: KnownWords, text: Padded) -> None:
        ids = F.pad(text.values.where(text.mask, -1), (1, 0), value=-1).sort(1).values
        ids, is_new = ids[:, 1:].clamp(min=0), ids[:, 1:] != ids[:, :-1]
        self.slots = known.slots[ids]
        self.weights = (is_new & (self.slots > 0)) * is_new.sum(1, keepdim=True).clamp(min=1) ** -0.5

    def __matmul__(self, table: Tensor) -> Tensor:
        return (table[self.slots] * self.weights[..., None]).sum(1)


def with_padded_bags(module: nn.Module) -> Any:
    """A module that has `known` words, taking `Padded` pieces where it took arrays."""
    known: Any = module.known
    return replaced(module, known=replaced(known, bags=lambda text: PaddedBags(known, text)))


def replaced(module: _M, **attributes: object) -> _M:
    """A twin on the same weights, with these attributes in place of its own.

    Call its methods, `forward` too, and not the twin itself: a trace knows only the original.
    """
    twin = copy.copy(module)
    vars(twin).update(attributes)
    return twin


def _pooled(head: nn.Module, states: Tensor) -> Tensor:
    """[N, patches, W] -> [N, E] of unit length."""
    if isinstance(head, AttentionPool):
        return F.normalize(head.pool(states, Padded.whole(states).mask))
    assert isinstance(head, Linear)
    return F.normalize(Linear.forward(head, states[:, 0]))
