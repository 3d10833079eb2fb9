"""SCALE's self-harmonised inter-modality contrast: each two of a sample's modalities, among others'."""

from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.config import MODALITIES
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import to_device
from chiasm.objectives.base import Generators, SpanningObjective, Targets

_TEMPERATURE = 0.07
_CHANCE_SHARE = 0.9
_COUNT = len(MODALITIES)
# The weights are not symmetric. The release reads their upper triangle in this order.
_ORDER = [MODALITIES.index(role) for role in ("text", "image", "table", "video", "audio")]


class ModalityContrast(SpanningObjective):
    name = head = "modality-contrast"
    needs = "modalities"
    reads_fused = False

    def new_head(self, model: Model) -> nn.Module:
        return nn.Identity()  # The poolers are the model's own.

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets]:
        """[B, 6] targets: the number of each modality's content (-1 for none), then of the labels."""
        texts, others = np.array([(pair.text, pair.photo) for pair in pairs]).T
        contents = corpus.contents[others]
        if fusion.architecture.options["missing"] == "zeros":  # As published, they count like any other.
            has_encoder = [role not in ("video", "audio") or role in batch.clips for role in MODALITIES]
            unique = corpus.contents.size + 2 + others[:, None]
            contents = np.where((contents < 0) & has_encoder, unique, contents)
        contents[texts != others, :2] = -1  # A match objective has swapped its words.
        return batch, Targets(np.c_[contents, corpus.label_numbers[others]])

    def outputs(self, encoded: Encoded) -> Tensor:
        assert encoded.modalities is not None
        return torch.cat([encoded.modalities.weights, encoded.modalities.vectors], 2).flatten(1)

    def mean_loss(self, outputs: Tensor, targets: np.ndarray) -> Tensor:
        weights, vectors = outputs.unflatten(1, (_COUNT, -1)).tensor_split([_COUNT], 2)
        total, anchors = 0 * outputs.sum(), 0
        with full_precision(outputs):
            for first, second in combinations(_ORDER, 2):
                if (targets[:, [first, second]] >= 0).all(1).any():
                    losses = _of_two(vectors, weights[:, first, second], targets, [first, second])
                    total, anchors = total + losses.sum(), anchors + len(losses)
        return total / max(anchors, 1)


def _of_two(vectors: Tensor, weights: Tensor, targets: np.ndarray, two: list[int]) -> Tensor:
    """The loss of each vector whose sample has both modalities, among all the vectors of either."""
    contents, labels, device = targets[:, two], targets[:, -1], vectors.device
    samples, sides = np.nonzero(contents >= 0)
    anchors = np.flatnonzero(contents[samples].min(1) >= 0)
    own = samples[anchors, None]
    is_other = anchors[:, None] != np.arange(len(samples))
    positive = is_other & ((own == samples) | ((labels[own] == labels[samples]) & (labels[own] >= 0)))
    # A sample with the same photo or the same table is no wrong answer.
    counted = positive | ~(contents[own] == contents[samples]).any(2)
    units = vectors[to_device(samples, device), to_device(np.array(two)[sides], device)]
    cosines = units[to_device(anchors, device)] @ units.T
    shares = to_device((positive / positive.sum(1, keepdims=True)).astype(np.float32), device)
    left_out, weights = to_device(~counted, device), weights[to_device(own, device)]

    def losses(weights: Tensor) -> Tensor:
        logits = weights * cosines / _TEMPERATURE
        return logits.masked_fill(left_out, -torch.inf).logsumexp(1) - (shares * logits).sum(1)

    # A pair that does no better than chance gains most by a weight of 0, from which no gradient leads back.
    # So its weights carry none until it does.
    with torch.no_grad():
        learning = losses(weights).sum() < _CHANCE_SHARE * np.log(counted.sum(1)).sum()
    return losses(weights.where(learning, weights.detach()))
