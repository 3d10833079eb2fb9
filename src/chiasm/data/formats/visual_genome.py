"""Visual Genome's region descriptions (Krishna et al., 2017)."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from chiasm.data.formats.boxes import Scaler, Sized, from_corner_and_size
from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, checked, load, tidy


class _Region(Record):
    id: str = Field(validation_alias=AliasChoices("region_id", "id"))
    image_id: int
    phrase: str
    x: float
    y: float
    width: float
    height: float


class _Regions(Record):
    regions: list[_Region]


class _Image(Sized):
    id: int = Field(validation_alias=AliasChoices("image_id", "id"))
    url: str = ""
    coco_id: str | None = None


def read(source: Path, images: Path | None) -> Iterator[Row]:
    photos, scaler, unknown = Photos(source, images), Scaler(), _Image(id=0)
    for file in annotation_files(source, "region_descriptions.json"):
        sizes = file.with_name("image_data.json")
        known = {image.id: image for image in load(sizes, list[_Image])} if sizes.exists() else {}
        # Five million regions: check one photo's at a time, and let go of them.
        for number, record in enumerate(records := load(file, list[Any])):
            records[number] = None
            with blaming(file, f"[{number}]"):
                regions = checked(record, _Regions).regions
            for each in regions:
                image = known.get(each.image_id, unknown)
                folders = sorted(("VG_100K", "VG_100K_2"), reverse="VG_100K_2" in image.url)
                photo = photos.find(f"{each.image_id}.jpg", *folders)
                box = from_corner_and_size((each.x, each.y, each.width, each.height))
                yield {
                    "id": each.id,
                    "image": photo,
                    "text": tidy(each.phrase),
                    "target_boxes": scaler.fit([box], photo, image.size),
                    "coco_id": image.coco_id,
                    "split": "train",
                }
