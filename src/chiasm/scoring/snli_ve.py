"""SNLI-VE: three-way accuracy."""

from pathlib import Path
from statistics import fmean
from typing import Literal

from chiasm.data.formats.reading import Record, load_lines
from chiasm.scoring.breakdowns import breakdown
from chiasm.scoring.parts import Reference, match_parts, read_examples


class _Pair(Reference):
    label: str


class _Prediction(Record):
    id: str
    label: Literal["entailment", "neutral", "contradiction"]


def score(predictions: Path, references: Path) -> dict[str, float]:
    given = [(each.id, each.label) for _, each in load_lines(predictions, _Prediction)]
    pairs, labels = match_parts(predictions, given, read_examples("snli-ve", references, _Pair))
    scores = [100.0 * (label == each.label) for label, each in zip(labels, pairs, strict=True)]
    return {"accuracy": fmean(scores), **breakdown("accuracy", scores, (each.label for each in pairs))}
