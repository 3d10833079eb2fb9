"""A benchmark's own names for its parts, as train, val and test."""

import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from chiasm.console import log
from chiasm.data.formats.reading import Row
from chiasm.errors import DataError, listing

_SPLIT_OF = {
    "train": ("train", "training", "restval"),
    "val": ("val", "validation", "dev", "val_seen", "val_unseen"),
    "test": ("test", "testA", "testB", "test1", "test2", "test-dev", "testdev", "challenge", "submission"),
}
_SPLITS = {subset: split for split, subsets in _SPLIT_OF.items() for subset in subsets}
_IN_NAME = re.compile(
    rf"(?<![a-zA-Z])({'|'.join(sorted(_SPLITS, key=len, reverse=True))})(20\d\d)?(?![^\W_])"
)


@cache
def split_columns(subset: str) -> Row:
    """Use inside `blaming` for a name that a record gives."""
    if subset not in _SPLITS:
        raise ValueError(f"its split is {subset!r}, which is none of {listing(_SPLITS)}")
    return {"split": _SPLITS[subset], "subset": None if subset == _SPLITS[subset] else subset}


def subset_in(name: str) -> str | None:
    """`test-dev` from `mscoco_test-dev2015_questions.json`."""
    return found[-1][0] if (found := _IN_NAME.findall(name)) else None


def subset_of(file: Path) -> str:
    if not (subset := subset_in(file.name)):
        log.warning(f"The name of {file} does not say which split it holds, so its rows are in train.")
    return subset or "train"


def splits_from_lists(lists: Mapping[Path, Collection[str]], ids: Collection[str]) -> dict[str, str]:
    """The split of each of `ids`, from files that each list one split's."""
    split_of: dict[str, str] = {}
    for file, listed in lists.items():
        split = subset_of(file)
        for id in listed:
            if split_of.setdefault(id, split) != split:
                raise DataError(f"{file}: {id} is also in a {split_of[id]} list.")
    if unlisted := [id for id in ids if id not in split_of]:
        log.warning(f"{len(unlisted):,} ids are in no split list, so in train: {listing(unlisted, 3)}.")
    return {id: split_of.get(id, "train") for id in ids}
