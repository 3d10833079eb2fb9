"""GQA (Hudson and Manning, 2019)."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import AliasPath, Field

from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, load
from chiasm.data.formats.subsets import split_columns, subset_of


class _Question(Record):
    question: str
    image: str = Field(validation_alias="imageId")
    answer: str | None = None
    structure: str | None = Field(None, validation_alias=AliasPath("types", "structural"))


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """A folder gives the balanced questions. The `all` files repeat them, and are read only by name."""
    photos = Photos(source, images)
    for file in annotation_files(source, "*_balanced_questions.json"):
        split = split_columns(subset_of(file))
        for id, each in load(file, dict[str, _Question]).items():
            yield {
                "id": id,
                "image": photos.find(f"{each.image}.jpg", "images"),
                "text": each.question,
                "answers": None if each.answer is None else [each.answer],
                "answer_type": each.structure,
            } | split
