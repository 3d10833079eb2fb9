"""Flickr8k (Hodosh, Young and Hockenmaier, 2013), and captions in its layout such as Flickr8k-CN."""

import re
from pathlib import Path
from typing import Any

from chiasm.console import log
from chiasm.data.formats.finding import names_in
from chiasm.data.tables import read_text
from chiasm.errors import DataError, listing

_CAPTIONS = "Flickr8k.token.txt"
_LISTS = {
    "train": "Flickr_8k.trainImages.txt",
    "val": "Flickr_8k.devImages.txt",
    "test": "Flickr_8k.testImages.txt",
}
# The official archive really is spelt "Flicker".
_PHOTO_FOLDERS = ("images", "Images", "Flicker8k_Dataset", "Flickr8k_Dataset/Flicker8k_Dataset")
_LINE = re.compile(r"(?P<id>(?P<name>[^#\s]+)#\S+)\s+(?P<text>.*)")


def read(source: Path, images: Path | None) -> list[dict[str, Any]]:
    """`source` is the dataset's folder, or a caption file of `name#n caption` lines."""
    root = source if source.is_dir() else source.parent
    near = [root, root / "Flickr8k_text", *([images.parent] if images else [])]
    captions = source if source.is_file() else _find([_CAPTIONS], near, "")
    images = images or _find(_PHOTO_FOLDERS, [root, root.parent], " Name the photos' folder with --images.")
    split_of = {
        name: split
        for split, file in _LISTS.items()
        for name in read_text(_find([file], near, " It belongs beside the captions or the photos.")).split()
    }
    present = names_in(images)
    rows, unlisted, absent = [], set(), set()
    for number, line in enumerate(read_text(captions).split("\n"), 1):
        if not line.strip():
            continue
        if not (match := _LINE.match(line.strip())):
            raise DataError(f"{captions}, line {number}: expected `name#n`, then the caption.")
        name = match["name"]
        if name not in split_of:
            unlisted.add(name)
        elif name not in present:
            absent.add(name)
        else:
            row = {"id": match["id"], "image": images / name, "text": match["text"], "split": split_of[name]}
            rows.append(row)
    if not rows:
        raise DataError(f"No caption in {captions} is of a listed photo in {images}.")
    for names, cause in ((unlisted, "are in none of the split lists"), (absent, f"are not in {images}")):
        if names:
            log.warning(f"Left out {len(names):,} photos that {cause}: {listing(sorted(names), 3)}.")
    return rows


def _find(names: tuple[str, ...] | list[str], folders: list[Path], advice: str) -> Path:
    for path in (folder / name for folder in folders for name in names):
        if path.exists():
            return path
    raise DataError(f"Cannot find {names[0]} in {folders[0]}.{advice}")
