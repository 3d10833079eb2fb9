"""SCALE's masked entity modelling: the whole of a table's name or value, guessed by the word head."""

import numpy as np

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel
from chiasm.models.batch import Batch
from chiasm.nn.packing import starts_of
from chiasm.objectives.base import Generators, Targets, of_true_pairs
from chiasm.objectives.masked_words import MaskedWords, hide_words


class MaskedEntities(MaskedWords):
    name = "masked-entities"
    needs = "modalities"
    kind = None
    learns_from = "table"

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        """Of each chosen field, the name or the value, by a coin's toss."""
        words, special = batch.words, corpus.tokenizer.special
        assert words.entities is not None
        marks = []
        for entities, rng in zip(np.split(words.entities, starts_of(words.lengths)[1:]), rngs, strict=True):
            draws = rng.random(((entities.max(initial=0) + 1) // 2, 2))
            fields = np.flatnonzero(draws[:, 0] < self.settings.mask_rate)
            marks.append(np.isin(entities, 2 * fields + 1 + (draws[fields, 1] < 0.5)))
        chosen = np.flatnonzero(np.concatenate(marks))
        scored = of_true_pairs(chosen[words.ids[chosen] != special.unknown], words.lengths, pairs, corpus)
        return hide_words(batch, chosen, special.mask).reading(scored), Targets(words.ids[scored], scored)
