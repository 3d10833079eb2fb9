"""The head that guesses hidden words."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.nn.blocks import ACTIVATIONS, initialise
from chiasm.nn.linear import linear

WORD_HEAD = "masked-words"

_MOST_GUESSED_TOWER_WORDS = 8192


class WordHead(nn.Module):
    """It chooses among `ids`. That is the whole vocabulary, unless the model borrows a tower's, which is
    too large: then it is the training text's commonest words, and the first stands for all others."""

    ids: Tensor | None

    def __init__(self, model: Model, ids: Sequence[int] | None = None) -> None:
        super().__init__()
        self.shape = shape = model.architecture.stack
        self.vocabulary = model.architecture.vocabulary
        if ids is None and model.architecture.unfrozen is not None:
            ids = range(min(self.vocabulary, _MOST_GUESSED_TOWER_WORDS))
        count = self.vocabulary if ids is None else len(ids)
        self.register_buffer("ids", None if ids is None else torch.tensor(ids))
        form = model.architecture.word_head
        self.dense = None if form == "bare" else nn.Linear(shape.width, shape.width)
        self.norm = nn.Identity() if form == "bare" else nn.LayerNorm(shape.width, shape.norm_eps)
        self.decoder = nn.Embedding(count, shape.width) if form == "untied" else None
        self.bias = nn.Parameter(torch.zeros(count))
        self.apply(initialise)

    def forward(self, states: Tensor, fusion: FusionModel) -> Tensor:
        """[N, W] -> [N, choices] in fp32."""
        table = self.decoder.weight if self.decoder else fusion.word_table(self.ids)
        return linear(self.transform(states), table, self.bias).float()

    def transform(self, states: Tensor) -> Tensor:
        if self.dense is None:
            return states
        return self.norm(ACTIVATIONS[self.shape.activation](self.dense(states)).float())

    def choices_of(self, words: Tensor) -> Tensor:
        if self.ids is None:
            return words
        choices = torch.arange(len(self.ids), device=words.device)
        return choices.new_zeros(self.vocabulary).index_put_((self.ids,), choices)[words]

    def words_of(self, choices: Tensor) -> Tensor:
        return choices if self.ids is None else self.ids[choices]


def word_head(network: Network) -> WordHead:
    return cast(WordHead, network.heads[WORD_HEAD])


def word_logits(network: Network, states: Tensor) -> Tensor:
    return word_head(network)(states, network.fusion)


def word_guesses(network: Network, encoded: Encoded, rows: np.ndarray, role: str = "text") -> Tensor:
    """The logits at these words of the text or of the table, as its loss sees them."""
    logits = word_logits(network, encoded.words_at(rows))
    return encoded.weighed(logits, role, encoded.batch.words.lengths, rows)
