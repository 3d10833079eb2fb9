"""M5Product retrieval: products of the query's class among those ranked first."""

from collections import Counter
from pathlib import Path

import numpy as np

from chiasm.data.formats.reading import Record, blaming, load, pick
from chiasm.errors import DataError
from chiasm.metrics.retrieval import precisions
from chiasm.scoring.delimited import read_cells
from chiasm.scoring.matching import repeated, some

_PLACES = 10


class _Product(Record):
    label: str


def score(predictions: Path, references: Path) -> dict[str, float]:
    """The label file does not say which products are queries, so none can be found missing."""
    labels = {id: each.label for id, each in load(references, dict[str, _Product]).items()}
    lines, sizes = read_cells(predictions), Counter(labels.values())
    if not lines:
        raise DataError(f"{predictions} is empty: it has no queries.")
    if twice := repeated(ids[0] for _, ids in lines):
        raise DataError(f"{predictions}: there is more than one ranking for {some(twice)}.")
    relevant, class_sizes, lengths = np.zeros((len(lines), _PLACES), bool), [], []
    for row, (place, cells) in enumerate(lines):
        ids = [*filter(None, cells)][: 1 + _PLACES]
        with blaming(predictions, place):
            if twice := repeated(ids):  # Each would count as another hit.
                raise ValueError(f"{twice[0]} occurs twice; a ranking omits its query and repeats nothing")
            label, *ranked = [pick(labels, id, "labelled product") for id in ids]
        relevant[row, : len(ranked)] = [each == label for each in ranked]
        class_sizes.append(sizes[label])
        lengths.append(len(ranked))
    return precisions(relevant, np.array(class_sizes), np.array(lengths))
