"""Several tasks on one body, each with its own rows, heads and blend."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from chiasm.config import Settings
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.models.base import Branch
from chiasm.models.network import Network
from chiasm.objectives.base import Objective
from chiasm.tasks.base import Assessment, Scores, Task


class MixedCorpus(Corpus):
    """A row's `corpus` is the number of its task."""

    def __init__(
        self, rows: Sequence[Row], tokenizer: Tokenizer, store: Store, tasks: Sequence[Task]
    ) -> None:
        super().__init__(rows, tokenizer, store, with_tower=False)
        self.parts = [
            task.corpus_of([row for row in rows if row.corpus == number], tokenizer, store)
            for number, task in enumerate(tasks)
        ]


class Mixture(Task):
    name = "mixture"
    validation_note = "The checkpoint that does best over all the tasks is kept."
    most_validation_rows = 4000

    def __init__(self, settings: Settings, offers: frozenset[Branch], tasks: Mapping[str, Task]) -> None:
        super().__init__(settings, LabelSet(), offers)
        self.tasks = tasks

    def corpus_of(self, rows: Sequence[Row], tokenizer: Tokenizer, store: Store) -> Corpus:
        return MixedCorpus(rows, tokenizer, store, list(self.tasks.values()))

    def all_objectives(self) -> list[Objective]:
        return [objective for task in self.tasks.values() for objective in task.all_objectives()]

    @property
    def validation_passes(self) -> int:
        return sum(task.validation_passes for task in self.tasks.values())

    def each(self, network: Network, corpus: Corpus) -> Iterator[tuple[str, Task, Network, Corpus]]:
        assert isinstance(corpus, MixedCorpus)
        for (name, task), part in zip(self.tasks.items(), corpus.parts, strict=True):
            yield name, task, network.part(name), part

    def fit(self, network: Network, training: Corpus, validation: Corpus) -> bool:
        both = zip(self.each(network, training), self.each(network, validation), strict=True)
        return sum(task.fit(own, rows, held_out) for (_, task, own, rows), (*_, held_out) in both) > 0

    def refresh(self, network: Network, training: Corpus) -> None:
        for _, task, own, rows in self.each(network, training):
            task.refresh(own, rows)

    def calibrate(self, network: Network, corpus: Corpus) -> None:
        for _, task, own, rows in self.each(network, corpus):
            task.calibrate(own, rows)

    def holds(self, scores: Scores, start: Scores) -> bool:
        return all(task.holds(_of(name, scores), _of(name, start)) for name, task in self.tasks.items())

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        # Each task would choose its own share of the towers' training, but they have only the one body.
        network.body.space.shares = (1.0,)
        network.body.space.share.fill_(1.0)
        parts = []
        for name, task, own, rows in self.each(network, corpus):
            found = task.validate(own, rows, start and _of(name, start))
            parts.append(
                replace(found, scores={f"{name}/{key}": value for key, value in found.scores.items()})
            )
        return Assessment.joined(parts)


def _of(name: str, scores: Scores) -> Scores:
    return {
        key.removeprefix(f"{name}/"): value for key, value in scores.items() if key.startswith(f"{name}/")
    }
