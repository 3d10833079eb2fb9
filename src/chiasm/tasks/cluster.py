"""k-means on the rows' vectors. It needs no head, so any run can do it."""

import numpy as np

from chiasm.config import Settings
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.clustering import cluster_scores
from chiasm.models.base import Branch
from chiasm.models.network import Network
from chiasm.objectives.base import Objective
from chiasm.tasks.base import Assessment, Prediction, Scores, Task

_STARTS, _MOST_DISTANCES = 10, 1_000_000  # Past that many rows times clusters, it starts once.


class Cluster(Task):
    name = "cluster"
    needs = Needs(required=("label",), optional=INPUT_ROLES)

    def __init__(self, settings: Settings, offers: frozenset[Branch], count: int | None) -> None:
        super().__init__(settings, LabelSet(), offers)
        self.count = count  # of clusters; the default is one for each label

    def all_objectives(self) -> list[Objective]:
        return []

    def validate(self, network: Network, corpus: Corpus, start: Scores | None = None) -> Assessment:
        labels = corpus.label_numbers
        distances = _distances(
            network, corpus, len(set(labels.tolist())) if self.count is None else self.count
        )
        scores = cluster_scores(labels, distances.argmin(1))
        return Assessment(scores | {"clusters": distances.shape[1]}, scores["nmi"], [])

    def predict(self, network: Network, corpus: Corpus) -> list[Prediction]:
        """The confidence is 0 midway between two centres, and 1 at the nearest."""
        if self.count is None:
            raise SettingsError("Say how many clusters to make, as in --clusters 20.")
        distances = _distances(network, corpus, self.count)
        nearest, second = np.sort(distances, 1)[:, :2].T
        margins = 1 - nearest / second.clip(1e-12)
        return [
            {"cluster": cluster, "confidence": margin}
            for cluster, margin in zip(distances.argmin(1).tolist(), margins.tolist(), strict=True)
        ]


def _distances(network: Network, corpus: Corpus, count: int) -> np.ndarray:
    """[rows, clusters]"""
    from sklearn.cluster import KMeans

    if not 2 <= count <= len(corpus):
        raise DataError(
            f"Cannot make {count:,} clusters of {len(corpus):,} rows: it takes 2 or more of each."
        )
    starts = _STARTS if len(corpus) * count <= _MOST_DISTANCES else 1
    vectors = network.row_vectors(corpus, across=network.is_mixed(corpus)).numpy()
    return KMeans(count, n_init=starts, random_state=0).fit_transform(vectors)
