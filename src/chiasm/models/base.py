"""What every fusion model offers to objectives and tasks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.encoders.corpus import Corpus, Sample
from chiasm.encoders.regions import Regions
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.models.batch import Batch, Encoded
from chiasm.nn.blocks import StackShape
from chiasm.nn.packing import Tokens


class Architecture(BaseModel, frozen=True, extra="forbid"):
    stack: StackShape
    vocabulary: int
    positions: int
    special: SpecialIds
    max_text_tokens: int
    feature_width: int
    dropout: float


class FusionModel(nn.Module, ABC):
    default_objectives: ClassVar[tuple[str, ...]]

    words: nn.Embedding  # The masked-word head is tied to it.

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture

    @property
    def device(self) -> torch.device:
        return self.words.weight.device

    @abstractmethod
    def start_from(
        self, text_weights: Mapping[str, Tensor], photos: Sequence[Regions], captions: Corpus | None = None
    ) -> None:
        """Before a first training: take a text encoder's weights, and fit to typical photos and captions."""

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
