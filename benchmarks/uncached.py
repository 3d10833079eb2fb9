"""Decoding with no cache, as the official Oscar does by default. The tests compare with it too."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from chiasm.encoders.corpus import Sample
from chiasm.models.network import Network
from chiasm.nn.continuation import Continuation
from chiasm.objectives.writer import PROBE, Tables


class UncachedPen:
    """For every token, every beam runs its own copy of the prefix and all its words through the layers.

    Unlike the official code it has no padding, and runs the vocabulary head at the last place only.
    """

    def __init__(self, network: Network, tables: Tables, samples: Sequence[Sample]) -> None:
        self.network, self.tables, self.samples = network, tables, list(samples)

    def begin(self, slots: int) -> Tensor:
        self.texts = np.zeros((len(self.samples), slots, 0), np.int64)
        return self._run()

    def extend(self, parents: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.texts = np.dstack([np.take_along_axis(self.texts, parents[..., None], 1), tokens])
        return self._run()

    def narrow(self, prefixes: np.ndarray) -> None:
        self.samples, self.texts = [self.samples[each] for each in prefixes], self.texts[prefixes]

    def _run(self) -> Tensor:
        fusion, (prefixes, slots, written) = self.network.fusion, self.texts.shape
        count, length = prefixes * slots, written + 1
        batch = fusion.collate_prefix([sample for sample in self.samples for _ in range(slots)])
        after = Continuation(self.network(replace(batch, is_prefix=True)).memory, fusion.device)
        after.expect(np.full(count, length), np.tile(np.tri(length, dtype=bool), (count, 1, 1)))
        pieces = np.insert(self.texts.reshape(count, written), written * fusion.writes_by_probe, PROBE, 1)
        positions = np.tile(1 + np.arange(length), count)
        return self.tables.logits(pieces.ravel(), positions, after, np.flatnonzero(positions == length))
