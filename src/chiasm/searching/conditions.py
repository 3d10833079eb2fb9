"""A filter as users write it, read into conditions. No part of it is ever taken for SQL."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from chiasm.data.tables import column_key
from chiasm.errors import SettingsError, suggest
from chiasm.searching.fields import Column, comparable

# "price<20", {"price": {"<": 20}}, or a list of such, all of which must hold.
Where = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]] | None

MOST_CONDITIONS, MOST_VALUES, MOST_CHARACTERS = 100, 10_000, 200_000

ORDERINGS = ("<", "<=", ">", ">=")
_OPERATORS = {
    **dict.fromkeys(["=", "==", "in"], "="),
    **dict.fromkeys(["!=", "<>", "not in"], "!="),
    **dict.fromkeys(["~", "contains"], "~"),
    **{sign: sign for sign in ORDERINGS},
}
_QUOTED = r"""'(?:[^']|'')*+'|"(?:[^"]|"")*+"|`[^`]*+`"""
_OPERATOR = r"<=|>=|!=|<>|==|[=<>~]|(?<=\s)(?:not\s)?in(?=\s*[(\[])|(?<=\s)contains(?=\s)"
_HEAD = rf"""\s*+(?P<name>{_QUOTED}|[^=<>!~]{{1,200}}?)\s*+(?P<operator>{_OPERATOR})\s*+"""
# In `brand=Dolce and Gabbana` no condition follows the "and", so it belongs to the value.
_JOINT = r"(?<=\s)(?P<joint>and|or|&&)(?=\s)"
_NO_JOINT = rf"""\s++(?:{_QUOTED}|(?:(?!\s(?:and|or)\s)[^=<>!~]){{1,200}}?)\s*+(?:{_OPERATOR})"""
_END = rf"\s*+(?:$|{_JOINT}(?={_NO_JOINT}))"
_FLAGS = re.IGNORECASE | re.DOTALL
_START = re.compile(_HEAD, _FLAGS)
_ONE = re.compile(rf"""(?P<value>{_QUOTED}|(?!['"`]).*?(?<!\s)|){_END}""", _FLAGS)
_SEVERAL = re.compile(rf"[(\[](?P<value>(?:{_QUOTED}|[^)\]])*+)[)\]]{_END}", _FLAGS)
_ITEM = re.compile(rf"\s*+({_QUOTED}|[^,]+)")


@dataclass(frozen=True)
class Condition:
    column: Column
    operator: str  # "=" and "!=" take any number of values
    values: tuple[str, ...]


# Each member must hold: one of its alternatives, in all of that one's conditions.
Filter = tuple[tuple[tuple[Condition, ...], ...], ...]


def read_filter(where: Where, columns: list[Column]) -> Filter:
    parts = [] if where is None else list(where) if isinstance(where, list | tuple) else [where]
    read: list[tuple[tuple[Condition, ...], ...]] = []
    for part in parts:
        if isinstance(part, Mapping):
            read += [((each,),) for each in _of_mapping(part, columns)]
        elif not isinstance(part, str):
            raise SettingsError(f"A filter is a text or a mapping, not {type(part).__name__}.")
        elif part.strip():
            read.append(_of_text(part, columns))
    conditions = [each for alternatives in read for conditions in alternatives for each in conditions]
    _refuse_past(len(conditions), MOST_CONDITIONS, "conditions")
    _refuse_past(sum(len(each.values) for each in conditions), MOST_VALUES, "values")
    return tuple(read)


def _of_mapping(where: Mapping[str, Any], columns: list[Column]) -> list[Condition]:
    return [
        _condition(str(name), str(operator), value, columns)
        for name, wanted in where.items()
        for operator, value in (wanted.items() if isinstance(wanted, Mapping) else [("=", wanted)])
    ]


def _of_text(text: str, columns: list[Column]) -> tuple[tuple[Condition, ...], ...]:
    """AND binds closer than OR."""
    _refuse_past(len(text), MOST_CHARACTERS, "characters")
    alternatives: list[list[Condition]] = [[]]
    place = 0
    while place < len(text):
        start = _START.match(text, place)
        several = start and start["operator"].lower().endswith("in")
        if not start or not (rest := (_SEVERAL if several else _ONE).match(text, start.end())):
            raise SettingsError(
                f"Cannot read the filter {text[:200]!r}. Write conditions such as colour=red, price<20, "
                "title~shirt or size IN (S, M), joined by AND or OR."
            )
        value = list(map(_unquoted, _ITEM.findall(rest["value"]))) if several else _unquoted(rest["value"])
        alternatives[-1].append(_condition(_unquoted(start["name"]), start["operator"], value, columns))
        if (rest["joint"] or "").lower() == "or":
            alternatives.append([])
        place = rest.end()
    return tuple(map(tuple, alternatives))


def _condition(name: str, written: str, value: Any, columns: list[Column]) -> Condition:
    known = {column_key(column.name): column for column in columns}
    if (column := known.get(column_key(name))) is None:
        hint = suggest(name, [each.name for each in columns]) if columns else "It has none to filter by."
        raise SettingsError(f"This index has no column {name!r}. {hint}")
    if (operator := _OPERATORS.get(" ".join(written.lower().split()))) is None:
        raise SettingsError(f"A filter has no operator {written!r}. {suggest(written, _OPERATORS)}")
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    if several and operator not in ("=", "!="):
        raise SettingsError(f"In a filter, {name} {written} takes one value.")
    return Condition(column, operator, tuple(map(comparable, value if several else [value])))


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].replace(2 * text[0], text[0]) if re.fullmatch(_QUOTED, text) else text


def _refuse_past(count: int, most: int, what: str) -> None:
    if count > most:
        raise SettingsError(f"The filter has {count:,} {what}; the limit is {most:,}.")
