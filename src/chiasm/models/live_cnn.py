"""A backbone that trains with the model. Until its first step, the extractor's stored features stand in."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from chiasm.encoders.backbones import RANDOM_CNN, Cnn, CnnShape, as_pixels
from chiasm.encoders.extractor import Regions
from chiasm.models.batch import Visuals
from chiasm.nn.packing import to_device


class LiveCnn(nn.Module):
    changed: Tensor

    def __init__(self, shape: CnnShape) -> None:
        super().__init__()
        with torch.device("cpu"):  # Even when a run is being read: timm builds buffers that no file holds.
            self.cnn, self.trains = Cnn(shape), True
        self.rate_share = 0.3 if shape.name == RANDOM_CNN else 0.1
        self.register_buffer("changed", torch.tensor(False))

    def forward(self, visuals: Visuals) -> Tensor:
        """[distinct regions, F]. Photos of one shape share a pass."""
        learning, device, photos = self.training and self.trains, self.changed.device, visuals.photos
        if not photos or not (learning or visuals.blanked or self.changed):
            return to_device(visuals.features, device)
        by_shape = defaultdict(list)
        for photo in photos:
            by_shape[photo.pixels.shape].append(photo)
        features: dict[Regions, Tensor] = {}
        with torch.set_grad_enabled(learning and torch.is_grad_enabled()):
            for some in by_shape.values():
                boxes = [torch.from_numpy(photo.boxes) for photo in some]
                found = self.cnn(as_pixels([photo.pixels for photo in some], device), boxes)
                features |= zip(some, found.split([len(each) for each in boxes]), strict=True)
        return torch.cat([features[photo] for photo in photos])
