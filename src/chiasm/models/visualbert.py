"""VisualBERT (Li et al., 2019, arXiv:1908.03557): words and regions in one stream of BERT layers.

[CLS] A [SEP] (B [SEP]) | whole image, regions -> one LayerNorm -> blocks -> tanh pooler on [CLS]
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.corpus import Sample
from chiasm.encoders.projection import RegionProjection
from chiasm.models.bags import BagSpace
from chiasm.models.base import Architecture, FusionModel, Origin
from chiasm.models.batch import Batch, Encoded, collate_visuals, collate_words
from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Stack, initialise
from chiasm.nn.dropout import dropout
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, join, positions_of, starts_of, to_device


class VisualBert(FusionModel):
    default_objectives = ("masked-words", "match")

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.space = BagSpace(architecture.vocabulary, architecture.feature_width)
        width = architecture.stack.width
        self.words = nn.Embedding(architecture.vocabulary, width)
        self.positions = nn.Embedding(architecture.positions, width)
        self.segments = nn.Embedding(2, width)
        self.regions = RegionProjection(architecture.feature_width, width)
        # The original has a whole table of visual positions, and only ever reads row 0.
        self.visual_position = nn.Parameter(torch.zeros(width))
        self.visual_segments = nn.Embedding(2, width)
        self.embedding_norm = nn.LayerNorm(width, architecture.stack.norm_eps)
        self.stack = Stack(architecture.stack, architecture.dropout)
        self.pooler = nn.Linear(width, width)
        self.apply(initialise)

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        self.regions.fit(origin.photos)
        if origin.weights:
            self.load_state_dict(self.state_dict() | dict(origin.weights))
            self.visual_position.copy_(self.positions.weight[0])
            self.visual_segments.weight.copy_(self.segments.weight)
        if origin.aligned and origin.corpus:
            self.regions.align(origin.corpus, self.words.weight)

    def word_table(self, ids: Tensor | None) -> Tensor:
        return self.words.weight if ids is None else self.words(ids)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        shape = self.architecture
        words = collate_words(samples, shape.special, shape.max_text_tokens)
        return Batch(words, collate_visuals(samples, shape.feature_width), np.empty(0, np.int64))

    def encode(self, batch: Batch) -> tuple[Tokens, Tokens]:
        words, visuals, device = batch.words, batch.visuals, self.device
        text = (
            self.words(to_device(words.ids, device))
            + self.positions(to_device(positions_of(words.lengths), device))
            + self.segments(to_device(words.segments, device))
        )
        distinct = self.regions(to_device(visuals.features, device), to_device(visuals.boxes, device))
        seen = (
            distinct.index_select(0, to_device(visuals.picks, device))
            + self.visual_position
            + self.visual_segments(to_device(visuals.segments, device))
        )
        return Tokens(text, words.lengths), Tokens(seen, visuals.lengths)

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        joint, (word_rows, _) = join([words, visuals])
        tokens = dropout(self.embedding_norm(joint.values), self.architecture.dropout * self.training)
        rows = np.concatenate([starts_of(joint.lengths), word_rows[batch.read_words]])
        states = self.stack(tokens, AttentionPlan(joint.lengths, self.device), rows)
        first, read = states.split([len(joint.lengths), len(batch.read_words)])  # [B, W], [read, W]
        with full_precision(first):
            return Encoded(torch.tanh(self.pooler(first)), read)
