"""M5Product (Dong et al., 2022): products with a title, a table, a photo, a video and its sound."""

import re
from collections.abc import Iterable
from pathlib import Path

from pydantic import AliasChoices, Field

from chiasm.console import log
from chiasm.data import photos
from chiasm.data.formats.finding import annotation_files, names_in, refuse_several
from chiasm.data.formats.reading import Record, Row, load, read_json, read_words
from chiasm.data.formats.subsets import splits_from_lists

_SPLIT_LIST = re.compile(r"(.*_)?(train|val|test)(_ids?)?(_list)?\.(txt|json)")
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
    refuse_several(source, files := annotation_files(source, "*id_label.json"))
    products, root = _products(files[0]), files[0].parent
    beside = sorted(names_in(root))
    media = {"image": _by_id([images or root / "images"], sorted(photos.SUFFIXES))} | {
        column: _by_id([root / name for name in beside if column in name.lower()], suffixes)
        for column, suffixes in _SUFFIXES.items()
    }
    if images and not media["image"]:  # The name alone finds a product's stored region features.
        media["image"] = {id: images / f"{id}.jpg" for id in products}
    lists = {root / name: _ids(root / name) for name in beside if _SPLIT_LIST.fullmatch(name)}
    split_of = splits_from_lists(lists, products) if lists else {}
    found = (f"{len(paths.keys() & products.keys()):,} with {column}" for column, paths in media.items())
    log.info(f"{len(products):,} products: {', '.join(found)}.")
    return [
        {"id": id, "text": product.title or None, "table": product.pv or None, "label": product.label}
        | {column: paths.get(id) for column, paths in media.items()}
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


def _ids(file: Path) -> list[str]:
    return read_words(file) if file.suffix == ".txt" else list(map(str, load(file, list[str | int])))
