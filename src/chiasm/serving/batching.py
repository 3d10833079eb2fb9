"""One thread runs the models, on as many like requests at once as are waiting."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

Work = Callable[[Sequence[Any]], Sequence[Any]]  # inputs -> an answer for each

_SECONDS_BETWEEN_LOOKS = 0.25  # On Windows a wait with no end would be deaf to Ctrl-C.


@dataclass(eq=False)
class _Job:
    kind: Hashable
    work: Work
    input: Any
    future: Future[Any] = field(default_factory=Future)


class Batcher:
    """It never waits for a batch to fill: requests gather while the last batch runs."""

    def __init__(self, size: int) -> None:
        self.size, self._jobs, self._changed, self._closed = size, list[_Job](), threading.Condition(), False

    def submit(self, kind: Hashable, work: Work, input: Any) -> Future[Any]:
        """Jobs of one `kind` must have the same `work`. Those of kind None run alone."""
        with self._changed:
            self._jobs.append(job := _Job(kind, work, input))
            self._changed.notify()
        return job.future

    def run(self) -> None:
        """Until it is closed."""
        while batch := self._next():
            _answer([job for job in batch if job.future.set_running_or_notify_cancel()])
            del batch  # Or an idle service would hold its last uploads.

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _next(self) -> list[_Job]:
        """The oldest job and its like, so that no kind can starve another."""
        with self._changed:
            while not (self._jobs or self._closed):
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
            if self._closed:
                return []
            first = self._jobs[0]
            like = [first] if first.kind is None else [job for job in self._jobs if job.kind == first.kind]
            batch = like[: self.size]
            self._jobs = [job for job in self._jobs if job not in batch]
            return batch


def _answer(batch: list[_Job]) -> None:
    """If the batch fails as a whole, each job runs again alone, so that only the culprit fails."""
    try:
        answers = batch[0].work([job.input for job in batch]) if batch else []
    except Exception as error:
        if len(batch) == 1:
            batch[0].future.set_exception(error)
            return
    else:
        for job, answer in zip(batch, answers, strict=True):
            job.future.set_result(answer)
        return
    for job in batch:
        _answer([job])
