"""LanceDB, and the layout of an index's table in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from chiasm.errors import DataError, SettingsError, first_line
from chiasm.searching.fields import Column

try:
    import lancedb
    from lancedb.expr import Expr, col, lit
    from lancedb.index import BTree, IvfRq
except ImportError:
    raise SettingsError("An index needs the lancedb package (Chiasm's `search` extra).") from None

__all__ = ["BTree", "Expr", "IvfRq", "col", "lit"]

Table = Any

_INDEX_CACHE_BYTES, _METADATA_CACHE_BYTES = 4 << 30, 256 << 20
_OWN_FIELDS = [
    pa.field("id", pa.string()),
    pa.field("state", pa.string()),
    pa.field("content", pa.string()),
    pa.field("item", pa.int64()),
    pa.field("marks", pa.list_(pa.string())),
    pa.field("digests", pa.list_(pa.string())),
    pa.field("shown", pa.string()),
    pa.field("inputs", pa.string()),
    pa.field("photos", pa.list_(pa.large_binary())),
]


class StorageError(DataError):
    """The table cannot be read or written."""


def connect(folder: Path) -> Any:
    return lancedb.connect(folder, session=lancedb.Session(_INDEX_CACHE_BYTES, _METADATA_CACHE_BYTES))


def open_table(path: Path) -> Table:
    """As it is now, whatever is written later. None until its first version has been committed."""
    if not any(path.glob("_versions/*.manifest")):
        return None
    return connect(path.parent).open_table(path.stem)


def schema_of(columns: Sequence[Column], width: int) -> pa.Schema:
    texts = [pa.field(column.text, pa.string()) for column in columns]
    numbers = [pa.field(column.number, pa.float64()) for column in columns if column.has_numbers]
    return pa.schema([*_OWN_FIELDS, pa.field("vector", pa.list_(pa.float32(), width)), *texts, *numbers])


def scan(table: Table, names: list[str], where: Expr | None = None) -> pa.Table:
    """With each row's `_rowid`."""
    query = table.search().select(names).with_row_id(True).limit(None)
    return (query if where is None else query.where(where)).to_arrow()


def take(table: Table, rows: Sequence[int], names: list[str]) -> pa.Table:
    """In the order of `rows`."""
    return table.take_row_ids(list(rows)).select(names).to_arrow()


def as_matrix(vectors: pa.ChunkedArray) -> np.ndarray:
    return vectors.combine_chunks().flatten().to_numpy().reshape(-1, vectors.type.list_size)


@contextmanager
def storing(path: Path, verb: str) -> Iterator[None]:
    """Lance tells of a full disk, or of a damaged or missing file, with errors of these types."""
    try:
        yield
    except (RuntimeError, ValueError, OSError) as error:
        raise StorageError(f"Cannot {verb} the index {path}: {first_line(error)}") from error
