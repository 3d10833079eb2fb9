"""Hidden regions, guessed from the others and the words: their class, its distribution, or their features."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, cast

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.extractor import Regions
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded, Visuals, collate_visuals
from chiasm.models.bert_based import BertBased
from chiasm.models.heads import Head, HeadShape
from chiasm.models.network import Network
from chiasm.objectives.base import FusionObjective, Generators, Targets, of_true_pairs

_HIDDEN_SHARE = 0.9  # of the chosen regions. The others stay in view, and are scored too.
_BLANK = 118  # About the mean pixel, which is 0 to a CNN.


class MaskedRegions(FusionObjective):
    needs = "visual states"
    learns_from = "image"
    needs_classes: ClassVar[bool] = True

    def new_head(self, model: Model) -> nn.Module:
        shape = model.architecture
        return guessing_head(model, shape.region_classes if self.needs_classes else shape.feature_width)

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        if not batch.visuals.is_masked:  # Several of these objectives guess the same regions.
            draws = np.concatenate(
                [rng.random((n, 2)) for rng, n in zip(rngs, batch.visuals.lengths, strict=True)]
            )
            chosen = self.choose(fusion, batch, corpus, draws[:, 0])
            hidden = chosen[draws[chosen, 1] < _HIDDEN_SHARE]
            visuals = hide_regions(batch.visuals, hidden, cast(BertBased, fusion).keeps_whole_image)
            batch = replace(batch, visuals=visuals).reading(
                visuals=of_true_pairs(chosen, visuals.lengths, pairs, corpus)
            )
        visuals, scored = batch.visuals, batch.read_visuals
        if not self.needs_classes:
            return batch, Targets(visuals.features[visuals.picks[scored]], scored)
        # Not every file of one detector's features holds its classes.
        width = fusion.architecture.region_classes
        rows = [row for photo in visuals.photos for row in photo.classes]
        scored = scored[np.array([len(rows[pick]) == width for pick in visuals.picks[scored]], bool)]
        classes = np.array([rows[pick] for pick in visuals.picks[scored]], np.float32)
        return batch, Targets(classes.reshape(len(scored), width), scored)

    def choose(self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray) -> np.ndarray:
        return np.flatnonzero(maskable_regions(batch.visuals) & (draws < self.settings.mask_rate))

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        guesses = cast(Head, network.heads[self.head]).of(encoded.visuals_at(targets.rows))
        guesses = encoded.weighed(guesses, "image", encoded.batch.visuals.lengths, targets.rows)
        return self.compare(cast(BertBased, network.body), guesses, targets.beside(guesses).float())

    @abstractmethod
    def compare(self, model: BertBased, guesses: Tensor, truth: Tensor) -> Tensor: ...


class RegionClass(MaskedRegions):
    name = head = "masked-region-class"

    def compare(self, model: BertBased, guesses: Tensor, truth: Tensor) -> Tensor:
        return F.cross_entropy(guesses, truth.argmax(1), reduction="sum")


class RegionDistribution(MaskedRegions):
    """ViLBERT's divergence. VL-BERT's cross-entropy differs from it by a constant."""

    name = head = "masked-region-distribution"

    def compare(self, model: BertBased, guesses: Tensor, truth: Tensor) -> Tensor:
        return F.kl_div(guesses.log_softmax(1), truth, reduction="sum")


class RegionFeatures(MaskedRegions):
    """The frozen extractor's, at unit variance. A CNN that trains could make its own easy to guess."""

    name = head = "masked-region-features"
    needs_classes = False

    def compare(self, model: BertBased, guesses: Tensor, truth: Tensor) -> Tensor:
        return model.appearance.error(guesses, truth)


def guessing_head(model: Model, outputs: int) -> Head:
    assert isinstance(model, BertBased)
    width, eps = model.visual_width, model.architecture.stack.norm_eps
    return Head(HeadShape(reads="visuals", inputs=width, inner_width=width, outputs=outputs, norm_eps=eps))


def maskable_regions(visuals: Visuals) -> np.ndarray:
    """[regions] of bool: all but the whole images."""
    marks = [np.arange(len(photo.boxes)) >= photo.leads_with_whole for photo in visuals.photos]
    return np.concatenate([np.empty(0, bool), *marks])[visuals.picks]


def hide_regions(visuals: Visuals, hidden: np.ndarray, keeps_whole: bool = False) -> Visuals:
    """The model masks these tokens. This takes what they show out of the photo's other tokens too."""
    marks, start, shown = np.isin(np.arange(len(visuals.picks)), hidden), 0, []
    for photos in visuals.shown:
        shown.append(
            tuple(
                _without(each, marks[start : (start := start + len(each.boxes))], keeps_whole)
                for each in photos
            )
        )
    blanked = any(photo.pixels.size for photo in visuals.photos)
    return replace(
        collate_visuals(shown, visuals.features.shape[1]), hidden=hidden, blanked=blanked, is_masked=True
    )


def _without(photo: Regions, hidden: np.ndarray, keeps_whole: bool) -> Regions:
    if not hidden.any():
        return photo
    if photo.pixels.size:  # A CNN's field of view is far wider than a box, so the pixels themselves go.
        pixels, (height, width, _) = photo.pixels.copy(), photo.pixels.shape
        for x1, y1, x2, y2 in np.rint(photo.boxes[hidden] * [width, height, width, height]).astype(int):
            pixels[y1:y2, x1:x2] = _BLANK
        return replace(photo, pixels=pixels)
    return photo if keeps_whole else photo.averaged(hidden)  # The whole image shows the hidden regions too.
