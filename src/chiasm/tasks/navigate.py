"""Follow an instruction from viewpoint to viewpoint, and stop at its end."""

from collections.abc import Iterator

import numpy as np

from chiasm.console import progress
from chiasm.data.columns import Needs
from chiasm.encoders.corpus import Corpus
from chiasm.metrics.navigation import navigation_scores
from chiasm.models.network import Network
from chiasm.objectives.base import Objective
from chiasm.objectives.walking import Walker, Walking
from chiasm.tasks.base import Assessment, Exhibit, Prediction, Scores, Task, some_of_each

_WALKS_AT_ONCE = 128


class Navigate(Task):
    name = "navigate"
    needs = Needs(required=("text", "path", "graph"), welcome=("heading", "views"), goal=True)
    reads_text_tower = False
    batch_sizes = 8, 8
    validation_note = "A walk succeeds if it stops within 3 metres of its goal. The best SPL is kept."
    most_validation_rows = 1000

    def all_objectives(self) -> list[Objective]:
        return [Walking(self.settings, self.labels)]

    @property
    def validation_passes(self) -> int:
        return Walking.pairs_per_row

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        walks, chances, moves = [], [], []
        for walker in self._walkers(network, corpus):
            walks.append(walker.walk_to(corpus.rows[walker.row].truth.path[-1]))
            chances.append(walker.chance)
            moves.append(", ".join(walker.moves) or "none")
        scores, right = navigation_scores(walks), [navigation_scores([walk])["success"] > 0 for walk in walks]
        exhibits = [
            Exhibit(right[row], corpus.rows[row].example.text, [], [("Moves", moves[row])])
            for row in some_of_each(right, corpus)
        ]
        return Assessment(scores, scores["spl"] / 100 if np.isfinite(chances).all() else np.nan, exhibits)

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        """The confidence is the chance of the whole walk."""
        return [
            {
                "path": each.path,
                "confidence": each.chance,
                "trajectory": [[*step, 0.0] for step in each.trail],
            }
            for each in self._walkers(network, corpus)
        ]

    def _walkers(self, network: Network, corpus: Corpus) -> Iterator[Walker]:
        objective, rows = Walking(self.settings, self.labels), range(len(corpus))
        with progress("Walking", len(rows)) as bar:
            for start in rows[::_WALKS_AT_ONCE]:
                yield from objective.walk(network, corpus, some := rows[start : start + _WALKS_AT_ONCE])
                bar.advance(len(some))
