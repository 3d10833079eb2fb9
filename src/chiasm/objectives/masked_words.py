"""BERT's masked language modelling, with the photo in view: by piece, word or span, or left to right."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded, Words
from chiasm.models.network import Network
from chiasm.nn.packing import starts_of
from chiasm.objectives.base import FusionObjective, Generators, Targets, of_true_pairs
from chiasm.objectives.word_head import WORD_HEAD, WordHead, word_guesses, word_head

_SPAN_END_CHANCE, _LONGEST_SPAN = 0.2, 10  # Joshi et al., 2020, arXiv:1907.10529


class MaskedWords(FusionObjective):
    name = head = WORD_HEAD
    kind: ClassVar[str | None] = "word mask"
    learns_from: ClassVar[str] = "text"

    def new_head(self, model: Model) -> nn.Module:
        return WordHead(model)

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        head = word_head(network)
        counts = np.bincount(np.concatenate(corpus.all_sentences()), minlength=head.vocabulary)
        if head.ids is not None:
            unknown, commonest = corpus.tokenizer.special.unknown, np.argsort(-counts, kind="stable")
            ids = np.append(unknown, commonest[commonest != unknown])[: len(head.ids)]
            head.ids.copy_(torch.from_numpy(ids))
            counts = np.append(counts.sum() - counts[ids[1:]].sum(), counts[ids[1:]])
        if not pretrained and not self.settings.plain_start:
            # Adam would need tens of thousands of steps to move the biases this far.
            smoothed = torch.from_numpy(counts + 0.1)
            pretrained = {"bias": (smoothed / smoothed.sum()).log()}
        head.load_state_dict(head.state_dict() | pretrained)

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        words, special = batch.words, corpus.tokenizer.special
        draws = np.concatenate([rng.random((n, 3)) for rng, n in zip(rngs, words.lengths, strict=True)])
        chosen, leaders = self.choose(fusion, batch, corpus, draws[:, 0], rngs)
        fate, random_words = draws[leaders, 1], (draws[chosen, 2] * corpus.tokenizer.size).astype(np.int64)
        shown = np.select([fate < 0.8, fate < 0.9], [special.mask, random_words], words.ids[chosen])
        scored = of_true_pairs(chosen, words.lengths, pairs, corpus)
        return hide_words(batch, chosen, shown).reading(scored), Targets(words.ids[scored], scored)

    def choose(
        self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray, rngs: Generators
    ) -> tuple[np.ndarray, np.ndarray]:
        """The pieces to hide, ascending; and for each, the one whose fate (mask, swap, keep) it shares."""
        chosen = np.flatnonzero(
            maskable(batch.words, corpus.tokenizer.special) & (draws < self.settings.mask_rate)
        )
        return chosen, chosen

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        logits = word_guesses(network, encoded, targets.rows, self.learns_from)
        return F.cross_entropy(logits, word_head(network).choices_of(targets.beside(logits)), reduction="sum")


class MaskedWholeWords(MaskedWords):
    name = "masked-whole-words"

    def choose(
        self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray, rngs: Generators
    ) -> tuple[np.ndarray, np.ndarray]:
        allowed, first = _first_pieces(batch.words, corpus)
        chosen = np.flatnonzero(allowed & (draws[first] < self.settings.mask_rate))
        return chosen, first[chosen]


class MaskedSpans(MaskedWords):
    """Runs of whole words, of geometric length, until a text's share is hidden."""

    name = "masked-spans"

    def choose(
        self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray, rngs: Generators
    ) -> tuple[np.ndarray, np.ndarray]:
        allowed, first = _first_pieces(batch.words, corpus)
        leaders, bounds = np.full(len(first), -1), starts_of(batch.words.lengths)[1:]
        for pieces, usable, rng in zip(np.split(first, bounds), np.split(allowed, bounds), rngs, strict=True):
            words = np.unique(pieces[usable])
            wanted = int(self.settings.mask_rate * len(words) + rng.random())
            while (left := wanted - int((leaders[words] >= 0).sum())) > 0:
                length = min(rng.geometric(_SPAN_END_CHANCE), _LONGEST_SPAN, left)
                start = rng.integers(len(words) - length + 1)
                leaders[words[start : start + length]] = words[start]
        chosen = np.flatnonzero(allowed & (leaders[first] >= 0))
        return chosen, leaders[first[chosen]]


class SequenceToSequence(MaskedWords):
    """A hidden word sees the photo and the words before it. The end token may be hidden too."""

    name = "seq2seq"
    kind = None
    has_own_pass = True

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        return super().mask(fusion, replace(batch, causal=True), pairs, corpus, rngs)

    def choose(
        self, fusion: FusionModel, batch: Batch, corpus: Corpus, draws: np.ndarray, rngs: Generators
    ) -> tuple[np.ndarray, np.ndarray]:
        words, special = batch.words, corpus.tokenizer.special
        ends_a_text = (words.ids == special.end) & (np.roll(words.ids, 1) != special.start)
        allowed = (maskable(words, special) | ends_a_text) & (words.segments == 0)
        chosen = np.flatnonzero(allowed & (draws < self.settings.mask_rate))
        return chosen, chosen


def maskable(words: Words, special: SpecialIds) -> np.ndarray:
    """A table of its own is left to `masked-entities`."""
    return ~np.isin(words.ids, [special.start, special.end, special.unknown, special.mask]) & ~words.in_table


def hide_words(batch: Batch, chosen: np.ndarray, shown: np.ndarray | int) -> Batch:
    """Put `shown` in place of the `chosen` words."""
    words = batch.words
    ids, hidden, truth = (
        words.ids.copy(),
        np.r_[words.hidden, chosen],
        np.r_[words.hidden_ids, words.ids[chosen]],
    )
    ids[chosen] = shown
    return replace(batch, words=replace(words, ids=ids, hidden=hidden, hidden_ids=truth))


def _first_pieces(words: Words, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Which pieces may be hidden, and the index of the first piece of each one's word."""
    allowed = maskable(words, corpus.tokenizer.special)
    starts = corpus.tokenizer.word_starts(words.ids) | ~allowed | ~np.roll(allowed, 1)
    return allowed, np.maximum.accumulate(np.where(starts, np.arange(len(starts)), 0))
