"""The one decoder. Greedy search is one beam, sampling is one beam that draws its candidate, and a text
with no required words has one bank of beams. The bookkeeping is small, and stays on the host.

Shapes: L texts being sought, each with N = banks x beams slots; C candidates for a slot; V tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from chiasm.nn.constraints import Demand, Machines
from chiasm.nn.packing import to_device


class Pen(Protocol):
    """A model in the middle of writing, in the same number of slots after each of P prefixes."""

    def begin(self, slots: int) -> Tensor:
        """[P * slots, V] logits of the first token."""

    def extend(self, parents: np.ndarray, tokens: np.ndarray) -> Tensor:
        """Each of the [P, slots] becomes its parent slot with one more token. Gives the next logits."""

    def narrow(self, prefixes: np.ndarray) -> None:
        """Forget the others."""


@dataclass(frozen=True)
class Alphabet:
    end: int
    unwritten: int  # a token that is never chosen
    joins: np.ndarray  # [V] of bool: those that would make a longer word of the one before
    # [V and more]: the token that the model takes each for. A required word that it lacks is one of the more.
    stand_ins: np.ndarray


@dataclass(frozen=True)
class Search:
    max_tokens: int  # before the end
    beams: int = 1
    length_penalty: float = 1.0
    early_stop: bool = True
    temperature: float | None = None  # to sample at
    top_p: float = 1.0


@dataclass(frozen=True)
class Written:
    tokens: list[int]  # without the end
    log_chance: float  # the mean over them and the end


@torch.no_grad()
def decode(
    pen: Pen,
    alphabet: Alphabet,
    search: Search,
    demands: Sequence[Demand],
    rngs: Sequence[np.random.Generator] = (),
    per_prefix: int = 1,
) -> list[Written]:
    """A text for each demand. Each `per_prefix` neighbours share a prefix, and to sample each has an rng."""
    machines, count = Machines.of(demands), len(demands)
    beams = _Beams(machines, search.beams)
    limits = np.array([max(search.max_tokens, demand.length) for demand in demands])
    best, ended, over = np.full(count, -np.inf), np.zeros(count, np.int64), np.zeros(count, bool)
    found = [Written([], np.nan)] * count  # It stays so only if the logits are not finite.
    logits = pen.begin(per_prefix * beams.slots)
    for step in range(limits.max() + 1):
        rows = beams.rows
        logits = logits.view(len(rows), beams.slots, -1)
        tokens, sums = beams.candidates(logits, alphabet, search, rngs, may_end=step > 0)
        sums[over[rows]] = -np.inf
        # At the limit, the end takes the place of the last choice.
        ends = (tokens == alphabet.end) | (limits[rows] == step)[:, None, None]
        history, accepted = beams.history, beams.accepted
        parents, bars = beams.advance(tokens, np.where(ends, -np.inf, sums))
        # An end counts only if it would have had a place among the beams.
        closing = np.where(ends & accepted[..., None] & (sums >= bars), sums, -np.inf).reshape(len(rows), -1)
        ended[rows] += np.isfinite(closing).sum(1)
        scale = (step + 1) ** search.length_penalty
        for at in np.flatnonzero(closing.max(1) / scale > best[rows]):
            place = closing[at].argmax()
            best[rows[at]] = closing[at, place] / scale
            text = history[at, place // tokens.shape[2]].tolist()
            found[rows[at]] = Written(text, float(closing[at, place]) / (step + 1))

        over[rows] |= beams.sums.max(1) / (limits[rows] + 1) ** search.length_penalty <= best[rows]
        if search.early_stop or search.beams == 1:
            leading = np.where(beams.accepted, beams.sums, -np.inf).max(1) / scale
            over[rows] |= (ended[rows] >= search.beams) & (leading <= best[rows])
        going = np.invert(over[rows].reshape(-1, per_prefix).min(1))
        if not going.any():
            break
        parents = (parents + (np.arange(len(rows)) % per_prefix * beams.slots)[:, None]).reshape(
            len(going), -1
        )
        if going.mean() <= 0.75:  # Narrowing copies the cache, so it waits until that pays.
            pen.narrow(np.flatnonzero(going))
            beams.narrow(going.repeat(per_prefix))
            parents = parents[going]
        logits = pen.extend(parents, alphabet.stand_ins[beams.history[..., -1]].reshape(parents.shape))
    return found


class _Beams:
    """The unfinished texts. An empty slot has a sum of -inf."""

    def __init__(self, machines: Machines, beams: int) -> None:
        self.machines, self.beams, self.slots = machines, beams, beams * (int(machines.bank.max()) + 1)
        self.rows = np.arange(len(machines.bank))  # [L]: which of the demands
        self.sums = np.full((len(self.rows), self.slots), -np.inf)  # [L, N] of log-chances
        self.sums[:, 0] = 0
        self.states = np.zeros(self.sums.shape, np.int64)
        self.sealed = np.zeros(self.sums.shape, bool)  # It ends in a required word, which must not grow.
        self.history = np.zeros((*self.sums.shape, 0), np.int64)

    @property
    def accepted(self) -> np.ndarray:
        return self.machines.accepts[self.rows[:, None], self.states]

    def candidates(
        self,
        logits: Tensor,
        alphabet: Alphabet,
        search: Search,
        rngs: Sequence[np.random.Generator],
        may_end: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """[L, N, C] tokens, and the sums that they would give: the likeliest, and any that meets a demand."""
        logs, device, machines = logits.log_softmax(2), logits.device, self.machines
        required = np.broadcast_to(
            machines.tokens[self.rows, None], (*self.sums.shape, machines.tokens.shape[1])
        )
        if self.sealed.any():
            logs.masked_fill_(
                to_device(self.sealed, device)[..., None] & to_device(alphabet.joins, device), -torch.inf
            )
        of_required = logs.gather(2, to_device(alphabet.stand_ins[required], device)).cpu().numpy()
        logs[..., alphabet.unwritten] = -torch.inf
        logs[..., alphabet.end].masked_fill_(to_device(~(self.accepted & may_end), device), -torch.inf)
        if search.temperature:
            # One draw serves all of a text's slots, so that no batch-mate's banks shift its stream.
            draws = to_device(
                np.array([rngs[row].random() for row in self.rows.tolist()], np.float32), device
            )
            chosen = _draw(logs / search.temperature, search.top_p, draws)
            of_chosen = logs.gather(2, chosen)
        else:
            of_chosen, chosen = logs.topk(min(self.beams + 1, logs.shape[2]))  # One may be the end.
        likely = chosen.cpu().numpy()
        rows, reached = self.rows[:, None, None], machines.after(self.rows, self.states, required)
        helps = machines.progress[rows, reached] > machines.progress[rows, self.states[..., None]]
        helps &= (required >= 0) & (required[..., None] != likely[:, :, None]).all(3)
        gains = np.concatenate([of_chosen.cpu().numpy(), np.where(helps, of_required, -np.inf)], 2)
        return np.concatenate([likely, required], 2), self.sums[..., None] + gains

    def advance(self, tokens: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fill each bank with its best candidates.

        Returns the [L, N] slots that they grew from, and for each candidate the least sum in its bank.
        """
        machines, rows, count = self.machines, self.rows[:, None], tokens.shape[2]
        states = machines.after(self.rows, self.states, tokens).reshape(len(rows), -1)
        banks, sums, each = (
            machines.bank[rows, states],
            sums.reshape(states.shape),
            np.arange(len(rows))[:, None],
        )
        order = np.lexsort((-sums, banks))
        in_order, places = banks[each, order], np.arange(order.shape[1])
        ranks = places - np.maximum.accumulate(np.where(np.diff(in_order, prepend=-1), places, 0), 1)
        at, place = np.nonzero(ranks < self.beams)
        picks = np.full(self.sums.shape, -1)
        picks[at, in_order[at, place] * self.beams + ranks[at, place]] = order[at, place]
        self.sums, picks = np.where(picks < 0, -np.inf, sums[each, picks]), picks.clip(0)
        parents, grown = picks // count, tokens.reshape(states.shape)[each, picks]
        done_before, self.states = machines.done[rows, self.states[each, parents]], states[each, picks]
        self.sealed = machines.done[rows, self.states] != done_before
        self.history = np.concatenate([self.history[each, parents], grown[..., None]], 2)
        return parents, self.sums[each, (banks + 1) * self.beams - 1].reshape(tokens.shape)

    def narrow(self, kept: np.ndarray) -> None:
        for name in ("rows", "sums", "states", "sealed", "history"):
            setattr(self, name, getattr(self, name)[kept])


def _draw(logits: Tensor, top_p: float, draws: Tensor) -> Tensor:
    """[L, N, V], and [L] numbers from 0 to 1 -> [L, N, 1] tokens."""
    chances = logits.softmax(2)
    if top_p < 1:
        ranked, order = chances.sort(2, descending=True)
        chances = chances.scatter(2, order, ranked * (ranked.cumsum(2) - ranked < top_p))
    totals = chances.cumsum(2)
    # Never 0, which would pick the first token however unlikely.
    marks = (1 - draws).clamp(min=1e-12)[:, None, None] * totals[..., -1:]
    return torch.searchsorted(totals, marks).clamp(max=logits.shape[2] - 1)
