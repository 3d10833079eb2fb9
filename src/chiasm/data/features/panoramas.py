"""Room-to-Room's TSV file, with a row for each viewpoint. Each of its views is a photo with one region."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import numpy as np

from chiasm.data.features.records import StoredPhoto, assemble, from_base64, pixel_size
from chiasm.data.features.rows import Rows

_VIEWS = 36
_COLUMNS = 6  # scanId, viewpointId, image_w, image_h, vfov, features
_ROWS_KEPT = 64  # A viewpoint's views are asked for together, and its row is 400 kB of base64.


def is_panoramas(cells: list[bytes]) -> bool:
    """Bottom-up's also has six columns, but boxes where this has the field of view."""
    return len(cells) + 1 == _COLUMNS and all(cell.replace(b".", b"").isdigit() for cell in cells[1:4])


class PanoramaFile:
    """Its keys are `<scan>_<viewpoint>_<index>`."""

    def __init__(self, path: Path) -> None:
        self._rows = Rows(path, key_columns=2)
        self._panorama = lru_cache(_ROWS_KEPT)(self._read_row)
        self.keys: Collection[str] = [f"{row}_{index}" for row in self._rows.spans for index in range(_VIEWS)]
        self.sources = self._rows.sources

    def read(self, key: str) -> StoredPhoto:
        row, _, index = key.rpartition("_")
        views, size = self._panorama(row)
        return assemble(views[None, int(index)], [[0, 0, 1, 1]], size)

    def extractors(self, key: str) -> frozenset[str]:
        return frozenset({"resnet-152-views"})

    def _read_row(self, row: str) -> tuple[np.ndarray, tuple[int, int] | None]:
        cells = self._rows.cells(row)
        if len(cells) + 2 != _COLUMNS:
            raise ValueError(f"its row has {len(cells) + 2} columns, not {_COLUMNS}")
        width, height, _, features = cells
        content = from_base64(features, "features")
        if not content or len(content) % (_VIEWS * np.dtype("<f4").itemsize):
            raise ValueError(f"the {len(content)} bytes of its features do not divide into {_VIEWS} views")
        return np.frombuffer(content, "<f4").reshape(_VIEWS, -1), pixel_size(width, height)
