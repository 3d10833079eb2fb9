"""`pretrain` and `finetune`: from settings and data to a finished run folder."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chiasm.config import (
    DecodingSettings,
    HardwareSettings,
    PathLike,
    Settings,
    TableSettings,
    flag,
    read_settings,
)
from chiasm.console import log
from chiasm.data.facts import read_facts
from chiasm.data.labels import LabelSet
from chiasm.data.output import write_rows
from chiasm.data.rows import count_seen
from chiasm.data.tables import Data
from chiasm.encoders.store import Store
from chiasm.errors import RunError, SettingsError
from chiasm.models.base import Branch
from chiasm.nn.hardware import choose_hardware
from chiasm.runs.folder import RunFolder
from chiasm.runs.run import Run
from chiasm.tasks import TASKS, Generate, find_task
from chiasm.tasks.base import Task
from chiasm.tasks.pretraining import Pretraining, check_objectives
from chiasm.training.checkpoint import Progress, load_checkpoint, save_checkpoint
from chiasm.training.data import read_training_data
from chiasm.training.destination import check_destination, claim, staging
from chiasm.training.loop import Loop
from chiasm.training.mixing import new_stepper, read_stages
from chiasm.training.schedule import plan
from chiasm.training.start import start_kind

# These change no result, or only its rounding, so a resumed run may differ in them.
_FREE_ON_RESUME = {
    *HardwareSettings.model_fields,
    "accumulate",
    *TableSettings.model_fields,
    "max_bad_fraction",
}
_OF_GENERATE = {*DecodingSettings.model_fields, "self_critical"} - {
    "max_tokens"
}  # `captioning` has that too.


def pretrain(
    *data: Data,
    out: PathLike,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Pre-train on one or more tables of photos and text. Keywords are the fields of `Settings`."""
    datasets = _datasets(data)
    chosen = read_settings(Settings, settings, config)
    if chosen.task not in (None, Pretraining.name):
        raise SettingsError(f"--task {chosen.task} belongs to `finetune`; `pretrain` takes --objectives.")
    chosen = chosen.model_copy(update={"task": Pretraining.name})
    return _train(datasets, RunFolder(Path(out).expanduser()), chosen, resume, overwrite)


def finetune(
    *data: Data,
    out: PathLike,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Train for a `task`, or for one on each table. Keywords are the fields of `Settings`."""
    chosen, folder = read_settings(Settings, settings, config), RunFolder(Path(out).expanduser())
    if chosen.task == Pretraining.name or (chosen.task is None and not (resume and folder.is_run())):
        raise SettingsError(
            f"Choose a --task: {', '.join(name for name in TASKS if name != Pretraining.name)}."
        )
    return _train(_datasets(data), folder, chosen, resume, overwrite)


def tasks_for(settings: Settings, offers: frozenset[Branch], tables: int = 1) -> dict[str, type[Task]]:
    """One task for all the tables, or one for each, under names that tell any two of a kind apart."""
    names, tasks = (settings.task or Pretraining.name).split(","), {}
    for number, name in enumerate(names):
        task = find_task(name, offers)
        if task.name not in TASKS:
            raise SettingsError(f"{name} needs no training: give any run to `evaluate` or `predict` with it.")
        if name != Pretraining.name and not task(settings, LabelSet(), offers).objectives():
            raise SettingsError(
                f"{name} needs a model with fusion layers, as all have but siglip. See --model."
            )
        tasks[f"{name}-{names[: number + 1].count(name)}" if name in tasks else name] = task
    if len(tasks) > 1 and (len(tasks) != tables or Pretraining.name in names):
        raise SettingsError(
            f"--task names {len(tasks)} tasks for {tables} tables. Give one, or one to fine-tune on each."
        )
    if settings.stages and len(tasks) == 1:
        raise SettingsError("--stages orders several tasks. For one after another, give a run as --model.")
    read_stages(settings, list(tasks))
    if settings.facts and not any(task.needs.facts for task in tasks.values()):
        raise SettingsError("--facts is for the task vqa.")
    if (
        asked := settings.model_dump(include=_OF_GENERATE, exclude_defaults=True)
    ) and Generate.name not in names:
        raise SettingsError(f"{flag(next(iter(asked)))} is for the task {Generate.name}.")
    if settings.objectives is not None:
        if names != [Pretraining.name]:
            raise SettingsError(f"--objectives belongs to `pretrain`; the task {names[0]} has its own.")
        check_objectives(settings.objectives)
    return tasks


def _datasets(data: Sequence[Data]) -> list[Data]:
    if not (
        datasets := [each for given in data for each in (given if _is_list_of_paths(given) else [given])]
    ):
        raise SettingsError("Give at least one table or folder to train on.")
    return datasets


def _is_list_of_paths(data: Data) -> bool:
    return isinstance(data, list | tuple) and bool(data) and isinstance(data[0], str | os.PathLike)


def _train(
    datasets: Sequence[Data], folder: RunFolder, settings: Settings, resume: bool, overwrite: bool
) -> Run:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise SettingsError("Chiasm trains in one process. Start it without torchrun or `accelerate launch`.")
    if resume and overwrite:
        raise SettingsError("Choose one of --resume and --overwrite.")
    with claim(folder):
        if resume and folder.is_run():
            loop = _resume(datasets, folder, settings)
        else:
            check_destination(folder, overwrite, [*datasets, settings.model])
            loop = _begin(datasets, folder, settings)
        if loop:
            loop.stepper.corpus.store.extractor.release()
            loop.run()
    return Run(folder.path, settings)


def _begin(datasets: Sequence[Data], folder: RunFolder, settings: Settings) -> Loop:
    kind, hardware = start_kind(settings), choose_hardware(settings)
    tasks = tasks_for(settings, offers := kind.offers(settings), len(datasets))
    data = read_training_data(datasets, tasks, settings, offers)
    start = kind(settings, data.train)
    with staging(folder) as staged:
        store = Store(start.extractor(staged.extractor, hardware))
        store.extractor.read_from(settings)
        data = data.extracted(store, settings)
        config, network, corpus = start.build(tasks, data, store)
        log.info(f"Training {config.model} ({config.task}) on {hardware}: {data}.")
        network.report_text_losses(corpus)
        if seen := count_seen(data.val, start.trained_inputs):
            log.warning(f"{settings.model} has seen {seen:,} of the validation rows or their photos.")
        start.tokenizer.save(staged.tokenizer)
        staged.write_trained_inputs(
            start.trained_inputs | {each for row in data.train for each in row.example.fingerprints}
        )
        staged.write_config(config)
        if settings.facts:
            write_rows(staged.facts, [{"fact": fact} for fact in read_facts(settings)])
        stepper = new_stepper(network, config.new_task(), corpus, config.settings)
        began = time.perf_counter()
        progress = Progress(schedule=plan(stepper, config.new_task(), len(data.val)))
        progress.seconds = time.perf_counter() - began
        Loop(staged, config, data, stepper, progress).begin()
        save_checkpoint(staged.checkpoint, stepper, progress)
    return Loop(folder, config, data, stepper, progress)


def _resume(datasets: Sequence[Data], folder: RunFolder, given: Settings) -> Loop | None:
    config = folder.read_config()
    changes = given.model_dump(exclude_unset=True)
    for name, value in changes.items():
        if name not in _FREE_ON_RESUME and value != (stored := getattr(config.settings, name)):
            raise SettingsError(
                f"Cannot resume with {flag(name)} {value}: {folder.path} began with {stored}."
            )
    # The device may be another now; all else that is not given again stays as it was.
    settings = config.settings.model_copy(update={"device": given.device} | changes)
    hardware = choose_hardware(settings)
    store = Store(config.new_extractor(folder.extractor, hardware))
    store.extractor.read_from(settings)
    if settings.facts:
        settings = settings.model_copy(update={"facts": str(folder.facts)})
    data = read_training_data(
        datasets, tasks_for(settings, config.offers, len(datasets)), settings, config.offers
    )
    data = data.extracted(store, settings)
    if data.digest != config.data_digest:
        raise RunError(
            f"Cannot resume {folder.path}: the data is not what it began with. "
            f"To go on with new data, start a new run with --model {folder.path}."
        )
    if not folder.checkpoint.exists():
        log.info(f"{folder.path} has finished training already.")
        return None
    corpus = config.new_task().corpus_of(data.train, folder.read_tokenizer(), store)
    network = config.new_network(store.extractor).to(hardware.device)
    stepper = new_stepper(network, config.new_task(), corpus, settings)
    progress = load_checkpoint(folder.checkpoint, stepper)
    log.info(f"Resuming at step {progress.step:,} of {progress.schedule.steps:,} on {hardware}.")
    return Loop(folder, config, data, stepper, progress)
