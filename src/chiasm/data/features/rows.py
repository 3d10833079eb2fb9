"""Rows of a TSV file by the key in their first column. The file may be far larger than memory."""

import hashlib
import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from chiasm.console import log, progress
from chiasm.data.features.records import stamp
from chiasm.errors import first_line
from chiasm.files import cache_folder, replacing

Spans = dict[str, tuple[int, int]]  # The bytes at which each key's row starts and ends.

_KEY_BYTES = 1024
_MIB = 1 << 20
_LONGEST_FIRST_ROW = 64 * _MIB


class Rows:
    """Of rows with the same key, the first counts. A key of several columns is joined by `_`."""

    def __init__(self, path: Path, key_columns: int = 1) -> None:
        self.path, self._key_columns = path, key_columns
        lineidx = path.with_suffix(".lineidx")
        self.sources = [path, lineidx]
        self._lineidx = lineidx if lineidx.is_file() else None
        self.spans = (
            _follow(path, lineidx, key_columns) if self._lineidx else _recall_or_scan(path, key_columns)
        )

    def cells(self, key: str) -> list[bytes]:
        """The cells after the key."""
        if key not in self.spans:
            raise ValueError(f"{self.path.name} has no row for it")
        start, end = self.spans[key]
        with self.path.open("rb") as file:  # A handle for each read, so that threads share no position.
            file.seek(start)
            row = file.readline(end - start + 1)
        if len(row) != end - start or _key(row, self._key_columns) != key:
            raise _stale(self._lineidx) if self._lineidx else ValueError(f"{self.path.name} has changed")
        return _split(row)[self._key_columns :]


def first_cells(path: Path) -> list[bytes]:
    """The first row's cells after the first, which tell the layouts apart."""
    with path.open("rb") as file:
        return _split(file.readline(_LONGEST_FIRST_ROW))[1:]


def _split(row: bytes) -> list[bytes]:
    return row.rstrip(b"\r\n").split(b"\t")


def _key(row: bytes, columns: int) -> str:
    cells = _split(row[:_KEY_BYTES].partition(b"\n")[0])[:columns]
    return b"_".join(cells).decode("utf-8-sig", "replace").strip()


def _stale(lineidx: Path) -> ValueError:
    return ValueError(f"{lineidx.name} does not match its TSV file; delete it and the rows are found anew")


def _follow(path: Path, lineidx: Path, key_columns: int) -> Spans:
    """Keys come from the TSV itself, so wrong offsets cannot give one photo another's row."""
    numbers = lineidx.read_bytes().split()
    if not numbers or not all(number.isdigit() for number in numbers):
        raise _stale(lineidx)
    edges = [*map(int, numbers), path.stat().st_size]
    if edges[0] != 0 or any(start >= end for start, end in pairwise(edges)):
        raise _stale(lineidx)
    with path.open("rb") as file:  # Rows added at the end leave every offset right.
        file.seek(edges[-2])
        edges[-1] = edges[-2] + len(file.readline())
        if file.read(_KEY_BYTES).strip():
            raise _stale(lineidx)
    spans: Spans = {}
    with path.open("rb", buffering=0) as raw, progress(f"Indexing {path.name}", len(numbers)) as bar:
        for start, end in pairwise(edges):
            if start:
                raw.seek(start - 1)
                if raw.read(1) != b"\n":
                    raise _stale(lineidx)
            if key := _key(raw.read(_KEY_BYTES), key_columns):
                spans.setdefault(key, (start, end))
            bar.advance()
    return spans


def _recall_or_scan(path: Path, key_columns: int) -> Spans:
    name = hashlib.sha256(repr((str(path.resolve()), stamp(path))).encode()).hexdigest()[:32]
    kept = cache_folder() / "row-indexes" / f"{name}.json"
    with suppress(OSError, ValueError, TypeError):  # Not scanned yet, or the index is damaged.
        return {key: (int(start), int(end)) for key, start, end in json.loads(kept.read_bytes())}
    spans = _scan(path, key_columns)
    try:
        with replacing(kept) as partial:
            partial.write_text(json.dumps([[key, *span] for key, span in spans.items()]), encoding="utf-8")
    except OSError as error:
        log.warning(
            f"Cannot keep the index of {path}, so it will be scanned again next time: {first_line(error)}. "
            "Set CHIASM_CACHE to another folder."
        )
    return spans


def _scan(path: Path, key_columns: int) -> Spans:
    spans: Spans = {}
    start = 0
    mebibytes = path.stat().st_size // _MIB
    with path.open("rb", buffering=_MIB) as file, progress(f"Indexing {path.name} (MiB)", mebibytes) as bar:
        while piece := file.readline(_MIB):
            key = _key(piece, key_columns)
            while piece and not piece.endswith(b"\n"):
                piece = file.readline(_MIB)
            end = file.tell()
            if key:
                spans.setdefault(key, (start, end))
            bar.advance(end // _MIB - start // _MIB)
            start = end
    return spans
