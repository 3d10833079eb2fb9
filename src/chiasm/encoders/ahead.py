"""Threads decode files ahead of the networks that read them."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from chiasm.errors import DataError

_T = TypeVar("_T")
_R = TypeVar("_R")


def prepare_ahead(
    prepare: Callable[[_T], _R], items: Sequence[_T], chunk: int
) -> Iterator[tuple[_T, _R | DataError]]:
    """In order. At most two chunks are in memory: one in use, and the next being decoded."""

    def attempt(item: _T) -> tuple[_T, _R | DataError]:
        try:
            return item, prepare(item)
        except DataError as error:
            return item, error

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        ready = pool.map(attempt, items[:chunk])
        for start in range(0, len(items), chunk):
            following = pool.map(attempt, items[start + chunk : start + 2 * chunk])
            yield from ready
            ready = following
