"""Visual Dialog (Das et al., 2017), v1.0 and v0.9."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from chiasm.data.formats.finding import CocoPhotos, annotation_files, names_in, refuse_several
from chiasm.data.formats.reading import Record, Row, blaming, checked, load, pick
from chiasm.data.formats.subsets import split_columns, subset_in, subset_of


class _Round(Record):
    question: int
    answer: int | None = None
    answer_options: list[int] = Field(default_factory=list)
    gt_index: int | None = None


class _Dialog(Record):
    image_id: int
    caption: str
    dialog: list[_Round]


class _Data(Record):
    questions: list[str]
    answers: list[str]
    dialogs: list[Any]  # Checked one at a time: train's options take gigabytes.


class _File(Record):
    split: str
    data: _Data


class _Dense(Record):
    image_id: int
    round_id: int
    relevance: list[float] = Field(validation_alias=AliasChoices("gt_relevance", "relevance"))


def read(source: Path, images: Path | None) -> Iterator[Row]:
    files = annotation_files(source, *(f"visdial_?.?_{split}.json" for split in ("train", "val", "test")))
    refuse_several(source, files, lambda file: file.name.rpartition("_")[0])  # v0.9's val is in v1.0's train.
    photos = CocoPhotos(source, images)
    for file in files:
        content = load(file, _File)
        subset = subset_in(content.split) or subset_of(file)
        dense = [name for name in sorted(names_in(file.parent)) if name.startswith(f"{file.stem}_dense")]
        relevance = {
            f"{each.image_id}-{each.round_id}": each.relevance
            for name in dense
            if name.endswith(".json")
            for each in load(file.parent / name, list[_Dense])
        }
        for number, record in enumerate(content.data.dialogs):
            content.data.dialogs[number] = None
            with blaming(file, f"data.dialogs[{number}]"):
                dialog = checked(record, _Dialog)
                rows = list(_rows(dialog, content.data, relevance))
            if subset != "train" and content.split.endswith("2018"):
                folder = f"VisualDialog_{content.split}"
                photo = photos.find(f"{folder}_{dialog.image_id:012}.jpg", folder)
            else:
                photo = photos.numbered(dialog.image_id, f"{subset}2014")
            # A test dialog's earlier rounds are only history.
            for row in rows[-1:] if subset == "test" else rows:
                yield row | {"image": photo} | split_columns(subset)


def _rows(dialog: _Dialog, data: _Data, relevance: dict[str, list[float]]) -> Iterator[Row]:
    history = [dialog.caption]
    for number, each in enumerate(dialog.dialog, 1):
        id, question = f"{dialog.image_id}-{number}", pick(data.questions, each.question, "question")
        answer = None if each.answer is None else pick(data.answers, each.answer, "answer")
        choices = [pick(data.answers, option, "answer") for option in each.answer_options]
        if each.gt_index is not None:
            pick(choices, each.gt_index, "answer option")
        if id in relevance and len(relevance[id]) != len(choices):
            raise ValueError(f"round {number} has {len(choices)} options but {len(relevance[id])} relevances")
        yield {
            "id": id,
            "text": question,
            "context": "\n".join(history),
            "choices": choices or None,
            "label": each.gt_index,
            "relevance": relevance.get(id),
            "target": answer,
        }
        history.append(f"{question}? {answer or ''}")
