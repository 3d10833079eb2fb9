"""A linear classifier on the towers' vectors and the row's words. It starts as the zero-shot one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.data.examples import Example, Row
from chiasm.encoders.corpus import Corpus
from chiasm.models.base import Model
from chiasm.models.known_words import Bags, KnownWords
from chiasm.models.network import Network
from chiasm.models.space import Vectors
from chiasm.nn.hardware import full_precision

_PROMPTS = ("{}", "this is a photo of {}.")
_MOST_WORDS, _MOST_WORD_WEIGHTS = 8191, 4_000_000
# Inputs are scaled to these lengths, times the gain. The text's vector and its words say much the same.
_GAIN, _PHOTO_LENGTH, _TEXT_LENGTH, _WORDS_LENGTH = 10.0, 1.0, 0.4, 2.0
_AGREEMENT_LENGTH = 0.3
_TEXT_LIKENESS = 30.0  # What a cosine between a text and a class's name is worth, in logits.
_FITTED_RATE = 0.1


@dataclass(frozen=True)
class ProbeInputs:
    dense: Tensor  # [N, 2 E + 3]: both vectors, centred; whether each is there; and how well they agree
    words: Bags
    likeness: (
        Tensor  # [N, classes, 3] to the classes' names: of the photo, the text beside one, the text alone
    )


class Probe(nn.Module):
    names: Tensor
    likeness_weight: Tensor
    photo_logits: Tensor
    means: Tensor
    spreads: Tensor
    agreement: Tensor

    def __init__(self, model: Model, classes: int) -> None:
        super().__init__()
        width = model.space.width
        self.rate_share = 1.0 if model.architecture.unfrozen is None else _FITTED_RATE
        self.known = KnownWords(
            model.architecture.vocabulary, min(_MOST_WORDS, _MOST_WORD_WEIGHTS // classes)
        )
        self.weight = nn.Parameter(torch.zeros(2 * width + 3, classes))
        self.word_weight = nn.Parameter(torch.zeros(self.known.count, classes))
        self.bias = nn.Parameter(torch.zeros(classes))
        # Zero-shot, a photo speaks for itself, and a text only where there is none.
        self.register_buffer("likeness_weight", torch.tensor([1.0, 0.0, 1.0]))
        self.register_buffer("names", torch.zeros(classes, width))
        self.register_buffer("photo_logits", torch.zeros(2))  # the towers' bias and scale
        self.register_buffer("means", torch.zeros(2, 1, width))
        self.register_buffer("spreads", torch.ones(2, 1, 1))
        self.register_buffer("agreement", torch.tensor([0.0, 1.0]))  # the mean and spread of the two's cosine

    @torch.no_grad()
    def name_classes(self, network: Network, corpus: Corpus, names: Sequence[str]) -> None:
        texts = [prompt.format(name.replace("_", " ")) for name in names for prompt in _PROMPTS]
        rows = [Row("", "", Example(text=text)) for text in texts]
        vectors = network.vectors(Corpus(rows, corpus.tokenizer, corpus.store).extracted()).texts
        self.names.copy_(F.normalize(vectors.unflatten(0, (len(names), -1)).sum(1)))
        at_0, at_1 = network.body.space.logits(torch.tensor([0.0, 1.0], device=vectors.device))
        self.photo_logits.copy_(torch.stack([at_0, at_1 - at_0]))

    @torch.no_grad()
    def fit_inputs(self, typical: Vectors, texts: Sequence[np.ndarray]) -> None:
        self.word_weight[self.known.learn(texts)] = 0
        for side, (vectors, length) in enumerate(
            [(typical.photos, _PHOTO_LENGTH), (typical.texts, _TEXT_LENGTH)]
        ):
            if len(present := vectors[vectors.any(1)]):
                self.means[side] = present.mean(0)
                self.spreads[side] = (present - self.means[side]).norm(dim=1).mean().clamp(min=0.05) / length
        if (
            len(
                cosines := (typical.photos * typical.texts).sum(1)[
                    typical.photos.any(1) & typical.texts.any(1)
                ]
            )
            > 1
        ):
            self.agreement.copy_(
                torch.stack([cosines.mean(), cosines.std().clamp(min=0.01) / _AGREEMENT_LENGTH])
            )

    def inputs(self, vectors: Vectors) -> ProbeInputs:
        both = torch.stack([vectors.photos, vectors.texts])  # [2, N, E]
        has_photo, has_text = present = both.any(2, keepdim=True)
        with full_precision(both):
            of_photo, of_text = both @ self.names.T  # [N, classes] each
        of_photo = (self.photo_logits[0] + self.photo_logits[1] * of_photo) * has_photo
        # All texts are much alike, so only the nearest names count as likely.
        of_text = (1 + _TEXT_LIKENESS * (of_text - of_text.amax(1, keepdim=True))) * has_text
        # No linear map of the two vectors can tell whether a statement is true of its photo.
        agreement = (both.prod(0).sum(1, True) - self.agreement[0]) / self.agreement[1] * has_photo * has_text
        return ProbeInputs(
            torch.cat([*((both - self.means) / self.spreads * present), has_photo, has_text, agreement], 1),
            self.known.bags(vectors.words),
            torch.stack([of_photo, of_text * has_photo, of_text * ~has_photo], 2),
        )

    def logits(self, inputs: ProbeInputs) -> Tensor:
        with full_precision(inputs.dense):
            learnt = _GAIN * (inputs.dense @ self.weight + _WORDS_LENGTH * (inputs.words @ self.word_weight))
            return learnt + inputs.likeness @ self.likeness_weight + self.bias

    def size(self) -> Tensor:
        """Half the squared length of the weights that a penalty applies to."""
        return _GAIN**2 * (self.weight.square().sum() + self.word_weight.square().sum()) / 2

    def forward(self, vectors: Vectors) -> Tensor:
        return self.logits(self.inputs(vectors))
