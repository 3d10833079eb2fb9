"""Synthetic caption-and-region pairs, and Chiasm's real training step on them. Needs no download."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from chiasm.config import Settings
from chiasm.data.examples import Clip, Example, Picture, Row
from chiasm.data.labels import LabelSet
from chiasm.encoders import sound
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import ClipRules, Regions, tag_bytes
from chiasm.encoders.regions import RegionExtractor, RegionsConfig
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import SpecialIds, Tokenizer
from chiasm.models import MODELS
from chiasm.models.base import Architecture
from chiasm.models.bert_based import BertBased
from chiasm.models.network import Network
from chiasm.models.vilbert import Vilbert
from chiasm.models.vl_bert import VlBert
from chiasm.nn.blocks import StackShape
from chiasm.nn.hardware import Hardware
from chiasm.nn.packing import owners_of
from chiasm.objectives.base import Lesson
from chiasm.tasks.pretraining import Pretraining
from chiasm.training.step import Stepper

VOCABULARY, FEATURE_WIDTH, DROPOUT, LEARNING_RATE = 30522, 2048, 0.1, 5e-5
CLASSES, TAGS = 91, 8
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
    # For SCALE: the fields in a table, of four word pieces each; and the rows with a whole video and sound.
    fields: int = 0
    with_clips: Container[int] = ()


def draw_lengths(pairs: int, adaptive: bool) -> Lengths:
    """Captions have a median of 12 word pieces. Adaptive regions number 10 to 100, with a median of 28."""
    rng = np.random.default_rng(0)
    words = rng.lognormal(np.log(12), 0.3, pairs).round().clip(4, 40).astype(int) + 2
    regions = rng.lognormal(np.log(28), 0.5, pairs).round().clip(10, 100).astype(int)
    return Lengths(words, regions if adaptive else np.full(pairs, 36))


def chiasm_stepper(
    lengths: Lengths,
    shape: StackShape,
    batch_size: int,
    hardware: Hardware,
    model: str = "visualbert",
    **options: str,
) -> Stepper:
    """It reads regions from the disk cache, as training does. Point CHIASM_CACHE at a scratch folder."""
    rng, kind = np.random.default_rng(0), MODELS[model]
    tagged = "tags" in kind.offers
    rules = ClipRules() if "modalities" in kind.offers else None
    clip_widths = {"video": FEATURE_WIDTH, "audio": sound.WIDTH} if rules else {}
    cache = Store(
        RegionExtractor(RegionsConfig(image_size=0, gives_tags=tagged, clips=rules), Path(), hardware)
    )

    def some_words(count: int) -> str:
        return " ".join(map(str, rng.integers(4, VOCABULARY, count)))

    rows = []
    for number, (words, regions) in enumerate(zip(lengths.words, lengths.regions, strict=True)):
        digest = f"{number:032x}"
        arrays = (rng.random((regions, width), np.float32) for width in (FEATURE_WIDTH, 4, CLASSES))
        tags = tag_bytes(map(str, rng.integers(4, VOCABULARY, TAGS)))
        cache.photos[digest] = vars(Regions(*(array.astype(np.float16) for array in arrays), tag_bytes=tags))
        text, table = (
            some_words(words - 2),
            tuple((some_words(2), some_words(2)) for _ in range(lengths.fields)),
        )
        clips = tuple(Clip(role, b"", digest) for role in clip_widths if number in lengths.with_clips)
        for role in (clip.role for clip in clips):
            features = rng.random((rules.most_tokens(role), clip_widths[role]), np.float32)
            cache.clips.shelves[role][digest] = {"features": features.astype(np.float16)}
        rows.append(Row(str(number), "", Example((Picture(b"", digest),), text, table, clips=clips)))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    architecture = Architecture(
        stack=shape,
        vocabulary=VOCABULARY,
        positions=512,
        special=SPECIAL,
        max_text_tokens=128,
        feature_width=FEATURE_WIDTH,
        sub_cells=kind.sub_cells,
        region_classes=CLASSES,
        dropout=DROPOUT,
        clip_widths=clip_widths,
    )
    settings = Settings(
        task="pretrain", batch_size=batch_size, objectives=list(kind.default_objectives), **options
    )
    fusion = kind(kind.configure(architecture, settings))
    objectives = Pretraining(settings, LabelSet(), fusion.offers).objectives()
    network = Network(fusion, {each.head: each.new_head(fusion) for each in objectives}, hardware)
    corpus = Corpus(rows, Tokenizer(backend, SPECIAL), cache)
    return Stepper(network.to(hardware.device), objectives, corpus, settings)


def step_flops(stepper: Stepper, step: int) -> float:
    return sum(_useful_flops(lesson, stepper.network.body) for lesson in stepper.lessons(step))


def _useful_flops(lesson: Lesson, model: BertBased) -> float:
    """Only the large products that the losses need: no padding, and no skipped row of a last layer."""
    batch, text = lesson.batch, model.architecture.stack
    words, regions = batch.words.lengths, batch.visuals.lengths
    read_words, read_regions = (
        np.bincount(owners_of(lengths)[rows], minlength=len(lengths))
        for lengths, rows in ((words, batch.read_words), (regions, batch.read_visuals))
    )
    if isinstance(model, Vilbert):
        visual, joint = model.options.visual, model.options.joint_width
        across = _layer(text, words, regions, visual.width, joint) + _layer(
            visual, regions, words, text.width, joint
        )
        layers = _stack(text, words, 1 + read_words) + _stack(visual, regions, 1 + read_regions)
        layers += len(model.connections) * across
    else:
        layers = _stack(text, words + regions + isinstance(model, VlBert), 1 + read_words + read_regions)
    heads = len(batch.read_words) * text.width * (text.width + VOCABULARY)
    projection = len(batch.visuals.features) * FEATURE_WIDTH * model.visual_width
    # Two operations for each product, forward and twice backward. The features need no gradient.
    return 6 * (layers + heads) + 4 * projection


def _stack(shape: StackShape, tokens: np.ndarray, read: np.ndarray) -> float:
    whole, last = (_layer(shape, queries, tokens, shape.width, shape.width) for queries in (tokens, read))
    return (shape.layers - 1) * whole + last


def _layer(shape: StackShape, queries: np.ndarray, keys: np.ndarray, key_width: int, inner: int) -> float:
    """`inner` is the attention's width, and `key_width` that of the tokens that it reads."""
    of_queries = 2 * shape.width * (inner + shape.inner_width) * queries.sum()
    return float(of_queries + 2 * key_width * inner * keys.sum() + 2 * inner * (queries * keys).sum())
