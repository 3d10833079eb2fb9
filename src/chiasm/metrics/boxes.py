"""Overlap of `[x1, y1, x2, y2]` boxes, and recall for grounding."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from chiasm.metrics.ranking import hit_rates

ENOUGH_OVERLAP = 0.5


def iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """[N, 4] and [M, 4] -> [N, M]. A box with no area overlaps nothing."""
    a, b = np.asarray(first, float).reshape(-1, 1, 4), np.asarray(second, float).reshape(1, -1, 4)
    shared = _area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def enclosing(boxes: ArrayLike) -> np.ndarray:
    """[..., N, 4] -> [..., 4], the smallest box around all N."""
    boxes = np.asarray(boxes, float)
    return np.concatenate([boxes[..., :2].min(-2), boxes[..., 2:].max(-2)], -1)


def hit_rank(ranked: ArrayLike, targets: ArrayLike) -> float:
    """The place, from 1, of the first box that overlaps any target enough; infinite if none does."""
    hits = (iou(ranked, targets) >= ENOUGH_OVERLAP).any(1)
    return int(hits.argmax()) + 1 if hits.any() else math.inf


def grounding_recall(ranked: Iterable[ArrayLike], targets: Iterable[ArrayLike]) -> dict[str, float]:
    """For each phrase, its boxes best first and its true ones. `ceiling` is the recall of all the boxes."""
    ranks = [hit_rank(*pair) for pair in zip(ranked, targets, strict=True)]
    return hit_rates(ranks) | {"ceiling": 100 * float(np.isfinite(ranks).mean())}


def _area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high - low).clip(0).prod(-1)
