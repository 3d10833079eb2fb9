"""Which of a table's columns fills each role: by its name, or as `--column` says."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Any

import numpy as np

from chiasm.config import CLIP_ROLES, MODALITIES
from chiasm.data.tables import Table, column_key
from chiasm.errors import DataError, SettingsError, listing, suggest

QUESTION_ROLES = (
    "context",
    "entities",
    "choices",
    "boxes",
    "mentions",
    "span",
    "triple",
    "graph",
    "views",
    "heading",
    "require",
)
TRUTH_ROLES = ("label", "answers", "relevance", "target_boxes", "relations", "target")
_ALWAYS_READ = ("id", "split", "subset", "benchmark")
ROLES = (*_ALWAYS_READ, *MODALITIES, "tags", *QUESTION_ROLES, "path", *TRUTH_ROLES, "set")
INPUT_ROLES = ("image", "text", "table")  # Those that every model reads.

_FIELD = re.compile(r"\{([^{}]+)\}")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# How pandas and spreadsheets' exporters write a list into one cell. NumPy leaves out the commas.
_WRITTEN_LIST = re.compile(rf"\[\s*(?:{_QUOTED}(?:\s*,)?\s*)*\]")
_WRITTEN_INTEGERS = re.compile(r"\[\s*\d+(?:\s*,\s*\d+)*\s*\]")
_TICKS = {
    **dict.fromkeys(["1", "1.0", "true", "yes", "y", "x", "✓", "√", "是"], True),
    **dict.fromkeys(["0", "0.0", "false", "no", "n", "否", ""], False),
}
_LEAST_TICKS_SHARE = 0.7
_M5_PAIR, _M5_VALUE = "#;#", "#:#"  # M5Product's separators
_TAKES_SEVERAL = ("image", "table", "tags", "label", "answers", "choices", "context", "target")


class MissingColumn(DataError):
    """A table lacks a column that was asked for."""


@dataclass(frozen=True)
class Needs:
    """The roles that a job reads. A row must fill all of `required`, and at least one input."""

    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    every_column: bool = False  # An optional role's cells may be empty, but its column may not be absent.
    welcome: tuple[str, ...] = ()  # Read if there is such a column, whatever `every_column` says.
    sizes: bool = False  # of the photos, even in rows with no boxes
    goal: bool = False  # A path must go somewhere.
    facts: bool = False  # Those of `--facts` join the context.


@dataclass(frozen=True)
class Source:
    """One column, several (`brand,colour`), or a template (`images/{id}.jpg`)."""

    role: str
    written: str
    keys: tuple[str, ...]
    is_template: bool = False
    is_ticks: bool = False  # Each column is a label, and its cells say whether it applies.
    video: "Source | None" = None  # For the audio: the files whose sound track stands in for an empty cell.

    def read(self, cells: Mapping[str, Any]) -> Any:
        if self.is_template:
            values = {key: as_text(cells.get(key)) for key in self.keys}
            # Half a path names no photo, while half a sentence is still a sentence.
            filled = all(values.values()) if self.role in ("image", *CLIP_ROLES) else any(values.values())
            return _FIELD.sub(lambda field: values[column_key(field[1])], self.written) if filled else None
        if self.role == "table" and self.keys != ("table",):
            return {key: cells.get(key) for key in self.keys}
        if self.is_ticks:
            marks = {name: as_text(cells.get(column_key(name))) for name in self.written.split(",")}
            for name, mark in marks.items():
                if mark.casefold() not in _TICKS:
                    raise DataError(f"its {name} is {mark!r}, where other rows say yes or no")
            return [name for name, mark in marks.items() if _TICKS[mark.casefold()]]
        if self.role == "choices" and self.keys[1:]:  # A row may have fewer than there are columns.
            return list(dropwhile(lambda cell: not as_text(cell), map(cells.get, self.keys[::-1])))[::-1]
        return [cells.get(key) for key in self.keys] if self.keys[1:] else cells.get(self.keys[0])


def as_text(cell: Any) -> str:
    """A cell as the user typed it: a data frame's 7.0 is the CSV's 7, and an empty cell is ""."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).strip()


def as_list(cell: Any, separator: str | None) -> list[Any] | None:
    """The items of a cell that holds a list, in any of the ways that tables do; else None."""
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1):
        return [item for each in cell for item in _items_or_itself(each, separator)]
    if not isinstance(cell, str):
        return None
    if _WRITTEN_INTEGERS.fullmatch(text := cell.strip()):
        return re.findall(r"\d+", text)
    if _WRITTEN_LIST.fullmatch(text):
        with suppress(ValueError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
    return text.split(separator) if separator and text else None


def as_fields(cell: Any) -> list[tuple[Any, Any]] | None:
    """The names and values of a cell that holds a table, in any of the ways that tables do; else None."""
    if isinstance(cell, str) and _M5_VALUE in cell:
        pairs = (pair.rpartition(_M5_VALUE) for pair in cell.split(_M5_PAIR))
        return [(name, value) for name, _, value in pairs]
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        cell = as_structure(cell)
    if isinstance(cell, list | np.ndarray):
        cell = [
            (p["key"], p["value"]) if isinstance(p, Mapping) and p.keys() == {"key", "value"} else p
            for p in cell
        ]
    if isinstance(cell, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in cell):
        return list(cell)  # A Parquet map.
    return list(cell.items()) if isinstance(cell, Mapping) else None


def as_structure(cell: Any) -> Any:
    """Nested lists and mappings, whether the cell holds them or spells them out; else the cell."""
    if isinstance(cell, np.ndarray | list | tuple):
        return [item if isinstance(item, str) else as_structure(item) for item in cell]
    if isinstance(cell, Mapping):
        return {name: item if isinstance(item, str) else as_structure(item) for name, item in cell.items()}
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{", "(")):
        for parse in json.loads, ast.literal_eval:  # The second is how pandas writes it.
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return as_structure(parse(cell.strip()))
    return cell.item() if isinstance(cell, np.generic) else cell


def _items_or_itself(cell: Any, separator: str | None) -> list[Any]:
    items = as_list(cell, separator) if isinstance(cell, str) else None
    return [cell] if items is None else items


def expected_keys(*mappings: Mapping[str, str]) -> set[str]:
    """Every column name that could mark a header line."""
    sources = [source for mapping in mappings for source in mapping.values()]
    names = [name for source in sources for name in (source, *source.split(","), *_FIELD.findall(source))]
    return {*ROLES, *map(column_key, names)}


def describe_sources(sources: Mapping[str, str]) -> str:
    return ", ".join(role if role == name else f"{role}={name}" for role, name in sources.items())


def check_roles(mapping: Mapping[str, str]) -> None:
    for role in mapping:
        if role not in ROLES:
            raise SettingsError(f"--column {role}=... names no role. {suggest(role, ROLES)}")


def find_sources(
    table: Table, needs: Needs, given: Mapping[str, str], remembered: Mapping[str, str]
) -> dict[str, Source]:
    """`given` must fit the table. `remembered`, a run's own mapping, is used where it does."""
    if "target" in needs.required:
        given = {**given, **_instead_of_target(table, needs, {**remembered, **given})}
    # A column that is named as the answer is not also an input, whatever it is called.
    answers = {column_key(name) for role, name in {**remembered, **given}.items() if role in TRUTH_ROLES}

    def find(role: str) -> Source | None:
        if given.get(role, remembered.get(role)) == "":  # `--column text=` switches a role off.
            return None
        if role in answers and role not in (*given, *remembered, *TRUTH_ROLES, *_ALWAYS_READ):
            return None
        video = find("video") if role == "audio" else None
        for written in [given[role]] if role in given else [remembered.get(role, role), role]:
            source = _parse(role, written, table)
            if not (absent := [key for key in source.keys if key not in table.columns]):
                return replace(source, video=video)
            if role in given:
                raise missing_column(table, absent[0], f"--column {role}={written}")
        return video and replace(video, role=role, video=video)

    wanted = (*_ALWAYS_READ, *needs.required, *needs.optional, *needs.welcome)
    sources = {role: source for role in wanted if (source := find(role))}
    expected = [role for role in needs.optional if needs.every_column and role not in given]
    absent = [role for role in (*needs.required, *expected) if role not in sources]
    if not absent and not any(role in sources for role in MODALITIES):
        absent = [role for role in needs.optional if role in MODALITIES]
    if absent:
        unread = [
            role for role in CLIP_ROLES if role not in wanted and (role in given or role in table.columns)
        ]
        raise MissingColumn(
            f"{table.name} has no {absent[0]!r} column. Its columns are: {listing(table.columns.values())}. "
            f"Name the one to use with --column {absent[0]}=NAME."
            + (f" Only a scale model reads its {unread[0]}: see --model." if unread else "")
        )
    return sources


def _instead_of_target(table: Table, needs: Needs, named: Mapping[str, str]) -> dict[str, str]:
    """A table of questions has its targets in `answers`, and one of captions in `text`."""

    def has(role: str) -> bool:
        written = named.get(role, role)
        return bool(written) and all(key in table.columns for key in _parse(role, written, table).keys)

    if "target" in named or has("target"):
        return {}
    if has("answers"):
        return {"target": named.get("answers", "answers")}
    is_prompt = "text" in needs.required or (needs.every_column and "text" in needs.optional)
    return {"target": named.get("text", "text"), "text": ""} if has("text") and not is_prompt else {}


def missing_column(table: Table, key: str, asker: str) -> DataError:
    hint = suggest(key, table.columns.values())
    return MissingColumn(f"{table.name} has no {key!r} column, which {asker} asks for. {hint}")


def _parse(role: str, written: str, table: Table) -> Source:
    if column_key(written) not in table.columns:
        if fields := _FIELD.findall(written):
            return Source(role, written, tuple(map(column_key, fields)), is_template=True)
        if role in _TAKES_SEVERAL:
            keys = tuple(map(column_key, written.split(",")))
            return Source(role, written, keys, is_ticks=role == "label" and _are_ticks(table, keys))
    return Source(role, written, (column_key(written),))


def _are_ticks(table: Table, keys: tuple[str, ...]) -> bool:
    cells = (as_text(record.cells.get(key)).casefold() for record in table.records for key in keys)
    marks = [cell in _TICKS for cell in cells if cell]
    return sum(marks) > _LEAST_TICKS_SHARE * len(marks)
