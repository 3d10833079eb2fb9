"""`check`: what training would read, every row that it would skip, and what it would cost."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from chiasm.config import CLIP_ROLES, MODALITIES, PathLike, Settings, read_settings
from chiasm.console import progress
from chiasm.data import photos
from chiasm.data.columns import INPUT_ROLES, TRUTH_ROLES, Needs
from chiasm.data.examples import Picture, Row
from chiasm.data.features import open_features, photo_key
from chiasm.data.rows import (
    distinct_clips,
    distinct_pictures,
    read_rows,
    refuse_if_too_bad,
    with_photo_faults,
)
from chiasm.data.splits import assign_splits
from chiasm.data.tables import Data, column_key
from chiasm.encoders.ahead import prepare_ahead
from chiasm.encoders.clips import ClipStore, rules_for
from chiasm.encoders.corpus import Corpus, spread
from chiasm.encoders.regions import RegionExtractor, RegionsConfig
from chiasm.encoders.store import Store
from chiasm.errors import DataError, RunError
from chiasm.models.base import Branch
from chiasm.nn.hardware import choose_hardware
from chiasm.tasks.base import Task
from chiasm.training.data import TrainingData, split_training_data
from chiasm.training.mixing import new_stepper
from chiasm.training.schedule import planned_steps, seconds_per_step
from chiasm.training.start import start_kind
from chiasm.training.verbs import tasks_for

_ROWS_TO_TIME, _CLIPS_TO_TIME = 48, 6
_LEAST_IMAGE_SIZE = 32
_PHOTOS_AHEAD = 256
_TELLING_ROLES = {
    "answers": "vqa",
    "choices": "choice",
    "target_boxes": "grounding",
    "relations": "relation",
    "graph": "navigate",
    "label": "classify",
    "target": "generate",
}

_T = TypeVar("_T")


@dataclass(frozen=True)
class Estimate:
    """From timing the real extractor and the real training step on a few rows."""

    hardware: str
    starts_from: str | None
    cut_rows: int
    photos_to_extract: int
    texts_to_extract: int
    clips_to_extract: int
    extraction_seconds: float
    cache_bytes: int
    run_bytes: int  # at its largest, with a checkpoint
    steps: int
    training_seconds: float


@dataclass(frozen=True)
class Findings:
    data: str
    task: str | None
    sources: dict[str, str]
    unread_columns: list[str]
    rows: int
    photos: int
    splits: dict[str, int]
    labels: dict[str, int]
    bad_rows: list[str]
    obstacle: str | None = None  # why training would stop
    estimate: Estimate | None = None
    no_estimate: str | None = None  # why there is none, though the data is fit to train on


def check(data: Data, *, config: PathLike | None = None, estimate: bool = True, **settings: Any) -> Findings:
    """Read `data` as training would, decoding every photo. Without a `task`, its columns suggest one."""
    chosen = read_settings(Settings, settings, config)
    offers = start_kind(chosen).offers(chosen)
    inputs = MODALITIES if "modalities" in offers else INPUT_ROLES
    needs = _task(chosen, offers).needs_for(offers) if chosen.task else Needs(optional=(*inputs, "label"))
    table = read_rows(data, needs, chosen, group_by=chosen.group_by)
    if not chosen.task and (
        name := _likely_task({*table.sources, *map(column_key, table.unread_columns), *chosen.column}, offers)
    ):
        chosen = chosen.model_copy(update={"task": name})
        table = read_rows(data, _task(chosen, offers).needs_for(offers), chosen, group_by=chosen.group_by)
    rows = with_photo_faults(table.all, _undecodable(distinct_pictures(table.all), chosen))
    rows = _with_clip_faults(rows, chosen)
    hidden = sum(map(_hides_its_answer, rows))
    rows = [row for row in rows if not _hides_its_answer(row)]
    good = [row for row in rows if not row.fault]
    findings = Findings(
        data=table.name,
        task=chosen.task,
        sources=table.sources,
        unread_columns=table.unread_columns,
        rows=len(rows) + hidden,
        photos=len(distinct_pictures(good)),
        splits={},
        labels=dict(Counter(label for row in good for label in row.labels).most_common()),
        bad_rows=[row.complaint for row in rows if row.fault],
    )
    if not chosen.task:
        return replace(findings, no_estimate="training needs a label, or both an image and a text")
    try:
        refuse_if_too_bad([row for row in rows if row.split != "test"], chosen.max_bad_fraction)
        splits = Counter(row.split for row in assign_splits(rows, chosen) if not row.fault)
        findings = replace(findings, splits=dict(splits + Counter({"test without answers": hidden})))
        task = _task(chosen, offers)
        training = split_training_data(rows, table.sources, task, chosen)
        return replace(findings, estimate=_estimate(training, task, chosen)) if estimate else findings
    except DataError as error:
        return replace(findings, obstacle=str(error))
    except RunError as error:  # Being offline is no reason to withhold the rest.
        return replace(findings, no_estimate=str(error))


def _task(settings: Settings, offers: frozenset[Branch]) -> type[Task]:
    return next(iter(tasks_for(settings, offers).values()))


def _likely_task(sources: set[str], offers: frozenset[Branch]) -> str | None:
    for role, task in _TELLING_ROLES.items():
        if role in sources:
            return task
    return "pretrain" if "modalities" in offers or ("image" in sources and "text" in sources) else None


def _hides_its_answer(row: Row) -> bool:
    return row.split == "test" and row.lacks in (*TRUTH_ROLES, "goal")


def _undecodable(pictures: Sequence[Picture], settings: Settings) -> dict[str, str]:
    files = open_features(settings.features) if settings.features else None

    def read(picture: Picture) -> None:
        if files and isinstance(picture.source, Path):
            files[photo_key(picture.source.name)]
        else:
            photos.decode(picture.source, at_least=1)

    faults = {}
    with progress("Decoding", len(pictures)) as bar:
        for picture, result in prepare_ahead(read, pictures, _PHOTOS_AHEAD):
            if isinstance(result, DataError):
                faults[picture.digest] = str(result)
            bar.advance()
    return faults


def _with_clip_faults(rows: list[Row], settings: Settings) -> list[Row]:
    """Through the real store, but with thumbnails for the frames' features, which need no network."""
    config = RegionsConfig(image_size=_LEAST_IMAGE_SIZE, clips=rules_for(settings, rows))
    with tempfile.TemporaryDirectory() as scratch:
        extractor = RegionExtractor(config, Path(scratch), choose_hardware(settings))
        return ClipStore(extractor, shared=True).fill(rows) if distinct_clips(rows) else rows


def _estimate(data: TrainingData, task: type[Task], settings: Settings) -> Estimate:
    hardware = choose_hardware(settings)
    start = start_kind(settings)(settings, data.train)
    few = [*spread(data.train, _ROWS_TO_TIME), max(data.train, key=lambda row: len(row.labels))]
    for role in CLIP_ROLES:  # However rare, as they cost the most.
        few += [row for row in data.train if role in row.example.modalities][:_CLIPS_TO_TIME]
    with tempfile.TemporaryDirectory() as scratch:
        memory = Store(start.extractor(Path(scratch, "extractor"), hardware), shared=False)
        memory.extractor.read_from(settings)
        cache, everything = Store(memory.extractor), Corpus(data.train + data.val, start.tokenizer, memory)
        extractor_bytes = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
        photos_absent = len(cache.absent(data.rows))
        texts_absent = len(cache.absent_texts(everything.texts_to_extract())) * task.reads_text_tower
        photo_seconds, photo_bytes = _cost(memory.fill_photos, few, memory.photos)
        clips_absent, clip_costs = Counter(clip.role for clip in cache.clips.absent(data.rows)), np.zeros(2)
        for role, shelf in memory.clips.shelves.items():
            alone = [
                replace(row, example=row.example.only([role]))
                for row in few
                if role in row.example.modalities
            ]
            clip_costs += clips_absent[role] * np.array(_cost(memory.clips.fill, alone, shelf))
        texts = Corpus(few, start.tokenizer, memory).texts_to_extract()
        refuse_if_too_bad(few := memory.fill(few), 0)
        text_seconds, text_bytes = _cost(memory.fill_texts, texts, memory.texts)
        config, network, corpus = start.build({task.name: task}, replace(data, rows=few), memory)
        stepper = new_stepper(network, config.new_task(), corpus, config.settings)
        batch_size = min(config.settings.batch_size or 1, len(data.train))
        pace = seconds_per_step(stepper, 1.0) * batch_size / stepper.batch_size
    fitting = int(60 * settings.max_minutes / pace) if settings.max_minutes else None
    steps = planned_steps(config.settings, len(data.train) / batch_size, fitting)
    return Estimate(
        hardware=str(hardware),
        starts_from=config.settings.towers or config.settings.text_encoder,
        cut_rows=len(network.body.cut_rows(Corpus(data.train, start.tokenizer, memory))),
        photos_to_extract=photos_absent,
        texts_to_extract=texts_absent,
        clips_to_extract=clips_absent.total(),
        extraction_seconds=photos_absent * photo_seconds + texts_absent * text_seconds + float(clip_costs[0]),
        cache_bytes=round(photos_absent * photo_bytes + texts_absent * text_bytes + clip_costs[1]),
        # The best weights, and a checkpoint of the latest with Adam's two moments.
        run_bytes=extractor_bytes + 4 * sum(parameter.nbytes for parameter in network.parameters()),
        steps=steps,
        training_seconds=steps * pace,
    )


def _cost(fill: Callable[[Sequence[_T]], object], inputs: Sequence[_T], shelf: Any) -> tuple[float, float]:
    """The seconds and the bytes that extracting one takes. `shelf` is the memory that `fill` fills."""
    fill(inputs[:4])  # Loads the networks and builds their kernels.
    before, began = len(shelf), time.perf_counter()
    fill(inputs)
    seconds = (time.perf_counter() - began) / max(len(shelf) - before, 1)
    return seconds, sum(array.nbytes for arrays in shelf.values() for array in arrays.values()) / max(
        len(shelf), 1
    )
