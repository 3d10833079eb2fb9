"""A trained run in use."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from chiasm.config import HardwareSettings, PathLike, TableSettings, read_settings
from chiasm.console import log
from chiasm.data import photos
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.rows import (
    Row,
    count_seen,
    distinct_pictures,
    leave_out_bad,
    read_rows,
    refuse_if_too_bad,
    writable,
)
from chiasm.data.splits import assign_splits, select_split
from chiasm.data.tables import Data
from chiasm.encoders.cache import RegionCache, RegionMemory
from chiasm.encoders.corpus import Corpus, report_text_losses
from chiasm.encoders.regions import RegionExtractor
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import DataError, RunError, SettingsError, first_line, listing, suggest
from chiasm.models.network import Network
from chiasm.nn.hardware import choose_hardware
from chiasm.runs.folder import RunFolder
from chiasm.tasks import find_task
from chiasm.tasks.base import Prediction, Task


class Run:
    """A run folder, opened. `chiasm.load`, `pretrain` and `finetune` return one."""

    def __init__(self, path: PathLike, settings: HardwareSettings) -> None:
        self.path = Path(path).expanduser().absolute()
        self.folder = RunFolder(self.path)
        self.config = self.folder.read_config()
        self.hardware = choose_hardware(settings)
        self.extractor = RegionExtractor(self.config.extractor, self.folder.extractor, self.hardware)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, model={self.config.model!r}, task={self.config.task!r})"

    @cached_property
    def model(self) -> Network:
        """A plain `torch.nn.Module`, with the best checkpoint's weights."""
        weights = self.folder.read_weights()
        try:
            return self.config.restore_network(weights, self.hardware).eval()
        except RuntimeError as error:
            raise RunError(f"{self.folder.weights} does not fit its config: {first_line(error)}") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder.tokenizer)

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`: validation scores, curves and what was skipped."""
        return json.loads(self.folder.metrics.read_bytes())

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        split: str | None = None,
        max_photos: int | None = None,
        score_unknown_labels: bool = False,
        **settings: Any,
    ) -> dict[str, float]:
        """Scores in percent, with counts of the rows that were used, skipped and cut.

        `split` defaults to `test`, else `val`, else all rows, by what the data marks.
        """
        chosen, reading = self._task(task), read_settings(TableSettings, settings)
        if max_photos is not None and max_photos < 1:
            raise SettingsError("--max-photos must be at least 1.")
        rows = self._read(data, chosen, reading, with_targets=True, split=split)
        if max_photos:
            first = {picture.digest for picture in distinct_pictures(rows)[:max_photos]}
            rows = [row for row in rows if all(picture.digest in first for picture in row.example.pictures)]
        refuse_if_too_bad(rows)
        if chosen.labels and not score_unknown_labels:
            _refuse_unknown_labels(rows, chosen.labels)
        model, cache = self.model, RegionCache(self.extractor)
        good, bad = leave_out_bad(cache.fill(rows))
        corpus = Corpus(good, self.tokenizer, cache)
        if seen := count_seen(good, self.folder.read_trained_inputs()):
            log.warning(
                f"{seen:,} of these {len(good):,} rows were trained on, or their photos were, which "
                "flatters the scores. `--split val` takes the rows that training held out."
            )
        cut = report_text_losses(corpus, self.config.architecture.max_text_tokens)
        counts = {"rows": len(good), "skipped_rows": len(bad), "cut_rows": cut, "rows_seen_in_training": seen}
        return chosen.evaluate(model, corpus) | counts

    def predict(
        self,
        data: Data = None,
        *,
        image: Any = None,
        text: str | None = None,
        table: Mapping[str, Any] | None = None,
        task: str | None = None,
        split: str | None = None,
        **settings: Any,
    ) -> Any:
        """One prediction for `image`, `text` and `table`; or a list, one for each row of `data`.

        An image is a path, bytes, a PIL image or an array. A row of `data` that cannot be read
        keeps its place in the list, with an `error`.
        """
        chosen = self._task(task or find_task(self.config.task).predicts_as)
        reading = read_settings(TableSettings, settings)
        inputs = {"image": image, "text": text, "table": table}
        given = {role: value for role, value in inputs.items() if value is not None}
        if (data is None) == (not given):
            raise SettingsError("Give either data, or one input's --image and --text.")
        if data is None:
            return self._predict_one(chosen, given)
        rows = self._read(data, chosen, reading, with_targets=False, split=split or "all")
        model, cache = self.model, RegionCache(self.extractor)
        rows = cache.fill(rows)
        corpus = Corpus(leave_out_bad(rows)[0], self.tokenizer, cache)
        report_text_losses(corpus, self.config.architecture.max_text_tokens)
        answers = iter(chosen.predict(model, corpus))
        return [_heading(row) | ({"error": row.complaint} if row.fault else next(answers)) for row in rows]

    def regions(self, image: Any) -> list[dict[str, Any]]:
        """What the model looks at in a photo: boxes in pixels and tags, the whole image first."""
        row, memory = self._one_row({"image": image}, Needs(required=("image",)))
        picture = row.example.pictures[0]
        regions, size = memory[picture.digest], photos.decode(picture.source).size
        names = self.extractor.class_names
        return [
            {
                "box": (box.astype(float) * (size * 2)).tolist(),
                "tag": names[each.argmax()] if each.any() else None,
            }
            for box, each in zip(regions.boxes, regions.classes, strict=True)
        ]

    def _predict_one(self, task: Task, given: dict[str, Any]) -> Prediction:
        needs = self._needs(task, with_targets=False)
        reads = [*needs.required, *needs.optional]
        if unread := [role for role in given if role not in reads]:
            raise DataError(f"This run was trained without {unread[0]}; it reads only {' and '.join(reads)}.")
        if lacking := [role for role in needs.required if role not in given]:
            raise DataError(f"This run needs {' and '.join(needs.required)}, but got no {lacking[0]}.")
        model = self.model
        row, memory = self._one_row(dict.fromkeys(reads) | given, needs)
        corpus = Corpus([row], self.tokenizer, memory)
        report_text_losses(corpus, self.config.architecture.max_text_tokens)
        return task.predict(model, corpus)[0]

    def _one_row(self, given: dict[str, Any], needs: Needs) -> tuple[Row, RegionMemory]:
        """A photo given on its own is not written to the cache."""
        memory = RegionMemory(self.extractor)
        [row] = memory.fill(read_rows([given], needs, TableSettings()).all)
        if row.fault:
            raise DataError(f"Cannot use the input: {row.fault}.")
        return row, memory

    def _task(self, name: str | None) -> Task:
        task = self.config.new_task(find_task(name or self.config.task).name)
        heads = [objective.head for objective in task.objectives()]
        if not heads or not set(heads) <= set(self.config.heads):
            command = f"finetune DATA --task {task.name}" if task.name != "pretrain" else "pretrain DATA"
            raise RunError(
                f"{self.path} never trained a head for {task.name}; it has: {listing(self.config.heads)}. "
                f"Train one with `chiasm {command} --model {self.path} --out NEW`."
            )
        return task

    def _needs(self, task: Task, with_targets: bool) -> Needs:
        """The inputs that training read. One that it never saw missing may not be missing now."""
        required = [role for role in task.needs.required if with_targets or role in INPUT_ROLES]
        read = [role for role in task.needs.optional if role in self.config.sources]
        return Needs(
            (*required, *(role for role in read if role in self.config.always_filled)),
            tuple(role for role in read if role not in self.config.always_filled),
            every_column=True,
        )

    def _read(
        self, data: Data, task: Task, settings: TableSettings, with_targets: bool, split: str | None
    ) -> list[Row]:
        trained = self.config.settings

        def as_trained() -> list[Row]:
            """Only this needs the groups, and the labels even when predicting."""
            table = read_rows(data, self._needs(task, True), settings, trained.column, trained.group_by)
            return assign_splits(table.all, trained)

        rows = read_rows(data, self._needs(task, with_targets), settings, trained.column).all
        return select_split(rows, split, as_trained)


def _heading(row: Row) -> dict[str, str]:
    """Enough for a reader of the predictions to tell which row one is for."""
    paths = [str(picture.source) for picture in row.example.pictures if isinstance(picture.source, Path)]
    cells = {"id": row.id, "image": writable("; ".join(paths)), "text": row.example.text}
    return {name: cell for name, cell in cells.items() if cell}


def _refuse_unknown_labels(rows: Sequence[Row], labels: Sequence[str]) -> None:
    known = set(labels)
    if unknown := [row for row in rows if not row.fault and row.label not in known]:
        first, counts = unknown[0], Counter(row.label for row in unknown)
        raise DataError(
            f"{first.place}: the run was not trained on the label {first.label!r}. "
            f"{suggest(first.label, labels)} "
            f"Rows with unknown labels: {len(unknown):,} ({listing(counts, 5)}). "
            "To count them as wrong answers, pass --score-unknown-labels."
        )


def load(run: PathLike, **settings: Any) -> Run:
    """Open a run folder. Takes `device` and `precision`."""
    return Run(run, read_settings(HardwareSettings, settings))


def evaluate(run: Run | PathLike, data: Data, **options: Any) -> dict[str, float]:
    """`load(run).evaluate(data)`, with the options of both."""
    return _opened(run, options).evaluate(data, **options)


def predict(run: Run | PathLike, data: Data = None, **options: Any) -> Any:
    """`load(run).predict(data)`, with the options of both."""
    return _opened(run, options).predict(data, **options)


def _opened(run: Run | PathLike, options: dict[str, Any]) -> Run:
    """Takes the hardware settings out of `options`."""
    hardware = {name: options.pop(name) for name in HardwareSettings.model_fields if name in options}
    if isinstance(run, Run):
        return load(run.path, **hardware) if hardware else run
    return load(run, **hardware)
