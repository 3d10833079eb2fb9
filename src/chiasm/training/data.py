"""The rows of one training: read, checked and split, before any model loads."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from chiasm.config import MODALITIES, Settings
from chiasm.console import log
from chiasm.data.columns import MissingColumn, Needs, describe_sources
from chiasm.data.examples import Row
from chiasm.data.rows import (
    Rows,
    distinct_clips,
    distinct_pictures,
    leave_out_bad,
    modalities_in,
    read_rows,
    refuse_if_too_bad,
)
from chiasm.data.splits import OVERLAP, assign_splits
from chiasm.data.tables import Data
from chiasm.encoders.store import Store
from chiasm.errors import DataError, SettingsError, listing
from chiasm.models.base import Branch
from chiasm.tasks.base import Task

_HELD_OUT = ("val", "test")


@dataclass(frozen=True)
class TrainingData:
    sources: dict[str, str]
    rows: list[Row]  # Train and val rows, and the bad rows that would have been.
    overlapping: list[Row]
    sources_of_tables: Sequence[dict[str, str]] = ()  # of a mixture's tasks

    def of_table(self, number: int) -> "TrainingData":
        rows = [row for row in self.rows if row.corpus == number]
        return TrainingData(self.sources_of_tables[number], rows, [])._as_trained()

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
        kinds = {row.example.modalities + ("boxes",) * bool(row.example.question.boxes) for row in self.train}
        return [role for role in (*MODALITIES, "boxes") if all(role in kind for kind in kinds)]

    @property
    def digest(self) -> str:
        """Of the content, so that the files may move between a stop and a resume."""
        digest = hashlib.sha256()
        digest.update(
            "".join(picture.digest for picture in distinct_pictures(self.train + self.val)).encode()
        )
        for row in (*self.train, *self.val):
            example = row.example
            files = [each.digest for each in example.pictures] + [c.role + c.digest for c in example.clips]
            inputs = example.text, example.table, example.tags, files, example.question, row.truth
            digest.update(repr((row.corpus, row.split, row.labels, *inputs, *row.truth.targets)).encode())
        return digest.hexdigest()[:32]

    def extracted(self, store: Store, settings: Settings) -> "TrainingData":
        """With its photos in `store`, and the photos that would not decode named and left out."""
        done = replace(self, rows=store.fill(self.rows))._as_trained()
        leave_out_bad(done.rows, settings.max_bad_fraction)
        for part in [done.of_table(number) for number in range(len(self.sources_of_tables))] or [done]:
            for split, rows in ("training", part.train), ("validation", part.val):
                if not rows:
                    raise DataError(f"No {split} row can be used. The first bad row is {done.left_out[0]}.")
        return done

    def _as_trained(self) -> "TrainingData":
        """A modality that no training row has gets no encoder, so it is not read, now or later."""
        had = modalities_in(self.train)

        def cut(row: Row) -> Row:
            example = row.example.only(had)
            if row.fault or example.modalities == row.example.modalities:
                return row
            return (
                replace(row, example=example)
                if example.modalities
                else row.failing("no training row has any of its modalities")
            )

        sources = {
            role: source for role, source in self.sources.items() if role in had or role not in MODALITIES
        }
        return replace(self, sources=sources, rows=list(map(cut, self.rows))) if had else self

    def __str__(self) -> str:
        def files(rows: list[Row]) -> str:
            clips = Counter({"video": "videos", "audio": "sounds"}[c.role] for c in distinct_clips(rows))
            counts = {"photos": len(distinct_pictures(rows)), **clips}
            return ", ".join(f"{count:,} {kind}" for kind, count in counts.items())

        splits = ("training", self.train), ("validation", self.val)
        return ", ".join(f"{len(rows):,} {name} rows ({files(rows)})" for name, rows in splits)


def read_training_data(
    datasets: Sequence[Data], tasks: Mapping[str, type[Task]], settings: Settings, offers: frozenset[Branch]
) -> TrainingData:
    if settings.mix and len(settings.mix) != len(datasets):
        raise SettingsError(
            f"--mix has {len(settings.mix)} weights for {len(datasets)} tables. Give each one."
        )
    if len(tasks) > 1:
        return _read_mixture(datasets, list(tasks.values()), settings, offers)
    [task] = tasks.values()
    tables = _read_tables(datasets, task.needs_for(offers), settings, one_sided=task.name == "pretrain")
    for table in tables:
        _announce(table)
    rows = [
        replace(row, corpus=number) if number else row for number, t in enumerate(tables) for row in t.all
    ]
    refuse_if_too_bad([row for row in rows if row.split != "test"], settings.max_bad_fraction)
    sources = {role: source for table in reversed(tables) for role, source in table.sources.items()}
    return split_training_data(rows, sources, task, settings)


def _announce(table: Rows) -> None:
    unread = f" Not read: {listing(table.unread_columns)} (see --column)." if table.unread_columns else ""
    log.info(f"Reading {describe_sources(table.sources)} from {table.name}.{unread}")


def _read_mixture(
    datasets: Sequence[Data], tasks: Sequence[type[Task]], settings: Settings, offers: frozenset[Branch]
) -> TrainingData:
    """No task trains on a photo that any task holds out, even in rows that have no answers."""
    fitting = settings.model_copy(update={"column": {}})  # Each table takes those of `--column` that it has.
    tables, rows = [], []
    for number, (data, task) in enumerate(zip(datasets, tasks, strict=True)):
        read = partial(
            read_rows, data, settings=fitting, remembered=settings.column, group_by=settings.group_by
        )
        tables.append(table := read(task.needs_for(offers)))
        _announce(table)
        refuse_if_too_bad([row for row in table.all if row.split != "test"], settings.max_bad_fraction)
        own = assign_splits(table.all, settings, pairs_only=task.text_describes_photo)
        if any(row.fault and row.split in _HELD_OUT for row in own):
            inputs = read(
                Needs(optional=MODALITIES), narrow=lambda rows: [r for r in rows if r.split in _HELD_OUT]
            )
            own += [replace(row, split="test") for row in inputs.all]
        rows += [replace(row, corpus=number) for row in own]
    sources = {role: source for table in reversed(tables) for role, source in table.sources.items()}
    data = _without_test(assign_splits(rows, settings), sources)
    data = replace(data, sources_of_tables=[table.sources for table in tables])
    for number, (table, task) in enumerate(zip(tables, tasks, strict=True)):
        if not (train := data.of_table(number).train):
            raise DataError(f"Every training photo of {table.name} is in another task's val or test rows.")
        task.check_rows(train, settings)
    return data


def _read_tables(datasets: Sequence[Data], needs: Needs, settings: Settings, one_sided: bool) -> list[Rows]:
    """Beside a table of pairs, another may be `one_sided`, with only texts or only photos."""
    tables: list[Rows | MissingColumn] = []
    for data in datasets:
        try:
            tables.append(read_rows(data, needs, settings, group_by=settings.group_by))
        except MissingColumn as error:
            if not one_sided:
                raise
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
    data = _without_test(assign_splits(rows, settings, pairs_only=task.text_describes_photo), sources)
    task.check_rows(data.train, settings)
    labels = task.labels_in(data.train)
    if labels.names and (unlearnable := labels.unknown(data.val)):
        log.warning(
            f"No training row has these validation labels, which will count as wrong: {dict(unlearnable)}"
        )
    return data


def _without_test(rows: Sequence[Row], sources: dict[str, str]) -> TrainingData:
    overlapping = [row for row in rows if row.split == OVERLAP]
    if overlapping:
        log.warning(
            f"Left {len(overlapping):,} rows out of training because their photo, text or group is also in "
            f"val or test, first {overlapping[0].place}. --allow-overlap keeps them."
        )
    return TrainingData(sources, [row for row in rows if row.split not in ("test", OVERLAP)], overlapping)
