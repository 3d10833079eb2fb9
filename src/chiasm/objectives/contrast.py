"""Every text of a step against every photo of it, by their vectors."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Model
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.hardware import full_precision
from chiasm.objectives.base import Generators, VectorObjective
from chiasm.objectives.popularity import Popularity

# Softer than the loss, or a row would meet the same rival, often a true match, again and again.
_RIVALRY_SHARPNESS = 0.5
# Pretrained towers already tell most pairs of a batch apart. A softer softmax, and a little of another
# row's text in each, leave more to learn than those few rows by heart.
_SOFTENING, _TEXT_NOISE = 0.55, 0.3


class Contrast(VectorObjective):
    """A photo's other captions, and a caption's other photos, are positives."""

    name = head = "contrast"

    def new_head(self, model: Model) -> nn.Module:
        # The scale and the bias are the towers' own. Thousands of texts are cheap only to frozen ones.
        cheap = model.adapts_towers and not model.architecture.unfrozen
        return Popularity(model.space.width) if cheap else nn.Identity()

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], np.ndarray]:
        texts, photos = np.array([(pair.text, pair.photo) for pair in pairs]).T
        return pairs, corpus.relevance(texts[:, None], photos)

    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        softening = 1.0
        if network.body.adapts_towers:
            others = (vectors.texts.roll(1, 0) - vectors.texts.mean(0)).detach()
            vectors = replace(vectors, texts=F.normalize(vectors.texts + _TEXT_NOISE * others))
            softening = _SOFTENING
        logits, positives = _logits(network, vectors), targets.float()  # [texts, photos]
        if self.settings.contrast_loss == "sigmoid":  # Zhai et al., 2023, arXiv:2303.15343
            return F.binary_cross_entropy_with_logits(logits, positives, reduction="sum") / len(logits)
        logits = softening * logits
        of_texts = F.cross_entropy(logits, F.normalize(positives, p=1))
        return (of_texts + F.cross_entropy(logits.T, F.normalize(positives.T, p=1))) / 2

    def rivalry(self, network: Network, vectors: Vectors) -> np.ndarray:
        return _RIVALRY_SHARPNESS * _logits(network, vectors).detach().cpu().numpy()


def _logits(network: Network, vectors: Vectors) -> Tensor:
    with full_precision(vectors.texts):
        return network.body.space.logits(vectors.texts @ vectors.photos.T)
