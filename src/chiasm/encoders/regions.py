"""Visual tokens from raw pixels: a detector or a grid says where to look, and a backbone what is there."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

from chiasm.config import VisualKind
from chiasm.data import media
from chiasm.data.examples import Box
from chiasm.data.photos import Photo, decode
from chiasm.encoders import hub
from chiasm.encoders.backbones import RANDOM_CNN, Cnn, as_pixels, pool_boxes
from chiasm.encoders.extractor import (
    WHOLE_IMAGE,
    ClipRules,
    Extractor,
    Regions,
    as_float16,
    copy_files,
    digest_files,
    tag_bytes,
)
from chiasm.nn.hardware import Hardware

if TYPE_CHECKING:  # torchvision takes seconds to import, and a warm cache does not need it.
    from chiasm.encoders.detectors import Detector

GRID, PIXELS = "grid", "pixels"

_WEIGHTLESS = {"detector": (GRID,), "backbone": (PIXELS, RANDOM_CNN)}
_STRIDE, _THUMBNAIL = 32, 8


class RegionsConfig(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["regions"] = "regions"
    visuals: VisualKind = "regions"
    detector: str = GRID
    backbone: str = PIXELS
    image_size: int
    min_regions: int = 0
    max_regions: int = 0
    whole_image: bool = True  # as the first token
    sub_cells: int = 1  # as in `CnnShape`
    keeps_pixels: bool = False
    gives_tags: bool = False
    files_digest: str = ""
    clips: ClipRules | None = None

    @property
    def cell(self) -> int:
        """In pixels; a photo's sides are multiples of it. A grid's cell is 2 x 2 places of the CNN's map."""
        return _STRIDE * (2 if self.visuals == "grid" and self.backbone not in _WEIGHTLESS["backbone"] else 1)


class RegionExtractor(Extractor):
    def __init__(self, config: RegionsConfig, folder: Path, hardware: Hardware) -> None:
        super().__init__(folder, hardware)
        self._config, self._describes_boxes = config, True

    @classmethod
    def create(cls, config: RegionsConfig, folder: Path, hardware: Hardware) -> "RegionExtractor":
        """Copy the detector and the backbone that `config` names into `folder`."""
        for role, weightless in _WEIGHTLESS.items():
            if (source := getattr(config, role)) not in weightless:
                copy_files(hub.fetch(source, role), folder / role)
        return cls(config.model_copy(update={"files_digest": digest_files(_files(folder))}), folder, hardware)

    @property
    def config(self) -> RegionsConfig:
        return self._config

    def describe(self) -> str:
        by_content = {role for role, names in _WEIGHTLESS.items() if getattr(self.config, role) not in names}
        return self.config.model_dump_json(exclude={*by_content, "gives_tags", "clips"})

    @property
    def class_names(self) -> list[str]:
        return self._detector.class_names if self.config.visuals == "regions" else []

    @property
    def gives_tags(self) -> bool:
        return self.config.gives_tags

    def without_backbone(self) -> "RegionExtractor":
        _ = self._detector, self._cnn  # Loaded once, for all the copies.
        light = copy.copy(self)
        light._describes_boxes = False
        return light

    def prepare(self, photo: Photo) -> np.ndarray:
        """About `image_size` squared pixels and the photo's proportions.

        Sides are whole cells, so photos fall into a few shapes and are batched with no padding:
        a photo's regions never depend on its batch-mates.
        """
        size, cell = self.config.image_size, self.config.cell
        image = decode(photo, at_least=2 * size)
        stretch = math.sqrt(min(max(image.width / image.height, 1 / 4), 4))
        width, height = (max(round(side / cell), 1) * cell for side in (size * stretch, size / stretch))
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))

    @property
    def takes_boxes(self) -> bool:
        return self.config.visuals == "regions"

    def extract(self, prepared: Sequence[np.ndarray]) -> list[Regions]:
        return self.extract_at(prepared, [()] * len(prepared))

    @torch.inference_mode()
    def extract_at(self, prepared: Sequence[np.ndarray], given: Sequence[Sequence[Box]]) -> list[Regions]:
        pixels, bare = (
            as_pixels(prepared, self.hardware.device),
            [n for n, own in enumerate(given) if not own],
        )
        boxes = [torch.tensor(own).view(-1, 4) for own in given]
        classes, names = [torch.zeros(len(own), 0) for own in given], self.class_names if bare else []
        for number, *found in zip(bare, *self.look(pixels[bare]), strict=True) if bare else ():
            boxes[number], classes[number] = found
        # Each name once: a small detector finds the same few things again and again.
        tags = [dict.fromkeys(names[row.argmax()] for row in each if len(row)) for each in classes]
        if self.config.whole_image:
            boxes = [torch.cat([torch.tensor([WHOLE_IMAGE]), each]) for each in boxes]
            classes = [F.pad(each, (0, 0, 1, 0)) for each in classes]
        counts = [len(each) for each in boxes]
        whole = self.appearance(pixels, boxes) if self._describes_boxes else torch.zeros(sum(counts), 0)
        features = whole.cpu().split(counts)
        return [
            Regions(
                as_float16(features[number]),
                boxes[number].numpy(),
                as_float16(classes[number]),
                pixels=photo if self.config.keeps_pixels else np.empty(0, np.uint8),
                tag_bytes=tag_bytes(tags[number]),
            )
            for number, photo in enumerate(prepared)
        ]

    def prepare_video(self, video: media.Media) -> np.ndarray:
        assert self.config.clips is not None
        frames = media.frames(video, self.config.clips.frames, self.config.image_size)
        # A stream may change its size midway.
        return np.stack([self.prepare(frame.resize(frames[0].size)) for frame in frames])

    @torch.inference_mode()
    def extract_frames(self, prepared: np.ndarray) -> np.ndarray:
        pixels = as_pixels(list(prepared), self.hardware.device)
        return as_float16(self.appearance(pixels, [torch.tensor([WHOLE_IMAGE])] * len(pixels)))

    def release(self) -> None:
        for name in ("_detector", "_cnn"):
            vars(self).pop(name, None)

    def new_cnn(self) -> Cnn:
        """In fp32, on the CPU."""
        return Cnn.pretrained(self.folder / "backbone", self.config.backbone, self.config.sub_cells)

    def look(self, pixels: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each photo's [R, 4] boxes and [R, C] classes."""
        config = self.config
        if config.visuals == "regions":
            found = self._detector(pixels, config.min_regions, config.max_regions)
            return [each.boxes for each in found], [each.classes for each in found]
        rows, columns = (
            0 if config.visuals == "pooled" else side // config.cell for side in pixels.shape[2:]
        )
        y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
        cells = torch.stack([x / columns, y / rows, (x + 1) / columns, (y + 1) / rows], 2).flatten(0, 1)
        return [cells] * len(pixels), [cells[:, :0]] * len(pixels)

    def appearance(self, pixels: Tensor, boxes: list[Tensor]) -> Tensor:
        """[all the photos' boxes, F]"""
        if (cnn := self._cnn) is None:
            return pool_boxes(
                pixels, boxes, self.config.cell if self.config.visuals == "patches" else _THUMBNAIL
            )
        with hub.loading(self.config.backbone, "backbone", "It must be a CNN that takes photos of any size."):
            return cnn(pixels, boxes)

    @cached_property
    def _detector(self) -> "Detector":
        from chiasm.encoders.detectors import GridDetector, TransformersDetector

        self.require_digest(_files(self.folder), self.config.files_digest)
        if self.config.detector == GRID:
            return GridDetector()
        return TransformersDetector(self.folder / "detector", self.config.detector, self.hardware)

    @cached_property
    def _cnn(self) -> Cnn | None:
        if self.config.backbone == PIXELS:
            return None
        self.require_digest(_files(self.folder), self.config.files_digest)
        cnn = self.new_cnn().to(self.hardware.device, self.hardware.dtype)
        return cnn.to(memory_format=torch.channels_last)


def _files(folder: Path) -> list[Path]:
    return [path for role in ("backbone", "detector") for path in hub.model_files(folder / role)]
