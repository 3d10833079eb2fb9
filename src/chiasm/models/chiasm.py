"""The default model: two aligned towers, and a light stack in which the words look at the patches.

photo -> image tower -> patches -+-> head, adapter -----------------> photo vector -+
text  -> text tower ---------+---|-> adapter + word offsets --------> text vector --+-> blend
                             |   v                                                  |
[start] words [end] fields [end] [summary] -> blocks with cross-attention -> head --+

The two branches share only frozen inputs, so validation can weigh one against the other.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.config import Settings
from chiasm.encoders.corpus import Sample, spread
from chiasm.encoders.extractor import Extractor
from chiasm.encoders.patches import TowerExtractor
from chiasm.encoders.projection import RegionProjection, StandardisedLinear
from chiasm.models.base import Architecture, FusionModel, Origin
from chiasm.models.batch import Batch, Encoded, collate_visuals, collate_words
from chiasm.models.mentions import tie
from chiasm.models.sizes import tower_defaults
from chiasm.models.tower_space import TowerSpace, half_of
from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Context, Stack, initialise
from chiasm.nn.continuation import Continuation
from chiasm.nn.dropout import dropout
from chiasm.nn.linear import Linear
from chiasm.nn.packing import Tokens, join, owners_of, positions_of, round_rows, starts_of, to_device

_TEXTS_TO_SAMPLE = 256
_WRITING_RATE = 1.5e-3 * 256  # times the width


class BorrowedWords(nn.Module):
    """The text tower's frozen word table, projected. It spells all that the tower can, and a word that
    training never met still lands near its like."""

    def __init__(self, tower_width: int, width: int, first_mark: int) -> None:
        super().__init__()
        self.projection, self.marks = Linear(tower_width, width), nn.Embedding(3, width)
        self.first_mark, self.table = first_mark, torch.empty(0)

    def forward(self, ids: np.ndarray) -> Tensor:
        device = self.marks.weight.device
        distinct, places = np.unique(ids, return_inverse=True)
        words, marks = np.split(distinct, [np.searchsorted(distinct, self.first_mark)])
        rows = round_rows(self.table[torch.from_numpy(words)].to(device))
        projected = self.projection(F.layer_norm(rows, rows.shape[1:]))[: len(words)].float()
        both = torch.cat([projected, self.marks(to_device(marks - self.first_mark, device))])
        return both.index_select(0, to_device(places, device))


class Chiasm(FusionModel):
    offers = frozenset({"towers", "fusion"})
    default_objectives = ("contrast", "hard-match", "masked-words")
    pairs_at_once = 256, 4096
    writes_by_probe = False

    space: TowerSpace

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.space = TowerSpace(architecture, learns_words=True)
        width, towers = architecture.stack.width, self.space.shape
        self.text_summary: StandardisedLinear | None = None
        if architecture.unfrozen is None:
            self.words: nn.Module = nn.Embedding(architecture.vocabulary, width)
        else:
            self.words = BorrowedWords(towers.text.width, width, architecture.special.start)
            summary_width = towers.text.width if architecture.unfrozen else towers.vector_width
            self.text_summary = StandardisedLinear(summary_width, width)
        self.positions = nn.Embedding(architecture.positions, width)
        self.segments = nn.Embedding(2, width)
        self.summary_token = nn.Parameter(torch.zeros(width))
        self.patches = RegionProjection(architecture.feature_width, width)
        self.photo_segments = nn.Embedding(2, width)
        self.no_patch = nn.Parameter(torch.zeros(width))  # What a word reads when there is nothing to see.
        self.word_norm, self.patch_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.stack = Stack(architecture.stack, architecture.dropout, crossed=True)
        for child in self.children():
            if child is not self.space:
                child.apply(initialise)

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        assert architecture.towers is not None
        defaults = tower_defaults(architecture.towers, architecture.unfrozen, settings)
        if settings.task == "generate" and architecture.unfrozen is not None:  # Only the stack trains.
            defaults["learning_rate"] = _WRITING_RATE / architecture.stack.width
        return defaults | {"contrast_loss": "infonce"}

    @property
    def adapts_towers(self) -> bool:
        return self.architecture.unfrozen is not None

    def start_from(self, origin: Origin) -> None:
        self.space.start_from(origin)
        self.patches.fit(origin.photos, each_feature=self.text_summary is not None)
        if self.text_summary and (corpus := origin.corpus) and (texts := corpus.texts_to_extract()):
            corpus.store.fill_texts(typical := spread(texts, _TEXTS_TO_SAMPLE))
            self.text_summary.fit(
                np.stack([corpus.store.text(ids)[-1] for ids in typical]), each_feature=True
            )

    def attach(self, extractor: Extractor) -> None:
        if isinstance(self.words, BorrowedWords) and isinstance(extractor, TowerExtractor):
            self.words.table = extractor.word_table()

    def word_table(self, ids: Tensor | None) -> Tensor:
        return self.words.get_parameter("weight") if ids is None else self._embed_words(ids.cpu().numpy())

    def collate(self, samples: Sequence[Sample]) -> Batch:
        shape, summaries = self.architecture, None
        if self.text_summary:
            nothing = np.zeros((1, self.text_summary.in_features), np.float32)
            summaries = np.stack(
                [(nothing if s.extracted_text is None else s.extracted_text)[-1] for s in samples]
            )
        return Batch(
            collate_words(samples, shape.special, shape.max_text_tokens),
            collate_visuals([sample.photos for sample in samples], shape.feature_width, share_sets=True),
            text_summaries=summaries,
        )

    def collate_prefix(self, samples: Sequence[Sample]) -> Batch:
        """With a set of patches for each sample, so that `fuse` keeps them in order."""
        shape, photos = self.architecture, {photo: photo for sample in samples for photo in sample.photos}
        for photo in photos if self.training and self.space.drops_patches else ():
            kept = half_of(len(photo.boxes))
            photos[photo] = replace(photo, features=photo.features[kept], boxes=photo.boxes[kept])
        return Batch(
            collate_words(samples, shape.special, shape.max_text_tokens),
            collate_visuals([tuple(photos[each] for each in s.photos) for s in samples], shape.feature_width),
        )

    def encode(self, batch: Batch) -> tuple[Tokens, Tokens]:
        """The words of each sample with its summary token last, and the patches of each set of photos."""
        words, visuals, device = batch.words, batch.visuals, self.device
        distinct = self.patches(to_device(visuals.features, device), to_device(visuals.boxes, device))
        named = distinct[to_device(visuals.picks, device)] if len(batch.mentions) else distinct
        text = (
            tie(batch, self._embed_words(words.ids), named)
            + self.positions(to_device(positions_of(words.lengths), device))
            + self.segments(to_device(words.segments, device))
        )
        summary = self.summary_token.expand(len(words.lengths), -1)
        if self.text_summary and batch.text_summaries is not None:
            given = to_device(batch.text_summaries, device)
            summary = summary + self.text_summary(given) * given.any(1, keepdim=True)
        asking, _ = join([Tokens(text, words.lengths), Tokens(summary, np.ones_like(words.lengths))])

        starts = starts_of(visuals.lengths)
        picks = np.insert(visuals.picks, starts, len(distinct))
        seen = torch.cat([distinct, self.no_patch[None]]).index_select(0, to_device(picks, device))
        seen = seen + self.photo_segments(to_device(np.insert(visuals.segments, starts, 0), device))
        return Tokens(self.word_norm(asking.values), asking.lengths), Tokens(
            self.patch_norm(seen), visuals.lengths + 1
        )

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        # Samples that show the same photos are put side by side, and read one copy of their keys and values.
        sets, device = batch.visuals.sets, self.device
        order = np.argsort(sets[owners_of(words.lengths)], kind="stable")
        lengths = words.lengths[np.argsort(sets, kind="stable")]
        across = AttentionPlan(visuals.lengths, device, np.bincount(sets, words.lengths).astype(np.int64))
        # The summary token holds the tower's reading of the unmasked text, so no word may see it.
        plan = AttentionPlan.prefix(lengths, (lengths - 1) * (not batch.causal), device)
        read = batch.read_words + owners_of(batch.words.lengths)[batch.read_words]
        rows = np.argsort(order)[np.concatenate([np.cumsum(words.lengths) - 1, read])]
        tokens = words.values.index_select(0, to_device(order, device))
        tokens = dropout(tokens, self.architecture.dropout * self.training)
        states = self.stack(tokens, plan, rows, Context(round_rows(visuals.values), across))
        # Patches are only read here, so their states are their embeddings.
        patches = batch.read_visuals + 1 + owners_of(batch.visuals.lengths)[batch.read_visuals]
        of_patches = visuals.values.index_select(0, to_device(patches, device))
        return Encoded(batch, states[: len(lengths)], states[len(lengths) :], of_patches)

    def write(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        values = words + self.positions(to_device(positions, self.device)) + self.segments.weight[0]
        return self.stack.resume(
            dropout(self.word_norm(values), self.architecture.dropout * self.training), after
        )

    def _embed_words(self, ids: np.ndarray) -> Tensor:
        return self.words(ids if isinstance(self.words, BorrowedWords) else to_device(ids, self.device))
