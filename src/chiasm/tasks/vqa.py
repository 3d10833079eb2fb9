"""Questions with short answers, as a choice among the answers that training met."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from chiasm.config import Settings
from chiasm.data.columns import Needs
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError
from chiasm.metrics.answers import credit, normalise, soft_accuracy
from chiasm.models.base import Branch
from chiasm.models.network import Network
from chiasm.tasks.base import Prediction, Scores
from chiasm.tasks.classify import Classify

MOST_ANSWERS = 3129  # The length of the customary list for VQA v2.


class AnswerSet(LabelSet, frozen=True):
    """Answers that the official evaluator takes for one are one class."""

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {normalise(name): number for number, name in reversed(list(enumerate(self.names)))}

    def targets(self, rows: Sequence[Row]) -> np.ndarray:
        """The credit that each known answer would earn, summing to 1 at most."""
        credits = np.zeros((len(rows), len(self.names)), np.float32)
        for of_row, row in zip(credits, rows, strict=True):
            for answer, count in Counter(map(normalise, row.truth.answers)).items():
                if answer in self.numbers:
                    of_row[self.numbers[answer]] = credit(count, len(row.truth.answers))
        return credits / credits.sum(1, keepdims=True).clip(min=1)

    def matrix(self, rows: Sequence[Row]) -> np.ndarray:
        """Each row's best known answer."""
        targets = self.targets(rows)
        return (np.arange(len(self.names)) == targets.argmax(1)[:, None]) & (targets > 0)


class Vqa(Classify):
    name = "vqa"
    needs = Needs(
        required=("text", "answers"),
        optional=("image", "context", "table"),
        welcome=("entities",),
        facts=True,
    )
    scored_by = ()

    def __init__(self, settings: Settings, labels: LabelSet, offers: frozenset[Branch]) -> None:
        super().__init__(settings, AnswerSet(**labels.model_dump()), offers)

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> LabelSet:
        """Those that are most often a row's commonest, each in its commonest spelling."""
        best = Counter(Counter(map(normalise, row.truth.answers)).most_common(1)[0][0] for row in rows)
        spellings = Counter(answer for row in rows for answer in row.truth.answers)
        spelt = {normalise(answer): answer for answer in sorted(spellings, key=lambda a: (spellings[a], a))}
        kept = sorted(
            sorted(best, key=lambda answer: (-best[answer], answer))[:MOST_ANSWERS], key=spelt.__getitem__
        )
        return LabelSet(
            names=[spelt[each] for each in kept], shares=[best[each] / len(rows) for each in kept]
        )

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        if len({normalise(row.truth.answers[0]) for row in rows}) < 2:
            raise DataError(
                f"Every training row has the answer {rows[0].truth.answers[0]!r}. It takes two or more."
            )

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        def renamed(found: Prediction) -> Prediction:
            return {"answer": found["label"], "confidence": found["confidence"]}

        return [
            renamed(each) | {"top": list(map(renamed, each["top"]))}
            for each in super().predict(network, corpus)
        ]

    def evaluate(self, network: Network, corpus: Corpus) -> Scores:
        return _accuracy((each["label"] for each in self._predictions(network, corpus)), corpus.rows)

    def _scores(self, network: Network, logits: Tensor, rows: Sequence[Row]) -> Scores:
        return _accuracy((self.labels.names[number] for number in logits.argmax(1).tolist()), rows)

    def _is_right(self, row: Row, answer: Prediction) -> bool:
        return soft_accuracy(answer["label"], row.truth.answers) >= 50


def _accuracy(answers: Iterable[str], rows: Sequence[Row]) -> Scores:
    credits = [soft_accuracy(answer, row.truth.answers) for answer, row in zip(answers, rows, strict=True)]
    return {"accuracy": float(np.mean(credits))}
