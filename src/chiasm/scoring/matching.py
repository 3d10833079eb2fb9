"""Predictions to the examples that they answer."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from chiasm.console import log
from chiasm.errors import DataError, listing

T = TypeVar("T")

_NAMED = 5


def match(
    file: Path, given: Iterable[tuple[str, T]], wanted: Collection[str], *, allow_others: bool = False
) -> dict[str, T]:
    """`file`'s predictions by id, one for each of `wanted`. Some evaluators pass over other ids."""
    if not wanted:
        raise DataError(
            "The references hold no true answers. Where a split's are hidden, only its server can score it."
        )
    given = list(given)
    found, known = dict(given), set(wanted)
    others = [id for id in found if id not in known]
    faults = {
        "no prediction for": [id for id in wanted if id not in found],
        "more than one prediction for": repeated(id for id, _ in given),
        "nothing in the references for": [] if allow_others else others,
    }
    if told := [f"{fault} {some(ids)}" for fault, ids in faults.items() if ids]:
        raise DataError(f"{file}: there is {'; and '.join(told)}.")
    if others:
        log.info(f"{file}: not scoring {some(others)}.")
    return found


def repeated(ids: Iterable[str]) -> list[str]:
    return [id for id, count in Counter(ids).items() if count > 1]


def some(ids: Collection[str]) -> str:
    return f"{len(ids):,} id{'s' * (len(ids) != 1)} ({listing(ids, _NAMED)})"
