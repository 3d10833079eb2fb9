"""Where the objects are, and what they are. Boxes are x1, y1, x2, y2 in fractions of the photo."""

from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, nms

from chiasm.encoders.hub import loading, quiet_transformers
from chiasm.nn.hardware import Hardware

_SURE = 0.3  # Detections below this confidence are kept only to reach the minimum.
_SAME_BOX_IOU = 0.7


class Detections(NamedTuple):
    boxes: Tensor  # [R, 4], the surest first
    classes: Tensor  # [R, C], each row summing to 1


class Detector(Protocol):
    class_names: list[str]

    def __call__(self, pixels: Tensor, least: int, most: int) -> list[Detections]:
        """`pixels` is [N, 3, height, width], from 0 to 1."""


class GridDetector:
    """Nine equal cells, each named by the colour that stands out in it. It needs no weights."""

    def __init__(self) -> None:
        self.class_names = ["black", "blue", "green", "cyan", "red", "magenta", "yellow", "white"]

    def __call__(self, pixels: Tensor, least: int, most: int) -> list[Detections]:
        boxes = torch.tensor([[x, y, x + 1, y + 1] for y in range(3) for x in range(3)])[:most] / 3
        colours = ((pixels > 0.5).cpu() * torch.tensor([4, 2, 1])[:, None, None]).sum(1)  # [N, height, width]
        marks = F.one_hot(colours, len(self.class_names)).permute(0, 3, 1, 2).float()
        counts = _thirds(pixels.shape[2]) @ marks @ _thirds(pixels.shape[3]).T
        shares = F.normalize(counts.flatten(2).mT, p=1, dim=2)  # [N, 9, C]
        standing_out = shares / (shares.mean(1, keepdim=True) + 0.01)
        return [Detections(boxes, each[:most]) for each in F.normalize(standing_out, p=1, dim=2)]


def _thirds(length: int) -> Tensor:
    """[3, length]: 1 where a pixel touches a third. Adaptive pooling would fix the size on export."""
    pixels, thirds = 3 * torch.arange(length), torch.arange(3)[:, None]
    return ((pixels + 3 > thirds * length) & (pixels < (thirds + 1) * length)).float()


class TransformersDetector:
    def __init__(self, folder: Path, source: str, hardware: Hardware) -> None:
        with loading(source, "detector"), quiet_transformers():
            from transformers import AutoImageProcessor, AutoModelForObjectDetection

            processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            model, report = AutoModelForObjectDetection.from_pretrained(
                folder, trust_remote_code=False, dtype=hardware.dtype, output_loading_info=True
            )
            if report["missing_keys"]:
                raise ValueError(f"it lacks weights, such as {min(report['missing_keys'])}.")
        self._model = model.eval().to(hardware.device, memory_format=torch.channels_last)
        self._dtype = hardware.dtype
        self._statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else None
        # Some, like RT-DETR, were trained at one size only.
        size = (processor.size.get("height"), processor.size.get("width"))
        self._fixed_size = size if all(size) else None
        self.class_names = [model.config.id2label[index] for index in range(model.config.num_labels)]

    def __call__(self, pixels: Tensor, least: int, most: int) -> list[Detections]:
        if self._fixed_size:
            pixels = F.interpolate(pixels, self._fixed_size, mode="bilinear", antialias=True)
        if self._statistics:
            mean, std = (torch.tensor(each, device=pixels.device).view(-1, 1, 1) for each in self._statistics)
            pixels = (pixels - mean) / std
        output = self._model(pixel_values=pixels.to(self._dtype))
        logits = output.logits.float().cpu()  # [N, queries, C], or C + 1 with a "nothing" class
        has_nothing = logits.shape[-1] > len(self.class_names)
        log_chances = logits.log_softmax(-1)[..., :-1] if has_nothing else F.logsigmoid(logits)
        all_boxes = box_convert(output.pred_boxes.float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        found = []
        for boxes, scores in zip(all_boxes, log_chances, strict=True):
            confidence = scores.amax(-1).exp()
            kept = nms(boxes, confidence, _SAME_BOX_IOU)
            ranks = torch.arange(kept.shape[0])
            kept = kept[((confidence[kept] > _SURE) | (ranks < least)) & (ranks < most)]
            found.append(Detections(boxes[kept], scores[kept].softmax(-1)))
        return found
