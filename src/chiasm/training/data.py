"""The rows of one training: read, checked and split, before any model loads."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from chiasm.config import MODALITIES, Settings
from chiasm.console import log
from chiasm.data.columns import MissingColumn, Needs, describe_sources
from chiasm.data.rows import (
    Row,
    Rows,
    distinct_clips,
    distinct_pictures,
    leave_out_bad,
    read_rows,
    refuse_if_too_bad,
)
from chiasm.data.splits import OVERLAP, assign_splits
from chiasm.data.tables import Data
from chiasm.encoders.store import Store
from chiasm.errors import DataError, SettingsError, listing
from chiasm.models.base import Branch
from chiasm.tasks.base import Task


@dataclass(frozen=True)
class TrainingData:
    sources: dict[str, str]
    rows: list[Row]  # Train and val rows, and the bad rows that would have been.
    overlapping: list[Row]

    @cached_property
    def train(self) -> list[Row]:
        return [row for row in self.rows if row.split == "train" and not row.fault]

    @cached_property
    def val(self) -> list[Row]:
        return [row for row in self.rows if row.split == "val" and not row.fault]

    @property
    def left_out(self) -> list[str]:
        bad = [row.complaint for row in self.rows if row.fault]
        return bad + [
            row.failing("its photo, text or group is also in val or test").complaint
            for row in self.overlapping
        ]

    @property
    def always_filled(self) -> list[str]:
        kinds = {row.example.modalities for row in self.train}
        return [role for role in MODALITIES if all(role in kind for kind in kinds)]

    @property
    def digest(self) -> str:
        """Of the content, so that the files may move between a stop and a resume."""
        digest = hashlib.sha256()
        for row in (*self.train, *self.val):
            example = row.example
            files = [each.digest for each in example.pictures] + [c.role + c.digest for c in example.clips]
            inputs = example.text, example.table, example.tags, files
            digest.update(repr((row.corpus, row.split, row.labels, *inputs)).encode())
        return digest.hexdigest()[:32]

    def extracted(self, store: Store, settings: Settings) -> "TrainingData":
        """With its photos in `store`, and the photos that would not decode named and left out."""
        done = replace(self, rows=store.fill(self.rows))
        leave_out_bad(done.rows, settings.max_bad_fraction)
        for split, rows in ("training", done.train), ("validation", done.val):
            if not rows:
                raise DataError(f"No {split} row can be used. The first bad row is {done.left_out[0]}.")
        return done

    def __str__(self) -> str:
        def files(rows: list[Row]) -> str:
            clips = Counter({"video": "videos", "audio": "sounds"}[c.role] for c in distinct_clips(rows))
            counts = {"photos": len(distinct_pictures(rows)), **clips}
            return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())

        splits = ("training", self.train), ("validation", self.val)
        return ", ".join(f"{len(rows):,} {name} rows ({files(rows)})" for name, rows in splits)


def read_training_data(
    datasets: Sequence[Data], task: type[Task], settings: Settings, offers: frozenset[Branch]
) -> TrainingData:
    if settings.mix and len(settings.mix) != len(datasets):
        raise SettingsError(
            f"--mix has {len(settings.mix)} weights for {len(datasets)} tables. Give each one."
        )
    tables = _read_tables(datasets, task.needs_for(offers), settings)
    for table in tables:
        unread = f" Not read: {listing(table.unread_columns)} (see --column)." if table.unread_columns else ""
        log.info(f"Reading {describe_sources(table.sources)} from {table.name}.{unread}")
    rows = [
        replace(row, corpus=number) if number else row for number, t in enumerate(tables) for row in t.all
    ]
    refuse_if_too_bad([row for row in rows if row.split != "test"], settings.max_bad_fraction)
    sources = {role: source for table in reversed(tables) for role, source in table.sources.items()}
    return split_training_data(rows, sources, task, settings)


def _read_tables(datasets: Sequence[Data], needs: Needs, settings: Settings) -> list[Rows]:
    """Beside a table of pairs, another may have only texts or only photos."""
    tables: list[Rows | MissingColumn] = []
    for data in datasets:
        try:
            tables.append(read_rows(data, needs, settings, group_by=settings.group_by))
        except MissingColumn as error:
            tables.append(error)
    if all(isinstance(table, MissingColumn) for table in tables):
        raise cast(MissingColumn, tables[0])
    return [
        table if isinstance(table, Rows) else _read_one_sided(data, needs, settings, table)
        for data, table in zip(datasets, tables, strict=True)
    ]


def _read_one_sided(data: Data, needs: Needs, settings: Settings, error: MissingColumn) -> Rows:
    either = Needs(optional=(*needs.required, *needs.optional))
    read = partial(read_rows, data, either, settings.model_copy(update={"column": {}}), settings.column)
    try:
        table = read(settings.group_by)
    except MissingColumn:  # A corpus from elsewhere knows nothing of the pairs' groups.
        table = read()
    if len(found := [role for role in needs.required if role in table.sources]) != 1:
        raise error
    log.warning(f"{table.name} is read as {found[0]}-only data, for training alone.")
    return table


def split_training_data(
    rows: Sequence[Row], sources: dict[str, str], task: type[Task], settings: Settings
) -> TrainingData:
    rows = assign_splits(rows, settings, pairs_only=task.text_describes_photo)
    overlapping = [row for row in rows if row.split == OVERLAP]
    if overlapping:
        log.warning(
            f"Left {len(overlapping):,} rows out of training because their photo, text or group is also in "
            f"val or test, first {overlapping[0].place}. --allow-overlap keeps them."
        )
    data = TrainingData(sources, [row for row in rows if row.split not in ("test", OVERLAP)], overlapping)
    task.check_rows(data.train, settings)
    labels = task.labels_in(data.train)
    if labels.names and (unlearnable := labels.unknown(data.val)):
        log.warning(
            f"No training row has these validation labels, which will count as wrong: {dict(unlearnable)}"
        )
    return data
