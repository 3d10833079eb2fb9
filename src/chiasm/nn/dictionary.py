"""SOHO's visual dictionary: each vector becomes its nearest entry, and the entries follow by momentum."""

from typing import Literal

import torch
from torch import Tensor, nn

from chiasm.nn.hardware import full_precision

UpdateRule = Literal["paper", "release"]

_SMOOTHING = 1e-5
# An entry is replaced once it has sat idle for as long as this many hits would take at even odds.
_MISSED_HITS = 20


class Dictionary(nn.Module):
    """No gradient reaches the entries. They change in `update`, once for all the passes of a step."""

    entries: Tensor  # [K, W]
    missed: Tensor  # [K] vectors seen since each was last chosen; the paper's rule
    sums: Tensor  # [K, W], and
    counts: Tensor  # [K]: moving averages, for the release's rule

    def __init__(self, size: int, width: int, rule: UpdateRule, momentum: float) -> None:
        super().__init__()
        self.rule, self.momentum = rule, momentum
        self.register_buffer("entries", torch.randn(size, width))
        if rule == "paper":  # All count as idle, so that the first update fills them from the data.
            self.register_buffer("missed", torch.full((size,), _MISSED_HITS * size))
        else:
            self.register_buffer("sums", torch.zeros(size, width))
            self.register_buffer("counts", torch.zeros(size))

    def nearest(self, vectors: Tensor) -> Tensor:
        """[N, W] -> [N], by Euclidean distance."""
        with torch.no_grad(), full_precision(vectors):
            return torch.addmm(
                self.entries.square().sum(1), vectors.float(), self.entries.T, alpha=-2
            ).argmin(1)

    def forward(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The entries, with the gradient passed straight through to `vectors`; and their numbers."""
        numbers = self.nearest(vectors)
        return vectors + (self.entries[numbers] - vectors).detach(), numbers

    @torch.no_grad()
    def update(self, vectors: Tensor) -> None:
        numbers, size = self.nearest(vectors), len(self.entries)
        counts = vectors.new_zeros(size).index_add_(0, numbers, torch.ones_like(vectors[:, 0]))
        sums = torch.zeros_like(self.entries).index_add_(0, numbers, vectors)
        if self.rule == "release":
            self.counts.lerp_(counts, 1 - self.momentum)
            self.sums.lerp_(sums, 1 - self.momentum)
            total = self.counts.sum()
            smoothed = (self.counts + _SMOOTHING) / (total + size * _SMOOTHING) * total
            self.entries.copy_(self.sums / smoothed[:, None])
            return
        worst_served = (vectors - self.entries[numbers]).norm(dim=1).argsort(descending=True, stable=True)
        used = counts > 0
        self.entries.lerp_(sums / counts.clamp(min=1)[:, None], (1 - self.momentum) * used[:, None])
        self.missed.add_(len(vectors)).masked_fill_(used, 0)
        # Without this a few entries come to stand for everything. Each vector replaces at most one.
        idle = self.missed >= _MISSED_HITS * size
        turn = idle.cumsum(0) - 1
        idle &= turn < len(vectors)
        self.entries.copy_(vectors[worst_served[turn % len(vectors)]].where(idle[:, None], self.entries))
        self.missed.masked_fill_(idle, 0)

    @torch.no_grad()
    def fill(self, vectors: Tensor) -> None:
        """Start from typical vectors, in place of noise that few of them would be nearest to."""
        chosen = vectors[torch.randperm(len(vectors))[: len(self.entries)]]
        self.entries[: len(chosen)], self.missed[: len(chosen)] = chosen, 0
