"""COCO captions (Chen et al., 2015), and nocaps (Agrawal et al., 2019), which has their layout."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pydantic import Field

from chiasm.data.formats.finding import CocoPhotos, Photos, annotation_files, refuse_several
from chiasm.data.formats.reading import Record, Row, blaming, load, pick, tidy
from chiasm.data.formats.subsets import split_columns, subset_of

_NOCAPS_PATTERNS = ("nocaps_val_*captions.json", "nocaps_test_image_info.json")
_PATTERNS = ("captions_train20??.json", "captions_val20??.json", "image_info_test201[47].json")


class _Image(Record):
    id: str
    file_name: str
    domain: str | None = None


class _Caption(Record):
    image_id: str
    caption: str


class _Captions(Record):
    images: list[_Image]
    annotations: list[_Caption] = Field(default_factory=list)


def read(source: Path, images: Path | None) -> Iterator[Row]:
    files, photos = annotation_files(source, *_PATTERNS, *_NOCAPS_PATTERNS), CocoPhotos(source, images)
    refuse_several(source, files, _year)  # Most of val2014 is in train2017.
    return _rows(files, lambda name, subset, file: photos.named(name, subset + _year(file)))


def read_nocaps(source: Path, images: Path | None) -> Iterator[Row]:
    files, photos = annotation_files(source, *_NOCAPS_PATTERNS), Photos(source, images)
    # The second folder is Open Images' own.
    return _rows(files, lambda name, subset, _: photos.find(name, subset, "validation"))


def _rows(files: list[Path], find: Callable[[str, str, Path], Path]) -> Iterator[Row]:
    for file in files:
        content, subset = load(file, _Captions), subset_of(file)
        texts: dict[str, list[str]] = {image.id: [] for image in content.images}
        for number, each in enumerate(content.annotations):
            with blaming(file, f"annotations[{number}]"):
                pick(texts, each.image_id, "image").append(each.caption)
        for image in content.images:
            photo = find(image.file_name, subset, file)
            for row in caption_rows(image.id, photo, texts[image.id]):
                yield row | {"domain": image.domain} | split_columns(subset)


def caption_rows(image_id: str, photo: Path, texts: Sequence[str]) -> list[Row]:
    """A photo of a hidden test set gets one row, with no text."""
    return [
        {"id": f"{image_id}#{number}", "image_id": image_id, "image": photo, "text": text}
        for number, text in enumerate([tidy(text) for text in texts] or [None])
    ]


def _year(file: Path) -> str:
    return year[0] if (year := re.search(r"20\d\d", file.name)) else ""
