"""Photos as regions: found in the pixels, and laid out for the rows that show them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from chiasm.encoders.extractor import WHOLE_IMAGE
from chiasm.encoders.regions import RegionExtractor
from chiasm.encoders.stored import StoredConfig
from chiasm.exporting.padding import UNREAD, as_stored
from chiasm.models.batch import Visuals
from chiasm.models.bert_based import BertBased


class RegionFinder:
    """`extract` for one photo, since photos differ in shape."""

    def __init__(self, extractor: RegionExtractor, model: BertBased) -> None:
        self.extractor, self.cnn = extractor, model.cnn.cnn if model.cnn and model.runs_own_cnn else None
        self.with_tags = extractor.gives_tags and bool(extractor.class_names)
        self.outputs = ["features", "boxes", *["tags"] * self.with_tags]
        # Its networks load at their first use, which must not fall within a trace.
        extractor.extract([extractor.prepare(np.zeros((1, 1, 3), np.uint8))])

    def __call__(self, photo: Tensor) -> list[Tensor]:
        pixels = photo[None].permute(0, 3, 1, 2) / 255
        [boxes], [classes] = self.extractor.look(pixels)
        if self.extractor.config.whole_image:
            boxes = torch.cat([torch.tensor([WHOLE_IMAGE]), boxes])
        features = (
            self.cnn(pixels, [boxes]) if self.cnn else as_stored(self.extractor.appearance(pixels, [boxes]))
        )
        return [features, boxes, *([classes.argmax(1)] if self.with_tags else [])]


@dataclass(frozen=True)
class Photos:
    features: Tensor  # [N, R, F]
    boxes: Tensor  # [N, R, 4]
    mask: Tensor  # [N, R], with the padding last

    @classmethod
    def stored(cls, config: StoredConfig, features: Tensor, boxes: Tensor | None, mask: Tensor) -> "Photos":
        """As `StoredExtractor.regions`."""
        boxes = torch.zeros_like(features[..., :4]) if boxes is None else boxes
        kept = mask if config.max_regions is None else mask & (mask.cumsum(1) <= config.max_regions)
        if not config.whole_image:
            return cls(features, boxes, kept)
        whole = torch.tensor(WHOLE_IMAGE).expand(mask.shape[0], 1, -1)
        firsts = _mean(features, mask), whole, mask[:, :1]
        return cls(*(torch.cat(parts, 1) for parts in zip(firsts, (features, boxes, kept), strict=True)))

    def averaged(self) -> "Photos":
        """As `Regions.averaged`."""
        others = self.mask & (torch.arange(self.mask.shape[1]) > 0)
        leads_with_whole = (self.boxes[:, 0] == torch.tensor(WHOLE_IMAGE)).all(1) & others.any(1)
        is_mean = (leads_with_whole[:, None] & ~others)[..., None]
        return Photos(_mean(self.features, others).where(is_mean, self.features), self.boxes, self.mask)

    def shown(self, index: Tensor) -> tuple[Visuals, Tensor]:
        """For [B, k] numbers of photos, with -1 for none: each row's k * R tokens, and their mask."""
        count = self.mask.shape[1]
        picks = (index.clamp(min=0)[..., None] * count + torch.arange(count)).flatten(1)
        mask = self.mask.flatten()[picks] & (index >= 0)[..., None].expand(-1, -1, count).flatten(1)
        segments = (torch.arange(picks.shape[1]) >= count).long().expand_as(picks)
        # Tensors stand in for its arrays. The models only index with them.
        parts: Any = [each.flatten(0, 1) for each in (self.features, self.boxes, picks, segments)]
        features, boxes, picked, numbers = parts
        return Visuals(features, boxes, picked, numbers, lengths=UNREAD, sets=UNREAD, shown=[]), mask


def _mean(features: Tensor, mask: Tensor) -> Tensor:
    """[N, 1, F]"""
    return F.normalize(mask.float(), p=1, dim=1)[:, None] @ features
