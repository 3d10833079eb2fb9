"""Inputs given on their own, in place of a table; and how a prediction names its row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chiasm.config import TableSettings
from chiasm.data.columns import Needs
from chiasm.data.examples import Row, writable
from chiasm.data.rows import read_rows
from chiasm.data.tables import Data
from chiasm.errors import DataError, SettingsError

Answer = dict[str, Any]


@dataclass(frozen=True)
class Inputs:
    """Unlike a table's rows they are not cached, have no id, and never fail together."""

    each: Sequence[Mapping[str, Any]]
    is_sole: bool = False  # The caller wants the answer itself, or an exception.

    def answer(
        self,
        needs: Needs,
        reading: TableSettings,
        fill: Callable[[list[Row]], list[Row]],
        compute: Callable[[list[Row]], Sequence[Answer]],
    ) -> Any:
        """`fill` extracts the rows and marks the bad ones; `compute` answers the rest."""
        each = [_given(inputs) for inputs in self.each]
        misfits = [_misfit(given, needs) for given in each]
        fitting = [given for given, misfit in zip(each, misfits, strict=True) if not misfit]
        rows = fill(_read(fitting, needs, reading)) if fitting else []
        good = [row for row in rows if not row.fault]
        computed = iter(compute(good) if good else ())
        of_rows = (_worded({"error": row.fault} if row.fault else next(computed)) for row in rows)
        answers = [{"error": misfit} if misfit else next(of_rows) for misfit in misfits]
        if self.is_sole and "error" in answers[0]:
            raise DataError(answers[0]["error"])
        return answers[0] if self.is_sole else answers


def one_or_the_other(data: Data, **inputs: Any) -> Inputs | None:
    """None if `data` is a table."""
    if (data is None) == (not (given := _given(inputs))):
        raise SettingsError("Give either data, or one input's --image and --text.")
    return Inputs([given], is_sole=True) if given else data if isinstance(data, Inputs) else None


def one_row(given: dict[str, Any], needs: Needs, reading: TableSettings) -> Row:
    if misfit := _misfit(given, needs):
        raise DataError(misfit)
    return _read([given], needs, reading)[0]


def heading(row: Row) -> dict[str, str]:
    """Enough for a reader of the predictions to tell which row one is for."""
    paths = [str(picture.source) for picture in row.example.pictures if isinstance(picture.source, Path)]
    cells = {
        "id": row.id,
        "benchmark": row.benchmark,
        "image": writable("; ".join(paths)),
        "text": row.example.text,
    }
    clips = (clip for clip in row.example.clips if isinstance(clip.source, Path) and not clip.is_track)
    cells |= {clip.role: writable(str(clip.source)) for clip in clips}
    return {name: cell for name, cell in cells.items() if cell}


def _given(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {role: value for role, value in inputs.items() if value is not None}


def _roles(needs: Needs) -> list[str]:
    return list(dict.fromkeys([*needs.required, *needs.optional, *needs.welcome]))


def _misfit(given: Mapping[str, Any], needs: Needs) -> str | None:
    if unread := [role for role in given if role not in _roles(needs)]:
        return f"Cannot use the {unread[0]}: this reads only {' and '.join(_roles(needs))}."
    if lacking := [role for role in needs.required if role not in given]:
        return f"This run needs {' and '.join(needs.required)}, but got no {lacking[0]}."
    return None


def _read(each: Sequence[dict[str, Any]], needs: Needs, reading: TableSettings) -> list[Row]:
    plain = reading.model_copy(update={"column": {}, "separator": None})
    return read_rows([dict.fromkeys(_roles(needs)) | given for given in each], needs, plain).all


def _worded(answer: Answer) -> Answer:
    if "error" not in answer:
        return answer
    return {"error": f"Cannot use the input: {answer['error'].removesuffix('.')}."}
