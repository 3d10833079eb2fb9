"""Records become checked rows. A row that cannot be used is kept aside with its cause."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chiasm.config import MODALITIES, TableSettings
from chiasm.console import log, progress
from chiasm.data import columns, media, photos
from chiasm.data.cells import clips_in, fields_in, labels_in, names_in, one_text, pictures_in
from chiasm.data.columns import Needs, Source, as_text
from chiasm.data.examples import Clip, Example, Picture, Row, writable
from chiasm.data.facts import with_facts
from chiasm.data.features import open_features, photo_key
from chiasm.data.photos import Photo
from chiasm.data.questions import QuestionReader, require_inside
from chiasm.data.tables import SPLIT_NAMES, Data, Record, Table, column_key, read_table
from chiasm.errors import DataError

_NAMED_IN_LOG = 10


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
    digest = _digest_of(settings)
    rows = rows_of(table, sources, needs, QuestionReader(table.folder, settings.separator, digest), group_by)
    rows = with_digests(narrow(_without_unscored(rows)), "pictures", digest)
    rows = with_digests(rows, "clips", media.digest)
    if needs.sizes or "boxes" in sources:
        rows = _with_sizes(rows, settings, always=needs.sizes)
    if settings.facts and needs.facts:
        rows = with_facts(rows, settings)
    read = {key for source in sources.values() for key in source.keys} | {column_key(group_by or "")}
    unread = [name for key, name in table.columns.items() if key not in read]
    return Rows(table.name, {role: source.written for role, source in sources.items()}, unread, rows)


def rows_of(
    table: Table,
    sources: Mapping[str, Source],
    needs: Needs,
    questions: QuestionReader,
    group_by: str | None = None,
) -> list[Row]:
    """One for each record, with its files still unread."""
    return [
        _to_row(number, record, table, sources, needs, questions, group_by)
        for number, record in enumerate(table.records, 1)
    ]


def read_labels(data: Data, settings: TableSettings) -> list[tuple[str, ...]]:
    """Of every row that has any, without reading a photo. Empty if there is no such column."""
    table = read_table(data, columns.expected_keys(settings.column), settings.encoding)
    sources = columns.find_sources(table, Needs(optional=(*MODALITIES, "label")), settings.column, {})
    found = []
    for record in table.records if "label" in sources else ():
        with suppress(DataError):  # `read_rows` names it.
            if (
                not record.fault
                and (labels := labels_in(sources["label"].read(record.cells), settings.separator)) is not None
            ):
                found.append(labels)
    return found


def count_seen(rows: Iterable[Row], fingerprints: set[str]) -> int:
    return sum(not fingerprints.isdisjoint(row.example.fingerprints) for row in rows)


def distinct_pictures(rows: Iterable[Row]) -> list[Picture]:
    """With every view of their buildings."""
    found, buildings = dict[str, Picture](), set()
    for row in rows:
        found.update((picture.digest, picture) for picture in row.example.pictures)
        if (route := row.example.question.route) and route.building not in buildings:
            buildings.add(route.building)
            found.update((picture.digest, picture) for picture in route.views.values())
    return list(found.values())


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
        shown = distinct_pictures([row]) if faults else ()
        found = [faults[picture.digest] for picture in shown if picture.digest in faults]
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
    questions: QuestionReader,
    group_by: str | None,
) -> Row:
    separator = questions.separator
    cells = {role: source.read(record.cells) for role, source in sources.items() if role != "label"}
    written_split, row_id = as_text(cells.get("split")), writable(as_text(cells.get("id")))
    row = Row(
        row_id or str(number),
        f"{table.name}, {record.place}",
        split=SPLIT_NAMES.get(written_split.lower(), ""),
        set=as_text(cells.get("set")),
        subset=as_text(cells.get("subset")),
        benchmark=as_text(cells.get("benchmark")),
    )
    try:
        if record.fault:
            raise DataError(record.fault)
        if written_split and not row.split:
            raise DataError(f"its split is {written_split!r}, not train, val or test")
        pictures = pictures_in(cells.get("image"), table.folder, separator)
        text = one_text(cells.get("text"), "text")
        cells["label"] = sources["label"].read(record.cells) if "label" in sources else None
        labels = labels_in(cells["label"], separator)
        fields, tags = fields_in(cells.get("table")), names_in(cells.get("tags"), separator, "tags")
        example = Example(pictures, text, fields, tags, clips_in(record, sources, table.folder))
        example, truth, filled = questions.read(cells, example)
        filled += [*example.modalities, *["label"] * (labels is not None)]
        if empty := [role for role in needs.required if role not in filled]:
            return replace(row, lacks=empty[0]).failing(f"its {empty[0]} is empty")
        if needs.goal and len(truth.path) < 2:  # As in a hidden test. Standing still would score 100.
            return replace(row, lacks="goal").failing("its path holds only the start, so its goal is empty")
        if not example.modalities:
            raise DataError(f"it has no {' or '.join(role for role in sources if role in MODALITIES)}")
    except DataError as error:
        return row.failing(error)
    group = as_text(record.cells.get(column_key(group_by))) if group_by else ""
    labels = () if example.question.choices else labels or ()  # It is then no class, but `truth.choice`.
    return replace(row, example=example, labels=labels, group=group, truth=truth)


def _without_unscored(rows: list[Row]) -> list[Row]:
    """VCR asks for a rationale under each answer, and has a label under the true one only."""
    scored = {row.set for row in rows if row.set and row.truth.choice is not None}
    return [row for row in rows if not (row.set in scored and row.lacks == "label")]


def _with_sizes(rows: list[Row], settings: TableSettings, always: bool) -> list[Row]:
    """Boxes are in pixels, and models see fractions."""
    files, sizes = open_features(settings.features) if settings.features else None, {}

    def size_of(photo: Photo) -> tuple[int, int]:
        stored = files[photo_key(photo.name)].size if files and isinstance(photo, Path) else None
        return stored or photos.size(photo)

    def sized(row: Row) -> Row:
        first, *others = row.example.pictures
        try:
            if first.digest not in sizes:
                sizes[first.digest] = size_of(first.source)
            require_inside(row, sizes[first.digest])
        except DataError as error:
            return row.failing(error)
        pictures = replace(first, size=sizes[first.digest]), *others
        return replace(row, example=replace(row.example, pictures=pictures))

    return [
        sized(row) if row.example.pictures and (always or row.example.question.boxes) else row for row in rows
    ]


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


def with_digests(rows: list[Row], files: str, digest: Callable[[Any], str]) -> list[Row]:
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
