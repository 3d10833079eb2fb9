"""What `--size` stands for."""

from dataclasses import dataclass
from typing import Any

from chiasm.config import Settings, Size
from chiasm.encoders.regions import GRID, PIXELS
from chiasm.encoders.towers import TowersShape
from chiasm.nn.blocks import StackShape

# With no text encoder, a model starts at random in this shape.
RANDOM_START = StackShape(width=96, layers=2, heads=3, inner_width=256)
RANDOM_START_POSITIONS = 512
DEFAULT_TEXT_TOKENS = 128


@dataclass(frozen=True)
class Preset:
    """For the models that read regions."""

    text_encoder: str | None
    multilingual_text_encoder: str | None  # for text that the first cannot spell
    detector: str = "facebook/detr-resnet-50"
    backbone: str = "timm/resnet50_clip.openai"
    image_size: int = 256
    dropout: float = 0.1


PRESETS: dict[Size, Preset] = {
    "tiny": Preset(None, None, GRID, PIXELS, image_size=96, dropout=0.0),
    "small": Preset(
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ),
    "base": Preset("google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"),
    "large": Preset("google-bert/bert-large-uncased", "FacebookAI/xlm-roberta-large"),
}


@dataclass(frozen=True)
class TowersPreset:
    towers: str
    fusion: StackShape
    random_towers: StackShape  # each tower's shape, with `--towers random`
    image_size: int = 224  # likewise
    dropout: float = 0.1


def _stack(width: int, layers: int, head_width: int = 64, expansion: int = 4) -> StackShape:
    heads, inner = width // head_width, expansion * width
    return StackShape(
        width=width, layers=layers, heads=heads, inner_width=inner, norm_eps=1e-6, pre_norm=True
    )


RANDOM_TOWERS = "random"
TOWERS_PRESETS: dict[Size, TowersPreset] = {
    "tiny": TowersPreset(RANDOM_TOWERS, _stack(64, 2, 32, 2), _stack(64, 2, 32, 2), 96, dropout=0.0),
    "small": TowersPreset("google/siglip2-base-patch16-224", _stack(256, 2, expansion=2), _stack(384, 6)),
    "base": TowersPreset("google/siglip2-base-patch16-224", _stack(512, 4), _stack(768, 12)),
    "large": TowersPreset("google/siglip2-large-patch16-256", _stack(768, 6), _stack(1024, 24)),
}

# Layers times tokens times width that one pass may hold for its backward pass: about 3 GB.
_MOST_HELD_STATES = 100_000_000


def tower_defaults(towers: TowersShape, unfrozen: int | None, settings: Settings) -> dict[str, Any]:
    """Contrast needs a large batch. Layers that train take it in as many parts as memory asks for."""
    tokens, vision = (towers.pixels.size // towers.pixels.patch) ** 2, towers.vision
    held = tokens * vision.width * (vision.layers if unfrozen is None else unfrozen)
    rate = 1e-3 if unfrozen is None and vision.width <= 128 else 5e-4
    rows = settings.batch_size or 256
    return {"learning_rate": rate, "batch_size": rows, "accumulate": 1 + rows * held // _MOST_HELD_STATES}


def default_learning_rate(stack: StackShape) -> float:
    """By width, so that it also fits a text encoder of the user's choice."""
    for widest, rate in ((128, 1e-3), (512, 2e-4), (768, 5e-5)):
        if stack.width <= widest:
            return rate
    return 2e-5
