"""How well clusters agree with classes, whatever either are called."""

import numpy as np


def cluster_scores(labels: np.ndarray, clusters: np.ndarray) -> dict[str, float]:
    """NMI divides by the mean of the two entropies. Purity credits each cluster with its commonest class."""
    # Slow to import.
    from sklearn.metrics.cluster import contingency_matrix, normalized_mutual_info_score

    counts = contingency_matrix(labels, clusters, sparse=True)
    return {
        "nmi": 100 * float(normalized_mutual_info_score(labels, clusters)),
        "purity": 100 * float(counts.max(axis=0).sum()) / len(labels),
    }
