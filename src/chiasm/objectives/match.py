"""Sentence-image match: half the captions are swapped for another photo's. Class 1 is a true pair."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Model
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.nn.packing import to_device
from chiasm.nn.ridge import ridge
from chiasm.objectives.base import FusionObjective, Generators, Targets, summary_head

_PROBE_ROWS = 1600
_LONGEST_PROBE = 12.0


class Match(FusionObjective):
    name = head = "match"
    kind = "match"
    classes: ClassVar[int] = 2

    def new_head(self, model: Model) -> nn.Module:
        return summary_head(model, self.classes)

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        """Fit the head to the untrained summaries. A random one stays at chance beside masked words."""
        if self.settings.plain_start or "towers" in network.body.offers:  # Its fusion starts at random.
            return
        rng = np.random.default_rng(0)
        rows = rng.permutation(len(corpus))[:_PROBE_ROWS].tolist()
        pairs, truth = zip(*(self.corrupt(Pair(row, row), corpus, rng) for row in rows), strict=True)
        summaries = network.read(lambda encoded: encoded.summary, corpus, pairs, len(pairs))
        # Summaries that hardly vary would call for huge weights, and the first step would saturate them.
        weight = ridge(summaries, 2.0 * F.one_hot(torch.tensor(truth), self.classes)).renorm(
            2, 0, _LONGEST_PROBE
        )
        if weight.any():
            network.heads[self.head].load_state_dict({"weight": weight, "bias": -weight @ summaries.mean(0)})

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        pairs, judged = list(pairs), np.flatnonzero([corpus.is_pair(pair.text) for pair in pairs])
        truth = np.empty_like(judged)
        for term, sample in enumerate(judged.tolist()):
            pairs[sample], truth[term] = self.corrupt(pairs[sample], corpus, rngs[sample])
        return pairs, Targets(truth, judged)

    def corrupt(self, pair: Pair, corpus: Corpus, rng: np.random.Generator) -> tuple[Pair, int]:
        """A true pair, perhaps made wrong; and its class."""
        if rng.random() < 0.5:
            pair = Pair(corpus.wrong_text(pair.photo, rng, self.needs_rivals), pair.photo)
        return pair, int(corpus.belongs(pair.text, pair.photo))

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        logits = network.heads[self.head](encoded)
        judged = logits.index_select(0, to_device(targets.rows, logits.device))
        return F.cross_entropy(judged, targets.beside(logits), reduction="sum")


class HardMatch(Match):
    """The wrong caption is one of the step's own, drawn by its vector's likeness to the photo's."""

    name = "hard-match"
    needs_rivals = True


class TwoCaptionMatch(Match):
    """VisualBERT's published form: the first caption is always true, and the second is judged.

    Its head cannot score one caption against a photo, so it is kept apart from `match`.
    """

    name = head = "two-caption-match"

    def corrupt(self, pair: Pair, corpus: Corpus, rng: np.random.Generator) -> tuple[Pair, int]:
        judged, truth = super().corrupt(pair, corpus, rng)
        return Pair(corpus.sibling(pair.photo, rng), pair.photo, second_text=judged.text), truth


def match_scores(logits: Tensor) -> Tensor:
    """[N, 2] -> [N] log-odds of a true pair."""
    return logits[:, 1] - logits[:, 0]
