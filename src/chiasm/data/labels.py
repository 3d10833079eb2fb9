"""The classes that a run tells apart."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from pydantic import BaseModel

from chiasm.data.examples import Row


class LabelSet(BaseModel, frozen=True, extra="forbid"):
    names: list[str] = []
    shares: list[float] = []  # of the training rows that have each
    several: bool = False  # A row may have any number of them, not just one.
    predicates: list[str] = []  # of relations, whose objects are the `names`
    pieces: list[tuple[str, int]] = []  # that it can write: their letters, and the tokenizer's id for them

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "LabelSet":
        counts = Counter(label for row in rows for label in row.labels)
        names = sorted(counts)
        several = any(len(row.labels) != 1 for row in rows)
        return cls(names=names, shares=[counts[name] / len(rows) for name in names], several=several)

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    def unknown(self, rows: Sequence[Row]) -> Counter[str]:
        return Counter(label for row in rows for label in row.labels if label not in self.numbers)

    def targets(self, rows: Sequence[Row]) -> np.ndarray:
        """[rows, classes] to train towards."""
        return self.matrix(rows)

    def matrix(self, rows: Sequence[Row]) -> np.ndarray:
        """[rows, classes] of bool, with a further column for each label that is not in the set."""
        extra = {name: len(self.names) + number for number, name in enumerate(self.unknown(rows))}
        truth = np.zeros((len(rows), len(self.names) + len(extra)), bool)
        for marks, row in zip(truth, rows, strict=True):
            marks[[extra[label] if label in extra else self.numbers[label] for label in row.labels]] = True
        return truth
