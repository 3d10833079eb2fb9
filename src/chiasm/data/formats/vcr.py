"""Visual Commonsense Reasoning (Zellers et al., 2019)."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from pydantic import Field

from chiasm.console import log
from chiasm.data.formats.boxes import Scaler, Sized
from chiasm.data.formats.finding import Photos, annotation_files
from chiasm.data.formats.reading import Record, Row, blaming, load, load_lines, pick, tidy
from chiasm.data.formats.subsets import split_columns, subset_of
from chiasm.errors import listing

_Words = list[str | list[int]]  # A list of numbers names objects.


class _Question(Record):
    """The `*_orig` and `*_match_iter` fields give the labels away, and are not read."""

    annot_id: str
    img_fn: str
    metadata_fn: str
    objects: list[str]
    question: _Words
    answer_choices: list[_Words] = Field(min_length=4, max_length=4)
    rationale_choices: list[_Words] = Field(min_length=4, max_length=4)
    answer_label: int | None = Field(None, ge=0, le=3)
    rationale_label: int | None = Field(None, ge=0, le=3)


class _Objects(Sized):
    boxes: list[tuple[float, float, float, float, float]]  # The last is the detector's score.


def read(source: Path, images: Path | None) -> Iterator[Row]:
    photos, scaler, absent = Photos(source, images), Scaler(), []

    def find(name: str) -> Path:
        path = PurePosixPath(name)
        return photos.find(path.name, f"vcr1images/{path.parent}", str(path.parent))

    @cache
    def boxes_of(photo: Path, file: Path) -> list[list[float]] | None:
        if not file.exists():
            absent.append(str(file))
            return None
        objects = load(file, _Objects)
        return scaler.fit([box[:4] for box in objects.boxes], photo, objects.size)

    for file in annotation_files(source, "train.jsonl", "val.jsonl", "test.jsonl"):
        split = split_columns(subset_of(file))
        for place, each in load_lines(file, _Question):
            with blaming(file, place):
                boxes = boxes_of(photo := find(each.img_fn), find(each.metadata_fn))
                if boxes is not None and len(boxes) != len(each.objects):
                    raise ValueError(f"it has {len(each.objects)} objects but {len(boxes)} boxes")
                rows = list(_rows(each, split["split"] == "train"))
            yield from (row | {"image": photo, "boxes": boxes, "set": each.annot_id} | split for row in rows)
    if absent:
        log.warning(
            f"{len(absent):,} box files are absent, so their rows have no boxes: {listing(absent, 1)}."
        )


def _rows(each: _Question, training: bool) -> Iterator[Row]:
    yield {"id": f"{each.annot_id}/answer", "label": each.answer_label} | _texts(each, each.answer_choices)
    # The leaderboard wants the rationales scored under every answer.
    for number, answer in enumerate(each.answer_choices):
        if (true := number == each.answer_label) or not training:
            row = {
                "id": f"{each.annot_id}/rationale/{number}",
                "label": each.rationale_label if true else None,
            }
            yield row | _texts(each, each.rationale_choices, answer)


def _texts(each: _Question, choices: list[_Words], context: _Words | None = None) -> Row:
    mentions: list[Row] = []

    def spell(words: _Words, column: str, choice: int | None = None) -> str:
        text = ""
        for word in words:
            if isinstance(word, str):
                text += f"{word} " if (word := tidy(word)) else ""
                continue
            for position, box in enumerate(word):
                # The number tells two people apart for a model that reads no mentions.
                name = f"{tidy(pick(each.objects, box, 'object'))} {box + 1}"
                text += "and " if position else ""
                span = [len(text), len(text) + len(name)]
                mentions.append({"in": column, "choice": choice, "span": span, "box": box})
                text += f"{name} "
        return text.rstrip()

    return {
        "text": spell(each.question, "text"),
        "context": None if context is None else spell(context, "context"),
        "choices": [spell(words, "choice", number) for number, words in enumerate(choices)],
        "mentions": mentions,
    }
