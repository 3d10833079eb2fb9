"""Annotation files to checked records. Whatever is wrong is told with its file, record and cause."""

import csv
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json

from chiasm.errors import DataError, first_line

T = TypeVar("T")
Row = dict[str, Any]  # Its files are `Path`s, and a cell of None is left out.

_BYTE_ORDER_MARK = "\ufeff".encode()


class Record(BaseModel):
    """The fields that an importer reads. A file's other fields never get further."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


@contextmanager
def blaming(file: object, record: str = "") -> Iterator[None]:
    """Tell a failure in the block as a fault of this file and record."""
    place = f"{file}, {record}" if record else str(file)
    try:
        yield
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        cause = fault["msg"].partition(" or instance of ")[0].removeprefix("Value error, ")
        if fault["type"] == "missing":
            cause = "it is missing"
        place += f", {field.removeprefix('.')}" if field else ""
        raise DataError(f"{place}: {cause[0].lower()}{cause[1:]}.") from None
    except OSError as error:
        raise DataError(f"Cannot read {place}: {error.strerror or first_line(error)}.") from None
    except (ValueError, SyntaxError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{place}: {first_line(error).rstrip('.')}.") from None


def checked(value: Any, layout: type[T]) -> T:
    return _adapter(layout).validate_python(value)  # type: ignore[arg-type]


@cache
def _adapter(layout: Any) -> TypeAdapter[Any]:
    return TypeAdapter(layout)


def read_json(path: Path) -> Any:
    with blaming(path):
        return _parse(path.read_bytes())


def load(path: Path, layout: type[T], content: Any = None) -> T:
    """`content` is the file's JSON, from a caller that had to see it to choose the layout."""
    with blaming(path):
        return checked(read_json(path) if content is None else content, layout)


def load_lines(path: Path, layout: type[T]) -> Iterator[tuple[str, T]]:
    """JSON Lines, each with its place for `blaming`."""
    with blaming(path), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                with blaming(path, place := f"line {number}"):
                    record = checked(_parse(line), layout)
                yield place, record


def load_csv(path: Path, layout: type[T]) -> Iterator[tuple[str, T]]:
    """An empty cell counts as a missing field."""
    with blaming(path), path.open(encoding="utf-8-sig", newline="") as lines:
        for cells in (reader := csv.DictReader(lines)):
            with blaming(path, place := f"line {reader.line_num}"):
                if None in cells:
                    raise ValueError("it has more cells than the header")
                record = checked({name: cell for name, cell in cells.items() if cell}, layout)
            yield place, record


def _parse(content: bytes) -> Any:
    try:
        return from_json(content.removeprefix(_BYTE_ORDER_MARK))
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def read_words(path: Path) -> list[str]:
    with blaming(path):
        return path.read_text(encoding="utf-8-sig").split()


def pick(items: Sequence[T] | Mapping[Any, T], key: Any, what: str) -> T:
    """Follow a reference from one record to another, inside `blaming`."""
    if not (key in items if isinstance(items, Mapping) else 0 <= key < len(items)):
        raise ValueError(f"there is no {what} {key}")
    return items[key]


def tidy(text: str) -> str:
    """As the table reader will leave it, so that positions in it stay true."""
    return unicodedata.normalize("NFC", " ".join(text.split()))
