"""Rows out to a file, in the format that its name asks for."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chiasm.errors import DataError
from chiasm.files import replacing

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def check_output(path: Path, *inputs: object) -> None:
    """Refuse a bad name before any work is done."""
    if path.suffix.lower() not in _SUFFIXES:
        raise DataError(f"Cannot write {path}: the name must end in one of {', '.join(_SUFFIXES)}.")
    if any(isinstance(given, str | Path) and Path(given).resolve() == path.resolve() for given in inputs):
        raise DataError(f"Writing {path} would replace the input. Choose another name.")


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    suffix = path.suffix.lower()
    names = list(dict.fromkeys(name for row in rows for name in row))
    with replacing(path) as partial:
        if suffix == ".parquet":
            import pyarrow.parquet

            table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
            pyarrow.parquet.write_table(table, partial)
        elif suffix == ".json":
            partial.write_text(_json(rows), encoding="utf-8")
        elif suffix == ".jsonl":
            with partial.open("w", encoding="utf-8") as file:
                file.writelines(_json(row) + "\n" for row in rows)
        else:
            # Excel reads Chinese correctly only after a byte-order mark.
            with partial.open("w", encoding="utf-8-sig", newline="") as file:
                writer = csv.writer(file, dialect="excel" if suffix == ".csv" else "excel-tab")
                writer.writerow(names)
                writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=np.ndarray.tolist)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | np.ndarray):
        return _json(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return "'" + value  # A spreadsheet would run it.
    return value
