"""Every text of a step against every photo of it, by their vectors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.models.base import Model
from chiasm.models.bert_based import BertBased
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, owners_of, to_device
from chiasm.objectives.base import Generators, Targets, VectorObjective, space_logits
from chiasm.objectives.popularity import Popularity

# Pretrained towers already tell most pairs of a batch apart. A softer softmax, and a little of another
# row's text in each, leave more to learn than those few rows by heart.
_SOFTENING, _TEXT_NOISE = 0.55, 0.3
_GLOBAL_WIDTH, _GLOBAL_TEMPERATURE = 256, 0.07


class Contrast(VectorObjective):
    """A photo's other captions, and a caption's other photos, are positives."""

    name = head = "contrast"
    needs_pairs = True

    def new_head(self, model: Model) -> nn.Module:
        # The scale and the bias are the towers' own. Thousands of texts are cheap only to frozen ones.
        cheap = model.adapts_towers and not model.architecture.unfrozen
        return Popularity(model.space.width) if cheap else nn.Identity()

    def pair(self, pairs: list[Pair], corpus: Corpus, rngs: Generators) -> tuple[list[Pair], Targets]:
        texts, photos = np.array([(pair.text, pair.photo) for pair in pairs]).T
        return pairs, Targets(corpus.relevance(texts[:, None], photos))

    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        softening = 1.0
        if network.body.adapts_towers:
            others = (vectors.texts.roll(1, 0) - vectors.texts.mean(0)).detach()
            vectors = replace(vectors, texts=F.normalize(vectors.texts + _TEXT_NOISE * others))
            softening = _SOFTENING
        logits, positives = space_logits(network, vectors), targets.float()  # [texts, photos]
        if self.settings.contrast_loss == "sigmoid":  # Zhai et al., 2023, arXiv:2303.15343
            return F.binary_cross_entropy_with_logits(logits, positives, reduction="sum") / len(logits)
        return _infonce(softening * logits, positives)


class GlobalContrast(Contrast):
    """For a model with no towers: the means of its words and of its visual tokens, before they meet."""

    name = head = "global-contrast"
    needs = "visual states"

    def new_head(self, model: Model) -> nn.Module:
        assert isinstance(model, BertBased)
        widths = {"texts": model.architecture.stack.width, "photos": model.visual_width}
        return nn.ModuleDict(
            {side: nn.Linear(width, _GLOBAL_WIDTH, bias=False) for side, width in widths.items()}
        )

    def vectors(self, network: Network, corpus: Corpus, pairs: Sequence[Pair]) -> Vectors:
        # Tags come from the photo, and would tell the text's side which one is its own.
        samples = corpus.samples([replace(pair, tags="") for pair in pairs])
        words, visuals = network.fusion.encode(network.fusion.collate(samples))
        with full_precision(words.values):
            texts, photos = (
                F.normalize(layer(_sums(tokens)))
                for layer, tokens in zip(network.heads[self.head].children(), (words, visuals), strict=True)
            )
        return Vectors(texts, photos, corpus.words_of(pairs))

    def loss(self, network: Network, vectors: Vectors, targets: Tensor) -> Tensor:
        with full_precision(vectors.texts):
            return _infonce(vectors.texts @ vectors.photos.T / _GLOBAL_TEMPERATURE, targets.float())


def _sums(tokens: Tokens) -> Tensor:
    values = tokens.values.float()
    owners = to_device(owners_of(tokens.lengths), values.device)
    return torch.index_add(values.new_zeros(len(tokens.lengths), values.shape[1]), 0, owners, values)


def _infonce(logits: Tensor, positives: Tensor) -> Tensor:
    of_texts = F.cross_entropy(logits, F.normalize(positives, p=1))
    return (of_texts + F.cross_entropy(logits.T, F.normalize(positives.T, p=1))) / 2
