"""Where a download keeps its annotation files and its photos."""

import glob
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from chiasm.data.formats.reading import blaming
from chiasm.errors import DataError, listing

_FLICKR_SECRET = re.compile(r"_[0-9a-f]+(?=\.)")
_COCO_PREFIX = re.compile(r"^COCO_[^_]+_")
_COCO_FOLDERS = ("train2014", "val2014", "test2015", "test2014", "train2017", "val2017", "test2017")


def annotation_files(source: Path, *patterns: str) -> list[Path]:
    """`source` if it is a file; else what the patterns match in it and in the folders just below."""
    if not source.is_dir():
        return [source]
    found = {path for pattern in patterns for depth in ("", "*/") for path in source.glob(depth + pattern)}
    if files := [path for path in found if path.is_file() and not path.name.startswith(".")]:
        return sorted(files, key=lambda path: (path.name, path))
    raise DataError(f"Cannot find {' or '.join(patterns)} in {source}.")


def companion(file: Path, name: str) -> Path:
    """Beside `file`, or in a folder beside its folder, where each archive was unpacked into its own."""
    if (beside := file.with_name(name)).exists():
        return beside
    return min(file.parent.parent.glob(f"*/{glob.escape(name)}"), default=beside)


def refuse_several(source: Path, files: list[Path], kind: Callable[[Path], object] = str) -> None:
    """For editions of a dataset whose rows overlap, or whose splits disagree."""
    if len(set(map(kind, files))) > 1:
        names = listing(str(path.relative_to(source)) for path in files)
        raise DataError(f"{source} holds datasets that overlap: {names}. Name one file as the source.")


def names_in(folder: Path) -> frozenset[str]:
    """Empty if there is no such folder."""
    with blaming(folder):
        return frozenset(os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208 (no Path for each)


class Photos:
    """Finds photos under --images, or else in and beside the source. Each folder is listed once."""

    def __init__(self, source: Path, images: Path | None) -> None:
        root = source if source.is_dir() else source.parent
        near = [root, root / "images", root.parent, root.parent / "images"]
        self._images, self._bases = images, [images] if images else near
        self._home = root.parent if root.name == "annotations" else root
        self._places, self._listing = cache(self._list_places), cache(self._list)
        self.find = cache(self._find)  # A photo has many rows.

    def _find(self, name: str, *folders: str) -> Path:
        """`folders` are the makers' names for where it may be. An absent photo gets its likeliest path."""
        places = self._places(folders)
        for place in places:
            names = self._listing(place)
            if found := names.get(name) or names.get(self.key(name)):
                return place / found
        expected = [place for base in self._bases if (place := base / folders[0]) in places]
        return (expected[0] if expected else self._images or self._home / folders[0]) / name

    def key(self, name: str) -> str:
        """What all of a photo's names have in common."""
        return name

    def _list_places(self, folders: tuple[str, ...]) -> list[Path]:
        named = [base / folder for folder in folders for base in self._bases]
        return [place for place in named + self._bases if os.path.isdir(place)]  # noqa: PTH112 (never raises)

    def _list(self, folder: Path) -> dict[str, str]:
        names = sorted(names_in(folder))
        return {self.key(name): name for name in names} | {name: name for name in names}


class CocoPhotos(Photos):
    """The 2014 and 2017 editions hold the same photos, in other folders and under other names."""

    def key(self, name: str) -> str:
        return _COCO_PREFIX.sub("", name)

    def named(self, name: str, folder: str) -> Path:
        # RefCOCO's instructions put them in images/mscoco/images.
        return self.find(name, folder, *_COCO_FOLDERS, f"mscoco/images/{folder}")

    def numbered(self, id: int, folder: str) -> Path:
        return self.named(f"COCO_{folder}_{id:012}.jpg", folder)


class FlickrPhotos(Photos):
    """Flickr30k's `<id>.jpg` is Flickr8k's `<id>_<hash>.jpg`."""

    def key(self, name: str) -> str:
        return _FLICKR_SECRET.sub("", name)

    def named(self, name: str) -> Path:
        folders = ["flickr30k-images", "flickr30k_images", "Flicker8k_Dataset"]
        return self.find(name, *(folders if name == self.key(name) else reversed(folders)))
