"""The head that writes, and the two ways in which words follow a prefix: all at once, or one by one.

    by probe   words   w1  w2           direct   [MASK]  w1  w2
               probes  [M] [M] [M]
               guesses w1  w2  end               w1      w2  end

A probe sees the words before its place, and nothing sees a probe. So one pass trains every place of a text
just as decoding will meet it.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.lexicon import Piece
from chiasm.models.base import FusionModel, Model
from chiasm.models.network import Network
from chiasm.nn.continuation import Continuation
from chiasm.nn.hardware import product_dtype
from chiasm.nn.linear import linear
from chiasm.nn.memory import Memory
from chiasm.nn.packing import owners_of, positions_of, starts_of, to_device
from chiasm.objectives.word_head import WordHead

WRITER = "generate"

PROBE = -1  # The last row of `Tables.inputs`.


class Writer(WordHead):
    """A masked-word head over a lexicon. Offsets tell apart the pieces that share a tokenizer's id."""

    def __init__(self, model: Model, pieces: Sequence[Piece]) -> None:
        super().__init__(model, [meaning for _, meaning in pieces])
        self.offsets = nn.Parameter(torch.zeros(len(pieces), self.shape.width))


def writer_of(network: Network) -> Writer:
    return cast(Writer, network.heads[WRITER])


class Tables:
    """A writer's embeddings, looked up once for any number of passes."""

    def __init__(self, network: Network) -> None:
        self.head, self.fusion = head, fusion = writer_of(network), network.fusion
        assert head.ids is not None
        rows = fusion.word_table(
            torch.cat([head.ids, head.ids.new_full([1], fusion.architecture.special.mask)])
        )
        rows[:-1] += head.offsets
        self.inputs = rows
        self.outputs = (head.decoder.weight if head.decoder else rows[:-1]).to(product_dtype(fusion.device))

    def logits(
        self, pieces: np.ndarray, positions: np.ndarray, after: Continuation, read: np.ndarray
    ) -> Tensor:
        """[len(read), V] in fp32, at those of these [T] tokens."""
        fusion: FusionModel = self.fusion
        words = self.inputs.index_select(0, to_device(pieces % len(self.inputs), fusion.device))
        states = fusion.write(words, positions, after).index_select(0, to_device(read, fusion.device))
        return linear(self.head.transform(states), self.outputs, self.head.bias).float()


def teacher_forced(tables: Tables, memory: Memory, texts: Sequence[Sequence[np.ndarray]]) -> Tensor:
    """The logits of each piece of each prefix's `texts`, given those before it: [pieces, V]."""
    flat = [text for of_prefix in texts for text in of_prefix]
    lengths, pieces = np.array([len(text) for text in flat]), np.concatenate(flat)
    owners, positions = owners_of(lengths), 1 + positions_of(lengths)
    if tables.fusion.writes_by_probe:
        guesses = np.tile([True, False], len(pieces))  # A probe, then the word that it stands for,
        needed = guesses | (positions < lengths[owners]).repeat(2)  # unless nothing follows that.
        pieces = np.where(guesses, PROBE, pieces.repeat(2))[needed]
        owners, positions, guesses = owners.repeat(2)[needed], positions.repeat(2)[needed], guesses[needed]
        lasts = ~guesses
    else:
        pieces = np.where(positions == 1, PROBE, np.roll(pieces, 1))
        guesses = lasts = np.ones(len(pieces), bool)
    counts = np.bincount(owners_of(np.array([len(each) for each in texts]))[owners], minlength=len(texts))
    places = np.arange(counts.max())
    rows = (starts_of(counts)[:, None] + places).clip(max=len(pieces) - 1)  # [P, Q]
    earlier = (owners[rows][..., None] == owners[rows][:, None]) & (places[:, None] > places)
    after = Continuation(memory, tables.fusion.device)
    after.expect(counts, (earlier & lasts[rows][:, None]) | np.eye(len(places), dtype=bool))
    return tables.logits(pieces, positions, after, np.flatnonzero(guesses))


class CachedPen:
    """A `Pen` that runs only each slot's latest word, and its probe, through the layers."""

    def __init__(self, tables: Tables, memory: Memory, prefixes: int) -> None:
        self.tables, self.after = tables, Continuation(memory, tables.fusion.device)
        self.place = 0  # of the piece that is being guessed
        self.past = np.zeros((prefixes, 0, 0), bool)  # [P, slots, cached]: which keys are each slot's own

    def begin(self, slots: int) -> Tensor:
        self.past = np.zeros((len(self.past), slots, 0), bool)
        return self._run([np.full(self.past.shape[:2], PROBE)])

    def extend(self, parents: np.ndarray, tokens: np.ndarray) -> Tensor:
        self.past = self.past[np.arange(len(parents))[:, None], parents]
        return self._run([tokens, np.full_like(tokens, PROBE)][: 1 + self.tables.fusion.writes_by_probe])

    def narrow(self, prefixes: np.ndarray) -> None:
        self.past = self.past[prefixes]
        self.after.narrow(prefixes)

    def _run(self, runs: list[np.ndarray]) -> Tensor:
        """`runs` are [P, slots] each: the latest words, the probes, or both."""
        (prefixes, slots, cached), count = self.past.shape, len(runs)
        self.place += 1
        among = np.kron(np.tri(count, dtype=bool), np.eye(slots, dtype=bool))
        sees = np.concatenate([np.tile(self.past, (1, count, 1)), np.tile(among, (prefixes, 1, 1))], 2)
        self.after.expect(np.full(prefixes, count * slots), sees)
        back = np.tile(np.arange(count)[::-1].repeat(slots), prefixes)  # from the place being guessed
        # A probe stays out of the cache: the next call's words overwrite its keys.
        self.past = sees[:, :slots, : cached + slots * (count - self.tables.fusion.writes_by_probe)]
        pieces = np.concatenate(runs, 1).ravel()
        return self.tables.logits(pieces, self.place - back, self.after, np.flatnonzero(back == 0))
