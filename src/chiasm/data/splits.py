"""Train, validation and test rows, with no photo or group on two sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from chiasm.config import SplitSettings
from chiasm.console import log
from chiasm.data.examples import Example, Question, Row
from chiasm.data.tables import SPLIT_NAMES
from chiasm.errors import DataError, SettingsError, listing

_MOST_HELD_OUT_GROUPS = 2000

OVERLAP = "overlap"  # The split of a training row that would have leaked.


def assign_splits(rows: Sequence[Row], settings: SplitSettings, pairs_only: bool = False) -> list[Row]:
    """The same rows, each good one with its split. A row that names none is for training.

    With `pairs_only`, a row with only a text or only a photo is never validated on, and is not trained on
    if a held-out pair has the same one.
    """
    splits = {index: row.split or "train" for index, row in enumerate(rows) if not row.fault}
    one_sided = {i: splits.pop(i) for i in list(splits) if pairs_only and not rows[i].example.is_pair}
    _mark_overlap(rows, splits, settings)
    train = [index for index, split in splits.items() if split == "train"]
    if not train:
        overlap = ", or shares its photo or video with one that is (see --allow-overlap)"
        cause = overlap if OVERLAP in splits.values() else ""
        raise DataError(f"There is nothing to train on: every row is marked val or test{cause}.")
    if "val" not in splits.values():
        splits |= dict.fromkeys(_hold_out(rows, train, settings), "val")
    if not pairs_only:  # A bare text is no less the text of a held-out row.
        bare = [i for i, split in splits.items() if split == "train" and _is_bare(rows[i].example)]
        one_sided = {index: splits[index] for index in bare}
    if one_sided:
        held_out = [rows[index] for index, split in splits.items() if split in ("val", "test")]
        known = {
            key for row in held_out for key in (*_ties(row), *Example(text=row.example.text).fingerprints)
        }
        for index, split in one_sided.items():
            leaks = not (settings.allow_overlap or known.isdisjoint(_ties(rows[index])))
            splits[index] = "test" if split != "train" else OVERLAP if leaks else split
    return [replace(row, split=splits[index]) if index in splits else row for index, row in enumerate(rows)]


def _mark_overlap(rows: Sequence[Row], splits: dict[int, str], settings: SplitSettings) -> None:
    if not settings.allow_overlap:
        held_out = {key for i, split in splits.items() if split != "train" for key in _ties(rows[i])}
        for index, split in splits.items():
            if split == "train" and held_out.intersection(_ties(rows[index])):
                splits[index] = OVERLAP


def select_split(
    rows: Sequence[Row], split: str | None, as_trained: Callable[[], Sequence[Row]]
) -> list[Row]:
    """The rows to score. `as_trained` splits them again as training did, where the marks do not tell."""
    marked = {row.split for row in rows}
    name = split or _default_split(rows)
    if name == "all":
        return list(rows)
    if name not in SPLIT_NAMES:
        if chosen := [row for row in rows if row.subset == name]:
            return chosen
        subsets = dict.fromkeys(row.subset for row in rows if row.subset)
        raise SettingsError(
            f"Unknown split {name!r}. Choose from: {listing(['train', 'val', 'test', 'all', *subsets])}."
        )
    name = SPLIT_NAMES[name]
    if name == "train" or (name == "val" and "val" not in marked):
        rows = as_trained()
    # A bad row that names no split may be one of these, so it stays to be counted.
    chosen = [row for row in rows if (row.split or "train") == name or (row.fault and not row.split)]
    if not any((row.split or "train") == name for row in chosen):
        raise DataError(f"No row is marked {name!r} in a `split` column. Leave --split out to use all rows.")
    if split is None:
        log.info(f"Using the {len(chosen):,} {name} rows; --split chooses others.")
    return chosen


def narrow_to_split(split: str | None, rows: list[Row]) -> list[Row]:
    """Drop the rows that the marks alone rule out. `select_split` chooses the same from the rest."""
    marked = {row.split for row in rows}
    if split not in SPLIT_NAMES and (of_subset := [row for row in rows if split and row.subset == split]):
        return of_subset
    name = SPLIT_NAMES.get(split or _default_split(rows))
    return [row for row in rows if row.split in (name, "")] if name in marked - {"train"} else rows


def _default_split(rows: Sequence[Row]) -> str:
    """A benchmark's test rows may all lack their answers."""
    marked, usable = {row.split for row in rows}, {row.split for row in rows if not row.fault}
    return next((name for among in (usable, marked) for name in ("test", "val") if name in among), "all")


def _is_bare(example: Example) -> bool:
    return example.modalities == ("text",) and example.question == Question()


def _ties(row: Row) -> list[str]:
    """What binds a row to others."""
    return row.example.fingerprints + ([f"group {row.group}"] if row.group else [])


def _hold_out(rows: Sequence[Row], train: Sequence[int], settings: SplitSettings) -> list[int]:
    groups = _groups(rows, train)
    # Ranked by a hash of their content, so that the order of the rows and the names of the files
    # do not matter, and every stage of training on one set of photos holds out the same ones.
    ranked = sorted(groups, key=lambda name: hashlib.sha256(f"{settings.seed} {name}".encode()).digest())
    fraction = settings.val_fraction or min(0.1, _MOST_HELD_OUT_GROUPS / len(groups))
    wanted = min(max(round(fraction * len(groups)), 2), len(groups) // 2 or 1)
    left = Counter(label for index in train for label in rows[index].labels or [""])
    chosen: list[list[int]] = []
    for name in ranked:
        labels = Counter(label for index in groups[name] for label in rows[index].labels or [""])
        # Never take the last training rows of a label.
        if len(chosen) < wanted and all(left[label] > count for label, count in labels.items()):
            left -= labels
            chosen.append(groups[name])
    if not chosen:
        raise DataError(
            f"Cannot hold out validation rows: the data has {len(groups)} distinct photos, videos or groups, "
            "and training needs each of them. Add rows, or mark some `val` in a `split` column."
        )
    return [index for group in chosen for index in group]


def _groups(rows: Sequence[Row], indices: Sequence[int]) -> dict[str, list[int]]:
    """Connected rows, each set under its smallest photo, or else tie (union-find)."""
    parent: dict[str, str] = {}

    def root(tie: str) -> str:
        while parent.setdefault(tie, tie) != tie:
            parent[tie] = tie = parent[parent[tie]]
        return tie

    for index in indices:
        roots = [root(tie) for tie in _ties(rows[index])]
        parent |= dict.fromkeys(roots, min(roots))
    groups = defaultdict(list)
    for index in indices:
        groups[root(_ties(rows[index])[0])].append(index)
    # A later stage may read other modalities, and should still rank the same groups the same.
    return {
        min((p.digest for index in group for p in rows[index].example.pictures), default=name): group
        for name, group in groups.items()
    }
