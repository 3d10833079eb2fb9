"""NLVR and NLVR2: is a sentence true of its pictures?"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from chiasm.data.formats.reading import Record, blaming, checked, load_lines
from chiasm.metrics.groups import consistency
from chiasm.scoring.delimited import read_cells
from chiasm.scoring.matching import match

_ORDERS = 6  # NLVR draws each scene's three boxes in every order.


class _Example(Record):
    identifier: str
    label: Annotated[Literal["true", "false"], BeforeValidator(lambda label: str(label).lower())]


class _PairExample(_Example):
    identifier: str = Field(pattern=r"^[^-]+(-[^-]+){3}$")  # split-set-pair-sentence


def score_nlvr(predictions: Path, references: Path) -> dict[str, float]:
    """Predictions name scenes (`1572-0`) or pictures (`dev-1572-0-3.png`): there is an evaluator for each."""
    given = _read(predictions)
    truth = {each.identifier: each.label for _, each in load_lines(references, _Example)}
    if any(id.count("-") == 3 for id, _ in given):
        given = [(id.removesuffix(".png").partition("-")[2], label) for id, label in given]
        truth = {f"{id}-{order}": label for id, label in truth.items() for order in range(_ORDERS)}
    return _scores(match(predictions, given, truth), truth, (id.partition("-")[0] for id in truth))


def score_nlvr2(predictions: Path, references: Path) -> dict[str, float]:
    truth = {each.identifier: each.label for _, each in load_lines(references, _PairExample)}
    labels = match(predictions, _read(predictions), truth, allow_others=True)
    parts = (id.split("-") for id in truth)
    return _scores(labels, truth, (f"{split}-{photos}-{sentence}" for split, photos, _, sentence in parts))


def _read(predictions: Path) -> list[tuple[str, str]]:
    given: list[tuple[str, str]] = []
    for place, cells in read_cells(predictions):
        with blaming(predictions, place):
            example = checked(dict(zip(("identifier", "label"), cells, strict=False)), _Example)
        given.append((example.identifier, example.label))
    return given


def _scores(
    labels: Mapping[str, str], truth: Mapping[str, str], sentences: Iterable[str]
) -> dict[str, float]:
    right = [labels[id] == label for id, label in truth.items()]
    return {"accuracy": 100 * fmean(right), "consistency": consistency(right, sentences)}
