"""What the models that start from BERT share: its embeddings and layers, and a way to see a photo."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.config import Size
from chiasm.encoders.alignment import align
from chiasm.encoders.corpus import Sample
from chiasm.encoders.projection import StandardisedLinear
from chiasm.models.bags import BagSpace
from chiasm.models.base import Architecture, FusionModel, Origin
from chiasm.models.batch import Batch, Clips, Encoded, Visuals, collate_visuals, collate_words
from chiasm.models.live_cnn import LiveCnn
from chiasm.models.mentions import tie
from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import Prelude, Stack, StackShape
from chiasm.nn.continuation import Continuation
from chiasm.nn.dropout import dropout
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, join, owners_of, positions_of, starts_of, to_device


class BertBased(FusionModel):
    """A subclass adds its own layers, calls `apply(initialise)`, and writes `embed_visuals` and `fuse`."""

    offers = frozenset({"fusion", "visual states"})
    segment_count: ClassVar[int] = 2
    sees_whole_image: ClassVar[bool] = True  # as its first visual token
    averages_regions = False  # That token is the mean of the others.
    keeps_whole_image = False  # If not, it becomes their mean whenever some of them are hidden.
    ties_mentions: ClassVar[bool] = False  # in a way of its own
    sub_cells: ClassVar[int] = 1  # as in `CnnShape`, for a grid

    space: BagSpace

    def __init__(self, architecture: Architecture, visual_shape: StackShape | None = None) -> None:
        super().__init__(architecture)
        shape, rate = architecture.stack, architecture.dropout
        self.space = BagSpace(architecture.vocabulary, architecture.feature_width)
        self.words = nn.Embedding(architecture.vocabulary, shape.width)
        self.positions = nn.Embedding(architecture.positions, shape.width)
        self.segments = nn.Embedding(self.segment_count, shape.width)
        self.embedding_norm = nn.LayerNorm(shape.width, shape.norm_eps)
        self.cnn = LiveCnn(architecture.cnn) if architecture.cnn else None
        self.appearance = StandardisedLinear(
            architecture.feature_width // architecture.sub_cells**2, (visual_shape or shape).width
        )
        self.text_layers = Prelude(shape, architecture.text_layers, rate)
        self.visual_layers = Prelude(visual_shape or shape, architecture.visual_layers, rate)
        self.stack = Stack(shape, rate)
        self.pooler = nn.Linear(shape.width, shape.width) if architecture.pooler else None

    @property
    def visual_width(self) -> int:
        return self.appearance.out_features

    @classmethod
    def sight(cls, size: Size) -> dict[str, Any]:
        """For the settings of the extractor that the user left open."""
        return {}

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        ours = self.state_dict()
        for name in origin.weights.keys() & ours.keys():  # Not every model has a use for BERT's pooler.
            ours[name][: len(origin.weights[name])] = origin.weights[name]
        self.text_layers.silence()
        self.visual_layers.silence()
        self.start_seeing(origin)

    @torch.no_grad()
    def start_seeing(self, origin: Origin) -> None:
        """Fit the layers that depend on the extractor. A run that is adapted to another does this again."""
        if self.cnn and origin.cnn:
            self.cnn.cnn.load_state_dict(origin.cnn.state_dict())
        if origin.photos:
            features = np.concatenate([photo.features for photo in origin.photos])
            width = self.appearance.in_features
            self.appearance.fit(features.reshape(len(features), width, -1).mT.reshape(-1, width))
        if origin.aligned and origin.corpus:
            align(self.appearance, origin.corpus, self.words.weight)

    @property
    def runs_own_cnn(self) -> bool:
        return self.cnn is not None and bool(self.cnn.changed)

    def before_step(self, cnn_trains: bool) -> None:
        if self.cnn:
            self.cnn.trains = cnn_trains

    def after_step(self) -> None:
        if self.cnn and self.cnn.trains:
            self.cnn.changed.fill_(True)

    def word_table(self, ids: Tensor | None) -> Tensor:
        return self.words.weight if ids is None else self.words(ids)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        shape = self.architecture
        if shape.asks:
            samples = [replace(sample, sentences=self.asking(sample.sentences)) for sample in samples]
        words = collate_words(samples, shape.special, shape.max_text_tokens)
        if shape.asks:  # A text that was cut has lost its own.
            words.ids[np.cumsum(words.lengths) - 2] = shape.special.mask
        return Batch(words, self.collate_photos(samples))

    def collate_photos(self, samples: Sequence[Sample]) -> Visuals:
        shown = [sample.photos for sample in samples]
        if self.averages_regions and not self.cnn:
            averaged = {photo: photo.averaged() for photo in {photo for photos in shown for photo in photos}}
            shown = [tuple(averaged[photo] for photo in photos) for photos in shown]
        return collate_visuals(shown, self.architecture.feature_width)

    def asking(self, sentences: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """With a [MASK] for the answer as the last word."""
        return *sentences[:-1], np.append(sentences[-1], self.architecture.special.mask)

    def encode(self, batch: Batch) -> tuple[Tokens, Tokens]:
        return self.beside_words(batch, self.embed_visuals(batch.visuals))

    def beside_words(self, batch: Batch, seen: Tensor) -> tuple[Tokens, Tokens]:
        words = self.embed_words(batch)
        if not self.ties_mentions:
            words = Tokens(tie(batch, words.values, seen), words.lengths)
        return words, self.visual_layers.over(Tokens(seen, batch.visuals.lengths))

    def embed_words(self, batch: Batch) -> Tokens:
        words = batch.words
        positions, spans = positions_of(words.lengths), words.lengths
        if words.positions is not None:
            positions = words.positions
        elif batch.causal:
            # Tags must not tell of the text: they count back from the limit, and are read apart.
            owners = owners_of(words.lengths)
            positions += words.segments * (self.architecture.max_text_tokens - words.lengths[owners])
            spans = np.unique(2 * owners + words.segments, return_counts=True)[1]
        values = (
            self.look_up(self.words, words.ids)
            + self.look_up(self.positions, positions)
            + self.look_up(self.segments, words.segments)
        )
        return Tokens(self.text_layers.over(Tokens(values, spans), batch.causal).values, words.lengths)

    def write(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        return self.stack.resume(self.embed_written(words, positions, after), after)

    def embed_written(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        """What `encode` and `fuse` would hand the layers for these words of a first sentence."""
        values = words + self.look_up(self.positions, positions) + self.segments.weight[0]
        values = self.text_layers.resume(values, after) + self.added_to_words(after)
        return dropout(self.embedding_norm(values), self.architecture.dropout * self.training)

    def added_to_words(self, after: Continuation) -> Tensor | float:
        """By `fuse`, before their norm."""
        return 0.0

    @abstractmethod
    def embed_visuals(self, visuals: Visuals) -> Tensor:
        """[regions, visual width]"""

    def features_of(self, visuals: Visuals) -> Tensor:
        """[distinct regions, F]"""
        return self.cnn(visuals) if self.cnn else to_device(visuals.features, self.device)

    def appearance_of(self, visuals: Visuals, if_hidden: Tensor | float = 0.0) -> Tensor:
        """[regions, visual width] in fp32. A hidden one has no features, or those of its blanked pixels."""
        values = self.pick(self.appearance(self.features_of(visuals)).float(), visuals)
        return values if visuals.blanked else self.hide(values, visuals, self.appearance.bias + if_hidden)

    def boxes_of(self, visuals: Visuals) -> Tensor:
        """[regions, 4]"""
        return to_device(visuals.boxes[visuals.picks], self.device).float()

    def pick(self, distinct: Tensor, visuals: Visuals) -> Tensor:
        return distinct.index_select(0, to_device(visuals.picks, self.device))

    def hide(self, values: Tensor, tokens: Visuals | Clips, stand_in: Tensor) -> Tensor:
        if not len(tokens.hidden):
            return values
        return values.index_put((to_device(tokens.hidden, self.device),), stand_in)

    def look_up(self, table: nn.Embedding, numbers: np.ndarray) -> Tensor:
        return table(to_device(numbers, self.device))

    def normed(self, tokens: Tokens, norm: nn.Module) -> Tokens:
        return Tokens(dropout(norm(tokens.values), self.architecture.dropout * self.training), tokens.lengths)

    def stream(self, batch: Batch, parts: Sequence[Tokens]) -> tuple[Tensor, AttentionPlan, list[np.ndarray]]:
        """Each sample's parts as one sequence, the words first; its plan; and where their tokens went."""
        joint, places = join(parts)
        lengths, device = joint.lengths, self.device
        if not batch.causal:
            return joint.values, AttentionPlan(lengths, device), places
        # The first sentence moves to the end, so that all else is a prefix.
        is_causal = np.zeros(len(joint.values), bool)
        is_causal[places[0][batch.words.segments == 0]] = True
        order = np.lexsort((is_causal, owners_of(lengths)))
        plan = AttentionPlan.prefix(
            lengths, np.add.reduceat(~is_causal, starts_of(lengths), dtype=int), device
        )
        moved_to = np.argsort(order)
        return joint.values.index_select(0, to_device(order, device)), plan, [moved_to[p] for p in places]

    def one_stream(self, batch: Batch, words: Tokens, visuals: Tokens, *others: Tokens) -> Encoded:
        """Each sample's normed tokens through the layers together."""
        values, plan, (word_rows, visual_rows, *_) = self.stream(batch, [words, visuals, *others])
        asked = np.cumsum(words.lengths) - 2 if self.architecture.asks else np.empty(0, np.int64)
        wanted = [word_rows[rows] for rows in (starts_of(words.lengths), batch.read_words, asked)]
        wanted.append(visual_rows[batch.read_visuals])
        states = self.stack(values, plan, np.concatenate(wanted))
        first, of_words, answers, of_visuals = states.split([len(rows) for rows in wanted])
        with full_precision(first):
            summary = torch.tanh(self.pooler(first)) if self.pooler else first
        return Encoded(batch, summary, of_words, of_visuals, answers if len(asked) else None)
