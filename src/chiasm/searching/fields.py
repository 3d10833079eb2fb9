"""A row's own cells: as results show them, and as filters compare them."""

import json
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from chiasm.console import log
from chiasm.data.columns import as_fields, as_list, as_text
from chiasm.data.examples import writable
from chiasm.data.tables import Table, column_key

MOST_COLUMNS = 256  # to filter by: the ones that most rows fill

# A number with a leading zero, or with more digits than a float holds, is an id.
_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d{0,14})(?:\.\d+)?|\.\d+)(?:[eE][-+]\d\d?)?", re.ASCII)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})", re.ASCII)  # 1,200 may be 1.2.
_DECIMAL_COMMA, _POINTED_THOUSANDS = re.compile(r"\d+,\d\d?"), re.compile(r"[1-9]\d{0,2}\.\d{3}")
_DATE = re.compile(r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[t ](.+))?", re.ASCII)
_UNTYPED_TABLES = (".csv", ".tsv", ".txt")
_OURS = ("id", "image", "score")


@dataclass(frozen=True)
class Column:
    """One that can be filtered by. It is stored as text, and as numbers too if any cell is one."""

    name: str
    has_lists: bool
    has_numbers: bool

    # The stored names spell out all of the above, in characters that need no quoting.
    @property
    def text(self) -> str:
        return f"{'list' if self.has_lists else 'text'}_{self.name.encode().hex()}"

    @property
    def number(self) -> str:
        return f"number_{self.name.encode().hex()}"

    @classmethod
    def among(cls, stored: list[str]) -> list["Column"]:
        return [
            cls(bytes.fromhex(code).decode(), kind == "list", f"number_{code}" in stored)
            for kind, _, code in (name.partition("_") for name in stored)
            if kind in ("text", "list")
        ]

    def spell(self, values: tuple[str, ...]) -> str:
        """No `comparable` value holds a line break."""
        return "\n".join(["", *values, ""]) if self.has_lists else "".join(values)


def comparable(value: Any) -> str:
    """Equal for what people take for equal: Red and red, or 19.90 and 19.9; but not 007 and 7."""
    return _comparable(value if isinstance(value, str) else as_text(plain(value)))


@lru_cache(maxsize=1 << 16)
def _comparable(written: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", writable(written)).casefold().split())
    return as_text(float(text)) if _NUMBER.fullmatch(text) else text


def magnitude(text: str) -> float | None:
    """Of a number or price; or of a date, in years: `taken >= 2024` then means what it says."""
    if _NUMBER.fullmatch(amount := text.strip("$€£¥ ")) or _GROUPED.fullmatch(amount):
        return float(amount.replace(",", ""))
    if found := _DATE.fullmatch(text):
        with suppress(ValueError):
            day = date(*map(int, found.groups()[:3]))
            moment = datetime.combine(day, time.fromisoformat((found[4] or "00").upper()))
            passed = moment - datetime(day.year, 1, 1, tzinfo=moment.tzinfo and UTC)
            return day.year + passed / timedelta(days=366)
    return None


def plain(cell: Any) -> Any:
    """As JSON can hold it. A file's content is None."""
    if isinstance(cell, str):
        return writable(cell)
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.ndim < 2):
        cell = cell.tolist()
    if cell is None or isinstance(cell, bytes | np.ndarray | Image.Image):
        return None
    if isinstance(cell, float | Decimal):
        return float(cell) if math.isfinite(cell) else None
    if isinstance(cell, Mapping):
        return {writable(str(name)): plain(item) for name, item in cell.items()}
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    if isinstance(cell, date):
        return cell.isoformat()
    return (
        cell
        if isinstance(cell, int)
        else writable(str(os.fspath(cell) if isinstance(cell, os.PathLike) else cell))
    )


def shown_name(name: str, taken: Mapping[str, Any]) -> str:
    """A column that is called as one of a result's own keys gives way."""
    if name not in _OURS:
        return name
    while name in _OURS or name in taken:
        name = f"row_{name}"
    return name


class Fields:
    """Of all a table's records, column by column."""

    def __init__(self, table: Table, separator: str | None) -> None:
        is_untyped = table.name.lower().endswith(_UNTYPED_TABLES)
        self.shown: dict[str, list[Any]] = {}
        self.values: list[dict[str, tuple[str, ...]]] = [{} for _ in table.records]
        names = {key: writable(name) for key, name in table.columns.items()}
        inner_names: dict[str, str] = {}
        if is_untyped:
            _warn_of_thousands(table)
        for key, name in names.items():
            cells = [plain(record.cells.get(key)) for record in table.records]
            self.shown[name] = _typed(cells) if is_untyped else cells
            for values, cell in zip(self.values, cells, strict=True):
                # A catalogue may keep each product's attributes in one cell.
                inner = as_fields(cell) if key == "table" or isinstance(cell, dict) else None
                for inner_name, item in inner or ():
                    if (inner_key := column_key(inner_name)) and inner_key not in names:
                        written = inner_names.setdefault(inner_key, writable(str(inner_name).strip()))
                        values[written] = _values(item, None)
                if inner is None and cell is not None:
                    values[name] = _values(cell, separator)
        counts = Counter(name for values in self.values for name in values)
        kept = {name for name, _ in counts.most_common(MOST_COLUMNS)}
        self.columns = [
            self._column(name) for name in (*names.values(), *inner_names.values()) if name in kept
        ]

    def _column(self, name: str) -> Column:
        distinct = {values.get(name, ()) for values in self.values}
        has_lists = any(each[1:] for each in distinct)
        return Column(name, has_lists, any(magnitude_of(each) is not None for each in distinct))


def magnitude_of(values: tuple[str, ...]) -> float | None:
    return magnitude(values[0]) if len(values) == 1 else None


def _values(cell: Any, separator: str | None) -> tuple[str, ...]:
    items = as_list(cell, separator)
    if items is None:
        return (text,) if (text := comparable(cell)) else ()
    whole = [cell] if separator and isinstance(cell, str) else []  # A title may hold the separator too.
    texts = (
        comparable(json.dumps(each) if isinstance(each, list | dict) else each) for each in items + whole
    )
    return tuple(dict.fromkeys(filter(None, texts)))


def _warn_of_thousands(table: Table) -> None:
    cells = {as_text(cell) for record in table.records for cell in record.cells.values()}
    pointed = min(filter(_POINTED_THOUSANDS.fullmatch, cells), default=None)
    if pointed and (comma := min(filter(_DECIMAL_COMMA.fullmatch, cells), default=None)):
        log.warning(
            f"{table.name} has {comma} and {pointed}. A point is read as the decimal mark, so the second is "
            f"{float(pointed):g}. Write numbers as in 1200.5."
        )


def _typed(cells: list[str | None]) -> list[Any]:
    """A CSV's column as numbers, if all of its filled cells are."""
    texts = [as_text(cell) for cell in cells]
    if not all(_NUMBER.fullmatch(text) for text in texts if text):
        return [text or None for text in texts]
    kind = int if all(text.lstrip("-").isdigit() for text in texts if text) else float
    return [kind(text) if text else None for text in texts]
