"""What every model offers to objectives and tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus, Sample
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.patches import TowersConfig
from chiasm.encoders.tokenizer import SpecialIds, Tokenizer, framed_length
from chiasm.encoders.towers import TowersShape
from chiasm.models.batch import Batch, Encoded
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS, RANDOM_START_POSITIONS, default_learning_rate
from chiasm.models.space import Space
from chiasm.nn.blocks import StackShape
from chiasm.nn.packing import Tokens

# towers: vectors that can be trained. fusion: layers in which words and photos meet.
Branch = Literal["towers", "fusion"]


class Architecture(BaseModel, frozen=True, extra="forbid"):
    stack: StackShape
    vocabulary: int
    positions: int
    special: SpecialIds
    max_text_tokens: int
    feature_width: int
    dropout: float
    towers: TowersShape | None = None
    unfrozen: int | None = None  # as in `TowersConfig`

    @classmethod
    def on_towers(
        cls, towers: TowersConfig, tokenizer: Tokenizer, fusion: StackShape | None, settings: Settings
    ) -> "Architecture":
        shape, length = towers.shape, towers.shape.words.length
        return cls(
            stack=fusion or shape.text,
            vocabulary=max(tokenizer.size, tokenizer.special.mask + 1),
            positions=RANDOM_START_POSITIONS if fusion else length,
            special=tokenizer.special,
            max_text_tokens=(settings.max_text_tokens or DEFAULT_TEXT_TOKENS) if fusion else length,
            feature_width=3 * shape.pixels.patch**2 if towers.unfrozen is None else shape.vision.width,
            dropout=settings.dropout or 0.0,
            towers=shape,
            unfrozen=towers.unfrozen,
        )


@dataclass(frozen=True)
class Origin:
    """What a model starts its first training from."""

    weights: Mapping[str, Tensor] = field(default_factory=dict)  # a text encoder's or the towers'
    photos: Sequence[Regions] = ()  # typical ones
    corpus: Corpus | None = None  # the training rows
    aligned: bool = False  # Their text describes their photos, and a fitted start is wanted.


class Model(nn.Module, ABC):
    offers: ClassVar[frozenset[Branch]]
    default_objectives: ClassVar[tuple[str, ...]]

    space: Space

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        """For the training settings that the user left open."""
        return {"learning_rate": default_learning_rate(architecture.stack), "batch_size": 32}

    @property
    def device(self) -> torch.device:
        return self.space.device

    @property
    def adapts_towers(self) -> bool:
        """Whether it may depart from the towers' published training and scores, to get more from few rows."""
        return False

    @abstractmethod
    def start_from(self, origin: Origin) -> None: ...

    def attach(self, extractor: Extractor) -> None:
        """Borrow frozen weights from the extractor, so that a run need not store them twice."""

    def cut_rows(self, corpus: Corpus) -> list[Row]:
        """Those with words past the end of what this model reads."""
        limit = self.architecture.max_text_tokens
        return [
            row for row, ids in zip(corpus.rows, corpus.sentences, strict=True) if framed_length(ids) > limit
        ]


class FusionModel(Model):
    offers = frozenset({"fusion"})
    # On a CPU: as many as keep their activations in its cache, and the most for one photo.
    pairs_at_once: ClassVar[tuple[int, int]] = 64, 256

    @abstractmethod
    def word_table(self, ids: Tensor | None) -> Tensor:
        """[N, W] embeddings of these words or of all, to which the masked-word head is tied."""

    @abstractmethod
    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Lay samples out as this model reads them."""

    @abstractmethod
    def encode(self, batch: Batch) -> tuple[Tokens, Tokens]:
        """Embed the words and the visual tokens, each on their own."""

    @abstractmethod
    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        """Let the two meet, and read out the summary and `batch.read_words`."""

    def forward(self, batch: Batch) -> Encoded:
        return self.fuse(batch, *self.encode(batch))
