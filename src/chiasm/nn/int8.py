"""A stack's first blocks in int8, on packed tokens."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Block
from chiasm.nn.lowering import lower
from chiasm.nn.packing import positions_of, round_rows
from chiasm.nn.quantisation import Statistics
from chiasm.nn.runtime import compiled, ov, run_each

_UNSEEN = np.float32(-1e30)


@dataclass
class Int8Blocks:
    """A `Stack.shortcut`. Its program reads a fixed number of tokens, a `shelf` that sequences share."""

    blocks: list[Block]  # all of the stack's
    depth: int  # how many of them run in int8
    shelf: int
    statistics: Statistics
    precision: str  # as in `compiled`
    folder: Path | None  # where programs are kept
    _programs: dict[int, ov.CompiledModel] = field(default_factory=dict)

    def __call__(self, tokens: Tensor, plan: AttentionPlan, depth: int) -> Tensor:
        """As `Stack.through` the first `depth` blocks."""
        done = self.depth if depth >= self.depth else 0
        tokens = round_rows(self._run(tokens, plan) if done else tokens)
        for block in self.blocks[done:depth]:
            tokens = block(tokens, plan)
        return tokens

    def _run(self, tokens: Tensor, plan: AttentionPlan) -> Tensor:
        lengths = plan.keys.lengths
        size = self.shelf * -(-int(lengths.max()) // self.shelf)
        firsts = np.repeat(shelve(lengths, size), lengths)  # [T]
        slots = firsts + positions_of(lengths)
        count = slots.max() // size + 1
        shelves = np.zeros((count * size, tokens.shape[1]), np.float32)
        shelves[slots] = tokens[: len(slots)].float().numpy()
        # Each slot sees those from `start` to `stop` on its shelf. An empty one sees the first.
        start, stop = np.zeros(count * size, np.int32), np.ones(count * size, np.int32)
        start[slots], stop[slots] = firsts % size, firsts % size + plan.reach
        keys = np.arange(size, dtype=np.int32)
        biases = np.where((start[:, None] <= keys) & (keys < stop[:, None]), np.float32(0), _UNSEEN)
        inputs = list(
            zip(shelves.reshape(count, 1, size, -1), biases.reshape(count, 1, 1, size, size), strict=True)
        )
        return torch.from_numpy(run_each(self._program(size), inputs).reshape(shelves.shape)[slots])

    def _program(self, size: int) -> ov.CompiledModel:
        if size not in self._programs:
            graph = partial(lower, self.blocks[: self.depth], self.statistics, size)
            kept_at = self.folder and self.folder / f"{self.precision}-{size}.blob"
            self._programs[size] = compiled(graph, self.precision, kept_at)
        return self._programs[size]


def shelve(lengths: np.ndarray, size: int) -> np.ndarray:
    """Each sequence's first slot, on shelves of `size` slots: the longest first, each where it first fits."""
    free, firsts = np.full(len(lengths), size), np.empty_like(lengths)
    for sequence in np.argsort(-lengths, kind="stable"):
        shelf = np.argmax(free >= lengths[sequence])
        firsts[sequence] = (shelf + 1) * size - free[shelf]
        free[shelf] -= lengths[sequence]
    return firsts
