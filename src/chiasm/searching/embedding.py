"""Items and queries as vectors whose dot product is the score of the run's own retrieval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from chiasm.config import TableSettings
from chiasm.data.examples import Row
from chiasm.encoders.cache import Arrays, DiskShelf, MemoryShelf
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.errors import ChiasmError, DataError, RunError
from chiasm.models.tower_space import TowerSpace
from chiasm.objectives.popularity import popularity_of
from chiasm.runs.requests import readable
from chiasm.runs.run import Run
from chiasm.tasks.retrieval import Retrieval

_WIDTH_STEP = 8  # The approximate index packs one bit of each dimension into bytes.


class Embedder:
    """A photo's handicap is one more dimension, which counts for queries that have no photo."""

    def __init__(self, run: Run, of: Sequence[str]) -> None:
        run.extractor.read_from(TableSettings())
        self.run, self.of = run, of
        network = run.model.part(Retrieval.name) if Retrieval.name in run.config.parts else run.model
        popularity = popularity_of(network)
        self.popularity = popularity if popularity and popularity.weight and list(of) == ["image"] else None
        self.aligns = run.model.body.aligns

    def items(self, rows: Sequence[Row]) -> tuple[list[Row], np.ndarray]:
        """The rows with the faults that extraction found, and the good ones' vectors."""
        network, space = self.run.model, self.run.model.body.space
        reads_no_patches = isinstance(space, TowerSpace) and space.top == 0 and not space.share
        store = Store(self.run.extractor, shared=False, vectors_only=reads_no_patches)
        cache = Store(self.run.extractor)
        store.photos, store.vectors, store.texts = map(_Borrowing, (cache.photos, cache.vectors, cache.texts))
        rows = store.fill(rows)
        if not (good := [row for row in rows if not row.fault]):
            return rows, np.empty((0, 0), np.float32)
        vectors = network.row_vectors(Corpus(good, self.run.tokenizer, store).extracted(), self.aligns)
        if not vectors.isfinite().all():
            raise RunError(
                f"{self.run.path} gives vectors that are not numbers. Its training may have diverged."
            )
        with torch.no_grad():
            handicaps = self.popularity(vectors.to(space.device)).cpu() if self.popularity else None
        return rows, _widened(vectors.float().numpy(), None if handicaps is None else -handicaps.numpy())

    def queries(self, queries: Sequence[Mapping[str, Any]]) -> list[np.ndarray | ChiasmError]:
        answers = self.run.embed_each(queries, of=readable(self.run.config) if self.aligns else "joint")
        return [self._query(*each) for each in zip(queries, answers, strict=True)]

    def _query(self, query: Mapping[str, Any], answer: Mapping[str, Any]) -> np.ndarray | ChiasmError:
        if "error" in answer:
            return DataError(answer["error"])
        if not self.aligns and not {*query} <= {*self.of}:
            return RunError(
                "This run's last training did not align its modalities, so its index is searched by what the "
                f"items are made of: {' and '.join(self.of)}."
            )
        counts = np.array(["image" not in query], np.float32) if self.popularity else None
        return _widened(answer["vector"][None], counts)[0]


class _Borrowing(MemoryShelf):
    """It reads the shared cache, and adds nothing to it: the index is where these vectors are kept."""

    def __init__(self, cache: DiskShelf | MemoryShelf) -> None:
        super().__init__()
        self.cache = cache

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or str(key) in self.cache

    def __missing__(self, key: str) -> Arrays:
        return self.cache[key]

    def part(self, key: str, name: str) -> np.ndarray:
        return self[key][name] if super().__contains__(key) else self.cache.part(key, name)


def _widened(vectors: np.ndarray, last: np.ndarray | None) -> np.ndarray:
    if last is not None:
        vectors = np.column_stack([vectors, last])
    return np.pad(vectors, [(0, 0), (0, -vectors.shape[1] % _WIDTH_STEP)]).astype(np.float32)
