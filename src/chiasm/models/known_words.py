"""A text as a bag of the words that training met most often."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import starts_of, to_device


class KnownWords(nn.Module):
    """Each known word has a slot, from 1. A tower's vocabulary is too large to give a row to all of it."""

    slots: Tensor

    def __init__(self, vocabulary: int, most: int) -> None:
        super().__init__()
        self.count = 1 + min(vocabulary, most)
        self.register_buffer("slots", torch.zeros(vocabulary, dtype=torch.long))

    def learn(self, texts: Sequence[np.ndarray]) -> Tensor:
        """Known words keep their slots unless commoner ones need them. Returns the slots given out."""
        slots = self.slots.cpu().numpy().copy()
        counts = np.bincount(np.concatenate([np.unique(ids) for ids in texts]), minlength=len(slots))
        ranked = np.lexsort((slots == 0, -counts))[: self.count - 1]
        new = ranked[(slots[ranked] == 0) & (counts[ranked] > 0)]
        free = np.setdiff1d(np.arange(1, self.count), slots[ranked])[: len(new)]
        slots[np.isin(slots, free)] = 0
        slots[new] = free
        self.slots.copy_(torch.from_numpy(slots))
        return to_device(free, self.slots.device)

    def bags(self, texts: Sequence[np.ndarray]) -> "Bags":
        distinct, device = [np.unique(ids) for ids in texts], self.slots.device
        lengths = np.array([len(ids) for ids in distinct])
        weights = np.repeat(lengths, lengths).astype(np.float32) ** -0.5
        slots = self.slots[to_device(np.concatenate(distinct).astype(np.int64), device)]
        return Bags(slots, to_device(starts_of(lengths), device), to_device(weights, device) * (slots > 0))


class Bags:
    """Texts as sparse rows of unit length, one column for each slot."""

    def __init__(self, slots: Tensor, starts: Tensor, weights: Tensor) -> None:
        self.slots, self.starts, self.weights = slots, starts, weights

    def __matmul__(self, table: Tensor) -> Tensor:
        with full_precision(table):
            return F.embedding_bag(
                self.slots, table, self.starts, mode="sum", per_sample_weights=self.weights
            )

    def dense(self, count: int) -> Tensor:
        places = torch.arange(len(self.slots), device=self.slots.device)
        owners = torch.searchsorted(self.starts, places, right=True) - 1
        return self.weights.new_zeros(len(self.starts), count).index_put_((owners, self.slots), self.weights)
