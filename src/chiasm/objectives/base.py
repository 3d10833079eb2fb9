"""What an objective is, and how several of them turn rows into one supervised batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from chiasm.config import TrainingSettings
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Branch, FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.blocks import initialise
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import to_device

Generators = Sequence[np.random.Generator]


class Objective(ABC):
    """A corruption, a head and a loss.

    Each row draws only from its own generator, so that the split of a batch changes nothing.
    """

    name: ClassVar[str]
    head: ClassVar[str]
    needs: ClassVar[Branch]

    def __init__(self, settings: TrainingSettings, labels: LabelSet) -> None:
        self.settings, self.labels = settings, labels

    @abstractmethod
    def new_head(self, model: Model) -> nn.Module: ...

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        """Give a new head a better start than chance, from the text encoder's head or the data."""

    def pair(
        self, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[list[Pair], np.ndarray | None]:
        """Before collation: choose which words meet which photos."""
        return pairs, None


class FusionObjective(Objective):
    """It reads the fusion layers. Its targets come from `pair` or from `mask`."""

    needs = "fusion"
    pairs_per_row = 1

    def mask(
        self, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, np.ndarray | None]:
        """After collation: hide some of the input."""
        return batch, None

    @abstractmethod
    def loss(self, network: Network, encoded: Encoded, targets: Tensor) -> Tensor:
        """The sum over `len(targets)` terms. The caller divides by the whole step's count."""


class VectorObjective(Objective):
    """It reads the towers' vectors of a whole step at once. Its targets come from `pair`."""

    needs = "towers"

    @abstractmethod
    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        """The mean over the rows."""

    def rivalry(self, network: Network, vectors: Vectors) -> np.ndarray | None:
        """[texts, photos] logits by which the step's other objectives draw their wrong pairs."""
        return None


class SummaryHead(nn.Linear):
    """Classes from the joint summary."""

    def __init__(self, model: Model, classes: int) -> None:
        super().__init__(model.architecture.stack.width, classes)
        initialise(self)

    def forward(self, encoded: Encoded) -> Tensor:  # type: ignore[override]
        with full_precision(encoded.summary):
            return super().forward(encoded.summary)


@dataclass(frozen=True)
class Lesson:
    batch: Batch
    targets: dict[str, np.ndarray]  # by objective


def prepare_lesson(
    fusion: FusionModel,
    objectives: Sequence[FusionObjective],
    corpus: Corpus,
    rows: Sequence[int],
    rngs: Generators,
) -> Lesson:
    targets = {}
    pairs = [Pair(row, row) for row in rows]
    for objective in objectives:
        pairs, found = objective.pair(pairs, corpus, rngs)
        if found is not None:
            targets[objective.name] = found
    batch = fusion.collate(corpus.samples(pairs))
    for objective in objectives:
        batch, found = objective.mask(batch, pairs, corpus, rngs)
        if found is not None:
            targets[objective.name] = found
    return Lesson(batch, targets)


def loss_sums(
    network: Network, objectives: Sequence[FusionObjective], lesson: Lesson, encoded: Encoded
) -> list[Tensor]:
    device = encoded.summary.device
    return [each.loss(network, encoded, to_device(lesson.targets[each.name], device)) for each in objectives]
