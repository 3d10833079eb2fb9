"""Room-to-Room (Anderson et al., 2018)."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import Field

from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, load, tidy
from chiasm.data.formats.subsets import split_columns, subset_of


class _Route(Record):
    path_id: str
    scan: str
    path: list[str] = Field(min_length=1)  # In test, only the start.
    heading: float
    instructions: list[str]


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """It has graphs in place of photos, so `images` names their folder."""
    graphs = Photos(source, images)
    for file in annotation_files(source, "R2R_train.json", "R2R_val_*seen.json", "R2R_test.json"):
        split = split_columns(subset_of(file))
        for route in load(file, list[_Route]):
            for number, text in enumerate(route.instructions):
                yield {
                    "id": f"{route.path_id}_{number}",
                    "text": tidy(text),
                    "graph": graphs.find(f"{route.scan}_connectivity.json", "connectivity"),
                    "path": route.path,
                    "heading": route.heading,
                    "scan": route.scan,
                } | split
