"""A handicap for photos that resemble many texts, and so come first too often.

It is nearest-neighbour normalisation, with the training texts as the reference.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.corpus import Corpus, spread
from chiasm.models.network import Network
from chiasm.nn.hardware import full_precision

_MOST_TEXTS, _TEXTS_FOR_A_NEIGHBOUR = 16_384, 1600
_PHOTOS_AT_ONCE = 1024


class Popularity(nn.Module):
    texts: Tensor
    count: Tensor
    weight: Tensor  # Validation chooses among `weights`.
    weights = (0.0, 0.4)

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("texts", torch.zeros(_MOST_TEXTS, width, dtype=torch.float16))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("weight", torch.tensor(0.0))

    def remember(self, network: Network, training: Corpus) -> None:
        network.body.space.share.fill_(1)
        vectors = network.text_vectors(training, np.array(spread(range(len(training)), _MOST_TEXTS)))
        self.texts[: len(vectors)] = vectors
        self.count.fill_(len(vectors))

    def forward(self, photos: Tensor) -> Tensor:
        """[N, E] -> [N], to take off each photo's cosines."""
        if not self.weight:
            return photos.new_zeros(len(photos))
        with full_precision(photos):
            return torch.cat(list(map(self.frozen(), photos.split(_PHOTOS_AT_ONCE))))

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """The same for a few photos, with its texts and weight as they are now."""
        texts, weight = self.texts[: int(self.count)].float(), float(self.weight)
        neighbours = 1 + len(texts) // _TEXTS_FOR_A_NEIGHBOUR
        return lambda photos: weight * (photos @ texts.T).topk(neighbours).values.mean(1)


def popularity_of(network: Network) -> Popularity | None:
    return next((head for head in network.heads.values() if isinstance(head, Popularity)), None)


def handicaps(network: Network, photos: Tensor) -> Tensor:
    popularity = popularity_of(network)
    return popularity(photos) if popularity else photos.new_zeros(len(photos))
