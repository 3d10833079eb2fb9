"""Vectors for a model that has no towers: a bag of words and pooled regions, aligned in closed form.

They only draw up retrieval's shortlist. No gradient reaches them, so the model trains as published.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair, spread
from chiasm.encoders.extractor import Regions
from chiasm.models.known_words import KnownWords
from chiasm.models.space import Space
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import to_device
from chiasm.nn.ridge import correlate

_WIDTH, _MOST_WORDS, _MOST_ROWS = 128, 3071, 32_000
_ROWS_AT_ONCE = 2048
_SCALE = 10.0
_FAMILIAR_SHARE = 0.8


class BagSpace(Space):
    fitted_rows: Tensor
    rarity: Tensor
    text_map: Tensor
    text_mean: Tensor
    photo_map: Tensor
    photo_mean: Tensor

    def __init__(self, vocabulary: int, feature_width: int) -> None:
        super().__init__(_WIDTH)
        self.known = KnownWords(vocabulary, _MOST_WORDS)
        self.register_buffer("fitted_rows", torch.tensor(0))
        self.register_buffer("rarity", torch.zeros(self.known.count))
        for side, width in ("text", self.known.count), ("photo", feature_width):
            self.register_buffer(f"{side}_map", torch.zeros(width, _WIDTH))
            self.register_buffer(f"{side}_mean", torch.zeros(width))

    @property
    def is_fitted(self) -> bool:
        return bool(self.fitted_rows)

    def fit(self, captions: Corpus) -> None:
        pairs = spread(captions.own_pairs(), _MOST_ROWS)
        texts = [np.concatenate(captions.sentences[pair.text]) for pair in pairs]
        familiar = float((self.known.bags(texts).slots > 0).float().mean()) > _FAMILIAR_SHARE
        if familiar and len(pairs) < self.fitted_rows:  # An earlier stage knew these words from more rows.
            return
        self.fitted_rows.fill_(len(pairs))
        self.known.learn(texts)
        counts = self.known.bags(texts).slots.bincount(minlength=self.known.count)
        self.rarity = ((len(pairs) + 1) / counts).log().where(counts > 0, 0)
        digests = [captions.digests[pair.photo][0] for pair in pairs]
        distinct, of_pair = np.unique(digests, return_inverse=True)
        photos = self._pooled(captions, distinct.tolist())
        chunks = (
            (self._bags(captions, pairs[at : at + _ROWS_AT_ONCE]), photos[of_pair[at : at + _ROWS_AT_ONCE]])
            for at in range(0, len(pairs), _ROWS_AT_ONCE)
        )
        (self.text_mean, self.text_map), (self.photo_mean, self.photo_map) = correlate(chunks, _WIDTH)

    def logits(self, cosines: Tensor) -> Tensor:
        return _SCALE * cosines

    def embed_photos(self, corpus: Corpus, digests: Sequence[str]) -> Tensor:
        with full_precision(self.share):
            return (self._pooled(corpus, digests) - self.photo_mean) @ self.photo_map

    def embed_texts(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        with full_precision(self.share):
            return (self._bags(corpus, pairs) - self.text_mean) @ self.text_map

    def affinities(self, ids: np.ndarray, features: np.ndarray) -> np.ndarray:
        """[words, regions]: how well each word names each region. Common and unknown words name none."""
        with full_precision(self.share):
            slots = self.known.slots[to_device(ids, self.device)]
            regions = F.normalize(to_device(features, self.device).float()) - self.photo_mean
            words = self.text_map[slots] * self.rarity[slots, None]
            return (words @ F.normalize(regions @ self.photo_map).T).cpu().numpy()

    def _pooled(self, corpus: Corpus, digests: Sequence[str]) -> Tensor:
        """[N, F]: the whole image and the mean of its regions, in equal parts."""
        return F.normalize(torch.stack([_pool(corpus.store.photo(each)) for each in digests])).to(self.device)

    def _bags(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        """[N, words] of TF-IDF."""
        bags = self.known.bags([np.concatenate(corpus.sentences[pair.text]) for pair in pairs])
        return F.normalize(bags.dense(self.known.count) * self.rarity)


def _pool(photo: Regions) -> Tensor:
    features = torch.from_numpy(photo.features).float()
    return features.mean(0) + (features[0] if photo.leads_with_whole else 0)
