"""An agent that follows an instruction through a building, learnt by imitation and by policy gradient.

At each viewpoint it weighs each way on, and stopping. An option is one input to the fusion layers:

[CLS] instruction [SEP] the moves so far, this move [SEP] | the view that way, the view that it came by
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from chiasm.data.examples import STOP, TURNS, Route
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.metrics.navigation import Walk, navigation_scores
from chiasm.models.network import Network
from chiasm.objectives.base import Generators, Targets
from chiasm.objectives.options import Options, decisions_as_targets

MOST_MOVES = 20

_IMITATION_BESIDE_POLICY = 0.5


@dataclass
class Walker:
    row: int
    route: Route
    trail: list[tuple[str, float]]  # each viewpoint, with the heading on reaching it
    moves: list[str] = field(default_factory=list)  # in words
    decisions: list[tuple[list[Pair], int]] = field(default_factory=list)  # the options, and the one taken
    chance: float = 1.0

    @classmethod
    def starting(cls, corpus: Corpus, row: int) -> "Walker":
        route = corpus.rows[row].example.question.route
        assert route is not None
        return cls(row, route, [(route.start, route.heading)])

    @property
    def path(self) -> list[str]:
        return [node for node, _ in self.trail]

    def ways(self, retraces: bool = False) -> list[str | None]:
        """Stopping, and then the neighbours where it has not been."""
        neighbours = self.route.building.neighbours[self.path[-1]] if len(self.moves) < MOST_MOVES else ()
        return [None, *(node for node in neighbours if retraces or node not in self.path)]

    def options(self, corpus: Corpus, ways: Sequence[str | None]) -> list[Pair]:
        came_by = self._view(self.path[max(len(self.trail) - 2, 0)], self.trail[-1][1])
        history = f"{len(self.moves)}: {', '.join(self.moves)}. "
        told = corpus.tokenizer.encode([history + self._move(way)[0] for way in ways])
        views = [self._view(self.path[-1], self._move(way)[1]) for way in ways]
        return [
            Pair(self.row, self.row, sentences=(corpus.sentences[self.row][0], move), digests=(view, came_by))
            for move, view in zip(told, views, strict=True)
        ]

    def take(self, ways: Sequence[str | None], options: list[Pair], taken: int) -> bool:
        """Returns whether it walks on."""
        self.decisions.append((options, taken))
        if (way := ways[taken]) is not None:
            move, heading = self._move(way)
            self.moves.append(move)
            self.trail.append((way, heading))
        return way is not None

    def walk_to(self, goal: str) -> Walk:
        return Walk(self.path, goal, self.route.building.distances)

    def _move(self, way: str | None) -> tuple[str, float]:
        here, facing = self.trail[-1]
        if way is None:
            return STOP, facing
        heading = self.route.building.heading(here, way)
        return TURNS[round((heading - facing) / math.tau * len(TURNS)) % len(TURNS)], heading

    def _view(self, node: str, heading: float) -> str:
        return self.route.views[self.route.building.facing(node, heading).source].digest


class Walking(Options):
    name = head = "navigate"
    pairs_per_row = 16

    explorer: Network | None = None  # Once policy gradient has begun.

    def before_step(self, network: Network, share: float) -> None:
        self.explorer = network if share >= self.settings.imitation_share else None

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        rows = [pair.text for pair in pairs]
        weighed = [(_follow(corpus, row), _IMITATION_BESIDE_POLICY if self.explorer else 1.0) for row in rows]
        if self.explorer:  # REINFORCE on two walks of each row, each the other's baseline.
            walkers = self.walk(self.explorer, corpus, 2 * rows, 2 * list(rngs))
            first, second = np.reshape([_reward(corpus, walker) for walker in walkers], (2, -1))
            advantages = np.r_[first - second, second - first] / 2
            weighed += [each for each in zip(walkers, advantages.tolist(), strict=True) if each[1]]
        decisions = [(*decision, weight) for walker, weight in weighed for decision in walker.decisions]
        return decisions_as_targets(*zip(*decisions, strict=True))

    def walk(
        self, network: Network, corpus: Corpus, rows: Sequence[int], rngs: Generators | None = None
    ) -> list[Walker]:
        """All in step. Each takes its likeliest option, or with `rngs` draws one."""
        walkers = [Walker.starting(corpus, row) for row in rows]
        going = list(range(len(walkers)))
        while going:
            ways = [walkers[each].ways() for each in going]
            options = [walkers[each].options(corpus, own) for each, own in zip(going, ways, strict=True)]
            logs, still = self.logits(network, corpus, options).log_softmax(1).numpy(), []
            for each, own_ways, own_options, log in zip(going, ways, options, logs, strict=True):
                log = log[: len(own_ways)]
                taken = int(np.argmax(log + rngs[each].gumbel(size=len(log)) if rngs else log))
                walkers[each].chance *= math.exp(log[taken])
                still += [each] * walkers[each].take(own_ways, own_options, taken)
            going = still
        return walkers


def _follow(corpus: Corpus, row: int) -> Walker:
    walker = Walker.starting(corpus, row)
    for way in [*corpus.rows[row].truth.path[1 : 1 + MOST_MOVES], None]:
        ways = walker.ways(retraces=way in walker.path)
        walker.take(ways, walker.options(corpus, ways), ways.index(way))
    return walker


def _reward(corpus: Corpus, walker: Walker) -> float:
    """Success weighted by the length of the way, and the share of the distance that it closed."""
    goal = corpus.rows[walker.row].truth.path[-1]
    scores, distance = navigation_scores([walker.walk_to(goal)]), walker.route.building.distances[goal]
    return scores["spl"] / 100 + max(1 - scores["error"] / max(distance[walker.route.start], 1e-6), -1) / 2
