"""How a model that starts from BERT sees photos: the settings of its extractor, and the extractor itself."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chiasm.config import Settings, flag
from chiasm.data.examples import Row
from chiasm.data.features import open_features
from chiasm.encoders.backbones import RANDOM_CNN, Cnn
from chiasm.encoders.clips import rules_for
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.regions import PIXELS, RegionExtractor, RegionsConfig
from chiasm.encoders.stored import StoredConfig, StoredExtractor, maker_of
from chiasm.errors import SettingsError
from chiasm.models.bert_based import BertBased
from chiasm.models.sizes import PRESETS
from chiasm.nn.hardware import Hardware

SIGHT_SETTINGS = (
    "visuals",
    "detector",
    "backbone",
    "train_backbone",
    "image_size",
    "min_regions",
    "max_regions",
)

_MIN_REGIONS, _MAX_REGIONS = 10, 36
_UNUSED = {
    "regions": (),
    "grid": ("detector", "min_regions", "max_regions"),
    "pooled": ("detector", "min_regions", "max_regions"),
    "patches": ("detector", "min_regions", "max_regions", "backbone", "train_backbone"),
}


class Sight:
    def __init__(self, settings: Settings, model: type[BertBased], rows: Sequence[Row]) -> None:
        self.clips = rules_for(settings, rows) if "modalities" in model.offers else None
        self.model, self.settings = model, _stored(settings) if settings.features else _raw(settings, model)
        self.cnn: Cnn | None = None  # once the extractor is made, if its CNN is to train

    def extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        settings, whole = self.settings, self.model.sees_whole_image
        if settings.features:
            files = open_features(settings.features)
            if len(files.extractors) > 1 and not settings.features_from:  # It could not refuse the other's.
                raise SettingsError(
                    f"These features may be from {maker_of(files, settings)}. Say which with --features-from."
                )
            stored = StoredConfig(
                made_by=maker_of(files, settings),
                width=files.width,
                needs_boxes=files.has_boxes,
                max_regions=settings.max_regions,
                whole_image=whole,
                gives_tags=bool(settings.tags),
                clips=self.clips,
            )
            return StoredExtractor(stored, folder, hardware)
        config = RegionsConfig(
            **settings.model_dump(include=set(RegionsConfig.model_fields), exclude_none=True),
            whole_image=whole or settings.visuals == "pooled" or settings.max_regions == 0,
            sub_cells=self._sub_cells,
            keeps_pixels=bool(settings.train_backbone),
            gives_tags=bool(settings.tags),
            clips=self.clips,
        )
        extractor = RegionExtractor.create(config, folder, hardware)
        self.cnn = extractor.new_cnn() if settings.train_backbone else None
        return extractor

    def architecture(self, photos: Sequence[Regions], clip_widths: dict[str, int]) -> dict[str, Any]:
        """The fields of `Architecture` that follow from the extractor."""
        return {
            "feature_width": photos[0].features.shape[1] if photos else 1,
            "sub_cells": self._sub_cells if photos else 1,
            "region_classes": class_count(photos, self.settings),
            "cnn": self.cnn.shape if self.cnn and photos else None,
            "clip_widths": clip_widths,
        }

    @property
    def _sub_cells(self) -> int:
        return (
            self.model.sub_cells
            if self.settings.visuals == "grid" and self.settings.backbone != PIXELS
            else 1
        )


def class_count(photos: Sequence[Regions], settings: Settings) -> int:
    """0 unless every photo has regions with a detector's classes."""
    counts = {photo.classes.shape[1] for photo in photos}
    return counts.pop() if len(counts) == 1 and settings.max_regions != 0 else 0


def _stored(settings: Settings) -> Settings:
    _refuse(settings, [name for name in SIGHT_SETTINGS if name != "max_regions"], "Stored --features have")
    if settings.max_regions == 0:
        raise SettingsError("--max-regions must be at least 1 with --features.")
    return settings


def _raw(settings: Settings, model: type[BertBased]) -> Settings:
    size = settings.size or "small"
    preset, own = PRESETS[size], model.sight(size)
    visuals = settings.visuals or own.get("visuals", "regions")
    _refuse(settings, _UNUSED[visuals], f"--visuals {visuals} has")
    least = settings.min_regions or 0
    most = max(_MAX_REGIONS, least) if settings.max_regions is None else settings.max_regions
    if settings.min_regions == 0 < most and not model.sees_whole_image:
        raise SettingsError(
            f"--min-regions must be at least 1 for {settings.model}, which has no whole-image token."
        )
    if least > most:
        raise SettingsError("--min-regions cannot be above --max-regions.")
    defaults = {
        "detector": preset.detector,
        "backbone": RANDOM_CNN if settings.train_backbone and preset.backbone == PIXELS else preset.backbone,
        "train_backbone": False,
        "image_size": preset.image_size,
        "min_regions": min(_MIN_REGIONS, most),
        "max_regions": most,
    } | own
    if settings.backbone == PIXELS:
        defaults["train_backbone"] = False
        _refuse(settings, ["train_backbone"], f"--backbone {PIXELS} has no weights, and so")
    defaults = {name: value for name, value in defaults.items() if name not in _UNUSED[visuals]}
    return settings.with_defaults(**defaults | {"visuals": visuals})


def _refuse(settings: Settings, names: Sequence[str], subject: str) -> None:
    values = {name: getattr(settings, name) for name in names}
    if given := [name for name, value in values.items() if value is not None and value is not False]:
        raise SettingsError(f"{subject} no use for {flag(given[0])}.")
