"""Every setting, typed. Flags, recipe files and keyword arguments all end up in `Settings`."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from chiasm.errors import SettingsError, suggest

PathLike = str | os.PathLike[str]
Size = Literal["tiny", "small", "base", "large"]
VisualKind = Literal["regions", "grid", "patches", "pooled"]

DEFAULT_CANDIDATES = 16
CLIP_ROLES = ("video", "audio")
MODALITIES = ("text", "table", "image", *CLIP_ROLES)


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_names(value: Any) -> Any:
    """Accept "a,b" and ["a", "b"] alike."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        return value
    return [name.strip() for part in parts for name in str(part).split(",") if name.strip()]


def _as_one_name(value: Any) -> Any:
    return ",".join(names) if isinstance(names := as_names(value), list) else value


def _as_mapping(value: Any) -> Any:
    """Accept {"text": "title"} and the command line's ["text=title"] alike."""
    pairs = [value] if isinstance(value, str) else value
    if not isinstance(pairs, list | tuple):
        return value
    if not all("=" in str(pair) for pair in pairs):
        raise ValueError("write ROLE=COLUMN, as in text=title")
    return {role.strip(): source for role, source in (pair.split("=", 1) for pair in pairs)}


def _as_paths(value: Any) -> Any:
    return [_path_as_text(each) for each in (value if isinstance(value, list | tuple) else [value])]


Source = Annotated[str, BeforeValidator(_path_as_text)]
Names = Annotated[list[str], BeforeValidator(as_names)]
Subset = Annotated[
    list[Literal["text", "table", "image", "video", "audio"]], BeforeValidator(as_names), Field(min_length=1)
]
Paths = Annotated[list[str], BeforeValidator(_as_paths)]
Weights = Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(as_names)]
Columns = Annotated[dict[str, str], BeforeValidator(_as_mapping)]


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def with_defaults(self, **defaults: Any) -> Self:
        """A copy in which the settings that were left open (None) take these values."""
        return self.model_copy(update={k: v for k, v in defaults.items() if getattr(self, k) is None})


class TableSettings(_Group):
    """Data"""

    column: Columns = Field(
        {}, description="Where a role comes from: text=title, 'image=images/{id}.jpg', table=brand,colour."
    )
    encoding: str | None = Field(None, description="A text table's encoding. Detected when not given.")
    separator: str | None = Field(
        None, min_length=1, description="Splits a label or image cell into several, as | does for red|blue."
    )
    features: Paths | None = Field(
        None, description="Stored region features to read in place of the photos. May repeat."
    )
    features_from: str | None = Field(
        None, description="Their extractor, if their layout does not tell: bottom-up, vinvl or another name."
    )
    facts: Source | None = Field(None, description="vqa: a table of facts. Each question gets the likest.")
    fact_count: int | None = Field(None, ge=1, le=100, description="vqa: how many facts that is (3).")


class SplitSettings(_Group):
    """Splits"""

    group_by: str | None = Field(None, description="Rows that share this column's value stay in one split.")
    val_fraction: float | None = Field(
        None, gt=0, le=0.5, description="Share held out when there are no val rows (0.1, up to 2,000 photos)."
    )
    allow_overlap: bool = Field(False, description="Train on rows whose photo is also in val or test.")
    max_bad_fraction: float = Field(0.05, ge=0, le=1, description="Stop when more rows than this are bad.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the split, the start and every random draw.")


class HardwareSettings(_Group):
    """Hardware"""

    device: str = Field("auto", description="auto, cpu, cuda, cuda:1 or mps.")
    precision: Literal["auto", "fp32", "bf16", "int8"] = Field(
        "auto", description="auto is the fastest that keeps the answers."
    )


class ModelSettings(_Group):
    """Model"""

    model: Source = Field(
        "chiasm",
        description="chiasm, siglip, visualbert, vl-bert, vilbert, oscar, soho, scale; or a run or a hub id.",
    )
    size: Size | None = Field(None, description="tiny (no download), small (the default), base or large.")
    towers: Source | None = Field(
        None,
        description="A SigLIP or CLIP hub id or folder for chiasm and siglip to start from, or 'random'.",
    )
    unfreeze: int | None = Field(None, ge=0, description="Top layers of each pretrained tower to train (0).")
    text_encoder: Source | None = Field(None, description="A BERT-family hub id or folder to start from.")
    visuals: VisualKind | None = Field(
        None, description="A photo's tokens: regions, grid (of a CNN), patches (linear) or pooled (just one)."
    )
    detector: Source | None = Field(None, description="An object detector's hub id or folder, or 'grid'.")
    backbone: Source | None = Field(None, description="A timm CNN's hub id or folder, 'random' or 'pixels'.")
    train_backbone: bool | None = Field(None, description="Train the CNN too. Only soho does by default.")
    image_size: int | None = Field(
        None, ge=32, le=1536, description="Photos are scaled to about this many pixels squared (256)."
    )
    min_regions: int | None = Field(None, ge=0, description="Detections kept however unsure (10).")
    max_regions: int | None = Field(None, ge=0, description="Most detections kept for a photo (36).")
    max_text_tokens: int | None = Field(None, ge=8, description="Longer text is cut to this length (128).")
    text_layers: int | None = Field(None, ge=0, le=48, description="Layers over the words before fusion.")
    visual_layers: int | None = Field(
        None, ge=0, le=48, description="Likewise over the visual tokens; for scale, over each other modality."
    )
    co_attention: Names | None = Field(
        None, description="vilbert: the text layers before which the streams meet, as 3,4,5 (the top half)."
    )
    tags: bool | None = Field(None, description="oscar: read object tags, as it does by default.")
    dictionary_size: int | None = Field(
        None, ge=0, le=65536, description="soho: entries of the visual dictionary; 0 for none."
    )
    joint_layers: int | None = Field(None, ge=1, le=48, description="scale: layers of the joint transformer.")
    frames: int | None = Field(None, ge=1, le=256, description="scale: frames sampled from a video (12).")
    audio_seconds: float | None = Field(
        None, ge=0.5, le=120, description="scale: how much of a sound is heard, from its start (12)."
    )


class TrainingSettings(_Group):
    """Training"""

    task: Annotated[str, BeforeValidator(_as_one_name)] | None = Field(
        None,
        description="classify, retrieval, vqa, choice, grounding, relation, generate, navigate; or several.",
    )
    stages: Names | None = Field(
        None, description="Of several tasks, those that train in each equal part of the run: vqa,vqa+choice."
    )
    imitation_share: float = Field(
        0.7, ge=0, le=1, description="navigate: share of the steps before policy gradient joins imitation."
    )
    self_critical: float = Field(
        0.0, ge=0, le=1, description="generate: share of the steps, at the end, that train on CIDEr-D itself."
    )
    label_smoothing: float = Field(
        0.1, ge=0, lt=1, description="generate: share of each word's target that is spread over all words."
    )
    objectives: Names | None = Field(None, description="What to pre-train on. The default is the model's.")
    mask_rate: float = Field(0.15, gt=0, lt=1, description="Share of the words and regions that are hidden.")
    mix: Weights | None = Field(
        None, description="How often each table is drawn from, as 3,1. Default: by size."
    )
    adapt: bool = Field(
        False, description="Give the run in --model a new extractor: raw photos, or --features."
    )
    frozen_share: float | None = Field(
        None, ge=0, le=1, description="Share of the steps before a trainable CNN starts to train."
    )
    negatives: int = Field(2, ge=1, description="Wrong pairs set against each true pair in retrieval.")
    contrast_loss: Literal["sigmoid", "infonce"] | None = Field(
        None, description="The towers' loss: infonce, or for siglip that of its weights."
    )
    candidates: int = Field(
        DEFAULT_CANDIDATES, ge=1, description="Best matches by vector that the fusion layers rank again."
    )
    query: Subset | None = Field(None, description="The modalities to retrieve by, as text,table.")
    gallery: Subset | None = Field(None, description="The modalities of the items to be retrieved, as image.")
    missing: Literal["skip", "zeros"] | None = Field(
        None, description="scale: skip a modality that a row lacks (the default), or fill it with zeros."
    )
    modality_weights: Literal["harmonised", "uniform"] | None = Field(
        None, description="scale: weigh contrasts and masked tasks as harmonised (the default) or uniform."
    )
    plain_start: bool = Field(False, description="Start new layers at random, as published, not fitted.")
    epochs: float | None = Field(None, gt=0, description="Passes over the data (5; more for small tables).")
    steps: int | None = Field(None, ge=1, description="Optimiser steps.")
    max_minutes: float | None = Field(None, gt=0, description="Train for this long, extraction aside.")
    batch_size: int | None = Field(None, ge=1, description="Rows in one step. The default fits the model.")
    accumulate: int | None = Field(
        None, ge=1, description="Split a batch into this many passes, to save memory."
    )
    learning_rate: float | None = Field(None, gt=0, description="The peak rate. The default fits the size.")
    warmup: float = Field(0.1, ge=0, le=1, description="Share of the steps over which the rate rises.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay; none on biases and norms.")
    dropout: float | None = Field(None, ge=0, lt=1, description="Dropout (0.1; none at size tiny).")
    validations: int | None = Field(None, ge=1, description="Times to validate (8; fewer in a short run).")


class DecodingSettings(_Group):
    """Writing"""

    beams: int | None = Field(None, ge=1, le=64, description="Texts that the search keeps; 1 is greedy (5).")
    max_tokens: int | None = Field(
        None, ge=1, description="Most word pieces to write. Default: as in the longest training target."
    )
    length_penalty: float | None = Field(
        None, ge=0, le=4, description="Beams compare by log-chance over their length to this power (1)."
    )
    early_stop: bool | None = Field(
        None, description="End the search once no beam is ahead (the default), or only once none can win."
    )
    temperature: float | None = Field(None, ge=0.01, description="Sample at this temperature, as 0.8.")
    top_p: float | None = Field(
        None, gt=0, le=1, description="Sample among the likeliest, up to this chance."
    )
    sampling_seed: int | None = Field(None, ge=0, description="Makes sampling repeat itself.")
    require: Names | None = Field(None, description="Words that every text must hold, as zebra,红色.")
    require_tags: int | None = Field(
        None, ge=1, le=3, description="How many of a photo's three best tags its text must name."
    )

    @property
    def samples(self) -> bool:
        return bool(self.temperature or self.top_p)


class Settings(
    HardwareSettings, DecodingSettings, TrainingSettings, ModelSettings, SplitSettings, TableSettings
):
    """The settings of `pretrain`, `finetune` and `check`."""


GROUPS = (TableSettings, SplitSettings, ModelSettings, TrainingSettings, DecodingSettings, HardwareSettings)

_S = TypeVar("_S", bound=_Group)


def read_settings(kind: type[_S], given: Mapping[str, Any], recipe: PathLike | None = None) -> _S:
    """Check `given` (None means "not given") laid over a TOML recipe."""
    values = _read_recipe(Path(recipe)) if recipe is not None else {}
    for name in (*values, *given):
        if name not in kind.model_fields:
            where = f" in {recipe}" if name in values else ""
            raise SettingsError(f"Unknown setting {name!r}{where}. {suggest(name, kind.model_fields)}")
    try:
        flags = kind(**{name: value for name, value in given.items() if value is not None})
        chosen = flags.model_dump(exclude_unset=True)
        if "column" in chosen and "column" in values:  # Role by role, like any other setting.
            chosen["column"] = TableSettings(column=values["column"]).column | chosen["column"]
        return kind(**values | chosen)
    except ValidationError as error:
        fault = error.errors()[0]
        cause = fault["msg"].removeprefix("Value error, ")
        raise SettingsError(f"{flag(str(fault['loc'][0]))} cannot be {fault['input']!r}: {cause}.") from None


def take_settings(kind: type[_S], given: dict[str, Any]) -> _S:
    """Take one group out of `given`, which holds others too."""
    return read_settings(kind, {name: given.pop(name) for name in kind.model_fields if name in given})


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _read_recipe(path: Path) -> dict[str, Any]:
    try:
        recipe = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the recipe {path}: {error}") from None
    return {name.replace("-", "_"): value for name, value in recipe.items()}
