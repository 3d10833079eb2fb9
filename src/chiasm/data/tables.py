"""Any supported source as numbered records. What the columns mean is decided in `rows`."""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from chiasm.console import log
from chiasm.data import media, photos
from chiasm.errors import DataError, SettingsError, first_line

Data = Any  # A path, a pandas or Arrow-compatible data frame, or a list of dicts.

_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]
_DELIMITERS = ",\t;|"
_MOST_TITLE_LINES = 20
_SPREADSHEETS = (".xlsx", ".xls", ".ods")
_ROLE_OF_SUFFIX = {
    **dict.fromkeys(media.AUDIO_SUFFIXES, "audio"),
    **dict.fromkeys(media.VIDEO_SUFFIXES, "video"),
    **dict.fromkeys(photos.SUFFIXES, "image"),
}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
}


@dataclass(frozen=True, slots=True)
class Record:
    place: str  # "line 7": how a message points at it
    cells: Mapping[str, Any]  # keyed by `column_key`
    fault: str | None = None


@dataclass(frozen=True)
class Table:
    name: str
    folder: Path  # what relative paths start from
    columns: dict[str, str]  # `column_key` -> the name as written
    records: list[Record]


def column_key(name: object) -> str:
    return str(name).strip().casefold()


def read_table(data: Data, expected: Collection[str], encoding: str | None = None) -> Table:
    """`expected` holds column keys; the first line that names one is the header, past any title."""
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        try:
            table = _read_path(path, expected, encoding)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    else:
        table = _from_mappings("the data", Path(), _numbered("row", _frame_rows(data)))
    if not table.records:
        raise DataError(f"{table.name} is empty: it has no rows.")
    return table


def read_text(path: Path, encoding: str | None = None) -> str:
    content = path.read_bytes()
    try:
        if encoding:
            return content.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise SettingsError(f"--encoding {encoding} is not an encoding that Python knows.") from None
    except UnicodeError as error:
        raise DataError(f"{path} is not in {encoding}: {error}.") from None
    # No text is too "messy" to accept: captions hold emoji, mixed scripts and stray symbols.
    readings = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    # Other encodings hardly ever make valid UTF-8 by chance, however odd the text may look.
    reading = min(readings, key=lambda each: "utf_8" not in each.could_be_from_charset, default=None)
    if reading is None:
        raise DataError(f"Cannot tell the encoding of {path}. Save it as UTF-8, or name it with --encoding.")
    if "utf_8" not in reading.could_be_from_charset:
        _announce_encoding(path.parent, reading.encoding)
    return str(reading)


@cache  # Once for a whole folder of caption files.
def _announce_encoding(folder: Path, encoding: str) -> None:
    log.warning(f"Reading text in {folder.resolve()} as {encoding}. If that is wrong, pass --encoding.")


def _read_path(path: Path, expected: Collection[str], encoding: str | None) -> Table:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _from_mappings(str(path), path, _folder_rows(path, encoding))
    if not path.exists():
        raise DataError(f"There is no file or folder at {path}.")
    if path.stat().st_size == 0:
        raise DataError(f"{path} is empty: it has no rows.")
    if suffix in (".csv", ".tsv", ".txt"):
        return _read_delimited(path, read_text(path, encoding), expected)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _from_mappings(str(path), path.parent, _json_rows(read_text(path, encoding)))
    if suffix == ".parquet":
        return _from_mappings(str(path), path.parent, _numbered("row", _parquet_rows(path)))
    if suffix in _SPREADSHEETS:
        rows = _spreadsheet_rows(path)
        header = _header_index(([str(cell) for cell in row] for row in rows), expected)
        return _from_grid(path, islice(_numbered("row", rows), header, None))
    raise DataError(
        f"Cannot read {path}: data is a .csv, .tsv, .jsonl, .parquet or .xlsx file, or a folder of photos."
    )


def _numbered(unit: str, rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{unit} {number}", row) for number, row in enumerate(rows, 1))


def _header_index(rows: Iterable[list[str]], expected: Collection[str]) -> int:
    for index, row in enumerate(islice(rows, _MOST_TITLE_LINES)):
        if any(column_key(cell) in expected for cell in row):
            return index
    return 0


def _read_delimited(path: Path, text: str, expected: Collection[str]) -> Table:
    lines = list(io.StringIO(text, newline=""))
    header = _header_index((re.split(f'["{_DELIMITERS}]', line) for line in lines), expected)
    delimiter = max(_DELIMITERS, key="".join(lines[header : header + 1]).count)

    def parse(quoting: Any) -> Table:
        reader = csv.reader(
            lines[header:], delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
        )
        rows, line = [], header + 1
        try:
            for row in reader:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                    raise csv.Error  # Two stray quotes have swallowed the rows between them.
                rows.append((f"line {line}", row))
                line = header + reader.line_num + 1
        except csv.Error as error:
            # Tab-separated files are often written with no quoting, so that a quote is just a character.
            if delimiter == "\t" and quoting != csv.QUOTE_NONE:
                return parse(csv.QUOTE_NONE)
            raise DataError(f"{path}, line {line}: {error}. Is a quote left open or not doubled?") from None
        return _from_grid(path, rows)

    return parse(csv.QUOTE_MINIMAL)


def _from_grid(path: Path, rows: Iterable[tuple[str, list[Any]]]) -> Table:
    filled = ((place, row) for place, row in rows if any(str(cell).strip() for cell in row))
    _, header = next(filled, ("", []))
    keys = [column_key(name) for name in header]
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise DataError(f"{path} has two columns named {twice[0]!r}.")
    records = []
    for place, row in filled:
        if row == header:  # Files joined end to end repeat it.
            continue
        fault = None
        if any(str(cell).strip() for cell in row[len(keys) :]):
            fault = f"it has {len(row)} cells but the header has {len(keys)}; is a separator left unquoted?"
        records.append(Record(place, dict(zip(keys, row, strict=False)), fault))
    columns = {key: str(name).strip() for key, name in zip(keys, header, strict=True) if key}
    return Table(str(path), path.parent, columns, records)


def _from_mappings(name: str, folder: Path, rows: Iterable[tuple[str, Any]]) -> Table:
    keys: dict[Any, str] = {}
    records = []
    for place, row in rows:
        if isinstance(row, Mapping):
            keys |= {written: column_key(written) for written in row if written not in keys}
            records.append(Record(place, {keys[written]: cell for written, cell in row.items()}))
        else:
            fault = str(row) if isinstance(row, DataError) else "it is not an object with named columns"
            records.append(Record(place, {}, fault))
    if records and not keys:
        raise DataError(f"{name}, {records[0].place}: {records[0].fault or 'it has no columns'}.")
    return Table(name, folder, {key: str(written) for written, key in keys.items()}, records)


def _json_rows(text: str) -> Iterator[tuple[str, Any]]:
    def parse(source: str) -> Any:
        try:
            return json.loads(source, strict=False)
        except (ValueError, RecursionError) as error:
            return DataError(f"it is not valid JSON ({first_line(error)})")

    if text.lstrip().startswith("["):
        whole = parse(text)
        return _numbered("item", whole if isinstance(whole, list) else [whole])
    lines = _numbered("line", io.StringIO(text, newline=None))
    return ((place, parse(line)) for place, line in lines if line.strip())


def _parquet_rows(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise DataError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _spreadsheet_rows(path: Path) -> list[list[Any]]:
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise DataError(f"Reading {path} needs the python-calamine package (Chiasm's `all` extra).") from None
    try:
        sheet = CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False)
        return sheet.to_python(skip_empty_area=False)
    except CalamineError as error:
        raise DataError(f"Cannot read {path} as a spreadsheet: {first_line(error)}") from None


def _frame_rows(frame: Data) -> Iterable[Any]:
    if hasattr(frame, "iloc"):  # pandas, whose cells may hold images that Arrow cannot
        return frame.astype(object).where(frame.notna(), None).to_dict("records")
    if hasattr(frame, "__arrow_c_stream__"):
        import pyarrow

        return pyarrow.table(frame).to_pylist()
    if isinstance(frame, Iterable) and not isinstance(frame, Mapping | bytes):
        return frame
    raise DataError(f"Data is a path, a data frame or a list of dicts, not {type(frame).__name__}.")


def _folder_rows(folder: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """[SPLIT/][LABEL/]photo.jpg, with one caption on each line of photo.txt. Failing photos, clips."""
    files = list(files_under(folder))
    roles = {path: role for path in files if (role := _ROLE_OF_SUFFIX.get(path.suffix.lower()))}
    found = [path for path, role in roles.items() if role == "image"] or list(roles)
    if len(roles) > 2 * len(found):
        log.warning(
            f"{folder} has photos, so its {len(roles) - len(found):,} videos and sounds are not read."
        )
    # Beside "bus" and "car", "train" is a label.
    by_split = all(path.parts[0].lower() in SPLIT_NAMES for path in found if path.parent.parts)
    for path in found:
        place, parts = path.as_posix(), list(path.parent.parts)
        row: dict[str, Any] = {"id": place, roles[path]: place}
        if parts and by_split:
            row["split"] = parts.pop(0)
        if parts:
            row["label"] = "/".join(parts)
        sidecar = folder / path.with_suffix(".txt")
        lines = read_text(sidecar, encoding).splitlines() if sidecar.is_file() else []
        captions = [line for line in lines if line.strip()]
        if not captions:
            yield place, row
        for number, caption in enumerate(captions):
            yield place, row | {"text": caption, "id": f"{place}#{number}" if captions[1:] else place}


def files_under(folder: Path) -> Iterator[Path]:
    """Relative paths, in order. Links are followed, unless they lead back up."""
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        subfolders[:] = sorted(
            name
            for name in subfolders
            if not name.startswith((".", "__MACOSX")) and not here.is_relative_to((here / name).resolve())
        )
        for name in sorted(names):
            if not name.startswith("."):
                yield Path(parent, name).relative_to(folder)
