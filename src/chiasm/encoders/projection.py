"""Stored regions or patches to tokens of a model's width."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from chiasm.encoders.alignment import caption_directions
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import Regions
from chiasm.nn.hardware import full_precision, product_dtype
from chiasm.nn.linear import Linear
from chiasm.nn.packing import round_rows
from chiasm.nn.ridge import ridge

# At this length a freshly projected region is about as large as a pretrained word embedding.
_TYPICAL_LENGTH = 3.0
_ALIGNED_LENGTH = 1.3


class StandardisedLinear(Linear):
    """Its input is centred and scaled first, so that one learning rate suits any extractor's features."""

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__(feature_width, width)
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("scale", torch.ones(feature_width))

    def fit(self, typical: np.ndarray, each_feature: bool = False) -> None:
        """A transformer's states need a scale for `each_feature`: a few are far larger than the rest."""
        variances, means = torch.var_mean(torch.from_numpy(typical).float(), 0, correction=0)
        overall = float(variances.mean()) or 1.0
        variances = variances.clamp(min=1e-3 * overall) if each_feature else torch.tensor(overall)
        self.mean.copy_(means)
        self.scale.copy_(_TYPICAL_LENGTH / (len(means) * variances).sqrt())

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        rows = round_rows(features).to(product_dtype(features.device), copy=True)
        rows.sub_(self.mean.to(rows.dtype)).mul_(self.scale.to(rows.dtype))
        return super().forward(rows)[: len(features)]


class RegionProjection(nn.Module):
    """One linear map of the appearance with the box appended, kept as two for aligned products."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.appearance = StandardisedLinear(feature_width, width)
        self.geometry = nn.Linear(6, width, bias=False)

    def fit(self, photos: Sequence[Regions], each_feature: bool = False) -> None:
        if photos:
            self.appearance.fit(np.concatenate([photo.features for photo in photos]), each_feature)

    @torch.no_grad()
    def align(self, captions: Corpus, word_table: Tensor) -> None:
        """Make each photo land near its captions' words, and a little larger than a word."""
        features, directions = caption_directions(captions, word_table)
        features = (features - self.appearance.mean) * self.appearance.scale
        weight = ridge(features, directions)
        if (length := (features @ weight.T).norm(dim=1).mean()) > 0:
            self.appearance.weight.copy_(weight * _ALIGNED_LENGTH * word_table.norm(dim=1).mean() / length)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """[R, F], [R, 4] -> [R, W] in fp32."""
        appearance = self.appearance(features)
        with full_precision(boxes):
            boxes = boxes.float()
            return appearance + self.geometry(torch.cat([boxes, boxes[:, 2:] - boxes[:, :2]], 1))
