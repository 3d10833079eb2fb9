"""Messages and progress bars, all on standard error. The `chiasm` logger's level silences both."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 30

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints through the console that owns the bars, so that a message never tears one."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        _console.print(record.getMessage(), style="yellow" if warning else None, soft_wrap=True)


log = logging.getLogger("chiasm")
log.addHandler(_ConsoleHandler())
log.setLevel(log.level or logging.INFO)  # This module loads late, perhaps after the user has set one.
log.propagate = False


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Bar:
    """A progress bar on a terminal; an occasional plain line in a log file."""

    def __init__(self, display: Progress, title: str, total: int, done: int) -> None:
        self._display = display
        self._task = display.add_task(title, total=total, completed=done, note="")
        self._last_line = time.monotonic()

    def advance(self, count: int = 1, note: str | None = None) -> None:
        self._display.advance(self._task, count)
        if note is not None:
            self._display.update(self._task, note=note)
        if self._display.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            task = self._display.tasks[0]
            left = f", {clock(task.time_remaining)} left" if task.time_remaining else ""
            log.info(f"{task.description} {task.completed}/{task.total}{left} {task.fields['note']}".strip())


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Bar]:
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left  {task.fields[note]}", markup=False),
        console=_console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
        disable=total < 2
        or not (_console.is_terminal or _console.is_jupyter)
        or not log.isEnabledFor(logging.INFO),
    )
    bar = Bar(display, title, total, done)
    if display.disable:
        yield bar
    else:
        with display:
            yield bar
