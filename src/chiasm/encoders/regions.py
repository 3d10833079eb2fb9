"""Regions from raw pixels: a detector says where to look, and a backbone what is there."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel

from chiasm.data.photos import Photo, decode
from chiasm.encoders import hub
from chiasm.encoders.extractor import Extractor, Regions, as_float16, copy_files, digest_files
from chiasm.nn.hardware import Hardware

if TYPE_CHECKING:  # torchvision takes seconds to import, and a warm cache does not need it.
    from chiasm.encoders.backbones import Backbone
    from chiasm.encoders.detectors import Detector

GRID, PIXELS = "grid", "pixels"

_STRIDE = 32


class RegionsConfig(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["regions"] = "regions"
    detector: str
    backbone: str
    image_size: int
    min_regions: int
    max_regions: int
    files_digest: str = ""


class RegionExtractor(Extractor):
    def __init__(self, config: RegionsConfig, folder: Path, hardware: Hardware) -> None:
        super().__init__(folder, hardware)
        self._config = config

    @classmethod
    def create(cls, config: RegionsConfig, folder: Path, hardware: Hardware) -> "RegionExtractor":
        """Copy the detector and the backbone that `config` names into `folder`."""
        for role, source, weightless in (
            ("detector", config.detector, GRID),
            ("backbone", config.backbone, PIXELS),
        ):
            if source != weightless:
                copy_files(hub.fetch(source, role), folder / role)
        return cls(config.model_copy(update={"files_digest": digest_files(_files(folder))}), folder, hardware)

    @property
    def config(self) -> RegionsConfig:
        return self._config

    def describe(self) -> str:
        return self.config.model_dump_json(exclude={"detector", "backbone"})

    @property
    def class_names(self) -> list[str]:
        return self.parts[0].class_names

    def prepare(self, photo: Photo) -> np.ndarray:
        """About `image_size` squared pixels and the photo's proportions.

        Sides are whole strides, so photos fall into a few shapes and are batched with no padding:
        a photo's regions never depend on its batch-mates.
        """
        size = self.config.image_size
        image = decode(photo, at_least=2 * size)
        stretch = math.sqrt(min(max(image.width / image.height, 1 / 4), 4))
        width, height = (max(round(side / _STRIDE), 1) * _STRIDE for side in (size * stretch, size / stretch))
        return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3))

    @torch.inference_mode()
    def extract(self, prepared: Sequence[np.ndarray]) -> list[Regions]:
        detector, backbone = self.parts
        pixels = torch.from_numpy(np.stack(prepared)).to(self.hardware.device).permute(0, 3, 1, 2) / 255
        found = detector(pixels, self.config.min_regions, self.config.max_regions)
        boxes = [torch.cat([torch.tensor([[0.0, 0.0, 1.0, 1.0]]), each.boxes]) for each in found]
        classes = [torch.nn.functional.pad(each.classes, (0, 0, 1, 0)) for each in found]
        features = backbone(pixels, boxes).cpu().split([len(each) for each in boxes])
        return [Regions(*map(as_float16, each)) for each in zip(features, boxes, classes, strict=True)]

    def release(self) -> None:
        vars(self).pop("parts", None)

    @cached_property
    def parts(self) -> "tuple[Detector, Backbone]":
        from chiasm.encoders.backbones import TimmBackbone, pixel_backbone
        from chiasm.encoders.detectors import GridDetector, TransformersDetector

        self.require_digest(_files(self.folder), self.config.files_digest)
        detector, backbone = self.config.detector, self.config.backbone
        return (
            GridDetector()
            if detector == GRID
            else TransformersDetector(self.folder / "detector", detector, self.hardware),
            pixel_backbone
            if backbone == PIXELS
            else TimmBackbone(self.folder / "backbone", backbone, self.hardware),
        )


def _files(folder: Path) -> list[Path]:
    return [path for role in ("backbone", "detector") for path in hub.model_files(folder / role)]
