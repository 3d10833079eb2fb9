"""Stored regions or patches to tokens of a model's width."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from chiasm.encoders.extractor import Regions
from chiasm.nn.dropout import dropout
from chiasm.nn.hardware import full_precision, product_dtype
from chiasm.nn.linear import Linear
from chiasm.nn.packing import round_rows

# At this length a freshly projected region is about as large as a pretrained word embedding.
_TYPICAL_LENGTH = 3.0


class StandardisedLinear(Linear):
    """Its input is centred and scaled first, so that one learning rate suits any extractor's features."""

    mean: Tensor
    scale: Tensor
    deviation: Tensor

    def __init__(self, feature_width: int, width: int, dropout_rate: float = 0.0) -> None:
        super().__init__(feature_width, width)
        self.dropout_rate = dropout_rate  # of the input
        self.register_buffer("mean", torch.zeros(feature_width))
        self.register_buffer("scale", torch.ones(feature_width))
        self.register_buffer("deviation", torch.ones(()))

    def fit(self, typical: np.ndarray, each_feature: bool = False) -> None:
        """A transformer's states need a scale for `each_feature`: a few are far larger than the rest."""
        variances, means = torch.var_mean(torch.from_numpy(typical).float(), 0, correction=0)
        overall = float(variances.mean()) or 1.0
        variances = variances.clamp(min=1e-3 * overall) if each_feature else torch.tensor(overall)
        self.mean.copy_(means)
        self.scale.copy_(_TYPICAL_LENGTH / (len(means) * variances).sqrt())
        self.deviation.fill_(overall**0.5)

    def error(self, guesses: Tensor, truth: Tensor) -> Tensor:
        """The rows' mean squared errors, summed, against features that are brought to unit variance."""
        centred = truth.unflatten(1, (self.in_features, -1)) - self.mean[:, None]  # over a grid's sub-cells
        return F.mse_loss(guesses, centred.flatten(1) / self.deviation, reduction="sum") / truth.shape[1]

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        rows = round_rows(features).to(product_dtype(features.device), copy=True)
        rows.sub_(self.mean.to(rows.dtype)).mul_(self.scale.to(rows.dtype))
        return super().forward(dropout(rows, self.dropout_rate * self.training))[: features.shape[0]]


class BoxLinear(nn.Linear):
    """Of a box's corners, and then its width and height, or its area."""

    def __init__(self, width: int, area: bool = False) -> None:
        super().__init__(5 if area else 6, width, bias=area)

    def forward(self, boxes: Tensor) -> Tensor:
        with full_precision(boxes):
            boxes = boxes.float()
            sides = boxes[:, 2:] - boxes[:, :2]
            return super().forward(
                torch.cat([boxes, sides if self.in_features == 6 else sides.prod(1, True)], 1)
            )


class RegionProjection(nn.Module):
    """One linear map of the appearance with the box appended, kept as two for aligned products."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.appearance, self.geometry = StandardisedLinear(feature_width, width), BoxLinear(width)

    def fit(self, photos: Sequence[Regions], each_feature: bool = False) -> None:
        if photos:
            self.appearance.fit(np.concatenate([photo.features for photo in photos]), each_feature)

    def forward(self, features: Tensor, boxes: Tensor) -> Tensor:
        """[R, F], [R, 4] -> [R, W] in fp32."""
        return self.appearance(features) + self.geometry(boxes)
