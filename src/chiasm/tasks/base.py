"""What a task is: its columns, its objectives, how it is scored and what it predicts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from chiasm.config import CLIP_ROLES, Settings
from chiasm.data.columns import Needs
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import SettingsError
from chiasm.models.base import Branch
from chiasm.models.network import Network
from chiasm.objectives.base import Objective

Prediction = dict[str, Any]  # Ready for JSON, and always with a `confidence`.
Scores = dict[str, float]

_EXHIBITS_OF_EACH_KIND = 8


@dataclass(frozen=True)
class Exhibit:
    """One example for the report."""

    right: bool
    text: str
    photos: list[tuple[str, str]]  # a digest and what to write under it
    notes: list[tuple[str, str]]  # a heading and its value
    crops: list[tuple[str, str, list[float]]] = field(
        default_factory=list
    )  # as `photos`, with a box in fractions


@dataclass(frozen=True)
class Gallery:
    """Parts of photos that a model takes for alike."""

    title: str
    crops: list[tuple[str, list[float]]]  # a digest, and a box in fractions


@dataclass(frozen=True)
class Assessment:
    scores: Scores
    merit: float  # The checkpoint with the greatest is kept.
    exhibits: list[Exhibit]
    parts: dict[str, Scores] = field(default_factory=dict)  # What less than the whole would score.
    galleries: list[Gallery] = field(default_factory=list)
    # The mean weight of each modality's contrast with each other one, where any row has both.
    modality_weights: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["Assessment"]) -> "Assessment":
        return cls(
            {name: value for part in parts for name, value in part.scores.items()},
            sum(part.merit for part in parts),
            [exhibit for part in parts for exhibit in part.exhibits],
            galleries=[gallery for part in parts for gallery in part.galleries],
            modality_weights={role: row for part in parts for role, row in part.modality_weights.items()},
        )


class Task(ABC):
    name: ClassVar[str]
    needs: ClassVar[Needs]
    scored_by: ClassVar[tuple[str, ...]] = ()  # Columns that give `evaluate` more scores, if they are there.
    predicts_as: ClassVar[str | None] = None  # another task's name, when this one has no answers of its own
    text_describes_photo: ClassVar[bool] = False
    reads_text_tower: ClassVar[bool] = True
    draws_by_photo: ClassVar[bool] = (
        False  # A step takes all the rows of a photo, which then share their work.
    )
    # Rows in a step, on towers and without, where the model's own default would not do.
    batch_sizes: ClassVar[tuple[int, int] | None] = None
    guarded_scores: ClassVar[tuple[str, ...]] = ()  # No checkpoint with one below the start's is kept.
    validation_note: ClassVar[str]  # what the report says of the validation scores
    most_validation_rows: ClassVar[int]

    def __init__(self, settings: Settings, labels: LabelSet, offers: frozenset[Branch]) -> None:
        self.settings, self.labels, self.offers = settings, labels, offers

    @classmethod
    def needs_for(cls, offers: frozenset[Branch]) -> Needs:
        """Its columns, with those that only some models read."""
        further = ("tags",) * ("tags" in offers) + CLIP_ROLES * ("modalities" in offers)
        return replace(cls.needs, optional=(*cls.needs.optional, *further))

    @classmethod
    def labels_in(cls, rows: Sequence[Row]) -> LabelSet:
        return LabelSet()

    @classmethod
    def check_rows(cls, rows: Sequence[Row], settings: Settings) -> None:
        """Refuse, before any model loads, rows that the task could learn nothing from."""

    def corpus_of(self, rows: Sequence[Row], tokenizer: Tokenizer, store: Store) -> Corpus:
        """With its texts extracted. Its photos must be in the store already."""
        return Corpus(rows, tokenizer, store, self.reads_text_tower).extracted()

    @property
    def hides_inputs(self) -> bool:
        """Whether training hides an input now and then, or the model can otherwise do without any."""
        return "modalities" in self.offers

    @abstractmethod
    def all_objectives(self) -> list[Objective]: ...

    def objectives(self) -> list[Objective]:
        """Those for the branches that the model has."""
        return [each for each in self.all_objectives() if each.needs in self.offers]

    @property
    def validation_passes(self) -> int:
        """Through the fusion layers, for each validation row."""
        return 1

    def fit(self, network: Network, training: Corpus, validation: Corpus) -> bool:
        """Between the start and the first step: solve what needs no steps. Returns whether anything did."""
        return False

    @abstractmethod
    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        """Given the `start`'s scores, first set the blend that suits these rows best and holds to them."""

    def holds(self, scores: Scores, start: Scores) -> bool:
        return all(scores[name] >= start[name] for name in self.guarded_scores)

    def refresh(self, network: Network, training: Corpus) -> None:
        """Before a validation that sets the blend: renew what the model keeps of the training rows."""

    def calibrate(self, network: Network, corpus: Corpus) -> None:
        """Set the scale of the chances on these rows, leaving every rank as it is."""

    def evaluate(self, network: Network, corpus: Corpus) -> Scores:
        return self.validate(network, corpus).scores

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        raise SettingsError(f"{self.name} gives no predictions. Use --task {self.predicts_as}.")


def match_prediction(chance: float) -> Prediction:
    return {"match": chance > 0.5, "confidence": max(chance, 1 - chance), "score": chance}


def some_of_each(right: Sequence[bool], corpus: Corpus, rows: Sequence[int] | None = None) -> list[int]:
    """Indices of a few right and a few wrong answers, of different photos."""
    chosen: dict[bool, dict[object, int]] = {True: {}, False: {}}
    for index, verdict in enumerate(right):
        row = index if rows is None else rows[index]
        if len(chosen[verdict]) < _EXHIBITS_OF_EACH_KIND:
            chosen[verdict].setdefault(corpus.digests[row] or row, index)
    return [*chosen[True].values(), *chosen[False].values()]
