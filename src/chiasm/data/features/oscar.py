"""The TSV files of Oscar and VinVL: features in one, class names and sizes in others beside it."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from chiasm.data.features.records import (
    StoredPhoto,
    UnknownLayout,
    assemble,
    decode,
    fractions,
    pixel_size,
    split_boxes,
)
from chiasm.data.features.rows import Rows, first_cells

# The last "feature" or "features" in a name: train.feature.tsv, features.tsv.
_FEATURE = re.compile(r"(.*)features?(.*)")


def is_oscar(cells: list[bytes]) -> bool:
    if len(cells) == 2:
        return cells[0].isdigit() and re.fullmatch(rb"[A-Za-z0-9+/=]{32,}", cells[1]) is not None
    # A detector that found nothing in the first photo writes an empty list.
    return (
        len(cells) == 1 and re.search(rb'"features?"\s*:|^\[\]$|"objects"\s*:\s*\[\]', cells[0]) is not None
    )


class OscarFiles:
    """`labels` and `sizes` list the places where those files may be, the likeliest first."""

    def __init__(self, features: Path, labels: list[Path], sizes: list[Path]) -> None:
        self._features = Rows(features)
        self._labels, self._sizes = _first_present(labels), _first_present(sizes)
        self.keys: Collection[str] = self._features.spans
        opened = [rows for rows in (self._features, self._labels, self._sizes) if rows]
        self.sources = [*labels, *sizes, *(source for rows in opened for source in rows.sources)]

    @classmethod
    def with_siblings(cls, features: Path) -> "OscarFiles":
        if name := _FEATURE.fullmatch(features.name):
            before, after = name.groups()
        else:  # Detector output, which names its own classes but may not give the size.
            return cls(features, [], [features.with_suffix(".hw.tsv"), features.with_name("hw.tsv")])
        labels = [features.with_name(before + word + after) for word in ("label", "labels", "predictions")]
        return cls(features, labels, [features.with_name(f"{before}hw{after}")])

    @classmethod
    def from_yaml(cls, path: Path) -> "OscarFiles":
        names = yaml.safe_load(path.read_bytes())
        if not isinstance(names, dict) or not names.get("feature"):
            raise UnknownLayout("it is a YAML file that names no `feature` file")
        features, labels, sizes = (
            [path.parent / str(names[role])] if names.get(role) else [] for role in ("feature", "label", "hw")
        )
        for file in (*features, *labels, *sizes):
            if not file.is_file():
                raise ValueError(f"it names {file}, which does not exist")
        if not is_oscar(first_cells(features[0])):
            raise UnknownLayout(f"its `feature` file, {features[0].name}, is not one of Oscar's")
        files = cls(features[0], labels, sizes)
        files.sources.append(path)
        return files

    def read(self, key: str) -> StoredPhoto:
        cells = self._features.cells(key)
        if len(cells) == 2:
            record: dict[str, Any] = {"num_boxes": cells[0], "features": cells[1]}
        else:
            record = _parse(cells, self._features)
        label = _parse(self._labels.cells(key), self._labels) if self._labels else record
        size = self._size(key, label) or self._size(key, record)
        tags = [str(found["class"]) for found in label.get("objects", ()) if "class" in found]
        if "features" in record:
            features, boxes = split_boxes(decode(record["features"], "features", int(record["num_boxes"])))
            return assemble(features, boxes, size, tags=tags)
        if not (objects := record["objects"]):
            raise ValueError("it has no regions")
        features = np.concatenate([decode(found["feature"], "features", 1) for found in objects])
        return assemble(features, fractions([found["rect"] for found in objects], size), size, tags=tags)

    def extractors(self, key: str) -> frozenset[str]:
        return frozenset({"bottom-up", "vinvl"})

    def _size(self, key: str, record: dict[str, Any]) -> tuple[int, int] | None:
        if self._sizes:
            row = _parse(self._sizes.cells(key), self._sizes)
            entry = row["objects"][0] if "objects" in row else row
            return pixel_size(entry["width"], entry["height"])
        return pixel_size(record.get("image_w"), record.get("image_h"))


def _first_present(paths: list[Path]) -> Rows | None:
    return next((Rows(path) for path in paths if path.is_file()), None)


def _parse(cells: list[bytes], rows: Rows) -> dict[str, Any]:
    """A row's JSON. Some files give the list of objects bare."""
    try:
        value = json.loads(cells[0])
    except (IndexError, ValueError):
        raise ValueError(f"its row in {rows.path.name} is cut short or is not JSON") from None
    return value if isinstance(value, dict) else {"objects": value}
