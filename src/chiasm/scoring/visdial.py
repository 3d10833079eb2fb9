"""Visual Dialog v1.0: the rank of the true answer in every round, and NDCG in one round of each dialog."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeFloat

from chiasm.console import log
from chiasm.data.formats.reading import Record, blaming, load, pick
from chiasm.metrics.ranking import ndcg, rank_scores, ranks_of
from chiasm.scoring.matching import match


class _Round(Record):
    answer_options: tuple[int, ...] = ()
    gt_index: int | None = None


class _Dialog(Record):
    image_id: str
    dialog: list[_Round]


class _Data(Record):
    dialogs: list[_Dialog]


class _Dialogs(Record):
    data: _Data


class _OfRound(Record):
    image_id: str
    round_id: int

    @property
    def id(self) -> str:
        return f"{self.image_id}-{self.round_id}"


class _Dense(_OfRound):
    relevance: list[NonNegativeFloat] = Field(validation_alias=AliasChoices("gt_relevance", "relevance"))


class _Prediction(_OfRound):
    ranks: list[int] | None = None
    scores: list[float] = Field(default_factory=list)


def score(predictions: Path, references: Path) -> dict[str, float]:
    rounds = {
        f"{dialog.image_id}-{number}": each
        for dialog in load(references, _Dialogs).data.dialogs
        for number, each in enumerate(dialog.dialog, 1)
        if each.gt_index is not None
    }
    given = match(predictions, ((each.id, each) for each in load(predictions, list[_Prediction])), rounds)
    ranks, of_truth = {}, []
    for id, each in rounds.items():
        with blaming(predictions, f"round {id}"):
            ranks[id] = _ranks(given[id], len(each.answer_options))
        with blaming(references, f"round {id}"):
            of_truth.append(pick(ranks[id], each.gt_index, "option"))
    return _ndcg(ranks, references) | rank_scores(of_truth)


def _ranks(prediction: _Prediction, options: int) -> list[int]:
    ranks = prediction.ranks or ranks_of(prediction.scores).tolist()
    # Shared ranks would let every option come first.
    if not np.array_equal(np.sort(ranks), np.arange(options) + 1):
        raise ValueError(f"`ranks` must hold each of 1 to {options} once, or else `scores` {options} numbers")
    return ranks


def _ndcg(ranks: Mapping[str, list[int]], references: Path) -> dict[str, float]:
    names = (f"{references.stem}_dense_annotations.json", "dense_annotations.json")
    file = next(filter(Path.is_file, map(references.with_name, names)), None)
    if file is None:
        log.warning(f"No NDCG: it needs {names[0]} beside {references}.")
        return {}
    scores = []
    for each in load(file, list[_Dense]):
        if each.id in ranks:
            with blaming(file, f"round {each.id}"):
                if len(each.relevance) != len(ranks[each.id]):
                    raise ValueError(f"it has {len(each.relevance)} values for {len(ranks[each.id])} options")
            scores.append(ndcg(ranks[each.id], each.relevance))
    if not scores:
        log.warning(f"No NDCG: {file} covers no round of {references}.")
        return {}
    return {"ndcg": fmean(scores)}
