"""VQA v2 and OK-VQA, which share an evaluator."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from chiasm.data.formats.reading import Record, load, read_json
from chiasm.metrics.answers import soft_accuracy, soft_accuracy_before_2021
from chiasm.scoring.breakdowns import breakdown
from chiasm.scoring.matching import match


def _text(answer: Any) -> Any:
    """There are two million answers, too many to make a record of each."""
    return answer.get("answer") if isinstance(answer, dict) else answer


class _Annotation(Record):
    question_id: str
    answers: list[Annotated[str, BeforeValidator(_text)]] = Field(min_length=1)
    answer_type: str | None = None
    question_type: str | None = None


class _Annotations(Record):
    annotations: list[_Annotation]


class _Prediction(Record):
    question_id: str
    answer: str


def score(predictions: Path, references: Path) -> dict[str, float]:
    given = [(each.question_id, each.answer) for each in load(predictions, list[_Prediction])]
    questions = _read_annotations(references)
    answers = match(predictions, given, [each.question_id for each in questions])
    pairs = [(answers[each.question_id], each.answers) for each in questions]
    scores = [soft_accuracy(*pair) for pair in pairs]
    return {
        "accuracy": fmean(scores),
        "accuracy_before_2021": fmean(soft_accuracy_before_2021(*pair) for pair in pairs),
        **breakdown("accuracy", scores, (each.answer_type for each in questions)),
        **breakdown("accuracy_question", scores, (each.question_type for each in questions)),
    }


def _read_annotations(file: Path) -> list[_Annotation]:
    if isinstance(content := read_json(file), list):  # As MiniGPT-4 exports OK-VQA.
        return load(file, list[_Annotation], content)
    return load(file, _Annotations, content).annotations
