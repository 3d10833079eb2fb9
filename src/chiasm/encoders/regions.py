"""Regions from raw pixels: a detector says where to look, and a backbone what is there."""

import hashlib
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel

from chiasm.data.photos import Photo, decode
from chiasm.encoders import hub
from chiasm.errors import RunError
from chiasm.nn.hardware import Hardware

if TYPE_CHECKING:  # torchvision takes seconds to import, and a warm cache does not need it.
    from chiasm.encoders.backbones import Backbone
    from chiasm.encoders.detectors import Detector

GRID, PIXELS = "grid", "pixels"

# Raise it whenever a change to decoding or extraction alters the output: it is in the cache's key.
_RECIPE_VERSION = 1
_STRIDE = 32


@dataclass(frozen=True, eq=False)
class Regions:
    """One photo, in float16. Row 0 is the whole image, and has no class."""

    features: np.ndarray  # [R, F]
    boxes: np.ndarray  # [R, 4]: x1, y1, x2, y2 in fractions of the upright photo
    classes: np.ndarray  # [R, C]: the detector's distribution


class ExtractorConfig(BaseModel, frozen=True, extra="forbid"):
    detector: str
    backbone: str
    image_size: int
    min_regions: int
    max_regions: int
    files_digest: str = ""


class RegionExtractor:
    """Its weights lie in `folder`, inside the run, and load when the first photo needs them."""

    def __init__(self, config: ExtractorConfig, folder: Path, hardware: Hardware) -> None:
        self.config, self.folder, self.hardware = config, folder, hardware

    @classmethod
    def create(cls, config: ExtractorConfig, folder: Path, hardware: Hardware) -> "RegionExtractor":
        """Copy the detector and the backbone that `config` names into `folder`."""
        folder.mkdir(parents=True)
        for role, source, weightless in (
            ("detector", config.detector, GRID),
            ("backbone", config.backbone, PIXELS),
        ):
            if source != weightless:
                (folder / role).mkdir()
                for path in hub.fetch(source, role):
                    shutil.copyfile(path, folder / role / path.name)
        return cls(config.model_copy(update={"files_digest": _digest_files(folder)}), folder, hardware)

    @property
    def identity(self) -> str:
        """Covers all that shapes the output: weights, preprocessing, selection and precision."""
        config = self.config.model_dump_json(exclude={"detector", "backbone"})
        described = f"{_RECIPE_VERSION} {config} {self.hardware.precision}"
        return hashlib.sha256(described.encode()).hexdigest()[:24]

    @property
    def class_names(self) -> list[str]:
        return self.parts[0].class_names

    def prepare(self, photo: Photo) -> np.ndarray:
        """[height, width, 3] bytes, of about `image_size` squared pixels and the photo's proportions.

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
        """The photos must have one shape."""
        detector, backbone = self.parts
        pixels = torch.from_numpy(np.stack(prepared)).to(self.hardware.device).permute(0, 3, 1, 2) / 255
        found = detector(pixels, self.config.min_regions, self.config.max_regions)
        boxes = [torch.cat([torch.tensor([[0.0, 0.0, 1.0, 1.0]]), each.boxes]) for each in found]
        classes = [torch.nn.functional.pad(each.classes, (0, 0, 1, 0)) for each in found]
        features = backbone(pixels, boxes).cpu().split([len(each) for each in boxes])
        largest = torch.finfo(torch.float16).max
        return [
            Regions(*(tensor.clamp(-largest, largest).half().numpy() for tensor in tensors))
            for tensors in zip(features, boxes, classes, strict=True)
        ]

    def release(self) -> None:
        """Free the networks' memory until another photo needs them."""
        vars(self).pop("parts", None)

    @cached_property
    def parts(self) -> "tuple[Detector, Backbone]":
        from chiasm.encoders.backbones import TimmBackbone, pixel_backbone
        from chiasm.encoders.detectors import GridDetector, TransformersDetector

        # Other weights under this identity would spoil the cache that all runs share.
        if _digest_files(self.folder) != self.config.files_digest:
            raise RunError(f"The files in {self.folder} are not the ones that the run was trained with.")
        detector, backbone = self.config.detector, self.config.backbone
        return (
            GridDetector()
            if detector == GRID
            else TransformersDetector(self.folder / "detector", detector, self.hardware),
            pixel_backbone
            if backbone == PIXELS
            else TimmBackbone(self.folder / "backbone", backbone, self.hardware),
        )


def _digest_files(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*/[!.]*")):  # File managers leave hidden files about.
        with path.open("rb") as file:
            digest.update(f"{path.parent.name}/{path.name}".encode())
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:32]
