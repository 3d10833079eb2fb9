"""VCR: the answer, the rationale given the true answer, and both together."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydantic import Field, FiniteFloat

from chiasm.data.formats.reading import Record, blaming, checked, load_csv, load_lines, pick
from chiasm.scoring.matching import match

_CHOICES = range(4)
COLUMNS = [f"answer_{i}" for i in _CHOICES] + [
    f"rationale_conditioned_on_a{i}_{j}" for i in _CHOICES for j in _CHOICES
]


class _Question(Record):
    annot_id: str
    answer_label: int | None = Field(None, ge=0, lt=len(_CHOICES))
    rationale_label: int | None = Field(None, ge=0, lt=len(_CHOICES))


def score(predictions: Path, references: Path) -> dict[str, float]:
    truth = {
        each.annot_id: (each.answer_label, each.rationale_label)
        for _, each in load_lines(references, _Question)
        if each.answer_label is not None and each.rationale_label is not None
    }
    chosen = match(predictions, _choices(predictions), truth)
    right = np.array([chosen[id][[0, 1 + answer]] == (answer, why) for id, (answer, why) in truth.items()])
    return {
        "accuracy": 100 * float(right[:, 0].mean()),
        "qa_r": 100 * float(right[:, 1].mean()),
        "q_ar": 100 * float(right.all(1).mean()),
    }


def _choices(predictions: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The best answer, then the best rationale under each of the four answers."""
    for place, row in load_csv(predictions, dict[str, str]):
        with blaming(predictions, place):
            cells = {name: pick(row, name, "value for") for name in ("annot_id", *COLUMNS)}
            id, chances = cells.pop("annot_id"), checked(cells, dict[str, FiniteFloat])
        yield id, np.reshape([*chances.values()], (-1, len(_CHOICES))).argmax(1)
