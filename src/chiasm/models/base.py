"""What every model offers to objectives and tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.config import Settings
from chiasm.data.examples import Row
from chiasm.encoders.backbones import Cnn, CnnShape
from chiasm.encoders.corpus import Corpus, Pair, Sample
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.patches import TowersConfig
from chiasm.encoders.tokenizer import SpecialIds, Tokenizer, framed_length
from chiasm.encoders.towers import TowersShape
from chiasm.models.batch import Batch, Encoded
from chiasm.models.mentions import with_mentions
from chiasm.models.sizes import DEFAULT_TEXT_TOKENS, RANDOM_START_POSITIONS, default_learning_rate
from chiasm.models.space import Space
from chiasm.nn.blocks import StackShape
from chiasm.nn.continuation import Continuation
from chiasm.nn.packing import Tokens

# towers: vectors that can be trained. fusion: layers in which words and photos meet. The others are
# what some objectives need of those layers: final states of the visual tokens, tags, a visual dictionary;
# and an encoder for each of the five modalities.
Branch = Literal["towers", "fusion", "visual states", "tags", "a dictionary", "modalities"]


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
    region_classes: int = 0  # that the detector tells apart
    sub_cells: int = 1  # as in `CnnShape`
    cnn: CnnShape | None = None  # if it trains
    text_layers: int = 0  # before fusion
    visual_layers: int = 0
    pooler: bool = True  # Without one, the summary is the first token's state.
    asks: bool = False  # A [MASK] is added to the text, for a head to read the answer from.
    word_head: Literal["tied", "untied", "bare"] = "tied"  # bare: the word table alone
    clip_widths: dict[str, int] = {}  # of the features of the videos and of the sounds, if it reads them
    options: dict[str, Any] = {}  # the fields of its model's `Options`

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
    plain: bool = False  # New layers are to start as published.
    cnn: Cnn | None = None


class Model(nn.Module, ABC):
    offers: ClassVar[frozenset[Branch]]
    default_objectives: ClassVar[tuple[str, ...]]
    own_settings: ClassVar[tuple[str, ...]] = ()  # Those that mean nothing to other models.

    space: Space

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        """For the training settings that the user left open."""
        return {"learning_rate": default_learning_rate(architecture.stack), "batch_size": 32}

    @classmethod
    def configure(cls, architecture: Architecture, settings: Settings) -> Architecture:
        """Fill in `options`, for a new model or for the next stage of one."""
        return architecture

    @classmethod
    def objectives_for(cls, architecture: Architecture, settings: Settings) -> list[str]:
        """To pre-train on, unless the user names others. Without a detector, regions have no classes."""
        instead = [] if settings.visuals == "pooled" else ["masked-region-features"]
        by_class = "masked-region-distribution"
        if architecture.region_classes or by_class not in cls.default_objectives:
            return list(cls.default_objectives)
        return [name for name in cls.default_objectives if name != by_class] + instead

    @property
    def device(self) -> torch.device:
        return self.space.device

    @property
    def adapts_towers(self) -> bool:
        """Whether it may depart from the towers' published training and scores, to get more from few rows."""
        return False

    @property
    def aligns(self) -> bool:
        """Whether the vector of one modality can be compared with that of another."""
        return self.space.is_fitted

    @abstractmethod
    def start_from(self, origin: Origin) -> None: ...

    def attach(self, extractor: Extractor) -> None:
        """Borrow frozen weights from the extractor, so that a run need not store them twice."""

    @property
    def runs_own_cnn(self) -> bool:
        """Whether its fusion layers no longer read the extractor's features."""
        return False

    def before_step(self, cnn_trains: bool) -> None:
        """Before the passes of a training step."""

    def after_step(self) -> None:
        """After the optimiser's, to change what no gradient does."""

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
    # It reads the next word at a [MASK] in that word's place, as BERT was taught to; not at the word before.
    writes_by_probe: ClassVar[bool] = True

    @property
    def summary_width(self) -> int:
        return self.architecture.stack.width

    @property
    def visual_width(self) -> int:
        return self.architecture.stack.width

    def batch_of(self, corpus: Corpus, pairs: Sequence[Pair]) -> Batch:
        return with_mentions(self.collate(corpus.samples(pairs)), pairs, self.architecture.special.end)

    def prefix_of(self, corpus: Corpus, pairs: Sequence[Pair]) -> Batch:
        return replace(self.collate_prefix(corpus.samples(pairs)), is_prefix=True)

    def collate_prefix(self, samples: Sequence[Sample]) -> Batch:
        """Each one's first sentence is empty, being the one to write, and any prompt is its second."""
        return self.collate(samples)

    @abstractmethod
    def write(self, words: Tensor, positions: np.ndarray, after: Continuation) -> Tensor:
        """[T, W] embeddings of words that follow a prefix, at these places from 1 -> their final states."""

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
        """Let the two meet, and read out the summary and the states that `batch` wants."""

    def forward(self, batch: Batch) -> Encoded:
        return self.fuse(batch, *self.encode(batch))

    def vector(self, batch: Batch, across: bool) -> Tensor:
        """[B, E], of any length, for each sample as a whole; perhaps to compare `across` modalities."""
        return self(batch).summary
