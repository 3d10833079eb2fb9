"""What any box looks like: RoIAlign on a CNN's last feature map, or on the pixels themselves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from torchvision.ops import roi_align
from torchvision.transforms.functional import normalize

from chiasm.encoders.hub import loading
from chiasm.errors import RunError
from chiasm.nn.hardware import Hardware


class Backbone(Protocol):
    def __call__(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        """[N, 3, height, width] from 0 to 1, and each photo's [R, 4] fractions -> [sum of R, F]."""


def pixel_backbone(pixels: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """Each box as an 8 x 8 thumbnail. It needs no weights."""
    return _align(pixels, boxes, 8)


class TimmBackbone:
    def __init__(self, folder: Path, source: str, hardware: Hardware) -> None:
        with loading(source, "backbone", "It must be a timm model, such as timm/resnet50.a1_in1k."):
            import timm

            model = timm.create_model(f"local-dir:{folder}", pretrained=True)
        self._model = model.eval().to(hardware.device, hardware.dtype, memory_format=torch.channels_last)
        self._source, self._dtype = source, hardware.dtype

    def __call__(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        model = self._model
        pixels = normalize(pixels, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        with loading(self._source, "backbone", "It must be a CNN that takes photos of any size."):
            maps = model.forward_features(pixels.to(self._dtype))
        if maps.ndim != 4 or maps.shape[1] != model.num_features:
            raise RunError(f"The backbone {self._source} gives no feature map. It must be a CNN.")
        return _align(maps.float(), boxes, 1)


def _align(maps: Tensor, boxes: Sequence[Tensor], cells: int) -> Tensor:
    height, width = maps.shape[-2:]
    scale = torch.tensor([width, height, width, height])
    on_map = [(fractions * scale).to(maps.device) for fractions in boxes]
    return roi_align(maps, on_map, cells, aligned=True).flatten(1)
