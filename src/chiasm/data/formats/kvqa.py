"""KVQA (Shah et al., 2019): questions about named people."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import Field

from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, load

_SPLITS = {1: "train", 2: "val", 3: "test"}


class _Photo(Record):
    path: str = Field(validation_alias="imgPath")
    entities: list[str] = Field(validation_alias="NamedEntities")
    questions: list[str] = Field(validation_alias="Questions")
    answers: list[str] = Field(validation_alias="Answers")
    folds: list[Literal[1, 2, 3]] = Field(validation_alias="split", min_length=1)


def read(source: Path, images: Path | None) -> Iterator[Row]:
    photos = Photos(source, images)
    for file in annotation_files(source, "dataset.json"):
        for id, photo in load(file, dict[str, _Photo]).items():
            with blaming(file, id):
                if len(photo.questions) != len(photo.answers):
                    raise ValueError(
                        f"it has {len(photo.questions)} questions but {len(photo.answers)} answers"
                    )
            folds = [_SPLITS[fold] for fold in photo.folds]
            for number, (question, answer) in enumerate(zip(photo.questions, photo.answers, strict=True)):
                yield {
                    "id": f"{id}-{number}",
                    "image": photos.find(photo.path.rpartition("/")[2], "KVQAimgs"),
                    "text": question,
                    "answers": [answer],
                    "entities": photo.entities,
                    "split": folds[0],
                    "folds": folds,
                }
