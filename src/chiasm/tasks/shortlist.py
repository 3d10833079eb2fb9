"""Retrieval in two stages: every pair by its vectors, then each query's best few by the fusion layers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.errors import DataError
from chiasm.metrics.retrieval import first_hit_ranks
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.hardware import full_precision
from chiasm.objectives.match import Match, match_scores
from chiasm.objectives.popularity import handicaps

MOST_RERANKED_PAIRS = 50_000_000

_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Shortlist:
    """One direction. Texts and photos are named by a row that has them."""

    texts: np.ndarray  # [queries, k]
    photos: np.ndarray  # [queries, k]
    relevant: np.ndarray  # [queries, k]
    by_vectors: np.ndarray  # [queries, k] logits
    vector_ranks: np.ndarray  # [queries], among all items
    by_fusion: np.ndarray | None = None  # [queries, k] logits

    def scores(self, towers: float, fusion: float) -> np.ndarray:
        return (
            self.by_vectors if self.by_fusion is None else towers * self.by_vectors + fusion * self.by_fusion
        )

    def ranks(self, towers: float = 1.0, fusion: float = 0.0) -> np.ndarray:
        """Items that missed the shortlist follow it, in the vectors' order."""
        if self.by_fusion is None or not fusion:
            return self.vector_ranks
        reranked = first_hit_ranks(self.scores(towers, fusion), self.relevant)
        return np.where(self.relevant.any(1), reranked, self.vector_ranks)


def draw_up(network: Network, corpus: Corpus, vectors: Vectors, k: int) -> list[Shortlist]:
    """Every row's text is a query among the distinct photos, and every photo among the rows' texts."""
    rows, photo_rows = np.arange(len(corpus)), corpus.first_rows_of_photos
    if min(k, len(photo_rows)) * len(rows) > MOST_RERANKED_PAIRS:
        raise DataError(
            f"{len(rows):,} texts with {k:,} --candidates each make more than {MOST_RERANKED_PAIRS:,} pairs."
        )
    photos = vectors.photos[torch.from_numpy(photo_rows)]
    # With one more dimension each, a dot product is the cosine less the photo's handicap.
    photos = torch.cat([photos, -handicaps(network, photos)[:, None]], 1)
    texts = F.pad(vectors.texts, (0, 1), value=1)
    return [
        _search(network, corpus, (rows, texts), (photo_rows, photos), k, texts_ask=True),
        _search(network, corpus, (photo_rows, photos), (rows, texts), k, texts_ask=False),
    ]


def rerank(network: Network, corpus: Corpus, shortlists: list[Shortlist]) -> list[Shortlist]:
    """Photo by photo, and a pair that both directions name is scored once."""
    first_of_text = np.unique(corpus.text_numbers, return_index=True)[1][corpus.text_numbers]
    codes = [each.photos * len(corpus) + first_of_text[each.texts] for each in shortlists]
    distinct = np.unique(np.concatenate([each.ravel() for each in codes]))
    pairs = (Pair(text=code % len(corpus), photo=code // len(corpus)) for code in map(int, distinct))
    logits = match_scores(network.read(network.heads[Match.head], corpus, pairs, len(distinct))).numpy()
    return [
        replace(shortlist, by_fusion=logits[np.searchsorted(distinct, each)])
        for shortlist, each in zip(shortlists, codes, strict=True)
    ]


@torch.no_grad()
def _search(
    network: Network,
    corpus: Corpus,
    queries: tuple[np.ndarray, Tensor],
    items: tuple[np.ndarray, Tensor],
    k: int,
    texts_ask: bool,
) -> Shortlist:
    (query_rows, query_vectors), (item_rows, item_vectors) = queries, items
    photos = np.array(corpus.photo_numbers)
    pieces, step = [], max(_SCORES_AT_ONCE // len(item_rows), 1)
    for start in range(0, len(query_rows), step):
        asking = query_rows[start : start + step, None]
        with full_precision(item_vectors):
            logits = network.body.space.logits(query_vectors[start : start + step] @ item_vectors.T).cpu()
        # As in the papers, a caption has one right photo, even if another has a caption of the same words.
        # A photo that finds those words has found its own: no model could tell the two apart.
        relevant = photos[asking] == photos[item_rows] if texts_ask else corpus.relevance(item_rows, asking)
        best, places = (each.numpy() for each in logits.topk(min(k, len(item_rows))))
        sides = [np.broadcast_to(asking, places.shape), item_rows[places]]
        ranks = first_hit_ranks(logits.numpy(), relevant)
        pieces.append(
            [*sides[:: 1 if texts_ask else -1], np.take_along_axis(relevant, places, 1), best, ranks]
        )
    return Shortlist(*map(np.concatenate, zip(*pieces, strict=True)))
