"""One label for each row, from any of its photos, text and table fields."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.config import TrainingSettings
from chiasm.console import log
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus, Pair, sentences_of
from chiasm.errors import DataError
from chiasm.metrics.classification import accuracy, macro_f1
from chiasm.models.base import FusionModel
from chiasm.models.batch import Encoded
from chiasm.models.network import Network
from chiasm.objectives.base import Generators, Objective, SummaryHead
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Task, some_of_each

_LABELS_IN_PREDICTION = 10


class Labels(Objective):
    name = head = "classify"

    def new_head(self, fusion: FusionModel) -> nn.Module:
        return SummaryHead(fusion, len(self.labels))

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {label: number for number, label in enumerate(self.labels)}

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        return pairs, np.array([self.numbers[corpus.rows[pair.text].label] for pair in pairs], np.int64)

    def loss(self, network: Network, encoded: Encoded, targets: Tensor) -> Tensor:
        return F.cross_entropy(network.heads[self.head](encoded), targets, reduction="sum")


class Classify(Task):
    name = "classify"
    needs = Needs(required=("label",), optional=INPUT_ROLES)
    validation_note = "The checkpoint with the best accuracy is kept; the loss breaks ties."
    most_validation_rows = 4000
    validation_passes = 1

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> list[str]:
        return sorted({row.label for row in rows})

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: TrainingSettings) -> None:
        if len(labels := cls.labels_in(rows)) < 2:
            raise DataError(
                f"Every training row has the label {labels[0]!r}. A classifier needs two or more."
            )
        spellings: dict[str, str] = {}
        for label in labels:
            if (
                other := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
            ) != label:
                log.warning(f"The labels {other!r} and {label!r} look alike, but count as two classes.")

    def objectives(self) -> list[Objective]:
        return [Labels(self.settings, self.labels)]

    def validate(self, network: Network, corpus: Corpus) -> Assessment:
        chances = self._chances(network, corpus)
        confidence, guesses = chances.max(1)
        predicted = np.array(self.labels)[guesses.numpy()]
        truth = np.array([row.label for row in corpus.rows])
        numbers = Labels(self.settings, self.labels).numbers
        known = [(index, numbers[row.label]) for index, row in enumerate(corpus.rows) if row.label in numbers]
        scores = {"accuracy": accuracy(truth, predicted), "macro_f1": macro_f1(truth, predicted)}
        rows, columns = torch.tensor(known, dtype=torch.long).view(-1, 2).T
        loss = -float(chances[rows, columns].clamp(min=1e-30).log().sum()) / len(corpus)
        right = (truth == predicted).tolist()
        exhibits = [
            Exhibit(
                right[row],
                " | ".join(filter(None, sentences_of(corpus.rows[row].example))),
                [(digest, "") for digest in corpus.digests[row]],
                [
                    ("Label", corpus.rows[row].label),
                    ("Predicted", f"{predicted[row]} ({confidence[row]:.0%})"),
                ],
            )
            for row in some_of_each(right, corpus)
        ]
        return Assessment(scores, [scores["accuracy"], -loss], exhibits)

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        top = self._chances(network, corpus).topk(min(_LABELS_IN_PREDICTION, len(self.labels)))
        return [
            {
                "label": self.labels[numbers[0]],
                "confidence": chances[0],
                "top": [
                    {"label": self.labels[n], "confidence": c} for n, c in zip(numbers, chances, strict=True)
                ],
            }
            for chances, numbers in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]

    def _chances(self, network: Network, corpus: Corpus) -> Tensor:
        return network.read(network.heads[Labels.head], corpus, corpus.own_pairs(), len(corpus)).softmax(1)
