"""The rows of one training: read, checked and split, before any model loads."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from chiasm.config import Settings
from chiasm.console import log
from chiasm.data.columns import describe_sources
from chiasm.data.rows import Row, distinct_pictures, leave_out_bad, read_rows, refuse_if_too_bad
from chiasm.data.splits import OVERLAP, assign_splits
from chiasm.data.tables import Data
from chiasm.encoders.store import Store
from chiasm.errors import DataError, listing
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
            row.failing("its photo or group is also in val or test").complaint for row in self.overlapping
        ]

    @property
    def always_filled(self) -> list[str]:
        examples = [row.example for row in self.train]
        filled = {
            "image": all(example.pictures for example in examples),
            "text": all(example.text for example in examples),
            "table": all(example.table for example in examples),
        }
        return [role for role, always in filled.items() if always]

    @property
    def digest(self) -> str:
        """Of the content, so that the files may move between a stop and a resume."""
        digest = hashlib.sha256()
        for row in (*self.train, *self.val):
            example = row.example
            photos = [picture.digest for picture in example.pictures]
            digest.update(repr((row.split, row.labels, example.text, example.table, photos)).encode())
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
        return ", ".join(
            f"{len(rows):,} {name} rows ({len(distinct_pictures(rows)):,} photos)"
            for name, rows in (("training", self.train), ("validation", self.val))
        )


def read_training_data(datasets: Sequence[Data], task: type[Task], settings: Settings) -> TrainingData:
    tables = [read_rows(data, task.needs, settings, group_by=settings.group_by) for data in datasets]
    for table in tables:
        unread = f" Not read: {listing(table.unread_columns)} (see --column)." if table.unread_columns else ""
        log.info(f"Reading {describe_sources(table.sources)} from {table.name}.{unread}")
    rows = [row for table in tables for row in table.all]
    refuse_if_too_bad([row for row in rows if row.split != "test"], settings.max_bad_fraction)
    return split_training_data(rows, tables[0].sources, task, settings)


def split_training_data(
    rows: Sequence[Row], sources: dict[str, str], task: type[Task], settings: Settings
) -> TrainingData:
    rows = assign_splits(rows, settings)
    overlapping = [row for row in rows if row.split == OVERLAP]
    if overlapping:
        log.warning(
            f"Left {len(overlapping):,} rows out of training because their photo or group is also in val or "
            f"test, first {overlapping[0].place}. --allow-overlap keeps them."
        )
    data = TrainingData(sources, [row for row in rows if row.split not in ("test", OVERLAP)], overlapping)
    task.check_rows(data.train, settings)
    if unlearnable := task.labels_in(data.train).unknown(data.val):
        log.warning(
            f"No training row has these validation labels, which will count as wrong: {dict(unlearnable)}"
        )
    return data
