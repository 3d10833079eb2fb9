"""Phrases that a text must hold, as a machine whose state says how far the text has come with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

Form = tuple[int, ...]  # tokens
Phrase = tuple[Form, ...]  # Any of its forms will do.
_State = tuple[int, Form]  # the bits of the phrases that are done, and the start of one that is under way

# Up to here each state keeps beams of its own (Anderson et al., 2017, arXiv:1612.00576). Past it, states
# share them by their count of required tokens (Hokamp and Liu, 2017, arXiv:1704.07138).
_MOST_BANKS = 32


@dataclass(frozen=True)
class Demand:
    phrases: tuple[Phrase, ...] = ()
    least: int = 0  # of them must appear
    musts: int = 0  # The first ones, which all must.

    @property
    def length(self) -> int:
        """Of a text that holds them all, at most."""
        return sum(max(map(len, phrase)) for phrase in self.phrases)


@dataclass(frozen=True)
class Machines:
    """One for each of B texts, padded to S states and R required tokens. State 0 is the start."""

    tokens: np.ndarray  # [B, R], -1 as padding
    moves: np.ndarray  # [B, S, R + 1]: the state after each of them, and after any other token
    bank: np.ndarray  # [B, S]: states of one bank compete for its beams
    progress: np.ndarray  # [B, S]: some required token raises it, until all phrases are done
    done: np.ndarray  # [B, S]: the bits of the phrases
    accepts: np.ndarray  # [B, S]

    @classmethod
    def of(cls, demands: Sequence[Demand]) -> "Machines":
        built = [_build(demand) for demand in demands]
        states, width = (max(moves.shape[axis] for _, moves, _ in built) for axis in (0, 1))
        tokens = np.full((len(built), width - 1), -1)
        all_moves = np.zeros((len(built), states, width), np.int64)
        all_facts = np.zeros((4, len(built), states), np.int64)
        for row, (own, moves, facts) in enumerate(built):
            tokens[row, : len(own)], all_facts[:, row, : len(moves)] = own, facts
            all_moves[row, : len(moves)] = moves[:, np.arange(width).clip(max=len(own))]
        bank, progress, done, accepts = all_facts
        return cls(tokens, all_moves, bank, progress, done, accepts.astype(bool))

    def after(self, rows: np.ndarray, states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """[L], [L, N] and [L, N, C] tokens -> [L, N, C] states."""
        matches = tokens[..., None] == self.tokens[rows, None, None]
        columns = np.concatenate([matches, np.ones((*tokens.shape, 1), bool)], -1).argmax(-1)
        return self.moves[rows[:, None, None], states[..., None], columns]


def bank_count(demand: Demand) -> int:
    return int(_build(demand)[2][0].max()) + 1


@lru_cache(maxsize=256)
def _build(demand: Demand) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The required tokens, the [S, R + 1] moves, and the four facts of each state."""
    tokens = sorted({token for phrase in demand.phrases for form in phrase for token in form})
    states: list[_State] = [(0, ())]
    numbers, moves = {states[0]: 0}, []
    for state in states:  # It grows as new ones are reached.
        reached = [_advance(demand.phrases, state, token) for token in (*tokens, -1)]
        for each in reached:
            if numbers.setdefault(each, len(states)) == len(states):
                states.append(each)
        moves.append([numbers[each] for each in reached])
    worth, musts = [max(map(len, phrase)) for phrase in demand.phrases], (1 << demand.musts) - 1
    progress = [sum(w for n, w in enumerate(worth) if done >> n & 1) + len(begun) for done, begun in states]
    accepts = [done.bit_count() >= demand.least and done & musts == musts for done, _ in states]
    banks = range(len(states)) if len(states) <= _MOST_BANKS else progress
    return tokens, np.array(moves), np.array([banks, progress, [done for done, _ in states], accepts])


def _advance(phrases: Sequence[Phrase], state: _State, token: int) -> _State:
    done, text = state[0], (*state[1], token)
    done |= sum(1 << n for n, forms in enumerate(phrases) if any(text[-len(f) :] == f for f in forms))
    wanted = [form for number, forms in enumerate(phrases) if not done >> number & 1 for form in forms]
    endings = (text[start:] for start in range(len(text)))
    return done, next((end for end in endings if any(form[: len(end)] == end for form in wanted)), ())
