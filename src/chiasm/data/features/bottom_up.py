"""The TSV files of bottom-up attention, and LXMERT's from the same detector."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from chiasm.data.features.records import StoredPhoto, assemble, decode, fractions, pixel_size
from chiasm.data.features.rows import Rows

_CLASSES = 1601  # The background, then the 1,600 objects that LXMERT counts from 0.


def is_bottom_up(cells: list[bytes]) -> bool:
    """Six columns, M5Product's seven or LXMERT's ten, with the photo's size after the key."""
    return len(cells) + 1 in (6, 7, 10) and all(cell.replace(b".", b"").isdigit() for cell in cells[:2])


class BottomUpFile:
    def __init__(self, path: Path, columns: int) -> None:
        self._rows = Rows(path)
        self._columns = columns
        self.keys: Collection[str] = self._rows.spans
        self.sources = self._rows.sources

    def read(self, key: str) -> StoredPhoto:
        cells = self._rows.cells(key)
        if len(cells) + 1 != self._columns:
            raise ValueError(f"its row has {len(cells) + 1} columns, not {self._columns}")
        if self._columns == 10:
            height, width, objects, _, _, _, num_boxes, boxes, features = cells
        else:
            width, height, num_boxes, boxes, features = cells[:5]
            objects = None
        count, size = int(num_boxes), pixel_size(width, height)
        corners = fractions(decode(boxes, "boxes", count, 4), size)
        classes = None if objects is None else _one_hot(decode(objects, "classes", count, 1, "<i8")[:, 0])
        return assemble(decode(features, "features", count), corners, size, classes)

    def extractors(self, key: str) -> frozenset[str]:
        return frozenset({"bottom-up"})


def _one_hot(objects: np.ndarray) -> np.ndarray:
    if objects.min() < 0 or objects.max() >= _CLASSES - 1:
        raise ValueError(f"its objects_id is not between 0 and {_CLASSES - 2}")
    return np.arange(_CLASSES) == objects[:, None] + 1
