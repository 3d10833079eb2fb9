"""What a task is: its columns, its objectives, how it is scored and what it predicts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from chiasm.config import TrainingSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus
from chiasm.errors import SettingsError
from chiasm.models.network import Network
from chiasm.objectives.base import Objective

Prediction = dict[str, Any]  # Ready for JSON, and always with a `confidence`.

_EXHIBITS_OF_EACH_KIND = 8


@dataclass(frozen=True)
class Exhibit:
    """One example for the report."""

    right: bool
    text: str
    photos: list[tuple[str, str]]  # a digest and what to write under it
    notes: list[tuple[str, str]]  # a heading and its value


@dataclass(frozen=True)
class Assessment:
    scores: dict[str, float]
    merit: list[float]  # The checkpoint with the greatest is kept.
    exhibits: list[Exhibit]


class Task(ABC):
    name: ClassVar[str]
    needs: ClassVar[Needs]
    predicts_as: ClassVar[str | None] = None  # another task's name, when this one has no answers of its own
    text_describes_photo: ClassVar[bool] = False
    validation_note: ClassVar[str]  # what the report says of the validation scores
    most_validation_rows: ClassVar[int]
    validation_passes: ClassVar[int]  # forward passes for each validation row

    def __init__(self, settings: TrainingSettings, labels: Sequence[str]) -> None:
        self.settings, self.labels = settings, labels

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> list[str]:
        return []

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: TrainingSettings) -> None:
        """Refuse, before any model loads, rows that the task could learn nothing from."""

    @abstractmethod
    def objectives(self) -> list[Objective]: ...

    @abstractmethod
    def validate(self, network: Network, corpus: Corpus) -> Assessment:
        """A measure that is cheap enough to take during training."""

    def evaluate(self, network: Network, corpus: Corpus) -> dict[str, float]:
        return self.validate(network, corpus).scores

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        raise SettingsError(f"{self.name} gives no predictions. Use --task {self.predicts_as}.")


def some_of_each(right: Sequence[bool], corpus: Corpus, rows: Sequence[int] | None = None) -> list[int]:
    """Indices of a few right and a few wrong answers, of different photos."""
    chosen: dict[bool, dict[object, int]] = {True: {}, False: {}}
    for index, verdict in enumerate(right):
        row = index if rows is None else rows[index]
        if len(chosen[verdict]) < _EXHIBITS_OF_EACH_KIND:
            chosen[verdict].setdefault(corpus.digests[row] or row, index)
    return [*chosen[True].values(), *chosen[False].values()]
