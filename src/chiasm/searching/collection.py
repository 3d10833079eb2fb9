"""DATA as entries for an index. No file is opened: each is known by its size and times."""

import hashlib
import io
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chiasm.config import TableSettings
from chiasm.console import log
from chiasm.data import columns, media, photos
from chiasm.data.columns import Needs
from chiasm.data.examples import Example, Row, writable
from chiasm.data.questions import QuestionReader
from chiasm.data.rows import rows_of
from chiasm.data.tables import Table, files_under
from chiasm.errors import DataError
from chiasm.files import stamp
from chiasm.searching.fields import Column, Fields, magnitude_of, shown_name


@dataclass(frozen=True, slots=True)
class Entry:
    row: Row  # with only the modalities that are embedded
    photos: tuple[photos.Photo, ...]  # to show, embedded or not
    shown: str  # a result but for its score, in JSON
    values: dict[str, tuple[str, ...]]  # for filters, by column
    marks: tuple[str, ...]  # of each of the row's `files`: equal while it is the same file, untouched
    state: str  # equal while all of the above are, and the collection's columns

    @property
    def id(self) -> str:
        return self.row.id


@dataclass(frozen=True)
class Collection:
    name: str
    columns: list[Column]
    entries: list[Entry]

    @property
    def state(self) -> str:
        return digest_of([entry.state for entry in self.entries])


def digest_of(*values: object) -> str:
    return hashlib.blake2b(ascii(values).encode(), digest_size=16).hexdigest()


def files(example: Example) -> list[Any]:
    return [*example.pictures, *example.clips]


def content_of(example: Example) -> str:
    """Equal for examples that have equal vectors. Their files must have been read."""
    roles = [clip.role for clip in example.clips]
    return digest_of([file.digest for file in files(example)], roles, example.text, example.table)


def listing_of(folder: Path, reading: TableSettings) -> str:
    """Equal while all that a folder's collection comes from is. It is much quicker than reading one."""
    return digest_of(folder, reading, [(str(path), stamp(folder / path)) for path in files_under(folder)])


def read_collection(
    table: Table, of: Sequence[str], reading: TableSettings, remembered: Mapping[str, str]
) -> Collection:
    table = replace(table, folder=table.folder.resolve())
    needs = Needs(optional=tuple(of), every_column=True, welcome=("image", "tags"))
    found = columns.find_sources(table, needs, reading.column, remembered)
    sources = {role: source for role, source in found.items() if role in ("id", *of, *needs.welcome)}
    reader = QuestionReader(table.folder, reading.separator, photos.digest)
    rows = _with_distinct_ids(rows_of(table, sources, needs, reader))
    fields = Fields(table, reading.separator)
    names = {name: shown_name(name, fields.shown) for name in fields.shown}
    # A result's own `id` and `image` say what these columns do.
    said = {
        table.columns[role] for role in ("id", "image") if role in sources and sources[role].keys == (role,)
    }
    layout, entries = digest_of(fields.columns), []
    for number, (row, values) in enumerate(zip(rows, fields.values, strict=True)):
        shown = _heading(row)
        for name, cells in fields.shown.items():
            if name not in said:
                shown.setdefault(names[name], cells[number])
        entries.append(_entry(row, of, json.dumps(shown), values, layout))
    return Collection(table.name, fields.columns, entries)


def record_of(entry: Entry, columns: Sequence[Column]) -> dict[str, Any]:
    """What the table holds of an entry, but for its vector. Its files must have been read."""
    example = entry.row.example
    paths = [str(photo) if isinstance(photo, Path) else None for photo in entry.photos]
    places = [str(file.source) for file in files(example) if isinstance(file.source, Path)]
    content = content_of(example)
    record = {
        "id": entry.id,
        "state": entry.state,
        "content": content,
        # Rows that name one photo are one item. Copies of it under other names are not.
        "item": int(digest_of(content, places if files(example) else entry.id)[:15], 16),
        "marks": list(entry.marks),
        "digests": [file.digest for file in files(example)],
        "shown": entry.shown,
        "inputs": json.dumps({"image": paths, "text": example.text, "tags": example.tags}),
        "photos": [_as_file(photo) for photo in entry.photos],
    }
    for column in columns:
        values = entry.values.get(column.name, ())
        record |= {column.text: column.spell(values), column.number: magnitude_of(values)}
    return record


def _entry(row: Row, of: Sequence[str], shown: str, values: dict[str, tuple[str, ...]], layout: str) -> Entry:
    pictures, example = tuple(each.source for each in row.example.pictures), row.example.only(of)
    try:
        marks = tuple(_mark(file.source, photos.digest) for file in example.pictures)
        marks += tuple(_mark(file.source, media.digest) for file in example.clips)
        unembedded = [] if "image" in of else [_mark(each, photos.digest) for each in pictures]
        if not (row.fault or example.modalities):
            raise DataError(f"it has no {' or '.join(of)}")
    except DataError as error:
        return Entry(row.failing(error), (), shown, values, (), digest_of(row.id, error))
    words = example.text, example.table, example.tags
    state = digest_of(layout, shown, values, marks, unembedded, words, row.fault)
    return Entry(replace(row, example=example), pictures, shown, values, marks, state)


def _mark(source: Any, digest: Any) -> str:
    return digest_of(str(source), stamp(source)) if isinstance(source, Path) else digest(source)


def _heading(row: Row) -> dict[str, Any]:
    example = row.example
    paths = [
        writable(str(each.source)) if isinstance(each.source, Path) else None for each in example.pictures
    ]
    clips = [clip for clip in example.clips if isinstance(clip.source, Path) and not clip.is_track]
    heading = {"id": row.id, "image": paths[0] if paths else None} | ({"images": paths} if paths[1:] else {})
    return heading | {clip.role: writable(str(clip.source)) for clip in clips}


def _as_file(photo: photos.Photo) -> bytes | None:
    """The index keeps a photo that has no file of its own."""
    if isinstance(photo, Path | bytes):
        return photo if isinstance(photo, bytes) else None
    photos.decode(photo).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _with_distinct_ids(rows: list[Row]) -> list[Row]:
    taken, seen, distinct = {row.id for row in rows}, Counter[str](), []
    for row in rows:
        seen[first := row.id] += 1
        if seen[first] > 1:
            while (new := f"{first}#{seen[first]}") in taken:
                seen[first] += 1
            row = replace(row, id=new)
        distinct.append(row)
    if len(taken) < len(rows):
        first = next(name for name, count in seen.items() if count > 1)
        log.warning(f"{len(rows) - len(taken):,} rows repeat an id, and are numbered as in {first}#2.")
    return distinct
