"""The training loop, for pre-training and fine-tuning alike."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from chiasm.console import clock, log
from chiasm.console import progress as progress_bar
from chiasm.data.examples import Row
from chiasm.errors import RunError
from chiasm.runs.folder import RunConfig, RunFolder
from chiasm.training.checkpoint import Point, Progress, save_checkpoint
from chiasm.training.data import TrainingData
from chiasm.training.report import Reporter
from chiasm.training.step import Stepper

_POINTS_ON_CURVE = 200
_MOST_STEPS_IN_POINT = 100
_SECONDS_BETWEEN_CHECKPOINTS = 300


class Loop:
    def __init__(
        self, folder: RunFolder, config: RunConfig, data: TrainingData, stepper: Stepper, progress: Progress
    ) -> None:
        self.folder, self.config, self.stepper, self.progress = folder, config, stepper, progress
        self.task, stepper.frozen_steps = config.new_task(), progress.schedule.frozen_steps
        of_tasks = [data.of_table(number).val for number in range(len(config.parts))] or [data.val]
        rows = [row for each in of_tasks for row in _sample(each, progress.schedule.validation_rows)]
        self.validation = self.task.corpus_of(rows, stepper.corpus.tokenizer, stepper.corpus.store)
        self.reporter = Reporter(config, data, stepper, self.validation)
        self._clock_zero = time.perf_counter() - progress.seconds

    def run(self) -> None:
        progress, schedule = self.progress, self.progress.schedule
        steps_in_point = min(max(schedule.steps // _POINTS_ON_CURVE, 1), _MOST_STEPS_IN_POINT)
        losses: list[Tensor] = []  # Left on the device until a point is due, so that a GPU runs ahead.
        saved_at = self._seconds()
        with progress_bar("Training", schedule.steps, progress.step) as bar:
            while progress.step < schedule.steps:
                rate = schedule.learning_rate(progress.step, self.config.settings)
                self.stepper.share = progress.step / schedule.steps
                losses.append(self.stepper(progress.step, rate))
                progress.step += 1
                validating = schedule.validates_after(progress.step)
                if not validating and progress.step % steps_in_point:
                    bar.advance()
                    continue
                bar.advance(note=_in_words(self._record(losses)))
                if validating:
                    self.validate()
                due = validating or self._seconds() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
                if due and progress.step < schedule.steps:
                    saved_at = progress.seconds = self._seconds()
                    save_checkpoint(self.folder.checkpoint, self.stepper, progress)
        self.folder.checkpoint.unlink(missing_ok=True)
        kept = f"kept step {progress.best_step:,}" if progress.best_step else "no step did better than step 0"
        log.info(f"Trained in {clock(progress.seconds)}; {kept}.")

    def begin(self) -> None:
        """The start is a candidate too, since training may only make it worse."""
        self.task.calibrate(self.stepper.network, self.validation)
        self.validate(is_start=True)
        if self.task.fit(self.stepper.network, self.stepper.corpus, self.validation):
            self.validate()

    def validate(self, is_start: bool = False) -> None:
        progress, network = self.progress, self.stepper.network
        if not is_start:
            self.task.refresh(network, self.stepper.corpus)
        assessment = self.task.validate(network, self.validation, None if is_start else progress.start)
        self._require_finite({"validation": assessment.merit})
        progress.validations.append(Point(step=progress.step, values=assessment.scores))
        if is_start:
            progress.start = assessment.scores
        holds = self.task.holds(assessment.scores, progress.start)
        if progress.best is None or (holds and assessment.merit >= progress.best.merit):
            progress.best, progress.best_step = assessment, progress.step
            self.folder.write_weights(network)
        when = "Start" if is_start else f"Step {progress.step:,}/{progress.schedule.steps:,}"
        log.info(f"{when}: {_in_words(assessment.scores)}")
        progress.seconds = self._seconds()
        self.reporter.write(self.folder, progress)

    def _record(self, losses: list[Tensor]) -> dict[str, float]:
        means = dict(zip(self.stepper.loss_names, torch.stack(losses).mean(0).tolist(), strict=True))
        losses.clear()
        self._require_finite(means)
        self.progress.losses.append(Point(step=self.progress.step, values=means))
        return means

    def _require_finite(self, losses: dict[str, float]) -> None:
        """Called before anything is saved, so spoilt weights never reach the disk."""
        for name, loss in losses.items():
            if not math.isfinite(loss):
                raise RunError(
                    f"Training diverged: the {name} loss is {loss} by step {self.progress.step:,}. "
                    "Start again with a lower --learning-rate."
                )

    def _seconds(self) -> float:
        return time.perf_counter() - self._clock_zero


def _sample(rows: Sequence[Row], count: int) -> list[Row]:
    """Shuffled, since tables are often sorted by label, but with a photo's rows together."""
    photos = [min(row.example.fingerprints) for row in rows]
    numbers = np.unique(photos, return_inverse=True)[1]
    order = np.argsort(np.random.default_rng(0).permutation(len(rows))[numbers], kind="stable")
    return [rows[index] for index in order[:count]]


def _in_words(values: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {value:.3f}" if value < 10 else f"{name} {value:.1f}" for name, value in values.items()
    )
