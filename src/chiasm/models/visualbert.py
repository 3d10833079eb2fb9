"""VisualBERT (Li et al., 2019, arXiv:1908.03557): words and regions in one stream of BERT layers.

[CLS] A [SEP] (B [SEP]) | whole image, regions -> one LayerNorm -> blocks -> tanh pooler on [CLS]
"""

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.projection import BoxLinear
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Visuals
from chiasm.models.bert_based import BertBased
from chiasm.nn.blocks import initialise
from chiasm.nn.packing import Tokens, positions_of, to_device


class VisualBert(BertBased):
    default_objectives = ("masked-words", "match")
    ties_mentions = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        width = architecture.stack.width
        self.geometry = BoxLinear(width)
        # The original has a whole table of visual positions, and only ever reads row 0.
        self.visual_position = nn.Parameter(torch.zeros(width))
        self.visual_segments = nn.Embedding(2, width)
        self.apply(initialise)

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        super().start_from(origin)
        if origin.weights:
            self.visual_position.copy_(self.positions.weight[0])
            self.visual_segments.weight.copy_(self.segments.weight)

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        place = self.visual_position + self.look_up(self.visual_segments, visuals.segments)
        return self.appearance_of(visuals) + self.geometry(self.boxes_of(visuals)) + place

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        if len(batch.mentions):  # A region also takes the mean position of the words that name it.
            word, region = batch.mentions.T
            shares = to_device(1 / np.bincount(region)[region, None].astype(np.float32), self.device)
            named = self.look_up(self.positions, positions_of(words.lengths)[word]) * shares
            visuals = Tokens(
                visuals.values.index_add(0, to_device(region, self.device), named), visuals.lengths
            )
        return self.one_stream(batch, *(self.normed(each, self.embedding_norm) for each in (words, visuals)))
