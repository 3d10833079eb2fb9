"""Attention for the tokens that follow a prefix. The prefix never sees them, so it is computed once.

All that continues one prefix, be it a photo's five captions or five beams, lies side by side and reads one
copy of its keys and values. A mask tells each token's own past from the others'. So beams are reordered
by reordering that mask, and no cached key ever moves.

Shapes: P prefixes of at most K tokens, each with at most Q new tokens.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.nn.attention import Attention
from chiasm.nn.layout import Layout
from chiasm.nn.memory import Memory
from chiasm.nn.packing import owners_of, to_device

_CALLS_OF_ROOM = 8  # A cache grows by this many calls' worth of keys at once.


class Continuation:
    def __init__(self, memory: Memory, device: torch.device) -> None:
        self.memory, self.device = memory, device
        self._prefixes: np.ndarray | slice = slice(None)
        self._caches: dict[Attention, list[Tensor]] = {}  # keys and values, [P, H, K and room, D]
        self._layouts: dict[bytes, Layout] = {}

    def expect(self, counts: np.ndarray, sees: np.ndarray) -> None:
        """The next tokens are `counts[p]` for each prefix, end to end.

        `sees` [P, Q, kept + Q] is true where one of them may read one that was kept, or one of themselves.
        Their keys take the place of all but the first `kept` of earlier calls.
        """
        self._layout, self._sees = self._layout_of(counts), sees
        self._biases: dict[tuple[bytes, bool], Tensor] = {}

    def attend(self, attention: Attention, tokens: Tensor) -> Tensor:
        """[T, W] -> [T, W]: self-attention, over the prefix and what has followed it."""
        [[query, *new]] = self._layout.spread(attention.qkv(tokens), 3, attention.heads)
        cache, count = self._cache(attention), query.shape[2]
        end = int(self.memory[attention].lengths.max()) + self._sees.shape[2]
        if (short := end - cache[0].shape[2]) > 0:
            room = _CALLS_OF_ROOM * count if self._sees.shape[2] > count else 0
            cache[:] = [F.pad(each, (0, 0, 0, short + room)) for each in cache]
        for each, latest in zip(cache, new, strict=True):
            each[:, :, end - count : end] = latest
        return self._mix(attention, query, [each[:, :, :end] for each in cache], len(tokens), own=True)

    def read(self, attention: Attention, tokens: Tensor) -> Tensor:
        """[T, W] -> [T, W]: cross-attention, to what this layer read for the prefix."""
        [[query]] = self._layout.spread(attention.queries(tokens), 1, attention.heads)
        return self._mix(attention, query, self._cache(attention), len(tokens), own=False)

    def of_prefix(self, layer: nn.Module) -> Tensor:
        """[T, W]: for each token, the one vector that `layer` remembered of its prefix."""
        kept = self.memory[layer]
        rows = np.arange(len(kept.lengths))[self._prefixes][owners_of(self._layout.lengths)]
        return kept.values.index_select(0, to_device(rows, self.device))

    def narrow(self, prefixes: np.ndarray) -> None:
        """Go on with only these of the present prefixes, once every layer has run."""
        present = np.arange(len(next(iter(self.memory.values())).lengths))[self._prefixes]
        self._prefixes, index = present[prefixes], to_device(prefixes, self.device)
        for cache in self._caches.values():
            cache[:] = [each.index_select(0, index) for each in cache]

    def _cache(self, attention: Attention) -> list[Tensor]:
        if attention not in self._caches:
            kept = self.memory[attention]
            [self._caches[attention]] = self._layout_of(kept.lengths).spread(kept.values, 2, attention.heads)
        return self._caches[attention]

    def _mix(self, attention: Attention, query: Tensor, cache: list[Tensor], rows: int, own: bool) -> Tensor:
        lengths = self.memory[attention].lengths
        if (key := (lengths.tobytes(), own)) not in self._biases:
            seen = np.arange(lengths.max()) < lengths[self._prefixes, None, None]  # [P, 1, K]
            if own:
                seen = np.concatenate([seen.repeat(query.shape[2], 1), self._sees], 2)
            bias = np.where(seen[:, None], np.float32(0), -np.inf)
            self._biases[key] = to_device(bias, self.device).to(query.dtype)
        mixed = attention.mix(query, cache[0], cache[1], self._biases[key])
        return attention.out(self._layout.pack([mixed], rows))

    def _layout_of(self, lengths: np.ndarray) -> Layout:
        if (key := lengths.tobytes()) not in self._layouts:
            self._layouts[key] = Layout(lengths, [np.arange(len(lengths))], [int(lengths.max())], self.device)
        return self._layouts[key]
