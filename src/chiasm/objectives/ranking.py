"""Retrieval's use of the match head: a true pair must outscore wrong ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.config import Settings
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.objectives.base import Generators, Targets
from chiasm.objectives.match import Match, match_scores


class Ranking(Match):
    """Each true pair against wrong ones: a wrong photo, a wrong text, a wrong photo and so on.

    They are hard ones where towers, training in the same step, have ranked the rivals.
    """

    name = "ranking"

    def __init__(self, settings: Settings, labels: LabelSet) -> None:
        super().__init__(settings, labels)
        self.pairs_per_row = 1 + settings.negatives

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        contest = []
        for pair, rng in zip(pairs, rngs, strict=True):
            row, first_kind = pair.text, rng.integers(2)
            contest.append(pair)
            for kind in range(first_kind, first_kind + self.settings.negatives):
                wrong_text = kind % 2
                contest.append(
                    Pair(corpus.wrong_text(row, rng, hard=True), row)
                    if wrong_text
                    else Pair(row, corpus.wrong_photo(row, rng, hard=True))
                )
        truth = [corpus.belongs(pair.text, pair.photo) for pair in contest]
        return contest, Targets(np.array(truth).reshape(len(pairs), -1))

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        truth = targets.beside(encoded.summary)
        scores = match_scores(network.heads[self.head](encoded)).view_as(truth)  # [rows, 1 + negatives]
        # Ranking alone leaves the scores free to shift; this ties them to a chance, at even odds.
        judged = F.binary_cross_entropy_with_logits(scores, truth.float(), reduction="none")
        ranked = scores.logsumexp(1) - scores.masked_fill(~truth, -torch.inf).logsumexp(1)
        return ranked.sum() + (judged[:, 0] + judged[:, 1:].mean(1)).sum() / 2
