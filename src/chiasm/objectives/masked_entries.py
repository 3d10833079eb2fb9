"""SOHO's masked visual modelling: all cells with one dictionary entry are hidden, and it is guessed."""

import math
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.network import Network
from chiasm.models.soho import Soho, hidden_twins
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import owners_of, starts_of, to_device
from chiasm.objectives.base import FusionObjective, Generators, Targets, of_true_pairs


class EntryHead(nn.Module):
    """Cosines with the entries. The release leaves them unscaled, and then the loss can hardly fall."""

    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(math.log(10)))

    def forward(self, states: Tensor, model: Soho) -> Tensor:
        """[N, W] -> [N, K]"""
        assert model.dictionary is not None
        with full_precision(states):
            return (
                self.log_scale.exp() * F.normalize(states.float()) @ F.normalize(model.dictionary.entries).T
            )


class MaskedEntries(FusionObjective):
    name = head = "masked-entries"
    needs = "a dictionary"
    learns_from = "image"

    def new_head(self, model: Model) -> nn.Module:
        return EntryHead()

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        """One cell of each sample. Only the model will know which others share its entry."""
        visuals = batch.visuals
        cells = starts_of(visuals.lengths) + (
            np.array([rng.random() for rng in rngs]) * visuals.lengths
        ).astype(int)
        cells = cells[visuals.lengths > 1]
        scored = of_true_pairs(cells, visuals.lengths, pairs, corpus)
        owners = owners_of(visuals.lengths)
        batch = replace(batch, visuals=replace(visuals, hidden=np.union1d(visuals.hidden, cells)))
        return batch.reading(visuals=np.flatnonzero(np.isin(owners, owners[scored]))), Targets(scored, scored)

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        """A sample's term is the mean over its hidden cells."""
        batch, codes = encoded.batch, encoded.codes
        assert codes is not None
        twins = hidden_twins(replace(batch.visuals, hidden=targets.rows), codes).float()
        owners = to_device(owners_of(batch.visuals.lengths), codes.device)
        shares = (
            twins
            / twins.new_zeros(len(batch.visuals.lengths)).index_add_(0, owners, twins).clamp(min=1)[owners]
        )
        read = to_device(batch.read_visuals, codes.device)
        logits = network.heads[self.head](encoded.visuals, cast(Soho, network.body))
        return (F.cross_entropy(logits, codes[read], reduction="none") * shares[read]).sum()
