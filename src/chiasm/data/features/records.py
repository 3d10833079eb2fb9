"""What every layout is read into, and the checks that all of them share.

Readers raise plain errors that give only the cause; `FeatureFiles` adds the file and the key.
"""

import base64
import binascii
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

BOX_NUMBERS = 6  # Oscar's rows end in x1, y1, x2, y2, width and height, as fractions of the photo.
_OVERHANG = 0.1  # Detectors let a box leave the photo a little.


@dataclass(frozen=True)
class StoredPhoto:
    """The N >= 1 regions of one photo. The arrays are finite float32."""

    features: np.ndarray  # [N, F], appearance only
    boxes: np.ndarray | None  # [N, 4]: x1, y1, x2, y2 as fractions of the photo
    size: tuple[int, int] | None  # width and height in pixels
    classes: np.ndarray  # [N, C]: the detector's distribution, with C = 0 if there is none
    tags: tuple[str, ...]  # class names, which need not be one for each region


class Store(Protocol):
    """One file or folder in one layout. Keys are spelled as it spells them."""

    keys: Collection[str]
    sources: list[Path]  # If one of these changes, appears or goes, the store is out of date.

    def read(self, key: str) -> StoredPhoto: ...

    def extractors(self, key: str) -> frozenset[str]:
        """The extractors from which records in this one's form are published."""


class UnknownLayout(Exception):
    """The path holds something other than region features. The message says what."""


def assemble(
    features: Any,
    boxes: Any = None,
    size: tuple[int, int] | None = None,
    classes: Any = None,
    tags: Iterable[str] = (),
) -> StoredPhoto:
    features = matrix(features, "features")
    if not features.size:
        raise ValueError("it has no regions")
    count = len(features)
    classes = matrix(np.zeros((count, 0)) if classes is None else classes, "class scores")
    if len(classes) != count:
        raise ValueError(f"it has {count} regions but class scores for {len(classes)}")
    if boxes is not None:
        boxes = matrix(boxes, "boxes").clip(0, 1)
        if boxes.shape != (count, 4):
            raise ValueError(f"it has {count} regions but boxes of shape {boxes.shape}")
    return StoredPhoto(features, boxes, size, classes, tuple(tags))


def matrix(values: Any, name: str) -> np.ndarray:
    """A float32 copy, which unlike a decoded buffer may be written to."""
    with np.errstate(over="ignore"):
        array = np.array(values, dtype=np.float32, order="C")
    if array.ndim != 2:
        raise ValueError(f"its {name} have shape {array.shape}, not one row for each region")
    if not np.isfinite(array).all():
        raise ValueError(f"its {name} hold NaN or infinity")
    return array


def from_base64(text: str | bytes, name: str) -> bytes:
    encoded = text.encode() if isinstance(text, str) else text
    try:
        return base64.b64decode(encoded.replace(b"\n", b""), validate=True)
    except binascii.Error:
        raise ValueError(f"its {name} are cut short or are not base64") from None


def decode(text: str | bytes, name: str, count: int, width: int = 0, dtype: str = "<f4") -> np.ndarray:
    """`count` rows from base64, each `width` long if that is given."""
    if count < 1:
        raise ValueError("it has no regions")
    content = from_base64(text, name)
    found, rest = divmod(len(content), count * np.dtype(dtype).itemsize)
    if rest or not found or (width and found != width):
        raise ValueError(f"num_boxes is {count}, which does not fit the {len(content)} bytes of its {name}")
    return np.frombuffer(content, dtype).reshape(count, found)


def pixel_size(width: Any, height: Any) -> tuple[int, int] | None:
    if width is None or height is None:
        return None
    size = int(float(width)), int(float(height))
    if min(size) < 1:
        raise ValueError(f"its size is {size[0]} x {size[1]} pixels")
    return size


def fractions(boxes: Any, size: tuple[int, int] | None) -> np.ndarray | None:
    """Boxes in pixels mean nothing without the size of the photo."""
    if boxes is None or size is None:
        return None
    pixels = matrix(boxes, "boxes")
    if pixels.shape[1] != 4:
        raise ValueError(f"its boxes have {pixels.shape[1]} numbers each, not 4")
    return pixels / np.tile(size, 2)


def split_boxes(rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """The appearance and the corners in rows of Oscar's form."""
    rows = matrix(rows, "features")
    features, corners = rows[:, :-BOX_NUMBERS], rows[:, -BOX_NUMBERS:-2]
    if (
        not features.shape[1]
        or (abs(corners - 0.5) > 0.5 + _OVERHANG).any()
        or (corners[:, :2] > corners[:, 2:] + _OVERHANG).any()
    ):
        raise ValueError(f"its rows of {rows.shape[1]} numbers do not end in the six that give a box")
    return features, corners


def stamp(path: Path) -> tuple[int, int] | None:
    """Changes when the file does; None where there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
