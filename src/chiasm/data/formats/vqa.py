"""VQA v2 (Goyal et al., 2017), and OK-VQA (Marino et al., 2019), which has its layout."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chiasm.data.formats.finding import CocoPhotos, annotation_files, companion
from chiasm.data.formats.reading import Record, Row, blaming, load, pick, read_json
from chiasm.data.formats.subsets import split_columns
from chiasm.errors import DataError

_COCO_SET = re.compile(r"(train|val|test|test-dev)20\d\d")


@dataclass(slots=True)  # There are millions, and a `Record` is ten times the size.
class _Answer:
    answer: str


class _Annotation(Record):
    question_id: str
    answers: list[_Answer]
    answer_type: str | None = None


class _Annotations(Record):
    annotations: list[_Annotation]


class _Question(Record):
    question_id: str
    image_id: int
    question: str


class _AnsweredQuestion(_Question):
    """MiniGPT-4's export is one flat list of these."""

    answers: list[str]


class _Questions(Record):
    questions: list[_Question]
    data_subtype: str = ""


def read_vqa(source: Path, images: Path | None) -> Iterator[Row]:
    return _read(source, images, "v2_OpenEnded_mscoco_*_questions.json")


def read_okvqa(source: Path, images: Path | None) -> Iterator[Row]:
    for row in _read(source, images, "OpenEnded_mscoco_*_questions.json", "okvqa_*.json"):
        # Its published scores are on val2014, so no checkpoint may be chosen there.
        yield row | {"split": "test", "subset": "val"} if row["split"] == "val" else row


def _read(source: Path, images: Path | None, *patterns: str) -> Iterator[Row]:
    photos, test_dev = CocoPhotos(source, images), set()
    # Test-dev is a part of test, and comes first by name.
    for file in annotation_files(source, *patterns):
        if "annotations" in file.name:
            file = _renamed(file, ("mscoco_", "OpenEnded_mscoco_"), ("annotations", "questions"))
        for row in _rows(file, photos):
            if row["subset"] == "test-dev":
                test_dev.add(row["id"])
            elif row["id"] in test_dev:
                continue
            yield row


def _rows(file: Path, photos: CocoPhotos) -> Iterator[Row]:
    if isinstance(content := read_json(file), list):
        listed = _Questions(questions=[*load(file, list[_AnsweredQuestion], content)])
    else:
        listed = load(file, _Questions, content)
    del content
    if not (coco_set := _COCO_SET.search(f"{file.name} {listed.data_subtype}")):
        raise DataError(f"Neither the name of {file} nor its data_subtype gives a COCO set, such as val2014.")
    folder, split = coco_set[0].replace("-dev", ""), split_columns(coco_set[1])
    if split["split"] == "test":
        targets: dict[str, Row] = {each.question_id: {} for each in listed.questions}
    else:
        targets = _targets(file, listed.questions)
    for each in listed.questions:
        with blaming(file):
            target = pick(targets, each.question_id, "annotation for question")
        row = {"id": each.question_id, "image": photos.numbered(each.image_id, folder), "text": each.question}
        yield row | target | split


def _targets(file: Path, questions: list[_Question]) -> dict[str, Row]:
    if inline := {
        q.question_id: {"answers": q.answers} for q in questions if isinstance(q, _AnsweredQuestion)
    }:
        return inline
    file = _renamed(file, ("OpenEnded_", ""), ("questions", "annotations"))
    return {
        each.question_id: {"answers": [one.answer for one in each.answers], "answer_type": each.answer_type}
        for each in load(file, _Annotations).annotations
    }


def _renamed(file: Path, *changes: tuple[str, str]) -> Path:
    name = file.name
    for old, new in changes:
        name = name.replace(old, new)
    return companion(file, name)
