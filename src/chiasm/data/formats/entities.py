"""Flickr30k Entities (Plummer et al., 2015): the boxes of the phrases in each caption."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.resources.abc import Traversable
from pathlib import Path
from xml.etree import ElementTree

from chiasm.console import log
from chiasm.data.formats.boxes import Box, Scaler, Size, Sized
from chiasm.data.formats.finding import FlickrPhotos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, checked, read_words, tidy
from chiasm.data.formats.subsets import splits_from_lists
from chiasm.errors import DataError, listing

_PHRASE = re.compile(r"\[/EN#(?P<chain>\d+)/(?P<type>\S+) (?P<words>[^\]]*?) ?\]")


class _Corners(Record):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """`source` is the folder, with its annotations zipped or not, or annotations.zip."""
    unpacked = (source / "Sentences").is_dir()
    archive = None if unpacked else annotation_files(source, "annotations.zip")[0]
    folder = archive.parent if archive else source
    lists = [path for split in ("train", "val", "test") if (path := folder / f"{split}.txt").exists()]
    photos, scaler = FlickrPhotos(source, images), Scaler()
    with ExitStack() as stack, blaming(archive or source):
        root: Traversable = zipfile.Path(stack.enter_context(zipfile.ZipFile(archive))) if archive else source
        sentences, annotations = _by_id(root / "Sentences", ".txt"), _by_id(root / "Annotations", ".xml")
        if lacking := sorted(sentences.keys() - annotations.keys()):
            log.warning(
                f"Left out {len(lacking):,} photos with no file in Annotations: {listing(lacking, 3)}."
            )
        ids = sorted(sentences.keys() & annotations.keys())
        for id, split in splits_from_lists({path: read_words(path) for path in lists}, ids).items():
            photo, (size, chains) = photos.named(f"{id}.jpg"), _read_boxes(annotations[id])
            for row, chain in _read_phrases(sentences[id], id):
                if chain in chains:
                    boxes = scaler.fit(chains[chain], photo, size)
                    yield row | {"image": photo, "target_boxes": boxes, "split": split}


def _by_id(folder: Traversable, suffix: str) -> dict[str, Traversable]:
    files = [file for file in folder.iterdir() if not file.name.startswith(".")] if folder.is_dir() else []
    if found := {file.name.removesuffix(suffix): file for file in files if file.name.endswith(suffix)}:
        return found
    raise DataError(f"Cannot find any {suffix} file in {folder}.")


def _read_boxes(file: Traversable) -> tuple[Size | None, dict[str, list[Box]]]:
    with blaming(file):
        tree = ElementTree.fromstring(file.read_bytes())
    with blaming(file, "size"):
        size = checked({field.tag: field.text for field in tree.iterfind("size/*")}, Sized).size
    chains: dict[str, list[Box]] = {}
    for number, each in enumerate(tree.iterfind("object"), 1):
        if fields := {field.tag: field.text for field in each.iterfind("bndbox/*")}:
            with blaming(file, f"object {number}"):
                at = checked(fields, _Corners)
            for name in each.iterfind("name"):
                # The file counts from 1. The makers' reader takes 1 from all four.
                box = at.xmin - 1, at.ymin - 1, at.xmax - 1, at.ymax - 1
                chains.setdefault((name.text or "").strip(), []).append(box)
    return size, chains


def _read_phrases(file: Traversable, id: str) -> Iterator[tuple[Row, str]]:
    with blaming(file):
        lines = file.read_bytes().decode("utf-8-sig").split("\n")
    for number, line in enumerate(map(tidy, lines)):
        text = _PHRASE.sub(r"\g<words>", line)
        if "[/EN#" in text:
            raise DataError(
                f"{file}, line {number + 1}: a phrase is not written as `[/EN#chain/type words]`."
            )
        markup = 0
        for position, phrase in enumerate(_PHRASE.finditer(line)):
            start, length = phrase.start() - markup, len(phrase["words"])
            markup += len(phrase[0]) - length
            row = {"id": f"{id}#{number}#{position}", "text": text, "span": [start, start + length]}
            yield row | {"type": phrase["type"]}, phrase["chain"]
