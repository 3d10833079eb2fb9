"""Sentence-image match: half the captions are swapped for another photo's. Class 1 is a true pair."""

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import FusionModel
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.objectives.base import Generators, Objective, SummaryHead


class Match(Objective):
    name = head = "match"

    def new_head(self, fusion: FusionModel) -> nn.Module:
        return SummaryHead(fusion, 2)

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        pairs = [
            Pair(corpus.wrong_text(pair.photo, rng), pair.photo) if rng.random() < 0.5 else pair
            for pair, rng in zip(pairs, rngs, strict=True)
        ]
        return pairs, np.array([corpus.belongs(pair.text, pair.photo) for pair in pairs], np.int64)

    def loss(self, network: Network, encoded: Encoded, targets: Tensor) -> Tensor:
        return F.cross_entropy(network.heads[self.head](encoded), targets, reduction="sum")


class TwoCaptionMatch(Match):
    """VisualBERT's published form: the first caption is always true, and the second is judged.

    Its head cannot score one caption against a photo, so it is kept apart from `match`.
    """

    name = head = "two-caption-match"

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        judged, truth = super().pair(pairs, corpus, rngs)
        return [
            Pair(corpus.sibling(pair.photo, rng), pair.photo, second_text=pair.text)
            for pair, rng in zip(judged, rngs, strict=True)
        ], truth


def match_scores(logits: Tensor) -> Tensor:
    """[N, 2] -> [N] log-odds of a true pair."""
    return logits[:, 1] - logits[:, 0]
