"""Recall at K as image-text papers report it: the share of queries with any right answer in the top K."""

import numpy as np


def first_hit_ranks(scores: np.ndarray, relevant: np.ndarray) -> np.ndarray:
    """[queries, items] twice -> [queries] number of wrong items ahead of the best right one.

    A tie counts against the model, or one that scores all alike would be perfect. So does NaN.
    """
    best = np.where(relevant, scores, -np.inf).max(1, keepdims=True)
    return (~relevant & ~(scores < best)).sum(1)


def recalls(ranks: np.ndarray, prefix: str) -> dict[str, float]:
    return {f"{prefix}_r{k}": 100 * float(np.mean(ranks < k)) for k in (1, 5, 10)}
