"""Samples collated without padding. Batches stay in NumPy until a model encodes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from chiasm.encoders.corpus import Sample
from chiasm.encoders.extractor import Regions
from chiasm.encoders.tokenizer import SpecialIds, frame


@dataclass(frozen=True)
class Words:
    ids: np.ndarray  # [words]
    segments: np.ndarray  # [words]
    lengths: np.ndarray  # [B]


@dataclass(frozen=True)
class Visuals:
    """A photo that several samples show is stored once."""

    features: np.ndarray  # [distinct regions, F]
    boxes: np.ndarray  # [distinct regions, 4]
    picks: np.ndarray  # [regions], indexing the two above
    segments: np.ndarray  # [regions]: 0 for a sample's first photo, 1 for the others
    lengths: np.ndarray  # [sets]
    sets: np.ndarray  # [B]: which set of photos each sample shows


@dataclass(frozen=True)
class Batch:
    words: Words
    visuals: Visuals
    read_words: np.ndarray  # indices into `words` whose final states are wanted
    # [B, W], zeros for a sample with no text: how a frozen tower sums each text up, hidden words and all.
    text_summaries: np.ndarray | None = None


@dataclass(frozen=True)
class Encoded:
    summary: Tensor  # [B, W], in fp32
    words: Tensor  # [len(read_words), W]


def collate_words(samples: Sequence[Sample], special: SpecialIds, limit: int) -> Words:
    ids, segments = zip(*(frame(sample.sentences, special, limit) for sample in samples), strict=True)
    return Words(np.concatenate(ids), np.concatenate(segments), np.array([len(each) for each in ids]))


def collate_visuals(samples: Sequence[Sample], feature_width: int, share_sets: bool = False) -> Visuals:
    """Each sample has a set of its own, unless those with the same photos are to `share_sets`."""
    numbers = {photos: number for number, photos in enumerate(dict.fromkeys(s.photos for s in samples))}
    sets = list(numbers) if share_sets else [sample.photos for sample in samples]
    rows_of: dict[Regions, range] = {}
    stored = 0
    picks: list[int] = []
    segments: list[int] = []
    for photos in sets:
        for number, photo in enumerate(photos):
            if photo not in rows_of:
                rows_of[photo] = range(stored, stored := stored + len(photo.boxes))
            picks += rows_of[photo]
            segments += [min(number, 1)] * len(photo.boxes)
    return Visuals(
        np.concatenate([np.empty((0, feature_width), np.float16), *(photo.features for photo in rows_of)]),
        np.concatenate([np.empty((0, 4), np.float16), *(photo.boxes for photo in rows_of)]),
        np.array(picks, np.int64),
        np.array(segments, np.int64),
        np.array([sum(len(photo.boxes) for photo in photos) for photos in sets]),
        np.array([numbers[sample.photos] for sample in samples]) if share_sets else np.arange(len(samples)),
    )
