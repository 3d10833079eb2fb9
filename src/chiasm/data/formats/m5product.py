"""M5Product (Dong et al., 2022): products with a title, a table, a photo, a video and its sound."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from pydantic import AliasChoices, Field

from chiasm.console import log
from chiasm.data import photos
from chiasm.data.formats.finding import annotation_files, names_in
from chiasm.data.formats.reading import Record, Row, load, read_json, read_words
from chiasm.errors import DataError, listing

_SPLIT_LIST = re.compile(r"(.*_)?(?P<split>train|val|test)(_ids?)?(_list)?\.(txt|json)")
# In order of preference.
_SUFFIXES = {
    "video": (".mp4", ".mov", ".mkv", ".webm", ".avi", ".flv", ".npy"),
    "audio": (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".npy"),
}


class _Product(Record):
    """The makers' loaders use the first names, and their web page the second."""

    title: str | None = Field(validation_alias=AliasChoices("title", "caption"))
    pv: str | None = Field(None, validation_alias=AliasChoices("pv", "tabular"))
    label: str | None = None


class _ListedProduct(_Product):
    item_id: str


def read(source: Path, images: Path | None) -> list[Row]:
    file, *others = annotation_files(source, "*id_label.json")
    if others:
        names = listing(path.name for path in (file, *others))
        raise DataError(f"{source} has several label files: {names}. Name one as the source.")
    products, root = _products(file), file.parent
    beside = sorted(names_in(root))
    media = {"image": _by_id([images or root / "images"], sorted(photos.SUFFIXES))} | {
        column: _by_id([root / name for name in beside if column in name.lower()], suffixes)
        for column, suffixes in _SUFFIXES.items()
    }
    if images and not media["image"]:  # The name alone finds a product's stored region features.
        media["image"] = {id: images / f"{id}.jpg" for id in products}
    split_of = _splits(root, beside, products)
    found = (f"{len(files.keys() & products.keys()):,} with {column}" for column, files in media.items())
    log.info(f"{len(products):,} products: {', '.join(found)}.")
    return [
        {"id": id, "text": product.title or None, "table": product.pv or None, "label": product.label}
        | {column: files.get(id) for column, files in media.items()}
        | {"split": split_of.get(id, "train")}
        for id, product in products.items()
    ]


def _products(file: Path) -> dict[str, _Product]:
    if isinstance(content := read_json(file), list):
        return {product.item_id: product for product in load(file, list[_ListedProduct], content)}
    return load(file, dict[str, _Product], content)


def _by_id(folders: Iterable[Path], suffixes: Iterable[str]) -> dict[str, Path]:
    rank = {suffix: number for number, suffix in enumerate(suffixes)}
    files = [folder / name for folder in folders for name in sorted(names_in(folder))]
    files = [path for path in files if path.suffix.lower() in rank]
    return {path.stem: path for path in sorted(files, key=lambda path: -rank[path.suffix.lower()])}


def _splits(root: Path, names: Iterable[str], products: Collection[str]) -> dict[str, str]:
    split_of: dict[str, str] = {}
    for match in filter(None, map(_SPLIT_LIST.fullmatch, names)):
        path, split = root / match[0], match["split"]
        for id in map(str, read_words(path) if path.suffix == ".txt" else load(path, list[str | int])):
            if split_of.setdefault(id, split) != split:
                raise DataError(f"{path}: product {id} is also in a {split_of[id]} list.")
    if split_of and (unlisted := [id for id in products if id not in split_of]):
        log.warning(f"{len(unlisted):,} products are in no split list, so in train: {listing(unlisted, 3)}.")
    return split_of
