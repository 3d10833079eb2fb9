"""Karpathy and Fei-Fei's (2015) splits of COCO, Flickr30k and Flickr8k."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from chiasm.data.features.keys import photo_key
from chiasm.data.formats.coco import caption_rows
from chiasm.data.formats.finding import CocoPhotos, FlickrPhotos, annotation_files, refuse_several
from chiasm.data.formats.reading import Record, Row, blaming, load, read_json
from chiasm.data.formats.subsets import split_columns, subset_of

_PATTERNS = (
    "dataset_coco.json",
    "dataset_flickr*.json",
    *(f"coco_karpathy_{split}.json" for split in ("train", "val", "test")),
)


class _Sentence(Record):
    raw: str


class _Image(Record):
    filename: str
    filepath: str | None = None  # COCO's folder, which the split does not tell
    split: str
    sentences: list[_Sentence]


class _Dataset(Record):
    images: list[_Image]


class _Exported(Record):
    """`coco_karpathy_<split>.json`, a flat list. In train, each caption has a record of its own."""

    image: str
    caption: list[str] | str


def read(source: Path, images: Path | None) -> Iterator[Row]:
    files = annotation_files(source, *_PATTERNS)
    refuse_several(source, files, lambda file: file.name.startswith("coco_karpathy") or file.name)
    coco, flickr = CocoPhotos(source, images), FlickrPhotos(source, images)
    for file in files:
        for each in _images(file):
            with blaming(file, each.filename):
                split = split_columns(each.split)
            photo = coco.named(each.filename, each.filepath) if each.filepath else flickr.named(each.filename)
            for row in caption_rows(photo_key(each.filename), photo, [one.raw for one in each.sentences]):
                yield row | split


def _images(file: Path) -> list[_Image]:
    if not isinstance(content := read_json(file), list):
        return load(file, _Dataset, content).images
    sentences: dict[PurePosixPath, list[_Sentence]] = {}
    for each in load(file, list[_Exported], content):
        texts = [each.caption] if isinstance(each.caption, str) else each.caption
        sentences.setdefault(PurePosixPath(each.image), []).extend(_Sentence(raw=text) for text in texts)
    split = subset_of(file)
    return [
        _Image(filename=path.name, filepath=path.parent.name, split=split, sentences=its)
        for path, its in sentences.items()
    ]
