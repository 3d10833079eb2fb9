"""Masks guided by which word names which region (Zhuge et al., 2021, arXiv:2103.16110).

Of a word and its region, one is hidden and the other left in view, so that the answer lies in the other
modality. The pairs come from the model's fitted bag-of-words space, as Kaleido-BERT's come from a
captioner: from a model of its own, which no step changes.
"""

import numpy as np

from chiasm.encoders.corpus import Corpus
from chiasm.models.base import FusionModel
from chiasm.models.batch import Batch
from chiasm.models.bert_based import BertBased
from chiasm.nn.packing import owners_of, starts_of
from chiasm.objectives.base import Generators, Objective
from chiasm.objectives.masked_regions import RegionFeatures, maskable_regions
from chiasm.objectives.masked_words import MaskedWords, maskable

_PAIRED_SHARE = 0.3  # of a text's pieces, at most


class AlignedMasks(MaskedWords):
    name = "aligned-masks"
    needs = "visual states"

    def parts(self) -> list[Objective]:
        return [self, AlignedRegions(self.settings, self.labels)]

    def choose(
        self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray, rngs: Generators
    ) -> tuple[np.ndarray, np.ndarray]:
        """Half of the paired words, and others at random where those fall short of the rate."""
        words, allowed = batch.words, maskable(batch.words, corpus.tokenizer.special)
        paired = aligned_pairs(fusion, batch, corpus)[:, 0]
        chosen = _choose(
            allowed, paired, paired[draws[paired] < 0.5], draws, words.lengths, self.settings.mask_rate
        )
        return chosen, chosen


class AlignedRegions(RegionFeatures):
    """The regions of the paired words that stayed in view."""

    name = "aligned-regions"

    def choose(self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray) -> np.ndarray:
        words, visuals = batch.words, batch.visuals
        word, region = aligned_pairs(fusion, batch, corpus).T
        in_view = ~np.isin(word, words.hidden)
        rate = self.settings.mask_rate
        return _choose(maskable_regions(visuals), region, region[in_view], draws, visuals.lengths, rate)


def aligned_pairs(fusion: FusionModel, batch: Batch, corpus: Corpus) -> np.ndarray:
    """[N, 2] indices of a word and a region. Each sample's likeliest come first, and none comes twice."""
    assert isinstance(fusion, BertBased)
    words, visuals = batch.words, batch.visuals
    ids = words.ids.copy()
    ids[words.hidden] = words.hidden_ids
    affinities = fusion.space.affinities(ids, visuals.features)[:, visuals.picks]
    affinities *= ~np.isin(ids, list(vars(corpus.tokenizer.special).values()))[:, None] & maskable_regions(
        visuals
    )
    found = []
    bounds = starts_of(words.lengths), words.lengths, starts_of(visuals.lengths), visuals.lengths
    for top, height, left, width in zip(*bounds, strict=True):
        block = affinities[top : top + height, left : left + width]
        for _ in range(min(int(_PAIRED_SHARE * height), width)):
            word, region = np.unravel_index(block.argmax(), block.shape)
            if block[word, region] > 0:
                found.append((top + word, left + region))
                block[word], block[:, region] = 0, 0
    return np.array(found, np.int64).reshape(-1, 2)


def _choose(
    allowed: np.ndarray,
    paired: np.ndarray,
    taken: np.ndarray,
    draws: np.ndarray,
    lengths: np.ndarray,
    rate: float,
) -> np.ndarray:
    """`taken`, and in each sample as many unpaired tokens as bring it up to `rate` on average."""
    owners, free = owners_of(lengths), allowed.copy()
    free[paired] = False
    short = rate * np.bincount(owners, allowed, len(lengths)) - np.bincount(
        owners[taken], minlength=len(lengths)
    )
    chances = short / np.bincount(owners, free, len(lengths)).clip(min=1)
    return np.union1d(taken, np.flatnonzero(free & (draws < chances[owners])))
