"""Recall of subject-predicate-object triples, as the VRD evaluator (Lu et al., 2016) takes it."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from chiasm.metrics.boxes import ENOUGH_OVERLAP, enclosing, iou

_CUTS = (50, 100)


class Triple(NamedTuple):
    labels: tuple[Hashable, Hashable, Hashable]  # subject, predicate, object
    subject_box: Sequence[float]
    object_box: Sequence[float]


def relation_recall(
    ranked: Iterable[Sequence[Triple]], truth: Sequence[Sequence[Triple]], phrases: bool = False
) -> dict[str, float]:
    """For each photo, its triples best first and its true ones. Recall is pooled over the photos.

    Subject and object must each be found; with `phrases`, only the box around the two.
    """
    pairs = zip(ranked, truth, strict=True)
    places = [place for given, true in pairs for place in _hits(given[: max(_CUTS)], true, phrases)]
    total = max(sum(map(len, truth)), 1)
    return {f"r{k}": 100 * sum(place < k for place in places) / total for k in _CUTS}


def _hits(ranked: Sequence[Triple], truth: Sequence[Triple], phrases: bool) -> list[int]:
    """The places of the triples that claim a true one. Each takes the unclaimed one that it overlaps most."""
    if not ranked or not truth:
        return []
    given, true = _corners(ranked), _corners(truth)
    if phrases:
        overlap = iou(enclosing(given), enclosing(true))
    else:
        overlap = np.minimum(iou(given[:, 0], true[:, 0]), iou(given[:, 1], true[:, 1]))
    overlap *= [[each.labels == other.labels for other in truth] for each in ranked]
    places = []
    for place, row in enumerate(overlap):
        if row.max() >= ENOUGH_OVERLAP:
            places.append(place)
            overlap[:, row.argmax()] = 0
    return places


def _corners(triples: Sequence[Triple]) -> np.ndarray:
    """[N, 2, 4]. The evaluator counts both end pixels in a width."""
    return np.add([(each.subject_box, each.object_box) for each in triples], (0.0, 0.0, 1.0, 1.0))
