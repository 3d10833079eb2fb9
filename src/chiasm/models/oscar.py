"""Oscar (Li et al., 2020, arXiv:2004.06165): the names of the detected objects anchor words to regions.

[CLS] text [SEP] tags [SEP] | linear(appearance, box) -> blocks -> tanh pooler on [CLS]
"""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.encoders.corpus import Sample
from chiasm.encoders.projection import BoxLinear
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Visuals, Words, collate_words
from chiasm.models.bert_based import BertBased
from chiasm.nn.blocks import initialise
from chiasm.nn.packing import Tokens, positions_of


class Options(BaseModel, frozen=True, extra="forbid"):
    region_norm_eps: float | None = 1e-12  # VinVL's recipe. The first release has no such norm.
    # When it writes, the tags keep to these positions, and the text has those before them.
    tag_positions: tuple[int, int] = 40, 512


class Oscar(BertBased):
    offers = BertBased.offers | {"tags"}
    default_objectives = ("masked-words", "polluted-triple")
    own_settings = ("tags",)

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        width, eps = architecture.stack.width, Options(**architecture.options).region_norm_eps
        self.geometry = BoxLinear(width)
        self.region_norm = nn.LayerNorm(width, eps) if eps else nn.Identity()
        self.apply(initialise)

    @classmethod
    def objectives_for(cls, architecture: Architecture, settings: Settings) -> list[str]:
        return list(cls.default_objectives) if settings.tags else ["masked-words", "match"]

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        super().start_from(origin)
        if origin.weights and not origin.plain:  # Regions enter the layers as BERT's words would.
            self.appearance.bias.copy_(self.positions.weight[0] + self.segments.weight[0])
            self.region_norm.load_state_dict(self.embedding_norm.state_dict())

    def collate_prefix(self, samples: Sequence[Sample]) -> Batch:
        """[CLS] is the text's first word, which neither the tags nor the regions see."""
        shape = self.architecture
        first, end = Options(**shape.options).tag_positions
        first = min(first, shape.positions // 2)
        limit = min(shape.max_text_tokens, 2 + min(end, shape.positions) - first)
        words = collate_words(samples, shape.special, limit)
        places = positions_of(words.lengths)
        kept = places != 1  # The empty first sentence's [SEP].
        positions = np.where(places, first + places - 2, 0)[kept]
        words = Words(words.ids[kept], words.segments[kept], words.lengths - 1, positions=positions)
        return Batch(words, self.collate_photos(samples), causal=True)

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        return self.appearance_of(visuals) + self.geometry(self.boxes_of(visuals))

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        return self.one_stream(
            batch, self.normed(words, self.embedding_norm), self.normed(visuals, self.region_norm)
        )
