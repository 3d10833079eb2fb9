"""Scores of rankings. Recall at K is the share of queries with any right answer in the top K."""

import numpy as np


def first_hit_ranks(scores: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """[queries, items] twice -> [queries] number of wrong items ahead of the best right one.

    A tie counts against the model, or one that scores all alike would be perfect. So does NaN.
    """
    best = np.where(relevant, scores, -np.inf).max(1, keepdims=True)
    return (~relevant & ~(scores < best)).sum(1)


def recalls(ranks: np.ndarray, prefix: str) -> dict[str, float]:
    return {f"{prefix}r{k}": 100 * float(np.mean(ranks < k)) for k in (1, 5, 10)}


def precisions(
    relevant: np.ndarray, class_sizes: np.ndarray, lengths: np.ndarray | None = None
) -> dict[str, float]:
    """mAP and precision at K as M5Product reports them, from [queries, ranks] with each query itself removed.

    K is cut to the list's length, and to the size of the query's class. That size counts the query, so a
    perfect ranking of a small class misses 100. AP is a mean over the hits found, not over all there are.
    """
    relevant = relevant[:, :10]
    ranks = np.arange(1, relevant.shape[1] + 1)
    most = np.minimum(class_sizes, len(ranks) if lengths is None else np.minimum(lengths, len(ranks)))
    maps, precs = {}, {}
    for k in (1, 5, 10):
        cut = np.minimum(most, k)
        hits = relevant & (ranks <= cut[:, None])
        found = hits.sum(1)
        average = (hits * hits.cumsum(1) / ranks).sum(1) / np.maximum(found, 1)
        maps[f"map_at_{k}"] = 100 * float(average.mean())
        precs[f"prec_at_{k}"] = 100 * float(np.mean(found / np.maximum(cut, 1)))
    return maps | precs
