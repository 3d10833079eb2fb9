"""What `evaluate` checks and averages, around a task's own scores."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from chiasm.console import log
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus, spread
from chiasm.errors import DataError, listing, suggest
from chiasm.models.network import Network
from chiasm.objectives import OBJECTIVES
from chiasm.tasks import Pretraining
from chiasm.tasks.base import Scores, Task

_PHOTOS_TO_CHECK = 256


def mean_scores(task: Task, network: Network, corpus: Corpus, folds: int) -> Scores:
    scores = [task.evaluate(network, each) for each in _folds(corpus, folds)]
    if folds == 1:
        return scores[0]
    names = dict.fromkeys(name for each in scores for name in each)
    return {name: fmean(each[name] for each in scores if name in each) for name in names}


def _folds(corpus: Corpus, count: int) -> list[Corpus]:
    """COCO's 1K protocol scores its 5,000 test photos in five runs of 1,000, in the order of the file."""
    photos = len(corpus.first_rows_of_photos)
    if count > photos:
        raise DataError(f"Cannot make {count:,} --folds of {photos:,} photos.")
    of_rows = np.array(corpus.photo_numbers) * count // photos
    return [corpus.part(np.flatnonzero(of_rows == n)) for n in range(count)] if count > 1 else [corpus]


def skip_unknowable(task: Task, corpus: Corpus, region_classes: int) -> None:
    """Not every file of one detector's features holds its classes."""
    names = task.settings.objectives or []
    by_class = [name for name in names if OBJECTIVES[name].needs_classes]
    if by_class and task.name == Pretraining.name:
        some = spread([digest for digests in corpus.digests for digest in digests], _PHOTOS_TO_CHECK)
        if any(corpus.store.photo(digest).classes.shape[1] != region_classes for digest in some):
            log.warning(f"These photos lack the detector's classes, so {by_class[0]} is not scored.")
            others = [name for name in names if name not in by_class]
            task.settings = task.settings.model_copy(update={"objectives": others})


def refuse_unknown_labels(rows: Sequence[Row], labels: LabelSet) -> None:
    if strange := [row for row in rows if not row.fault and labels.unknown([row])]:
        unknown = labels.unknown(strange)
        first = next(iter(unknown))
        raise DataError(
            f"{strange[0].place}: the model does not have the label {first!r}. "
            f"{suggest(first, labels.names)} "
            f"Rows with unknown labels: {len(strange):,} ({listing(unknown, 5)}). "
            "To count them as wrong answers, pass --score-unknown-labels."
        )
