"""Scores for ranked options, as Visual Dialog reports them. A rank counts from 1, the best."""

import numpy as np
from numpy.typing import ArrayLike


def ranks_of(scores: ArrayLike) -> np.ndarray:
    """[..., options] -> each option's rank. Of equal scores the earlier wins, and NaN comes last."""
    return np.argsort(-np.asarray(scores, float), kind="stable").argsort() + 1


def hit_rates(ranks: ArrayLike) -> dict[str, float]:
    """[questions] ranks of the right option, infinite where none was offered -> R@1, 5 and 10."""
    return {f"r{k}": 100 * float(np.mean(np.asarray(ranks) <= k)) for k in (1, 5, 10)}


def rank_scores(ranks: ArrayLike) -> dict[str, float]:
    """[questions] ranks of the right option."""
    ranks = np.asarray(ranks)
    return {"mrr": 100 * float(np.mean(1 / ranks)), **hit_rates(ranks), "mean_rank": float(ranks.mean())}


def ndcg(ranks: ArrayLike, relevance: ArrayLike) -> float:
    """[options] twice -> one question's score, over as many places as it has relevant options (0 if none)."""
    relevance = np.asarray(relevance, float)
    if not (places := np.count_nonzero(relevance)):
        return 0.0
    discounts = 1 / np.log2(np.arange(places) + 2)
    given, ideal = relevance[np.argsort(ranks)], np.sort(relevance)[::-1]
    return 100 * float(given[:places] @ discounts / (ideal[:places] @ discounts))
