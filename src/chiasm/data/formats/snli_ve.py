"""SNLI-VE (Xie et al., 2019), the SNLI lines that it is made from, and e-SNLI-VE's tables."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import AliasChoices, Field

from chiasm.console import log
from chiasm.data.formats.finding import FlickrPhotos, annotation_files, refuse_several
from chiasm.data.formats.reading import Record, Row, load_csv, load_lines
from chiasm.data.formats.subsets import split_columns, subset_of


class _Pair(Record):
    """The caption and the explanation are not read: either would stand in for the photo."""

    id: str = Field(validation_alias="pairID")
    photo: str = Field(validation_alias=AliasChoices("Flickr30K_ID", "Flickr30kID", "pairID"))
    hypothesis: str = Field(validation_alias=AliasChoices("sentence2", "hypothesis"))
    gold_label: Literal["entailment", "neutral", "contradiction", "-"]


def read(source: Path, images: Path | None) -> Iterator[Row]:
    files = annotation_files(source, "snli_ve_*.jsonl", "esnlive_*.csv")
    refuse_several(source, files, lambda file: file.suffix)
    photos, unusable = FlickrPhotos(source, images), 0
    for file in files:
        split = split_columns(subset_of(file))
        for _, pair in (load_csv if file.suffix == ".csv" else load_lines)(file, _Pair):
            if pair.gold_label == "-" or "vg_" in pair.id:
                unusable += 1
                continue
            photo = photos.named(pair.photo.partition(".jpg")[0] + ".jpg")
            yield {"id": pair.id, "image": photo, "text": pair.hypothesis, "label": pair.gold_label} | split
    if unusable:
        log.warning(f"Left out {unusable:,} pairs with no agreed label or no Flickr photo, as SNLI-VE does.")
