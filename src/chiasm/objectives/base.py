"""What an objective is, and how several of them turn rows into one supervised batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Branch, FusionModel, Model
from chiasm.models.batch import Batch, Encoded
from chiasm.models.heads import Head, HeadShape
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import owners_of, to_device

Generators = Sequence[np.random.Generator]


@dataclass(frozen=True)
class Targets:
    values: np.ndarray  # one for each term of the loss
    # The sample, word or visual token that each term reads. Empty if the terms follow the samples in order.
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    details: Any = None  # whatever else its objective's loss needs

    def beside(self, tensor: Tensor) -> Tensor:
        return to_device(self.values, tensor.device)


class Objective(ABC):
    """A corruption, a head and a loss.

    Each row draws only from its own generator, so that the split of a batch changes nothing.
    """

    name: ClassVar[str]
    head: ClassVar[str]
    needs: ClassVar[Branch]
    # A training takes one objective of each kind: two would corrupt the same thing.
    kind: ClassVar[str | None] = None
    learns_from: ClassVar[str | None] = None  # a modality, if rows with only that are of use to it
    needs_classes: ClassVar[bool] = False  # a detector's, for each region
    needs_labels: ClassVar[bool] = False  # Its head is of no use under other labels.
    # Heads of an earlier run, the best first, that `start_head` can make use of if its own is not kept.
    starts_from: ClassVar[tuple[str, ...]] = ()

    most_rate = math.inf  # The learning rate that a step with it can bear. `before_step` may change it.

    def __init__(self, settings: Settings, labels: LabelSet) -> None:
        self.settings, self.labels = settings, labels

    def parts(self) -> "list[Objective]":
        """Itself, and any objective that it brings along."""
        return [self]

    def texts_to_write(self, row: Row) -> tuple[str, ...]:
        """A run's lexicon is made of these."""
        return ()

    @abstractmethod
    def new_head(self, model: Model) -> nn.Module: ...

    def start_head(self, network: Network, corpus: Corpus, pretrained: dict[str, Tensor]) -> None:
        """Give a new head a better start than chance, from the text encoder's head or the data."""

    def before_step(self, network: Network, share: float) -> None:
        """`share` of the training is done."""

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets | None]:
        """Before collation: choose which words meet which photos."""
        return pairs, None


class FusionObjective(Objective):
    """It reads the fusion layers. Its targets come from `pair` or from `mask`."""

    needs: ClassVar[Branch] = "fusion"
    pairs_per_row = 1
    has_own_pass: ClassVar[bool] = False  # It cannot share a batch with the others.
    needs_rivals: ClassVar[bool] = False  # Its wrong pairs are hard ones, with or without towers.
    reads_fused: ClassVar[bool] = True  # If no objective does, a model may skip its joint layers.

    def collate(self, fusion: FusionModel, corpus: Corpus, pairs: list[Pair]) -> Batch:
        """The first objective of a pass lays its batch out."""
        return fusion.batch_of(corpus, pairs)

    def mask(
        self, fusion: FusionModel, batch: Batch, pairs: list[Pair], corpus: Corpus, rngs: Generators
    ) -> tuple[Batch, Targets | None]:
        """After collation: hide some of the input, and ask for the states that the loss reads."""
        return batch, None

    @abstractmethod
    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        """The sum over the targets. The caller divides by the whole step's count."""


class SpanningObjective(FusionObjective):
    """It shares the others' pass, but its loss sets the samples of a whole step against each other."""

    @abstractmethod
    def outputs(self, encoded: Encoded) -> Tensor:
        """[B, D]: all that the loss needs of each sample."""

    @abstractmethod
    def mean_loss(self, outputs: Tensor, targets: np.ndarray) -> Tensor: ...

    def loss(self, network: Network, encoded: Encoded, targets: Targets) -> Tensor:
        return len(targets.values) * self.mean_loss(self.outputs(encoded), targets.values)


class VectorObjective(Objective):
    """It reads the vectors of a whole step at once. Its targets come from `pair`."""

    needs: ClassVar[Branch] = "towers"
    needs_pairs: ClassVar[bool] = False  # Rows with only a text or only a photo are kept from it.

    def vectors(self, network: Network, corpus: Corpus, pairs: Sequence[Pair]) -> Vectors:
        return network.body.space.vectors(corpus, pairs)

    @abstractmethod
    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        """The mean over the rows."""


def summary_head(model: Model, classes: int) -> Head:
    assert isinstance(model, FusionModel)
    return Head(HeadShape(inputs=model.summary_width, outputs=classes))


def space_logits(network: Network, vectors: Vectors) -> Tensor:
    """[texts, photos]"""
    with full_precision(vectors.texts):
        return network.body.space.logits(vectors.texts @ vectors.photos.T)


def of_true_pairs(rows: np.ndarray, lengths: np.ndarray, pairs: list[Pair], corpus: Corpus) -> np.ndarray:
    """Those of these tokens whose sample's text and photo belong together.

    Guessing one beside a wrong other would teach the model to ignore that other. Such a sample is still
    masked, or the masks would give the match away.
    """
    return rows[np.array([corpus.belongs(pair.text, pair.photo) for pair in pairs])[owners_of(lengths)[rows]]]


@dataclass(frozen=True)
class Lesson:
    batch: Batch
    targets: dict[str, Targets]  # by objective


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
    batch = objectives[0].collate(fusion, corpus, pairs) if objectives else fusion.batch_of(corpus, pairs)
    if objectives and not any(each.reads_fused for each in objectives):
        batch = replace(batch, fused=False)
    for objective in objectives:
        batch, found = objective.mask(fusion, batch, pairs, corpus, rngs)
        if found is not None:
            targets[objective.name] = found
    return Lesson(batch, targets)
