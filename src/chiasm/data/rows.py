"""Records become checked rows. A row that cannot be used is kept aside with its cause."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chiasm.config import CLIP_ROLES, MODALITIES, TableSettings
from chiasm.console import log, progress
from chiasm.data import columns, media, photos
from chiasm.data.columns import Needs, Source, as_fields, as_list, as_text
from chiasm.data.features import open_features, photo_key
from chiasm.data.media import Media
from chiasm.data.photos import Photo
from chiasm.data.tables import SPLIT_NAMES, Data, Record, Table, column_key, read_table
from chiasm.errors import DataError

MAX_TEXT_CHARACTERS = 100_000
MAX_PHOTOS_IN_ROW = 16

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_NAMED_IN_LOG = 10


@dataclass(frozen=True, slots=True)
class Picture:
    source: Photo
    digest: str = ""


@dataclass(frozen=True, slots=True)
class Clip:
    """A video or a sound."""

    role: str
    source: Media
    digest: str = ""
    is_track: bool = False  # It is the sound of the row's video, which may have none.


@dataclass(frozen=True, slots=True)
class Example:
    """What a model may see. It never holds a target."""

    pictures: tuple[Picture, ...] = ()
    text: str = ""
    table: tuple[tuple[str, str], ...] = ()
    tags: tuple[str, ...] = ()  # what its photos show, in place of the detector's
    clips: tuple[Clip, ...] = ()  # at most one of each role

    @property
    def modalities(self) -> tuple[str, ...]:
        filled = {"text": self.text, "table": self.table, "image": self.pictures}
        return (*(role for role, value in filled.items() if value), *(clip.role for clip in self.clips))

    def only(self, roles: Collection[str]) -> "Example":
        return Example(
            self.pictures if "image" in roles else (),
            self.text if "text" in roles else "",
            self.table if "table" in roles else (),
            self.tags if "image" in roles else (),
            tuple(clip for clip in self.clips if clip.role in roles),
        )

    @property
    def is_pair(self) -> bool:
        return bool(self.pictures and self.text)

    @property
    def fingerprints(self) -> list[str]:
        """What a model could recognise it by: its photos and clips, or its words if it has none."""
        files = [picture.digest for picture in self.pictures] + [clip.digest for clip in self.clips]
        return files or [hashlib.sha256(repr((self.text, self.table)).encode()).hexdigest()[:32]]


@dataclass(frozen=True, slots=True)
class Row:
    id: str  # its rank in the table, from 1, when it has no `id`
    place: str  # the file and line, for messages
    example: Example = Example()
    labels: tuple[str, ...] = ()
    split: str = ""  # train, val, test, or "" when the table does not say
    group: str = ""  # the `--group-by` value
    corpus: int = 0  # which of a training's tables it is from
    fault: str = ""  # why the row cannot be used

    def failing(self, fault: object) -> "Row":
        return replace(self, example=Example(), fault=str(fault))

    @property
    def complaint(self) -> str:
        return writable(f"{self.place}: {self.fault}")


@dataclass(frozen=True)
class Rows:
    name: str
    sources: dict[str, str]  # role -> where it was read from
    unread_columns: list[str]
    all: list[Row]


def read_rows(
    data: Data,
    needs: Needs,
    settings: TableSettings,
    remembered: Mapping[str, str] | None = None,
    group_by: str | None = None,
    narrow: Callable[[list[Row]], list[Row]] = list,
) -> Rows:
    """`narrow` may drop rows before their photos are read."""
    columns.check_roles(settings.column)
    expected = columns.expected_keys(settings.column, remembered or {})
    table = read_table(data, expected, settings.encoding)
    sources = columns.find_sources(table, needs, settings.column, remembered or {})
    if group_by and column_key(group_by) not in table.columns:
        raise columns.missing_column(table, group_by, "--group-by")
    rows = [
        _to_row(number, record, table, sources, needs, group_by, settings.separator)
        for number, record in enumerate(table.records, 1)
    ]
    read = {key for source in sources.values() for key in source.keys} | {column_key(group_by or "")}
    unread = [name for key, name in table.columns.items() if key not in read]
    return Rows(
        table.name,
        {role: source.written for role, source in sources.items()},
        unread,
        _with_digests(_with_digests(narrow(rows), "pictures", _digest_of(settings)), "clips", media.digest),
    )


def read_labels(data: Data, settings: TableSettings) -> list[tuple[str, ...]]:
    """Of every row that has any, without reading a photo. Empty if there is no such column."""
    table = read_table(data, columns.expected_keys(settings.column), settings.encoding)
    sources = columns.find_sources(table, Needs(optional=(*MODALITIES, "label")), settings.column, {})
    found = []
    for record in table.records if "label" in sources else ():
        with suppress(DataError):  # `read_rows` names it.
            if (
                not record.fault
                and (labels := _labels(sources["label"].read(record.cells), settings.separator)) is not None
            ):
                found.append(labels)
    return found


def writable(text: str) -> str:
    """Spell out what no file can hold: half an emoji, or the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def count_seen(rows: Iterable[Row], fingerprints: set[str]) -> int:
    return sum(not fingerprints.isdisjoint(row.example.fingerprints) for row in rows)


def distinct_pictures(rows: Iterable[Row]) -> list[Picture]:
    return list({picture.digest: picture for row in rows for picture in row.example.pictures}.values())


def is_stored(source: Media) -> bool:
    """Whether it holds a clip's features, not the clip."""
    return isinstance(source, Path) and source.suffix.lower() == ".npy"


def distinct_clips(rows: Iterable[Row]) -> list[Clip]:
    return list({(clip.role, clip.digest): clip for row in rows for clip in row.example.clips}.values())


def modalities_in(rows: Iterable[Row]) -> list[str]:
    """Those that any of the rows has."""
    found = {role for row in rows for role in row.example.modalities}
    return [role for role in MODALITIES if role in found]


def with_photo_faults(rows: Iterable[Row], faults: Mapping[str, str]) -> list[Row]:
    """Mark the rows that show a photo named, by digest, in `faults`."""
    marked = []
    for row in rows:
        found = [faults[picture.digest] for picture in row.example.pictures if picture.digest in faults]
        marked.append(row.failing(found[0]) if found else row)
    return marked


def refuse_if_too_bad(rows: Sequence[Row], max_bad_fraction: float = 1.0) -> None:
    bad = [row for row in rows if row.fault]
    if len(bad) == len(rows) == 1:
        raise DataError(f"{bad[0].complaint}.")
    if bad and len(bad) == len(rows):
        raise DataError(f"None of the {len(rows):,} rows can be used. The first is {bad[0].complaint}.")
    if len(bad) > max_bad_fraction * len(rows):
        raise DataError(
            f"{len(bad):,} of {len(rows):,} rows cannot be used. The first is {bad[0].complaint}. "
            "`chiasm check` lists them all; raise --max-bad-fraction to train without them."
        )


def leave_out_bad(rows: Sequence[Row], max_bad_fraction: float = 1.0) -> tuple[list[Row], list[Row]]:
    """The good rows and the bad ones, having named and counted the bad."""
    refuse_if_too_bad(rows, max_bad_fraction)
    bad = [row for row in rows if row.fault]
    if bad:
        named = [f"  {row.complaint}" for row in bad[:_NAMED_IN_LOG]]
        rest = [f"  and {len(bad) - len(named):,} more; `chiasm check` lists all"] * (len(bad) > len(named))
        log.warning("\n".join([f"Skipped {len(bad):,} of {len(rows):,} rows:", *named, *rest]))
    return [row for row in rows if not row.fault], bad


def _to_row(
    number: int,
    record: Record,
    table: Table,
    sources: Mapping[str, Source],
    needs: Needs,
    group_by: str | None,
    separator: str | None,
) -> Row:
    cells = {role: source.read(record.cells) for role, source in sources.items() if role != "label"}
    row_id, place = writable(as_text(cells.get("id"))) or str(number), f"{table.name}, {record.place}"
    written_split = as_text(cells.get("split"))
    split = SPLIT_NAMES.get(written_split.lower(), "")
    try:
        if record.fault:
            raise DataError(record.fault)
        if written_split and not split:
            raise DataError(f"its split is {written_split!r}, not train, val or test")
        pictures = _pictures(cells.get("image"), table.folder, separator)
        text = _one_text(cells.get("text"), "text")
        labels = _labels(sources["label"].read(record.cells), separator) if "label" in sources else None
        fields, tags = _fields(cells.get("table")), _names(cells.get("tags"), separator, "tags")
        example = Example(pictures, text, fields, tags, _clips(record, sources, table.folder))
        filled = [*example.modalities, *["label"] * (labels is not None)]
        if empty := [role for role in needs.required if role not in filled]:
            raise DataError(f"its {empty[0]} is empty")
        if not example.modalities:
            raise DataError(f"it has no {' or '.join(role for role in sources if role in MODALITIES)}")
    except DataError as error:
        return Row(row_id, place, split=split, fault=str(error))
    group = as_text(record.cells.get(column_key(group_by))) if group_by else ""
    return Row(row_id, place, example, labels or (), split, group)


def _one_text(cell: Any, role: str) -> str:
    if isinstance(cell, list | tuple | np.ndarray | Mapping | bytes):
        raise DataError(f"its {role} is a {type(cell).__name__}; give one {role} in each row")
    text = as_text(cell)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise DataError(f"its {role} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return unicodedata.normalize("NFC", " ".join(writable(text).split()))


def _labels(cell: Any, separator: str | None) -> tuple[str, ...] | None:
    """An empty list says that no label applies. An empty cell says nothing, and gives None."""
    named = _names(cell, separator, "label")
    return tuple(sorted(set(named))) if named or as_list(cell, separator) == [] else None


def _names(cell: Any, separator: str | None, role: str) -> tuple[str, ...]:
    items = as_list(cell, separator)
    return tuple(name for item in ([cell] if items is None else items) if (name := _one_text(item, role)))


def _fields(cell: Any) -> tuple[tuple[str, str], ...]:
    """A column may hold a whole table, and a field several values."""
    fields = []
    for name, value in _fields_or_itself("", cell):
        for inner_name, inner in _fields_or_itself(name, value):
            items = inner if isinstance(inner, list | tuple | np.ndarray) else [inner]
            if text := ", ".join(filter(None, (_one_text(item, "table field") for item in items))):
                fields.append((column_key(_one_text(inner_name, "table field")), text))
    return tuple(fields)


def _fields_or_itself(name: Any, cell: Any) -> list[tuple[Any, Any]]:
    too_long = isinstance(cell, str) and len(cell) > MAX_TEXT_CHARACTERS  # `_one_text` refuses it.
    fields = None if too_long else as_fields(cell)
    return [(name, cell)] if fields is None else fields


def _clips(record: Record, sources: Mapping[str, Source], folder: Path) -> tuple[Clip, ...]:
    def file_of(source: Source | None) -> Media | None:
        if source is None:
            return None
        if isinstance(cell := _content(source.read(record.cells)), list | tuple | np.ndarray):
            raise DataError(f"its {source.role} is a {type(cell).__name__}; give one file, or its bytes")
        return cell if isinstance(cell, bytes) else _path(cell, folder, source.role)

    clips = []
    for role in (role for role in CLIP_ROLES if role in sources):
        own, video = file_of(sources[role]), file_of(sources[role].video)
        if own is not None and own != video:
            clips.append(Clip(role, own))
        elif video is not None and not is_stored(video):
            clips.append(Clip(role, video, is_track=True))
    return tuple(clips)


def _pictures(cell: Any, folder: Path, separator: str | None) -> tuple[Picture, ...]:
    # A separator may be part of a file's name too.
    is_file = separator and isinstance(cell, str) and os.path.isfile(folder / cell.strip())  # noqa: PTH113
    items = None if is_file else as_list(cell, separator)
    found = [
        photo for item in ([cell] if items is None else items) if (photo := _photo(item, folder)) is not None
    ]
    if len(found) > MAX_PHOTOS_IN_ROW:
        raise DataError(f"it has {len(found)} photos; the limit is {MAX_PHOTOS_IN_ROW}")
    return tuple(Picture(photo) for photo in found)


def _photo(cell: Any, folder: Path) -> Photo | None:
    cell = _content(cell)
    return cell if isinstance(cell, bytes | Image.Image | np.ndarray) else _path(cell, folder, "image")


def _content(cell: Any) -> Any:
    """Hugging Face datasets store a file as a mapping."""
    return (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell


def _path(cell: Any, folder: Path, role: str) -> Path | None:
    if not (written := os.fspath(cell) if isinstance(cell, os.PathLike) else as_text(cell)):
        return None
    if _URL.match(written):
        advice = "with img2dataset" if role == "image" else "first"
        raise DataError(f"its {role} is a URL, and Chiasm fetches none; download {written} {advice}")
    return folder / written.replace("\\", "/")


def _digest_of(settings: TableSettings) -> Callable[[Photo], str]:
    """With stored features a photo is only a name, and its file need not exist."""
    if not settings.features:
        return photos.digest
    files = open_features(settings.features)

    def of_name(photo: Photo) -> str:
        if not isinstance(photo, Path):
            raise DataError("its image is no name to look up in the --features")
        files.require(key := photo_key(photo.name))
        return hashlib.sha256(f"features {key}".encode(errors="replace")).hexdigest()[:32]

    return of_name


def _with_digests(rows: list[Row], files: str, digest: Callable[[Any], str]) -> list[Row]:
    """Read each of the examples' distinct `files` once. Hashing releases the interpreter lock."""

    def key(source: object) -> object:
        return source if isinstance(source, Path) else id(source)

    def attempt(source: object) -> str | DataError:
        try:
            return digest(source)
        except DataError as error:
            return error

    distinct = {key(file.source): file.source for row in rows for file in getattr(row.example, files)}
    results = {}
    with ThreadPoolExecutor(4) as pool, progress(f"Reading {files}", len(distinct)) as bar:
        for name, result in zip(distinct, pool.map(attempt, distinct.values()), strict=True):
            results[name] = result
            bar.advance()

    def resolve(row: Row) -> Row:
        found = [replace(file, digest=results[key(file.source)]) for file in getattr(row.example, files)]
        if errors := [file.digest for file in found if isinstance(file.digest, DataError)]:
            return row.failing(errors[0])
        return replace(row, example=replace(row.example, **{files: tuple(found)}))  # type: ignore[arg-type]

    return [resolve(row) for row in rows] if distinct else rows
