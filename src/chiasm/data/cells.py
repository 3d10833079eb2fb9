"""Cells as the text, names, fields and files of an example."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chiasm.config import CLIP_ROLES
from chiasm.data.columns import Source, as_fields, as_list, as_text
from chiasm.data.examples import Clip, Picture, writable
from chiasm.data.media import Media
from chiasm.data.photos import Photo
from chiasm.data.tables import Record, column_key
from chiasm.errors import DataError

MAX_TEXT_CHARACTERS = 100_000
MAX_PHOTOS_IN_ROW = 16

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def one_text(cell: Any, role: str) -> str:
    if isinstance(cell, list | tuple | np.ndarray | Mapping | bytes):
        raise DataError(f"its {role} is a {type(cell).__name__}; give one {role} in each row")
    text = as_text(cell)
    if len(text) > MAX_TEXT_CHARACTERS:
        raise DataError(f"its {role} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return unicodedata.normalize("NFC", " ".join(writable(text).split()))


def labels_in(cell: Any, separator: str | None) -> tuple[str, ...] | None:
    """An empty list says that no label applies. An empty cell says nothing, and gives None."""
    named = names_in(cell, separator, "label")
    return tuple(sorted(set(named))) if named or as_list(cell, separator) == [] else None


def names_in(cell: Any, separator: str | None, role: str) -> tuple[str, ...]:
    items = as_list(cell, separator)
    return tuple(name for item in ([cell] if items is None else items) if (name := one_text(item, role)))


def fields_in(cell: Any) -> tuple[tuple[str, str], ...]:
    """A column may hold a whole table, and a field several values."""
    fields, outer = [], _fields_or_itself("", cell)
    for name, value in outer:
        for inner_name, inner in _fields_or_itself(name, value):
            items = inner if isinstance(inner, list | tuple | np.ndarray) else [inner]
            if text := ", ".join(filter(None, (one_text(item, "table field") for item in items))):
                names = [name, inner_name] if isinstance(value, Mapping) and outer[1:] else [inner_name]
                fields.append((column_key(" ".join(one_text(each, "table field") for each in names)), text))
    return tuple(fields)


def _fields_or_itself(name: Any, cell: Any) -> list[tuple[Any, Any]]:
    too_long = isinstance(cell, str) and len(cell) > MAX_TEXT_CHARACTERS  # `one_text` refuses it.
    fields = None if too_long else as_fields(cell)
    return [(name, cell)] if fields is None else fields


def clips_in(record: Record, sources: Mapping[str, Source], folder: Path) -> tuple[Clip, ...]:
    def file_of(source: Source | None) -> Media | None:
        if source is None:
            return None
        if isinstance(cell := _content(source.read(record.cells)), list | tuple | np.ndarray):
            raise DataError(f"its {source.role} is a {type(cell).__name__}; give one file, or its bytes")
        return cell if isinstance(cell, bytes) else path_in(cell, folder, source.role)

    clips = []
    for role in (role for role in CLIP_ROLES if role in sources):
        own, video = file_of(sources[role]), file_of(sources[role].video)
        if own is not None and own != video:
            clips.append(Clip(role, own))
        elif video is not None and not is_stored(video):
            clips.append(Clip(role, video, is_track=True))
    return tuple(clips)


def pictures_in(cell: Any, folder: Path, separator: str | None) -> tuple[Picture, ...]:
    # A separator may be part of a file's name too.
    is_file = separator and isinstance(cell, str) and os.path.isfile(folder / cell.strip())  # noqa: PTH113
    items = None if is_file else as_list(cell, separator)
    found = [
        photo for item in ([cell] if items is None else items) if (photo := _photo(item, folder)) is not None
    ]
    if len(found) > MAX_PHOTOS_IN_ROW:
        raise DataError(f"it has {len(found)} photos; the limit is {MAX_PHOTOS_IN_ROW}")
    return tuple(Picture(photo) for photo in found)


def _photo(cell: Any, folder: Path) -> Photo | None:
    cell = _content(cell)
    return cell if isinstance(cell, bytes | Image.Image | np.ndarray) else path_in(cell, folder, "image")


def _content(cell: Any) -> Any:
    """Hugging Face datasets store a file as a mapping."""
    return (cell.get("bytes") or cell.get("path")) if isinstance(cell, Mapping) else cell


def path_in(cell: Any, folder: Path, role: str) -> Path | None:
    if not (written := os.fspath(cell) if isinstance(cell, os.PathLike) else as_text(cell)):
        return None
    if _URL.match(written):
        advice = "with img2dataset" if role == "image" else "first"
        raise DataError(f"its {role} is a URL, and Chiasm fetches none; download {written} {advice}")
    return folder / written.replace("\\", "/")


def is_stored(source: Media) -> bool:
    """Whether it holds a clip's features, not the clip."""
    return isinstance(source, Path) and source.suffix.lower() == ".npy"
