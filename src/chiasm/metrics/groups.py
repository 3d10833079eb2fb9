"""Scores over rows that belong together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from statistics import fmean
from typing import TypeVar

_Group = TypeVar("_Group", bound=Hashable)


def group_means(values: Iterable[float], groups: Iterable[_Group]) -> dict[_Group, float]:
    members = defaultdict(list)
    for value, group in zip(values, groups, strict=True):
        members[group].append(value)
    return {group: fmean(each) for group, each in members.items()}


def consistency(right: Iterable[bool], groups: Iterable[Hashable]) -> float:
    """The share of groups whose rows are all right, as NLVR takes it over the rows of one sentence."""
    return 100 * fmean(mean == 1 for mean in group_means(right, groups).values())
