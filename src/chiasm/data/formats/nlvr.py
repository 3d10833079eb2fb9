"""NLVR (Suhr et al., 2017) and NLVR2 (Suhr et al., 2019). Their .json files are JSON Lines."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from chiasm.console import log
from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, load_lines
from chiasm.data.formats.subsets import split_columns, subset_of

_ORDERS = range(6)  # NLVR draws each scene's three boxes in every order.


class _Scene(Record):
    identifier: str = Field(pattern=r"^\d+-\d+$")
    sentence: str
    directory: str
    label: Literal["true", "false"] | None = None


class _PhotoPair(Record):
    identifier: str = Field(pattern=r"^\w+-\d+-\d+-\d+$")
    sentence: str
    directory: str = ""
    label: Literal["True", "False"] | None = None


def read_nlvr(source: Path, images: Path | None) -> Iterator[Row]:
    photos = Photos(source, images)
    for file in annotation_files(source, "train.json", "dev.json", "test.json"):
        subset, drawn = subset_of(file), []
        for _, scene in load_lines(file, _Scene):
            folders = f"{subset}/images/{scene.directory}", scene.directory
            names = (f"{subset}-{scene.identifier}-{order}.png" for order in _ORDERS)
            drawn.append((scene, [photos.find(name, *folders) for name in names]))
        orders = [order for order in _ORDERS if any(paths[order].exists() for _, paths in drawn)] or _ORDERS
        if len(orders) < len(_ORDERS):
            log.warning(f"{file}: only {len(orders)} of each scene's 6 pictures are on disk and get rows.")
        for scene, paths in drawn:
            for order in orders:
                yield {
                    "id": paths[order].name,
                    "image": paths[order],
                    "text": scene.sentence,
                    "label": scene.label,
                    "set": f"{subset}-{scene.identifier.partition('-')[0]}",
                } | split_columns(subset)


def read_nlvr2(source: Path, images: Path | None) -> Iterator[Row]:
    photos = Photos(source, images)
    for file in annotation_files(source, "train.json", "dev.json", "test[12].json"):
        split = split_columns(subset_of(file))
        for _, each in load_lines(file, _PhotoPair):
            subset, photo_set, pair, sentence = each.identifier.split("-")
            folders = [f"{subset}/{each.directory}", each.directory, subset] if each.directory else [subset]
            yield {
                "id": each.identifier,
                "image": [
                    photos.find(f"{subset}-{photo_set}-{pair}-img{side}.png", *folders) for side in "01"
                ],
                "text": each.sentence,
                "label": each.label,
                "set": f"{subset}-{photo_set}-{sentence}",
            } | split
