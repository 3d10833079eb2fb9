"""A ResNet in torchvision's layout, which timm shares, as the backbone of a run's extractor."""

from pathlib import Path

import torch

from chiasm.converting.checkpoint import Checkpoint, Weights
from chiasm.encoders import hub
from chiasm.encoders.backbones import Cnn, CnnShape
from chiasm.encoders.extractor import digest_files
from chiasm.files import write_json
from chiasm.runs.folder import write_tensors

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# By the channels of the last stage, and the blocks in each.
_NAMES = {
    (512, 2, 2, 2, 2): "resnet18",
    (512, 3, 4, 6, 3): "resnet34",
    (2048, 3, 4, 6, 3): "resnet50",
    (2048, 3, 4, 23, 3): "resnet101",
    (2048, 3, 8, 36, 3): "resnet152",
}


def read_resnet(
    checkpoint: Checkpoint, module: str, channels: int, sub_cells: int
) -> tuple[CnnShape, Weights]:
    blocks = [checkpoint.count(f"{module}.layer{stage}") for stage in range(1, 5)]
    if (name := _NAMES.get((channels, *blocks))) is None:  # type: ignore[arg-type]
        raise checkpoint.fault(f"its {module} is none of {', '.join(_NAMES.values())}")
    shape = CnnShape(name=name, mean=_IMAGENET_MEAN, std=_IMAGENET_STD, sub_cells=sub_cells)
    with torch.device("meta"):
        names = Cnn(shape).layers.state_dict()
    checkpoint.drop(rf"{module}\..*\.num_batches_tracked")  # Our batch norms never update.
    return shape, {
        name: torch.tensor(0) if name.endswith("num_batches_tracked") else checkpoint.take(f"{module}.{name}")
        for name in names
    }


def write_resnet(folder: Path, shape: CnnShape, weights: Weights) -> str:
    """As timm saves a model. Returns the files' digest."""
    facts = {"mean": shape.mean, "std": shape.std, "num_classes": 0}
    write_json(folder / "config.json", {"architecture": shape.name, "pretrained_cfg": facts})
    write_tensors(folder / "model.safetensors", {name: each.contiguous() for name, each in weights.items()})
    return digest_files(hub.model_files(folder))
