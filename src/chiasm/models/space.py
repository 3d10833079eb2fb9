"""The one space in which a model places photos and texts, each on its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Hidden, Pair
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import starts_of, to_device


@dataclass(frozen=True)
class Vectors:
    """[N, E] each, in fp32: of unit length, or zero where a row has no such input."""

    texts: Tensor
    photos: Tensor
    words: list[np.ndarray]  # the ids behind each text's vector

    @classmethod
    def joined(cls, parts: Sequence["Vectors"]) -> "Vectors":
        texts, photos = (torch.cat(side) for side in zip(*((p.texts, p.photos) for p in parts), strict=True))
        return cls(texts, photos, [ids for part in parts for ids in part.words])

    def at(self, rows: np.ndarray) -> "Vectors":
        index = to_device(rows, self.texts.device)
        return Vectors(self.texts[index], self.photos[index], [self.words[row] for row in rows])

    def without(self, hidden: Sequence[Hidden]) -> "Vectors":
        shown = np.array([("text" not in each, "image" not in each) for each in hidden], bool).reshape(-1, 2)
        text, image = to_device(shown, self.texts.device).T[..., None]
        words = [ids if kept else ids[:0] for ids, kept in zip(self.words, shown[:, 0], strict=True)]
        return Vectors(self.texts * text, self.photos * image, words)


class Space(nn.Module, ABC):
    # How much of what training changed is used, from 0 to 1. Validation chooses among `shares`.
    share: Tensor
    shares: tuple[float, ...] = (1.0,)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("share", torch.ones(()))

    @property
    def device(self) -> torch.device:
        return self.share.device

    @property
    def is_fitted(self) -> bool:
        return True

    def fit(self, captions: Corpus) -> None:
        """Before each training on photos with their captions."""

    @abstractmethod
    def logits(self, cosines: Tensor) -> Tensor:
        """Log-odds that a text and a photo belong together."""

    @abstractmethod
    def embed_photos(self, corpus: Corpus, digests: Sequence[str]) -> Tensor:
        """[N, E], of any length."""

    @abstractmethod
    def embed_texts(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        """[N, E], of any length. Each pair has words."""

    def vectors(self, corpus: Corpus, pairs: Sequence[Pair]) -> Vectors:
        return Vectors(self.texts(corpus, pairs), self.photos(corpus, pairs), corpus.words_of(pairs))

    def photos(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        """A row's several photos give their mean. A photo is embedded once, however many rows show it."""
        shown = [corpus.photos_of(pair) for pair in pairs]
        numbers = {digest: n for n, digest in enumerate(dict.fromkeys(d for each in shown for d in each))}
        vectors = self.embed_photos(corpus, list(numbers)) if numbers else None
        return self._means(vectors, [[numbers[digest] for digest in each] for each in shown])

    def texts(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        said = [corpus.text_numbers[pair.text] if corpus.has_words(pair) else None for pair in pairs]
        distinct = {text: pair for text, pair in zip(said, pairs, strict=True) if text is not None}
        numbers = {text: n for n, text in enumerate(distinct)}
        vectors = self.embed_texts(corpus, list(distinct.values())) if distinct else None
        return self._means(vectors, [[] if text is None else [numbers[text]] for text in said])

    def _means(self, vectors: Tensor | None, groups: list[list[int]]) -> Tensor:
        if vectors is None:
            return torch.zeros(len(groups), self.width, device=self.device)
        members = to_device(np.array([member for group in groups for member in group]), self.device)
        starts = to_device(starts_of(np.array([len(group) for group in groups])), self.device)
        with full_precision(vectors):
            return F.normalize(F.embedding_bag(members, F.normalize(vectors.float()), starts, mode="sum"))
