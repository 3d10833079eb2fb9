"""Bringing an index's table in line with a collection, embedding only what it has no vector for."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from chiasm.console import log, progress
from chiasm.data import media, photos
from chiasm.data.examples import Row
from chiasm.data.rows import refuse_if_too_bad, with_digests
from chiasm.errors import DataError
from chiasm.searching.collection import Collection, Entry, content_of, files, record_of
from chiasm.searching.writing import ROWS_IN_FILE, Writer

if TYPE_CHECKING:
    from chiasm.searching.embedding import Embedder

_ITEMS_AT_ONCE = 128  # Their patches are in memory together.
_SECONDS_BETWEEN_COMMITS = 10
_FEW_ROWS = 100


class Update:
    """Making one only reads. After any step, each row in the table is whole and true to its vector."""

    def __init__(self, collection: Collection, writer: Writer) -> None:
        self.collection, self.writer = collection, writer
        self.stored = {record["id"]: record for record in writer.stored()}
        self.kept: list[Entry] = []
        changed: list[Entry] = []
        for entry in collection.entries:
            (self.kept if self.stored.get(entry.id, {}).get("state") == entry.state else changed).append(
                entry
            )
        changed = _with_files_read(changed, self.stored)
        self.bad = [entry.row for entry in changed if entry.row.fault]
        self.by_content: dict[str, list[Entry]] = defaultdict(list)
        for entry in changed:
            if not entry.row.fault:
                self.by_content[content_of(entry.row.example)].append(entry)
        self.had = {record["content"]: record["_rowid"] for record in self.stored.values()}
        self.to_embed = [content for content in self.by_content if content not in self.had]
        self.written: list[Row] = []
        self.embedded = self.dropped = 0

    def refuse_mass_loss(self, is_same_source: bool, index: Path) -> None:
        """A drive may be unmounted, or DATA mistyped. In other DATA, an equal id says nothing."""
        ids = self._listed() if is_same_source else set()
        contents = {*self.by_content, *(self.stored[entry.id]["content"] for entry in self.kept)}
        lost = [
            name for name, old in self.stored.items() if name not in ids and old["content"] not in contents
        ]
        is_tidying = is_same_source and len(lost) < min(_FEW_ROWS, len(self.stored))
        if 2 * len(lost) > len(self.stored) and not is_tidying:
            cause = (
                f"{len(self.bad):,} rows cannot be used, first {self.bad[0].complaint}. " if self.bad else ""
            )
            cause += "" if is_same_source else "It was made from other data, and holds one collection. "
            raise DataError(
                f"Indexing {self.collection.name} would drop {len(lost):,} of the {len(self.stored):,} "
                f"rows in {index}, so nothing was changed. {cause}If that is meant, pass --allow-drop."
            )

    def refuse_if_all_bad(self) -> None:
        if len(self.bad) == len(self.collection.entries):
            refuse_if_too_bad(self.bad)

    def apply(self, embedder: "Embedder | None", committed: Callable[[], None]) -> None:
        reused = [content for content in self.by_content if content in self.had]
        for some in _pieces(reused, ROWS_IN_FILE):
            self._put(dict(zip(some, self.writer.stored_vectors([self.had[c] for c in some]), strict=True)))
            committed()
        for vectors in self._embed(embedder) if embedder else ():
            self._put(vectors)
            committed()
        self.refuse_if_all_bad()
        present = {row.id for row in self.written} | {entry.id for entry in self.kept}
        self.writer.drop(gone := [name for name in self.stored if name not in present])
        self.writer.keep_columns(self.collection.columns)
        self.dropped = len(gone)
        committed()

    def _listed(self) -> set[str]:
        return {entry.id for entries in (self.kept, *self.by_content.values()) for entry in entries}

    def _embed(self, embedder: "Embedder") -> Iterator[dict[str, np.ndarray]]:
        """Vectors by content, as many at a time as a crash may lose."""
        waiting: dict[str, np.ndarray] = {}
        since = time.monotonic()
        with progress("Indexing", len(self.to_embed)) as bar:
            for contents in _pieces(self.to_embed, _ITEMS_AT_ONCE):
                with _hushed():
                    rows, vectors = embedder.items([self.by_content[each][0].row for each in contents])
                good = iter(vectors)
                for content, row in zip(contents, rows, strict=True):
                    if row.fault:
                        self.bad += [entry.row.failing(row.fault) for entry in self.by_content[content]]
                    else:
                        waiting[content] = next(good)
                self.embedded += len(vectors)
                bar.advance(len(contents))
                is_due = time.monotonic() - since >= _SECONDS_BETWEEN_COMMITS
                if waiting and (is_due or len(waiting) >= ROWS_IN_FILE):
                    yield waiting
                    waiting, since = {}, time.monotonic()
        if waiting:
            yield waiting

    def _put(self, vectors: dict[str, np.ndarray]) -> None:
        entries = [
            (entry, vector) for content, vector in vectors.items() for entry in self.by_content[content]
        ]
        ids, columns = [entry.id for entry, _ in entries], self.collection.columns
        records = [record_of(entry, columns) for entry, _ in entries]
        matrix = np.stack([vector for _, vector in entries])
        self.writer.put(records, matrix, columns, are_new=self.stored.keys().isdisjoint(ids))
        self.written += [entry.row for entry, _ in entries]


def _with_files_read(entries: list[Entry], stored: dict[str, dict[str, Any]]) -> list[Entry]:
    """Only a file that the index has not met as it is now gets hashed."""
    met = {
        m: d for record in stored.values() for m, d in zip(record["marks"], record["digests"], strict=True)
    }
    known = {
        _key(file.source): met.get(mark) if isinstance(file.source, Path) else mark
        for entry in entries
        for file, mark in zip(files(entry.row.example), entry.marks, strict=True)
    }
    rows: list[Row] = [entry.row for entry in entries]
    rows = with_digests(rows, "pictures", lambda photo: known[_key(photo)] or photos.digest(photo))
    rows = with_digests(rows, "clips", lambda clip: known[_key(clip)] or media.digest(clip))
    return [replace(entry, row=row) for entry, row in zip(entries, rows, strict=True)]


def _key(source: object) -> object:
    return source if isinstance(source, Path) else id(source)


def _pieces(items: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@contextmanager
def _hushed() -> Iterator[None]:
    """One bar tells of the whole, so its pieces need not."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)
