"""Retrieval by vectors, from any subset of the rows' modalities to any other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chiasm.config import MODALITIES
from chiasm.encoders.corpus import Corpus
from chiasm.errors import DataError, RunError
from chiasm.metrics.retrieval import first_hit_ranks, precisions
from chiasm.models.network import Network

_SCORES_AT_ONCE = 1 << 22
_DEPTH = 10


@dataclass(frozen=True)
class Side:
    """The rows that have any of some modalities, as vectors of those alone."""

    roles: Sequence[str]
    rows: np.ndarray
    vectors: Tensor


def embed_sides(
    network: Network, corpus: Corpus, query: Sequence[str], gallery: Sequence[str]
) -> tuple[Side, Side]:
    across = set(query) != set(gallery)
    if across:
        require_alignment(network)

    def side(roles: Sequence[str]) -> Side:
        if not len(rows := np.flatnonzero((_contents(corpus, roles) >= 0).any(1))):
            raise DataError(f"No row has a {' or '.join(roles)} that this model reads.")
        some = corpus.only(roles, rows.tolist())
        return Side(roles, rows, network.row_vectors(some, across or network.is_mixed(some)))

    queries = side(query)
    return queries, side(gallery) if across else queries


def require_alignment(network: Network) -> None:
    if not network.body.aligns:
        raise RunError(
            "This run's last training did not align its modalities, so their vectors cannot be compared with "
            "each other. Pre-training and `finetune --task retrieval` do."
        )


def label_precisions(corpus: Corpus, queries: Side, items: Side) -> dict[str, float]:
    """M5Product's protocol: an item is right if it has the query's label, and the query's own is left out."""
    labels, hits, lengths = corpus.label_numbers, [], []
    for rows, scores in _scores(queries, items, lambda rows: labels[rows] >= 0):
        own = rows[:, None] == items.rows
        best = (
            scores.masked_fill(torch.from_numpy(own), -torch.inf).topk(min(_DEPTH, len(items.rows))).indices
        )
        found = items.rows[best.numpy()]
        hits.append((labels[found] == labels[rows, None]) & (found != rows[:, None]))
        lengths.append(len(items.rows) - own.sum(1))
    if not hits or len(items.rows) < 2:
        return {}
    asked = labels[queries.rows][labels[queries.rows] >= 0]
    return precisions(np.concatenate(hits), np.bincount(labels + 1)[asked + 1], np.concatenate(lengths))


def own_ranks(corpus: Corpus, queries: Side, items: Side) -> np.ndarray:
    """Of each row's own item among the distinct ones, for the rows that have both sides.

    As with a photo's several captions, an item that any row gives to an equal query is right.
    """
    asking, answering = (
        np.unique(_contents(corpus, side.roles), axis=0, return_inverse=True)[1].ravel()
        for side in (queries, items)
    )
    first = np.unique(answering[items.rows], return_index=True)[1]
    distinct = Side(items.roles, items.rows[first], items.vectors[torch.from_numpy(first)])
    true, ranks = np.unique(asking * len(corpus) + answering), [np.empty(0, np.int64)]
    for rows, scores in _scores(queries, distinct, lambda rows: np.isin(rows, items.rows)):
        relevant = np.isin(asking[rows, None] * len(corpus) + answering[distinct.rows], true)
        ranks.append(first_hit_ranks(scores.numpy(), relevant))
    return np.concatenate(ranks)


def _scores(
    queries: Side, items: Side, counts: Callable[[np.ndarray], np.ndarray]
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """A few at a time of the queries that count: their rows, and [those, items] cosines."""
    chosen, step = np.flatnonzero(counts(queries.rows)), max(_SCORES_AT_ONCE // len(items.rows), 1)
    for start in range(0, len(chosen), step):
        some = chosen[start : start + step]
        yield queries.rows[some], queries.vectors[torch.from_numpy(some)] @ items.vectors.T


def _contents(corpus: Corpus, roles: Sequence[str]) -> np.ndarray:
    return corpus.contents[:, [MODALITIES.index(role) for role in roles]]
