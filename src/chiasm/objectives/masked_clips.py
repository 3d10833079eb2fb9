"""SCALE's masked frame and audio modelling: a hidden token's features, guessed from all else."""

from dataclasses import replace
from typing import ClassVar, cast

import numpy as np
from torch import Tensor, nn

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.projection import StandardisedLinear
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.five import hide_clips
from chiasm.models.heads import Head
from chiasm.models.network import Network
from chiasm.models.scale import Scale
from chiasm.nn.packing import positions_of
from chiasm.objectives.base import FusionObjective, Generators, Targets
from chiasm.objectives.masked_regions import guessing_head


class _MaskedClips(FusionObjective):
    needs = "modalities"
    learns_from: ClassVar[str]

    def new_head(self, model: Model) -> nn.Module:
        return guessing_head(model, model.architecture.clip_widths[self.learns_from])

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        clips = batch.clips[self.learns_from]
        draws = np.concatenate([rng.random(n) for rng, n in zip(rngs, clips.lengths, strict=True)])
        chosen = np.flatnonzero((positions_of(clips.lengths) > 0) & (draws < self.settings.mask_rate))
        masked = replace(batch, clips={**batch.clips, self.learns_from: hide_clips(clips, chosen)})
        return masked, Targets(clips.features[chosen], chosen)

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        assert encoded.modalities is not None
        role = self.learns_from
        guesses = cast(Head, network.heads[self.head]).of(encoded.modalities.clips[role])
        guesses = encoded.weighed(guesses, role, encoded.batch.clips[role].lengths, targets.rows)
        projection = cast(StandardisedLinear, cast(Scale, network.body).clip_maps[role])
        return projection.error(guesses, targets.beside(guesses))


class MaskedFrames(_MaskedClips):
    name = head = "masked-frames"
    learns_from = "video"


class MaskedAudio(_MaskedClips):
    name = head = "masked-audio"
    learns_from = "audio"
