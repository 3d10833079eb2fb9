"""Stored regions to tokens of a model's width."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.alignment import caption_directions
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.regions import Regions
from chiasm.nn.hardware import full_precision
from chiasm.nn.linear import Linear
from chiasm.nn.packing import round_rows
from chiasm.nn.ridge import ridge

# At this length a freshly projected region is about as large as a pretrained word embedding.
_TYPICAL_LENGTH = 3.0
_ALIGNED_LENGTH = 1.3


class RegionProjection(nn.Module):
    """One linear map of the appearance with the box appended, kept as two for aligned products."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.appearance = Linear(feature_width, width)
        self.geometry = nn.Linear(6, width, bias=False)
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, photos: Sequence[Regions]) -> None:
        """Centre and scale, so that one learning rate suits any backbone's features."""
        if photos:
            features = torch.from_numpy(np.concatenate([photo.features for photo in photos])).float()
            self.mean.copy_(features.mean(0))
            self.scale.fill_(_TYPICAL_LENGTH / (float(features.var(0, correction=0).sum().sqrt()) or 1.0))

    @torch.no_grad()
    def align(self, captions: Corpus, word_table: Tensor) -> None:
        """Make each photo land near its captions' words, and a little larger than a word."""
        features, directions = caption_directions(captions, word_table)
        features = (features - self.mean) * self.scale
        weight = ridge(features, directions)
        if (length := (features @ weight.T).norm(dim=1).mean()) > 0:
            self.appearance.weight.copy_(weight * _ALIGNED_LENGTH * word_table.norm(dim=1).mean() / length)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """[R, F], [R, 4] -> [R, W] in fp32."""
        appearance = self.appearance((round_rows(features) - self.mean).mul_(self.scale))[: len(features)]
        with full_precision(boxes):
            boxes = boxes.float()
            return appearance + self.geometry(torch.cat([boxes, boxes[:, 2:] - boxes[:, :2]], 1))
