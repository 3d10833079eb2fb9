"""BERT's masked language modelling, with the photo in view."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded, Words
from chiasm.models.network import Network
from chiasm.nn.blocks import ACTIVATIONS, initialise
from chiasm.nn.linear import linear
from chiasm.nn.packing import owners_of
from chiasm.objectives.base import FusionObjective, Generators

_MOST_GUESSED_TOWER_WORDS = 8192


class WordHead(nn.Module):
    """It chooses among `ids`. That is the whole vocabulary, unless the model borrows a tower's, which is
    too large: then it is the training text's commonest words, and the first stands for all others."""

    ids: Tensor | None

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.shape = shape = model.architecture.stack
        count = self.vocabulary = model.architecture.vocabulary
        if borrowed := model.architecture.unfrozen is not None:
            count = min(count, _MOST_GUESSED_TOWER_WORDS)
        self.register_buffer("ids", torch.arange(count) if borrowed else None)
        self.dense = nn.Linear(shape.width, shape.width)
        self.norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.bias = nn.Parameter(torch.zeros(count))
        self.apply(initialise)

    def forward(self, states: Tensor, fusion: FusionModel) -> Tensor:
        """[N, W] -> [N, choices] in fp32."""
        states = self.norm(ACTIVATIONS[self.shape.activation](self.dense(states)).float())
        return linear(states, fusion.word_table(self.ids), self.bias).float()

    def choices_of(self, words: Tensor) -> Tensor:
        if self.ids is None:
            return words
        choices = torch.arange(len(self.ids), device=words.device)
        return choices.new_zeros(self.vocabulary).index_put_((self.ids,), choices)[words]

    def words_of(self, choices: Tensor) -> Tensor:
        return choices if self.ids is None else self.ids[choices]


class MaskedWords(FusionObjective):
    name = head = "masked-words"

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
        self, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, np.ndarray]:
        special = corpus.tokenizer.special
        draws = np.concatenate([rng.random((n, 3)) for rng, n in zip(rngs, batch.words.lengths, strict=True)])
        chosen = np.flatnonzero(maskable(batch.words, special) & (draws[:, 0] < self.settings.mask_rate))
        truth, fate = batch.words.ids[chosen], draws[chosen, 1]
        random_words = (draws[chosen, 2] * corpus.tokenizer.size).astype(np.int64)
        shown = np.select([fate < 0.8, fate < 0.9], [special.mask, random_words], truth)
        # Guessing words beside a wrong photo would teach the model to ignore photos. Such a caption is
        # still masked, or the masks would give the match away.
        true_pairs = np.array([corpus.belongs(pair.text, pair.photo) for pair in pairs])
        scored = true_pairs[owners_of(batch.words.lengths)[chosen]]
        return replace(hide_words(batch, chosen, shown), read_words=chosen[scored]), truth[scored]

    def loss(self, network: Network, encoded: Encoded, targets: Tensor) -> Tensor:
        choices = word_head(network).choices_of(targets)
        return F.cross_entropy(word_logits(network, encoded), choices, reduction="sum")


def maskable(words: Words, special: SpecialIds) -> np.ndarray:
    return ~np.isin(words.ids, [special.start, special.end, special.unknown])


def hide_words(batch: Batch, chosen: np.ndarray, shown: np.ndarray | int) -> Batch:
    """Put `shown` in place of the `chosen` words, and ask for their final states."""
    ids = batch.words.ids.copy()
    ids[chosen] = shown
    return replace(batch, words=replace(batch.words, ids=ids), read_words=chosen)


def word_head(network: Network) -> WordHead:
    return cast(WordHead, network.heads[MaskedWords.head])


def word_logits(network: Network, encoded: Encoded) -> Tensor:
    return word_head(network)(encoded.words, network.fusion)
