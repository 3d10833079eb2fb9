"""The LMDB databases of ViLBERT and MMF, which hold one pickled dict for each photo."""

import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from chiasm.data.features.mmf import mmf_extractors, read_mmf
from chiasm.data.features.pickles import unpickle
from chiasm.data.features.records import StoredPhoto, UnknownLayout, decode, stamp
from chiasm.errors import DataError

_MMF_NAMES = {"boxes": "bbox", "image_w": "image_width", "image_h": "image_height"}


class Database:
    """`path` is the data file itself, usually data.mdb."""

    def __init__(self, path: Path) -> None:
        self._connection = _connect(path.resolve())
        self.sources = [path]
        if (listed := self._connection.get(b"keys")) is None:
            raise UnknownLayout("it is an LMDB with no `keys` entry, as tensorpack writes them")
        keys = unpickle(listed, encoding="bytes")
        self.keys: Collection[str] = [key.decode() if isinstance(key, bytes) else str(key) for key in keys]

    def read(self, key: str) -> StoredPhoto:
        record = self._record(key)
        if _is_base64(record):
            count = int(record["num_boxes"])
            record["boxes"] = decode(record["boxes"], "boxes", count, 4)
            for name in ("features", "cls_prob"):
                if isinstance(record.get(name), str | bytes):
                    record[name] = decode(record[name], name, count)
        # Decoded, ViLBERT's records differ from MMF's only in their names.
        return read_mmf({_MMF_NAMES.get(name, name): value for name, value in record.items()})

    def extractors(self, key: str) -> frozenset[str]:
        record = self._record(key)
        if "boxes" not in record:
            return mmf_extractors(record)
        return frozenset({"bottom-up" if _is_base64(record) else "resnext-152"})

    def _record(self, key: str) -> dict[str, Any]:
        if (content := self._connection.get(key.encode())) is None:
            raise ValueError("it is listed under `keys` but has no record")
        if not isinstance(record := unpickle(content), dict):
            raise ValueError("its record is not a dict")
        return record


def _is_base64(record: dict[str, Any]) -> bool:
    return isinstance(record["features"], str | bytes)


class _Connection:
    def __init__(self, path: Path) -> None:
        try:
            import lmdb
        except ImportError:
            raise DataError(f"Reading {path} needs the lmdb package: pip install lmdb") from None
        self.stamp = stamp(path)
        self._lock = threading.Lock()
        self._environment = lmdb.open(str(path), subdir=False, readonly=True, lock=False, readahead=False)
        # The file is mapped into memory, where a read past its end would kill the process.
        needed = (self._environment.info()["last_pgno"] + 1) * self._environment.stat()["psize"]
        if (found := path.stat().st_size) < needed:
            self.close()
            raise ValueError(f"it is cut short, at {found:,} of {needed:,} bytes")

    def get(self, key: bytes) -> bytes | None:
        with self._lock, self._environment.begin() as transaction:
            return transaction.get(key)

    def close(self) -> None:
        with self._lock:
            self._environment.close()


# LMDB lets a process open a file only once, so all who read it share one connection.
_connections: WeakValueDictionary[Path, _Connection] = WeakValueDictionary()
_connecting = threading.Lock()


def _connect(path: Path) -> _Connection:
    with _connecting:
        connection = _connections.get(path)
        if connection is None or connection.stamp != stamp(path):
            if connection is not None:
                connection.close()
            connection = _connections[path] = _Connection(path)
        return connection
