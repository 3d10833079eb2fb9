"""Room-to-Room's scores (Anderson et al., 2018). Every distance is the shortest way through the graph."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

_NEAR_METRES = 3


class Walk(NamedTuple):
    viewpoints: Sequence[str]  # from the start; each is the one before, or its neighbour
    goal: str
    distances: Mapping[str, Mapping[str, float]]  # between any two viewpoints of its building


def navigation_scores(walks: Iterable[Walk]) -> dict[str, float]:
    """Means over the walks. `error` and `length` are in metres."""
    scores = [_walk_scores(*walk) for walk in walks]
    return {name: fmean(each[name] for each in scores) for name in scores[0]}


def _walk_scores(
    viewpoints: Sequence[str], goal: str, distances: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    to_goal = [distances[viewpoint][goal] for viewpoint in viewpoints]
    length = sum(distances[here][there] for here, there in pairwise(viewpoints))
    shortest, success = to_goal[0], 100 * (to_goal[-1] < _NEAR_METRES)
    return {
        "success": success,
        "spl": success * (shortest / length if length > shortest else 1),
        "error": to_goal[-1],
        "oracle_success": 100 * (min(to_goal) < _NEAR_METRES),
        "length": length,
    }
