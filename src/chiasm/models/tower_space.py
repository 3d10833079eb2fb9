"""The trainable top of two towers, over what the extractor stored of their frozen rest."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair, spread
from chiasm.encoders.towers import TextTower, TowersShape, VisionTower, vision_head
from chiasm.models.base import Architecture, Origin
from chiasm.models.known_words import KnownWords
from chiasm.models.space import Space
from chiasm.nn.blocks import initialise
from chiasm.nn.dropout import dropout
from chiasm.nn.linear import Linear
from chiasm.nn.packing import Tokens, stack_rows, to_device

_MOST_WORDS = 8191
_ROWS_FOR_MEANS = 256
# Of the learning rate, when the towers are pretrained. A word's row is seldom touched, and may move far.
_PRETRAINED_RATE, _ADAPTER_RATE, _WORD_RATE = 0.05, 0.1, 6.0


class Adapter(nn.Module):
    """A linear correction to unit vectors, zero at the start.

    It sees them centred: most of a vector is common to all, and would take over Adam's first steps.
    """

    mean: Tensor
    rate_share = _ADAPTER_RATE

    def __init__(self, width: int, dropout_rate: float) -> None:
        super().__init__()
        self.dropout_rate, self.unit = dropout_rate, math.sqrt(width)
        self.linear = Linear(width, width)
        self.register_buffer("mean", torch.zeros(width))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, vectors: Tensor) -> Tensor:
        vectors = F.normalize(vectors)
        centred = dropout((vectors - self.mean) * self.unit, self.dropout_rate * self.training)
        return vectors + self.linear(centred).float() / self.unit


class WordOffsets(nn.Module):
    """What each word of the training text adds to a text's vector.

    It teaches a language that the tower knows poorly, which no map of the tower's own vector can.
    """

    rate_share = _WORD_RATE

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.known = KnownWords(vocabulary, _MOST_WORDS)
        self.table = nn.Parameter(torch.zeros(self.known.count, width))

    def forward(self, texts: Sequence[np.ndarray]) -> Tensor:
        return self.known.bags(texts) @ self.table / math.sqrt(self.table.shape[1])


class TowerSpace(Space):
    """With `unfrozen` 0, the image head trains on the stored patches, and an adapter stands in for the
    text head. The stored vectors are then at hand too, so that `share` can lead back to them."""

    def __init__(self, architecture: Architecture, learns_words: bool = False) -> None:
        assert architecture.towers is not None
        self.shape: TowersShape = architecture.towers
        super().__init__(self.shape.vector_width)
        self.top, pretrained = architecture.unfrozen, architecture.unfrozen is not None
        self.vision = vision_head(self.shape) if self.top == 0 else VisionTower(self.shape, self.top)
        self.text = None if self.top == 0 else TextTower(self.shape, self.top)
        self.logit_scale = nn.Parameter(torch.tensor(math.log(10)))  # SigLIP's start
        self.logit_bias = nn.Parameter(torch.tensor(-10.0))
        self.apply(initialise)
        self.rate_share = _PRETRAINED_RATE if pretrained else 1.0
        self.text_adapter = Adapter(self.width, architecture.dropout) if pretrained else nn.Identity()
        self.drops_patches = self.top == 0 and architecture.dropout > 0
        learns_words = learns_words and pretrained
        self.word_offsets = WordOffsets(architecture.vocabulary, self.width) if learns_words else None
        if self.top == 0:
            self.shares = (0.0, 0.4, 0.7, 1.0)

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        if self.top is None:
            return
        self.load_state_dict(self.state_dict() | _top_weights(origin.weights, self.shape, self.top))
        self.share.fill_(self.shares[0])
        if origin.corpus is not None:
            pairs = spread(origin.corpus.own_pairs(), _ROWS_FOR_MEANS)
            origin.corpus.store.fill_texts(
                origin.corpus.words_of(list(filter(origin.corpus.has_words, pairs)))
            )
            texts = self.eval().texts(origin.corpus, pairs)
            self.text_adapter.get_buffer("mean").copy_(texts.sum(0) / texts.any(1).sum().clamp(min=1))

    @torch.no_grad()
    def fit(self, captions: Corpus) -> None:
        if self.word_offsets:
            self.word_offsets.table[self.word_offsets.known.learn(captions.tower_texts)] = 0

    def logits(self, cosines: Tensor) -> Tensor:
        return self.logit_scale.exp() * cosines + self.logit_bias

    def embed_photos(self, corpus: Corpus, digests: Sequence[str]) -> Tensor:
        def stored() -> Tensor:
            return to_device(np.stack([corpus.store.photo_vector(digest) for digest in digests]), self.device)

        if not (share := self._share()):
            return stored()
        features = [corpus.store.photo_features(digest) for digest in digests]
        if self.training and self.drops_patches:
            features = [each[half_of(len(each))] for each in features]
        tokens = Tokens(stack_rows(features, self.device, narrow=self.top == 0), _lengths(features))
        if self.top is None:
            tokens = self.vision.embedding(tokens.values.unflatten(0, (len(digests), -1)))  # type: ignore[operator]
        trained = F.normalize(self.vision(tokens) if self.top == 0 else self.vision(tokens)[0])
        return trained if share == 1 else F.normalize(stored()).lerp(trained, share)

    def embed_texts(self, corpus: Corpus, pairs: Sequence[Pair]) -> Tensor:
        texts, share = [corpus.extracted_text(pair) for pair in pairs], self._share()
        if self.text is None:
            vectors = stack_rows(texts, self.device)
        elif self.top is None:
            vectors = self.text(self.text.embedding(texts))[0]
        else:
            vectors = self.text(Tokens(stack_rows(texts, self.device), _lengths(texts)))[0]
        trained = self.text_adapter(vectors)
        if self.word_offsets and self.word_offsets.known.slots.any():
            trained = trained + self.word_offsets([corpus.tower_texts[pair.text] for pair in pairs])
        return trained if share == 1 else F.normalize(vectors).lerp(trained, share)

    def _share(self) -> float:
        return 1.0 if self.training else float(self.share)


def half_of(patches: int) -> np.ndarray:
    """Against learning the photos by heart. The first stays, as it may be a class token."""
    return np.append(0, 1 + torch.randperm(patches - 1)[: patches // 2 - 1].numpy())


def _lengths(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([len(each) for each in arrays])


def _top_weights(whole: Mapping[str, Tensor], shape: TowersShape, top: int) -> dict[str, Tensor]:
    """Of two whole towers' weights, those from the `top` layers up, renumbered."""
    kept = {}
    for name, tensor in whole.items():
        tower, *path = name.split(".")
        if not path:
            kept[name] = tensor
        elif top == 0:
            if (tower, path[0]) == ("vision", "head"):
                kept[name.replace(".head.", ".")] = tensor
        elif path[:2] == ["stack", "blocks"]:
            if (number := int(path[2]) - (getattr(shape, tower).layers - top)) >= 0:
                kept[".".join([tower, *path[:2], str(number), *path[3:]])] = tensor
        elif path[0] != "embedding":
            kept[name] = tensor
    return kept
