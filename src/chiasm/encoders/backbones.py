"""What any box looks like: RoIAlign on a CNN's last feature map, or on the pixels themselves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.encoders.hub import loading
from chiasm.errors import RunError

RANDOM_CNN = "random"

_RANDOM_WIDTH = 64
_FROZEN_STRIDE = 4  # A ResNet's stem and first stage.


class CnnShape(BaseModel, frozen=True, extra="forbid"):
    name: str  # timm's, or `RANDOM_CNN`
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    sub_cells: int = 1  # along each side of a box


class Cnn(nn.Module):
    """Batch norms keep their statistics, so a photo's features never depend on its batch-mates.
    They and a pretrained CNN's first stage do not train, as in VL-BERT."""

    def __init__(self, shape: CnnShape, layers: nn.Module | None = None) -> None:
        super().__init__()
        self.shape, self.layers = shape, _new_layers(shape.name) if layers is None else layers
        for each in _frozen_parts(self.layers):
            each.requires_grad_(False)
        self.layers.eval()

    @classmethod
    def pretrained(cls, folder: Path, source: str, sub_cells: int) -> "Cnn":
        if source == RANDOM_CNN:
            return cls(CnnShape(name=source, sub_cells=sub_cells))
        with loading(source, "backbone", "It must be a timm CNN, such as timm/resnet50.a1_in1k."):
            layers = _timm_layers(f"local-dir:{folder}", pretrained=True)
            facts: Any = layers.pretrained_cfg
            shape = CnnShape(
                name=facts["architecture"], mean=facts["mean"], std=facts["std"], sub_cells=sub_cells
            )
        return cls(shape, layers)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def forward(self, pixels: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        """[N, 3, height, width] from 0 to 1, and each photo's [R, 4] fractions -> [sum of R, F] in fp32."""
        mean, std = (pixels.new_tensor(each)[:, None, None] for each in (self.shape.mean, self.shape.std))
        maps = self.layers(((pixels - mean) / std).to(next(self.parameters()).dtype))
        return pool_boxes((maps[-1] if isinstance(maps, list) else maps).float(), boxes, self.shape.sub_cells)


def as_pixels(photos: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """[height, width, 3] bytes each -> [N, 3, height, width] from 0 to 1, channels last."""
    return torch.from_numpy(np.stack(photos)).to(device).permute(0, 3, 1, 2) / 255


def pool_boxes(maps: Tensor, boxes: Sequence[Tensor], cells: int) -> Tensor:
    """[N, C, height, width] -> [sum of R, C * cells * cells]. Of pixels, that is each box's thumbnail."""
    from torchvision.ops import roi_align  # It takes seconds to import, and a warm cache does not need it.

    height, width = maps.shape[-2:]
    scale = torch.tensor([width, height, width, height])
    # A cell that is a rounding error wider than its places would be sampled twice, and blurred.
    on_map = [((fractions * scale * 1024).round() / 1024).to(maps.device) for fractions in boxes]
    return roi_align(maps, on_map, cells, aligned=True).flatten(1)


def _new_layers(name: str) -> nn.Module:
    if name == RANDOM_CNN:
        return _random_layers()
    import timm

    if ":" in name or not timm.is_model(name):  # timm would fetch a name such as hf-hub:...
        raise RunError(f"timm has no CNN called {name}.")
    return _timm_layers(name, pretrained=False)


def _timm_layers(name: str, pretrained: bool) -> nn.Module:
    import timm

    return timm.create_model(name, pretrained=pretrained, features_only=True, out_indices=(-1,))


def _random_layers() -> nn.Module:
    """Stride 16. Its weights are the same each time, so that what it extracts can be cached."""
    first, second = nn.Conv2d(3, 32, 4, 4), nn.Conv2d(32, _RANDOM_WIDTH, 4, 4)
    generator = torch.Generator().manual_seed(0)
    for layer in first, second:
        nn.init.kaiming_normal_(layer.weight, generator=generator)
        nn.init.zeros_(layer.get_parameter("bias"))
    return nn.Sequential(first, nn.GELU(), second, nn.GELU())


def _frozen_parts(layers: nn.Module) -> list[nn.Module]:
    children = dict(layers.named_children())
    stages = getattr(getattr(layers, "feature_info", None), "info", [])
    ends = [stage["module"].replace(".", "_") for stage in stages if stage["reduction"] <= _FROZEN_STRIDE]
    count = max((list(children).index(name) + 1 for name in ends if name in children), default=0)
    norms = [each for each in layers.modules() if isinstance(each, nn.BatchNorm2d)]
    return [*list(children.values())[:count], *norms]
