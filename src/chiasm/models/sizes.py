"""What `--size` stands for."""

from dataclasses import dataclass

from chiasm.config import Size
from chiasm.encoders.regions import GRID, PIXELS
from chiasm.nn.blocks import StackShape

# With no text encoder, a model starts at random in this shape.
RANDOM_START = StackShape(width=96, layers=2, heads=3, inner_width=256)
RANDOM_START_POSITIONS = 512


@dataclass(frozen=True)
class Preset:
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


def default_learning_rate(stack: StackShape) -> float:
    """By width, so that it also fits a text encoder of the user's choice."""
    for widest, rate in ((128, 1e-3), (512, 2e-4), (768, 5e-5)):
        if stack.width <= widest:
            return rate
    return 2e-5
