"""Synthetic caption-and-region pairs, and Chiasm's real training step on them. Needs no download."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from chiasm.config import Settings
from chiasm.data.labels import LabelSet
from chiasm.data.rows import Example, Picture, Row
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import Regions
from chiasm.encoders.regions import GRID, PIXELS, RegionExtractor, RegionsConfig
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import SpecialIds, Tokenizer
from chiasm.models import MODELS
from chiasm.models.base import Architecture
from chiasm.models.network import Network
from chiasm.nn.blocks import StackShape
from chiasm.nn.hardware import Hardware
from chiasm.objectives.base import Lesson
from chiasm.tasks.pretraining import Pretraining
from chiasm.training.step import Stepper

VOCABULARY, FEATURE_WIDTH, DROPOUT, LEARNING_RATE = 30522, 2048, 0.1, 5e-5
SPECIAL = SpecialIds(start=0, end=1, mask=2, unknown=3)
SHAPES = {
    "base": StackShape(width=768, layers=12, heads=12, inner_width=3072),
    "small": StackShape(width=384, layers=6, heads=12, inner_width=1536),
    "tiny": StackShape(width=64, layers=2, heads=2, inner_width=128),
}


@dataclass(frozen=True)
class Lengths:
    words: np.ndarray  # [pairs], with the start and end tokens
    regions: np.ndarray  # [pairs]


def draw_lengths(pairs: int, adaptive: bool) -> Lengths:
    """Captions have a median of 12 word pieces. Adaptive regions number 10 to 100, with a median of 28."""
    rng = np.random.default_rng(0)
    words = rng.lognormal(np.log(12), 0.3, pairs).round().clip(4, 40).astype(int) + 2
    regions = rng.lognormal(np.log(28), 0.5, pairs).round().clip(10, 100).astype(int)
    return Lengths(words, regions if adaptive else np.full(pairs, 36))


def chiasm_stepper(lengths: Lengths, shape: StackShape, batch_size: int, hardware: Hardware) -> Stepper:
    """It reads regions from the disk cache, as training does. Point CHIASM_CACHE at a scratch folder."""
    rng = np.random.default_rng(0)
    extractor = RegionsConfig(detector=GRID, backbone=PIXELS, image_size=0, min_regions=0, max_regions=0)
    cache = Store(RegionExtractor(extractor, Path(), hardware))
    rows = []
    for number, (words, regions) in enumerate(zip(lengths.words, lengths.regions, strict=True)):
        digest = f"{number:032x}"
        arrays = (rng.random((regions, width), np.float32) for width in (FEATURE_WIDTH, 4, 91))
        cache.photos[digest] = vars(Regions(*(array.astype(np.float16) for array in arrays)))
        text = " ".join(map(str, rng.integers(4, VOCABULARY, words - 2)))
        rows.append(Row(str(number), "", Example((Picture(b"", digest),), text)))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    architecture = Architecture(
        stack=shape,
        vocabulary=VOCABULARY,
        positions=512,
        special=SPECIAL,
        max_text_tokens=128,
        feature_width=FEATURE_WIDTH,
        dropout=DROPOUT,
    )
    fusion = MODELS["visualbert"](architecture)
    settings = Settings(batch_size=batch_size, objectives=list(fusion.default_objectives))
    objectives = Pretraining(settings, LabelSet(), fusion.offers).objectives()
    network = Network(fusion, {each.head: each.new_head(fusion) for each in objectives}, hardware)
    corpus = Corpus(rows, Tokenizer(backend, SPECIAL), cache)
    return Stepper(network.to(hardware.device), objectives, corpus, settings)


def useful_flops(lesson: Lesson, shape: StackShape) -> float:
    """Only products that the losses need: no padding, and no skipped row of the last layer."""
    batch, width = lesson.batch, shape.width
    lengths = batch.words.lengths + batch.visuals.lengths
    owners = np.repeat(np.arange(len(lengths)), batch.words.lengths)[batch.read_words]
    read = 1 + np.bincount(owners, minlength=len(lengths))

    def layer(queries: np.ndarray) -> float:
        keys_and_values = 2 * width**2 * lengths.sum()
        rest = (2 * width**2 + 2 * width * shape.inner_width) * queries.sum()
        return float(keys_and_values + rest + 2 * width * (queries * lengths).sum())

    heads = len(batch.read_words) * width * (width + VOCABULARY) + len(lengths) * width**2
    projection = len(batch.visuals.features) * FEATURE_WIDTH * width
    # Two operations for each product, forward and twice backward. The features need no gradient.
    return 6 * ((shape.layers - 1) * layer(lengths) + layer(read) + heads) + 4 * projection
