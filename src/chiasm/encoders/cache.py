"""Extracted arrays by key: in memory, or on the disk for all runs to share."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from chiasm.errors import RunError
from chiasm.files import replacing

Arrays = dict[str, np.ndarray]

_SMALL_BYTES, _MOST_REMEMBERED = 8192, 200_000


class MemoryShelf(dict[str, Arrays]):
    def part(self, key: str, name: str) -> np.ndarray:
        return self[key][name]


class DiskShelf:
    """One file for each key, written atomically. A key that `folder` lacks is looked for in the `others`."""

    def __init__(self, folder: Path, others: Iterable[Path] = ()) -> None:
        self.folder = folder
        self._others = [DiskShelf(other) for other in others if other.is_dir()]
        self._small_parts: dict[tuple[str, str], np.ndarray] = {}

    def __contains__(self, key: str) -> bool:
        return any(shelf._holds(key) for shelf in (self, *self._others))

    def __getitem__(self, key: str) -> Arrays:
        return load_file(self._found(key))

    def part(self, key: str, name: str) -> np.ndarray:
        """One array alone. Vectors are read by the hundred in each step, so they are remembered."""
        if (array := self._small_parts.get((key, name))) is None:
            with safe_open(self._found(key), "numpy") as file:
                array = file.get_tensor(name)
            if array.nbytes <= _SMALL_BYTES and len(self._small_parts) < _MOST_REMEMBERED:
                self._small_parts[key, name] = array
        return array

    def __setitem__(self, key: str, arrays: Arrays) -> None:
        try:
            with replacing(self.path(key)) as partial:
                partial.write_bytes(save({k: np.ascontiguousarray(v) for k, v in arrays.items()}))
        except OSError as error:
            raise RunError(
                f"Cannot write to the cache {self.folder}: {error.strerror}. "
                "Set CHIASM_CACHE to another folder."
            ) from None

    def path(self, key: str) -> Path:
        return self.folder.joinpath(key[:2], f"{key}.safetensors")

    def _holds(self, key: str) -> bool:
        try:
            with safe_open(self.path(key), "numpy"):
                return True
        except (OSError, SafetensorError):  # A power cut can leave a file short.
            return False

    def _found(self, key: str) -> Path:
        shelves = (self, *self._others) if self._others else ()
        return next((shelf for shelf in shelves if shelf._holds(key)), self).path(key)
