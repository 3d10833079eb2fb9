"""MMF's records, and its folders that hold one .npy file for each photo."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from chiasm.data.features.pickles import load_npy
from chiasm.data.features.records import (
    BOX_NUMBERS,
    StoredPhoto,
    UnknownLayout,
    assemble,
    fractions,
    matrix,
    pixel_size,
    split_boxes,
)

_VINVL_WIDTH = 2048 + BOX_NUMBERS


def read_mmf(record: dict[str, Any]) -> StoredPhoto:
    features = matrix(record["features"], "features")
    # The extractor fills up to a fixed number of rows with boxes that it rejected.
    count = len(features) if record.get("num_boxes") is None else int(record["num_boxes"])
    if not 0 <= count <= len(features):
        raise ValueError(f"num_boxes is {count}, but it has features for {len(features)}")
    boxes, classes = (
        None if record.get(name) is None else record[name][:count] for name in ("bbox", "cls_prob")
    )
    size = pixel_size(record.get("image_width"), record.get("image_height"))
    if _is_vinvl(record):
        return assemble(*split_boxes(features[:count]), size, classes)
    return assemble(features[:count], fractions(boxes, size), size, classes)


def mmf_extractors(record: dict[str, Any]) -> frozenset[str]:
    return frozenset({"vinvl"} if _is_vinvl(record) else {"detectron", "resnext-152"})


def _is_vinvl(record: dict[str, Any]) -> bool:
    if record.get("bbox") is None:
        return np.shape(record["features"])[1:] == (_VINVL_WIDTH,)
    return np.shape(record["bbox"])[1:] == (BOX_NUMBERS,)


class NpyFolder:
    """Keys are paths within the folder, without the extension."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sources: list[Path] = []
        keys = []
        for parent, children, names in os.walk(folder):
            children[:] = [child for child in children if not child.startswith(".")]
            self.sources.append(Path(parent))
            within = Path(parent).relative_to(folder)
            keys += [
                (within / name.removesuffix(".npy")).as_posix()
                for name in names
                if name.endswith(".npy") and not name.endswith("_info.npy") and not name.startswith(".")
            ]
        if not keys:
            raise UnknownLayout("it is a folder with no data.mdb, features.tsv or .npy files")
        self.keys: Collection[str] = sorted(keys)

    def read(self, key: str) -> StoredPhoto:
        return read_mmf(self._record(key))

    def extractors(self, key: str) -> frozenset[str]:
        return mmf_extractors(self._record(key))

    def _record(self, key: str) -> dict[str, Any]:
        content = load_npy(self._folder / f"{key}.npy")
        record = content if isinstance(content, dict) else {"features": content}
        if "image_feat" in record:
            record.setdefault("features", record["image_feat"])
        if (info := self._folder / f"{key}_info.npy").is_file():
            if not isinstance(details := load_npy(info), dict):
                raise ValueError(f"{info.name} does not hold a dict")
            return details | record
        return record
