"""Word-patch alignment (Chen et al., 2020, arXiv:1909.11740; Kim et al., 2021, arXiv:2102.03334).

The cost of transporting a text's final states to its photo's is lowered for true pairs, and raised for the
wrong ones that a match objective has made.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.bert_based import BertBased
from chiasm.models.network import Network
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, owners_of, padded, positions_of
from chiasm.objectives.base import FusionObjective, Generators, Targets

_WEIGHT, _PROXIMITY, _ITERATIONS = 0.1, 0.5, 50


class WordPatchAlignment(FusionObjective):
    name = head = "word-patch-alignment"
    needs = "visual states"

    def new_head(self, model: Model) -> nn.Module:
        assert isinstance(model, BertBased)
        width = model.architecture.stack.width
        return nn.Identity() if model.visual_width == width else nn.Linear(model.visual_width, width)

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        samples = np.flatnonzero([corpus.is_pair(pair.photo) for pair in pairs])
        signs = [1 if corpus.belongs(pairs[each].text, pairs[each].photo) else -1 for each in samples]
        return batch.reading(*_tokens_of(batch, samples)), Targets(np.array(signs, np.float32), samples)

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        batch, samples = encoded.batch, targets.rows
        if not len(samples):
            return 0 * encoded.summary.sum()
        word_rows, visual_rows = _tokens_of(batch, samples)
        with full_precision(encoded.summary):
            seen = network.heads[self.head](encoded.visuals_at(visual_rows))
            words, has_word = padded(
                Tokens(F.normalize(encoded.words_at(word_rows)), batch.words.lengths[samples] - 1)
            )
            visuals, has_visual = padded(Tokens(F.normalize(seen), batch.visuals.lengths[samples]))
            costs = 1 - words @ visuals.mT  # [samples, words, visual tokens]
            distances = (costs * transport_plan(costs, has_word, has_visual)).sum((1, 2))
        return _WEIGHT * (distances * targets.beside(distances)).sum()


@torch.no_grad()
def transport_plan(costs: Tensor, has_row: Tensor, has_column: Tensor) -> Tensor:
    """[B, N, M], between even masses, by the inexact proximal point method (Xie et al., arXiv:1802.04307)."""
    row_mass, column_mass = (F.normalize(has.float(), p=1) for has in (has_row, has_column))
    kernel = (-costs / _PROXIMITY).exp()
    plan, by_column = (has_row[:, :, None] & has_column[:, None]).float(), column_mass
    for _ in range(_ITERATIONS):
        plan = plan * kernel
        by_row = row_mass / (plan * by_column[:, None]).sum(2).clamp(min=1e-30)
        by_column = column_mass / (plan * by_row[..., None]).sum(1).clamp(min=1e-30)
        plan = by_row[..., None] * plan * by_column[:, None]
    return plan


def _tokens_of(batch: Batch, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These samples' words but the first, which is the summary's; and their visual tokens."""
    words, visuals = (np.isin(owners_of(each.lengths), samples) for each in (batch.words, batch.visuals))
    return np.flatnonzero(words & (positions_of(batch.words.lengths) > 0)), np.flatnonzero(visuals)
