"""Sentence-image match: half the captions are swapped for another photo's. Class 1 is a true pair."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Model
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.nn.ridge import ridge
from chiasm.objectives.base import FusionObjective, Generators, SummaryHead

_PROBE_ROWS = 1600
_LONGEST_PROBE = 12.0


class Match(FusionObjective):
    name = head = "match"

    def new_head(self, model: Model) -> nn.Module:
        return SummaryHead(model, 2)

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        """Fit the head to the untrained summaries. A random one stays at chance beside masked words."""
        if self.settings.plain_start or "towers" in network.body.offers:  # Its fusion starts at random.
            return
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(corpus))[:_PROBE_ROWS].tolist()
        pairs, truth = self.swap([Pair(row, row) for row in rows], corpus, [rng] * len(rows))
        summaries = network.read(lambda encoded: encoded.summary, corpus, pairs, len(pairs))
        [toward_true] = ridge(summaries, torch.from_numpy(2.0 * truth[:, None] - 1).float())
        # Summaries that hardly vary would call for huge weights, and the first step would saturate them.
        weight = torch.stack([-toward_true, toward_true]).renorm(2, 0, _LONGEST_PROBE)
        if weight.any():
            network.heads[self.head].load_state_dict({"weight": weight, "bias": -weight @ summaries.mean(0)})

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        return self.swap(pairs, corpus, rngs)

    def swap(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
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

    def swap(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        judged, truth = super().swap(pairs, corpus, rngs)
        return [
            Pair(corpus.sibling(pair.photo, rng), pair.photo, second_text=pair.text)
            for pair, rng in zip(judged, rngs, strict=True)
        ], truth


def match_scores(logits: Tensor) -> Tensor:
    """[N, 2] -> [N] log-odds of a true pair."""
    return logits[:, 1] - logits[:, 0]
