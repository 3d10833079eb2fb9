"""GQA: exact answers to the balanced questions."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from pydantic import Field

from chiasm.console import log
from chiasm.data.formats.reading import Record, load
from chiasm.scoring.breakdowns import breakdown
from chiasm.scoring.matching import match


class _Types(Record):
    structural: str | None = None
    semantic: str | None = None

    @property
    def form(self) -> str | None:
        return self.structural and ("open" if self.structural == "query" else "binary")


class _Question(Record):
    answer: str | None = None
    balanced: bool = Field(True, alias="isBalanced")
    types: _Types = Field(default_factory=_Types)
    entailed: tuple[str, ...] = ()


class _Prediction(Record):
    id: str = Field(alias="questionId")
    prediction: str


def score(predictions: Path, references: Path) -> dict[str, float]:
    given = [(each.id, each.prediction) for each in load(predictions, list[_Prediction])]
    questions = load(references, dict[str, _Question])
    balanced = {id: each for id, each in questions.items() if each.balanced and each.answer is not None}
    answers = match(predictions, given, balanced, allow_others=True)
    marks = {id: 100.0 * (answers[id] == each.answer) for id, each in questions.items() if id in answers}
    scores, types = [marks[id] for id in balanced], [each.types for each in balanced.values()]
    return {
        "accuracy": fmean(scores),
        **_consistency(balanced, marks),
        **breakdown("accuracy", scores, (each.form for each in types)),
        **breakdown("accuracy_structural", scores, (each.structural for each in types)),
        **breakdown("accuracy_semantic", scores, (each.semantic for each in types)),
    }


def _consistency(balanced: Mapping[str, _Question], marks: Mapping[str, float]) -> dict[str, float]:
    """The mean, over the questions answered rightly, of the accuracy on what each entails."""
    entailed = {id: [other for other in each.entailed if other != id] for id, each in balanced.items()}
    if any(other not in marks for others in entailed.values() for other in others):
        log.info("No consistency: it needs *_all_questions.json as the references, with each one answered.")
        return {}
    means = [
        fmean(marks[other] for other in others) for id, others in entailed.items() if others and marks[id]
    ]
    return {"consistency": fmean(means or [0])}
