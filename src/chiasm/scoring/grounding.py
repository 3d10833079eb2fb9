"""Referring expressions and phrases: is a true box among the first few given?"""

from pathlib import Path

from pydantic import Field

from chiasm.console import log
from chiasm.data.formats.boxes import Box
from chiasm.data.formats.reading import Record, load_lines
from chiasm.metrics.boxes import enclosing, grounding_recall, hit_rank
from chiasm.scoring.breakdowns import breakdown
from chiasm.scoring.matching import some
from chiasm.scoring.parts import Reference, match_parts, read_examples


class _Phrase(Reference):
    target_boxes: list[Box] = Field(min_length=1)
    type: str = ""  # Several are joined by "/".


class _Prediction(Record):
    id: str
    boxes: list[Box]  # best first


def score_refcoco(predictions: Path, references: Path) -> dict[str, float]:
    phrases, ranked = _read("refcoco", predictions, references)
    parts = [each.part.replace("+", "_plus") for each in phrases]
    scores = grounding_recall(ranked, (each.target_boxes for each in phrases))
    return scores | (breakdown("r1", _first_is_right(phrases, ranked), parts) if len(set(parts)) > 1 else {})


def score_entities(predictions: Path, references: Path) -> dict[str, float]:
    """Any of a phrase's boxes will do, except for `merged_`, where the target is the box around them all."""
    phrases, ranked = _read("flickr30k-entities", predictions, references)
    merged = grounding_recall(ranked, (enclosing(each.target_boxes) for each in phrases))
    typed = [
        (mark, type)
        for mark, each in zip(_first_is_right(phrases, ranked), phrases, strict=True)
        for type in each.type.split("/")
    ]
    return {
        **grounding_recall(ranked, (each.target_boxes for each in phrases)),
        **{f"merged_{name}": value for name, value in merged.items()},
        **breakdown("r1", *zip(*typed, strict=True)),
    }


def _read(format: str, predictions: Path, references: Path) -> tuple[list[_Phrase], list[list[Box]]]:
    given = [(each.id, each.boxes) for _, each in load_lines(predictions, _Prediction)]
    if inverted := [id for id, boxes in given if any(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes)]:
        log.warning(
            f"{predictions}: boxes end before they start, and so miss, for {some(inverted)}. "
            "A box is [x1, y1, x2, y2], not [x, y, width, height]."
        )
    return match_parts(predictions, given, read_examples(format, references, _Phrase))


def _first_is_right(phrases: list[_Phrase], ranked: list[list[Box]]) -> list[float]:
    pairs = zip(ranked, phrases, strict=True)
    return [100.0 * (hit_rank(boxes[:1], each.target_boxes) == 1) for boxes, each in pairs]
