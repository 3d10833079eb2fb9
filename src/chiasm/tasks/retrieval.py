"""Find a text's photo and a photo's texts, by scoring each pair with the match head."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.config import TrainingSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.errors import DataError
from chiasm.metrics.retrieval import first_hit_ranks, recalls
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.objectives.base import Generators, Objective
from chiasm.objectives.match import Match, match_scores
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Task, some_of_each

MOST_PAIRS = 200_000_000

_POOL = 16  # Photos that each text chooses among, during training.


class Ranking(Match):
    """Each true pair against wrong ones: a wrong photo, a wrong text, a wrong photo and so on."""

    name = "ranking"

    def __init__(self, settings: TrainingSettings, labels: Sequence[str]) -> None:
        super().__init__(settings, labels)
        self.pairs_per_row = 1 + settings.negatives

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        contest = []
        for pair, rng in zip(pairs, rngs, strict=True):
            row, first_kind = pair.text, rng.integers(2)
            contest.append(pair)
            for kind in range(first_kind, first_kind + self.settings.negatives):
                wrong_text = kind % 2
                contest.append(
                    Pair(corpus.wrong_text(row, rng), row)
                    if wrong_text
                    else Pair(row, corpus.wrong_photo(row, rng))
                )
        truth = [corpus.belongs(pair.text, pair.photo) for pair in contest]
        return contest, np.array(truth).reshape(len(pairs), -1)

    def loss(self, network: Network, encoded: Encoded, targets: Tensor) -> Tensor:
        scores = match_scores(network.heads[self.head](encoded)).view_as(targets)  # [rows, 1 + negatives]
        # Ranking alone leaves the scores free to shift; this ties them to a chance, at even odds.
        judged = F.binary_cross_entropy_with_logits(scores, targets.float(), reduction="none")
        return _ranking_losses(scores, targets).sum() + (judged[:, 0] + judged[:, 1:].mean(1)).sum() / 2


class Retrieval(Task):
    name = "retrieval"
    needs = Needs(required=("image", "text"))
    validation_note = (
        f"To keep validation short, each text picks its photo from a pool of {_POOL}, and the checkpoint "
        "with the lowest loss is kept. `chiasm evaluate` ranks all photos, so its recall is lower."
    )
    text_describes_photo = True
    most_validation_rows = 1000
    validation_passes = _POOL

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: TrainingSettings) -> None:
        require_variety(rows)

    def objectives(self) -> list[Objective]:
        return [Ranking(self.settings, self.labels)]

    def validate(self, network: Network, corpus: Corpus) -> Assessment:
        photo_rows = np.array([rows[0] for rows in corpus.rows_of_photo])
        following = np.arange(min(_POOL, len(photo_rows)))
        pools = photo_rows[
            (np.array(corpus.photo_numbers)[:, None] + following) % len(photo_rows)
        ]  # own first
        pairs = [Pair(row, photo) for row, pool in enumerate(pools.tolist()) for photo in pool]
        scores = _score(network, corpus, pairs, len(pairs)).view(pools.shape)
        relevant = np.reshape([corpus.belongs(pair.text, pair.photo) for pair in pairs], pools.shape)
        ranks = first_hit_ranks(scores.numpy(), relevant)
        loss = float(_ranking_losses(scores, torch.from_numpy(relevant)).mean())
        exhibits = []
        for row in some_of_each((ranks == 0).tolist(), corpus):
            photos = [(digest, "Its photo") for digest in corpus.digests[row]]
            if ranks[row]:
                chosen = pools[row, np.where(relevant[row], -np.inf, scores[row].numpy()).argmax()]
                photos += [(digest, "Chosen") for digest in corpus.digests[chosen]]
            notes = [("Rank", f"{ranks[row] + 1} of {len(following)}")]
            exhibits.append(Exhibit(bool(ranks[row] == 0), corpus.rows[row].example.text, photos, notes))
        return Assessment({"pool_r1": recalls(ranks, "pool")["pool_r1"], "loss": loss}, [-loss], exhibits)

    def evaluate(self, network: Network, corpus: Corpus) -> dict[str, float]:
        """Every row's text is a query among the distinct photos, and every photo among the rows' texts."""
        texts, photos = np.array(corpus.text_numbers), np.array(corpus.photo_numbers)
        text_rows, photo_rows = (np.unique(numbers, return_index=True)[1] for numbers in (texts, photos))
        if len(texts) * len(photo_rows) > MOST_PAIRS:
            raise DataError(
                f"{len(texts):,} texts and {len(photo_rows):,} photos make more than {MOST_PAIRS:,} pairs to "
                "score. Choose a --split, or take the first photos with --max-photos."
            )
        # Photo by photo, so that a batch reads and projects one photo, and its lengths are alike.
        pairs = (Pair(text, photo) for photo, text in product(photo_rows.tolist(), text_rows.tolist()))
        scores = _score(network, corpus, pairs, len(photo_rows) * len(text_rows)).numpy()
        scores = scores.reshape(len(photo_rows), len(text_rows)).T
        relevant = np.zeros(scores.shape, bool)
        relevant[texts, photos] = True
        scores, relevant = scores[texts], relevant[texts]  # [rows, photos]
        return (
            recalls(first_hit_ranks(scores, relevant), "t2i")
            | recalls(first_hit_ranks(scores.T, relevant.T), "i2t")
            | {"photos": len(photo_rows)}
        )

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        scores = _score(network, corpus, corpus.own_pairs(), len(corpus))
        return [
            {"match": chance > 0.5, "confidence": max(chance, 1 - chance), "score": chance}
            for chance in scores.double().sigmoid().tolist()
        ]


def _score(network: Network, corpus: Corpus, pairs: Iterable[Pair], count: int) -> Tensor:
    return match_scores(network.read(network.heads[Match.head], corpus, pairs, count))


def require_variety(rows: Sequence[Row]) -> None:
    """Matching needs wrong pairs to learn from."""
    if len({row.example.text for row in rows}) < 2:
        raise DataError("Every training row has the same text, so there is no wrong pair to learn from.")


def _ranking_losses(scores: Tensor, relevant: Tensor) -> Tensor:
    """[rows, candidates] twice -> [rows] cross-entropy of picking any right candidate."""
    return scores.logsumexp(1) - scores.masked_fill(~relevant, -torch.inf).logsumexp(1)
