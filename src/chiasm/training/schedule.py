"""How long to train, when to validate, and the learning rate at each step."""

import math
import statistics
import sys
import time

from pydantic import BaseModel

from chiasm.config import Settings
from chiasm.console import log
from chiasm.tasks.base import Task
from chiasm.training.step import Stepper

_DEFAULT_EPOCHS, _MOST_DEFAULT_EPOCHS, _LEAST_DEFAULT_STEPS = 5, 40, 400
_MOST_VALIDATIONS = 8
_GOLDEN_RATIO = 0.618034
_VALIDATION_SHARE = 0.04  # of the training's arithmetic
_LEAST_VALIDATION_ROWS = 256
# On towers, validation also chooses the blend, which takes more rows. It runs the light layers only,
# so this share of the passes is about a tenth of the time.
_TOWERS_VALIDATION_SHARE, _TOWERS_LEAST_ROWS, _TOWERS_LEAST_VALIDATIONS = 0.2, 1024, 3
# What is left of --max-minutes covers validation, checkpoints and a machine that slows down.
_STEPPING_SHARE, _TOWERS_STEPPING_SHARE = 0.9, 0.82


class Schedule(BaseModel, frozen=True, extra="forbid"):
    """Fixed before the first step and saved, so that a resumed run follows the same course."""

    steps: int
    validations: int
    validation_rows: int
    frozen_steps: int = 0  # as in `Stepper`

    def learning_rate(self, step: int, settings: Settings) -> float:
        """Linear up, then linear down. It is 0 at no step."""
        warm = settings.warmup * self.steps
        share = min((step + 1) / max(warm, 1), (self.steps - step) / max(self.steps - warm, 1), 1)
        return share * (settings.learning_rate or 0.0)

    def validates_after(self, done: int) -> bool:
        return done * self.validations // self.steps > (done - 1) * self.validations // self.steps


def plan(stepper: Stepper, task: Task, available_rows: int) -> Schedule:
    settings = stepper.settings
    fitting, on_towers = None, "towers" in task.offers
    if settings.max_minutes:
        seconds = 60 * settings.max_minutes
        began = time.perf_counter()
        pace = seconds_per_step(stepper, min(0.02 * seconds, 30))
        share = _TOWERS_STEPPING_SHARE if on_towers else _STEPPING_SHARE
        fitting = max(int((share * seconds - (time.perf_counter() - began)) / pace), 1)
        log.info(f"A step takes {pace:.3f} s, so {fitting:,} fit in {settings.max_minutes:g} minutes.")
    steps = planned_steps(settings, len(stepper.corpus) / stepper.batch_size, fitting)
    # A backward pass costs two forward ones.
    passes = 3 * steps * stepper.passes_in_step
    share, least_rows, wanted = (
        (_TOWERS_VALIDATION_SHARE, _TOWERS_LEAST_ROWS, _TOWERS_LEAST_VALIDATIONS)
        if on_towers
        else (_VALIDATION_SHARE, _LEAST_VALIDATION_ROWS, _MOST_VALIDATIONS)
    )
    affordable = share * passes / task.validation_passes
    rows = max(int(affordable / (settings.validations or wanted)), least_rows)
    rows = min(rows, task.most_validation_rows, available_rows)
    validations = settings.validations or min(max(int(affordable / rows), 1), _MOST_VALIDATIONS)
    return Schedule(
        steps=steps,
        validations=min(validations, steps),
        validation_rows=rows,
        frozen_steps=round((settings.frozen_share or 0) * steps),
    )


def planned_steps(settings: Settings, epoch: float, fitting: int | None) -> int:
    """The tightest limit that was set. `epoch` and `fitting` are the steps in one, and in --max-minutes."""
    limits = [fitting, settings.steps, settings.epochs and math.ceil(settings.epochs * epoch)]
    default = max(_DEFAULT_EPOCHS * epoch, min(_LEAST_DEFAULT_STEPS, _MOST_DEFAULT_EPOCHS * epoch))
    return min((int(limit) for limit in limits if limit), default=math.ceil(default))


def seconds_per_step(stepper: Stepper, seconds: float) -> float:
    """Time real steps for about `seconds`, at a learning rate of 0 so that they leave no trace."""
    frozen_share, pace = stepper.settings.frozen_share or 0, 0.0
    for frozen_steps, share in (sys.maxsize, frozen_share), (0, 1 - frozen_share):
        if share:
            stepper.frozen_steps = frozen_steps
            pace += share * _pace(stepper, share * seconds)
    return pace


def _pace(stepper: Stepper, seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        stepper.share = _GOLDEN_RATIO * (1 + len(times)) % 1  # Evenly over all stages, however few steps.
        began = time.perf_counter()
        stepper(len(times), 0.0)
        stepper.network.hardware.synchronize()
        times.append(time.perf_counter() - began)
    stepper.optimizer.state.clear()
    return statistics.mean(times[len(times) // 3 :])  # The first ones also build kernels and touch memory.
