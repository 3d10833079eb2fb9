"""Predictions out to the file that a benchmark's leaderboard or evaluator takes."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from chiasm.console import log
from chiasm.data.output import write_rows
from chiasm.errors import DataError
from chiasm.files import replacing
from chiasm.metrics.ranking import ranks_of
from chiasm.scoring import vcr
from chiasm.scoring.matching import repeated

_Row = Mapping[str, Any]
_Rows = Sequence[_Row]

_INTEGER = "(0|[1-9][0-9]*)"
_VCR_ROWS = ("answer", *(f"rationale/{answer}" for answer in range(4)))


class _Unfit(Exception):
    """Raised with a row's name, and why it cannot go into a submission."""


@dataclass(frozen=True)
class _Format:
    suffix: str
    ids: str  # A pattern. No CSV's allows a comma, a quote or the start of a formula.
    answers: Callable[[_Row], bool]  # Does a row hold this benchmark's kind of answer?
    text: Callable[[_Rows], str]
    has_other_tasks: bool = False  # Then another kind of answer is no surprise.


def write_predictions(path: Path, predictions: Sequence[Mapping[str, Any]]) -> str | None:
    """Write a submission and return its benchmark's name, or else write plain rows and return None."""
    name = _benchmark(predictions)
    if name and (format := _FORMATS.get(name)):
        if not all("error" in row or format.answers(row) for row in predictions):
            if not format.has_other_tasks:
                log.warning(
                    f"Writing plain rows: this run does not give the kind of answer that {name} takes."
                )
        elif path.suffix.lower() != format.suffix:
            log.info(f"Writing plain rows. A name that ends in {format.suffix} gives the {name} submission.")
        else:
            _submit(path, predictions, name, format)
            return name
    write_rows(path, [*map(_for_parquet, predictions)] if path.suffix.lower() == ".parquet" else predictions)
    return None


def _benchmark(rows: _Rows) -> str | None:
    # A row that could not be read may have lost this cell too.
    names = {row.get("benchmark") for row in rows if row.get("benchmark") or "error" not in row}
    return names.pop() if len(names) == 1 else None


def _submit(path: Path, rows: _Rows, name: str, format: _Format) -> None:
    try:
        _check(rows, format)
        text = format.text(rows)
    except _Unfit as unfit:
        row, cause = unfit.args
        write_rows(kept := next(free for free in _names_beside(path) if not free.exists()), rows)
        raise DataError(
            f"Cannot write {path} for {name}. Row {row}: {cause}. All the predictions are in {kept}."
        ) from None
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def _check(rows: _Rows, format: _Format) -> None:
    ids = re.compile(format.ids, re.ASCII)
    for number, row in enumerate(rows, 1):
        place = repr(row["id"]) if row.get("id") else number
        if "error" in row:
            raise _Unfit(place, str(row["error"]).rstrip("."))
        if not ids.fullmatch(str(row.get("id", ""))):
            raise _Unfit(place, "it does not have an id that `chiasm import` gives to this benchmark")
        if not np.isfinite(row.get("chances", 0)).all():
            raise _Unfit(place, "its chances are not all numbers")
    if twice := repeated(row["id"] for row in rows):
        raise _Unfit(repr(twice[0]), "another row has the same id")


def _names_beside(path: Path) -> Iterator[Path]:
    yield path.with_suffix(".jsonl")
    yield from (path.with_name(f"{path.stem}-{number}.jsonl") for number in count(2))


def _for_parquet(row: _Row) -> _Row:
    """Its lists hold one type, and a step has a name and two numbers."""
    if "trajectory" not in row:
        return row
    names = "viewpoint", "heading", "elevation"
    return {**row, "trajectory": [dict(zip(names, step, strict=True)) for step in row["trajectory"]]}


def _has(key: str) -> Callable[[_Row], bool]:
    return lambda row: row.get(key) is not None


def _answer(row: _Row) -> str | None:
    """Chosen from a list, or generated."""
    return row.get("answer", row.get("output"))


def _is_answered(row: _Row) -> bool:
    return _answer(row) is not None


def _is_verdict(row: _Row) -> bool:
    return str(row.get("label")).lower() in ("true", "false")


def _json_list(record: Callable[[_Row], _Row]) -> Callable[[_Rows], str]:
    # In ASCII, since the evaluators open files in the locale's encoding.
    return lambda rows: json.dumps([record(row) for row in rows]) + "\n"


def _verdicts(spell: Callable[[str], str]) -> Callable[[_Rows], str]:
    return lambda rows: "".join(f"{row['id']},{spell(str(row['label']))}\n" for row in rows)


def _round(row: _Row) -> _Row:
    image, number = map(int, row["id"].split("-"))
    return {"image_id": image, "round_id": number, "ranks": ranks_of(row["chances"]).tolist()}


def _vcr(rows: _Rows) -> str:
    chances = {row["id"]: row["chances"] for row in rows}
    lines = [["annot_id", *vcr.COLUMNS]]
    for question in dict.fromkeys(id.partition("/")[0] for id in chances):
        lines.append(cells := [question])
        for id in (f"{question}/{part}" for part in _VCR_ROWS):
            if id not in chances:
                raise _Unfit(repr(id), "it is missing, and a question needs all five, as val and test have")
            if len(chances[id]) != 4:
                raise _Unfit(repr(id), f"it has {len(chances[id])} choices, not 4")
            cells += [repr(float(chance)) for chance in chances[id]]
    return "".join(",".join(cells) + "\n" for cells in lines)


def _captions(rows: _Rows) -> str:
    """One for each photo, though it has a row for each of its references."""
    first: dict[str, _Row] = {}
    for row in rows:
        if first.setdefault(_photo(row), row)["output"] != row["output"]:
            raise _Unfit(repr(row["id"]), "another row of its photo has another caption")
    return _json_list(_caption)(list(first.values()))


def _photo(row: _Row) -> str:
    return row["id"].rpartition("#")[0]


def _caption(row: _Row) -> _Row:
    photo = _photo(row)  # Flickr8k's are not numbers.
    return {"image_id": int(photo) if re.fullmatch(_INTEGER, photo) else photo, "caption": row["output"]}


_CAPTIONS = _Format(".json", r".+#\d+", _has("output"), _captions, has_other_tasks=True)
_VQA = _Format(
    ".json",
    _INTEGER,
    _is_answered,
    _json_list(lambda row: {"question_id": int(row["id"]), "answer": _answer(row)}),
)
_FORMATS = {
    "coco": _CAPTIONS,
    "gqa": _Format(
        ".json",
        ".+",
        _is_answered,
        _json_list(lambda row: {"questionId": row["id"], "prediction": _answer(row)}),
    ),
    "karpathy": _CAPTIONS,
    "nlvr": _Format(".csv", r"\w+(-\d+){3}\.png", _is_verdict, _verdicts(str.lower)),
    "nlvr2": _Format(".csv", r"\w+(-\d+){3}", _is_verdict, _verdicts(str.capitalize)),
    "nocaps": _CAPTIONS,
    "okvqa": _VQA,
    "r2r": _Format(
        ".json",
        r"\w+_\d+",
        _has("trajectory"),
        _json_list(lambda row: {"instr_id": row["id"], "trajectory": row["trajectory"]}),
    ),
    "vcr": _Format(".csv", rf"\w[\w-]*/({'|'.join(_VCR_ROWS)})", _has("chances"), _vcr),
    "visdial": _Format(".json", f"{_INTEGER}-{_INTEGER}", _has("chances"), _json_list(_round)),
    "vqa": _VQA,
}
