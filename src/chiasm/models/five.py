"""Samples of up to five modalities, collated. A modality that a sample lacks has no tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from chiasm.encoders.corpus import Sample
from chiasm.encoders.extractor import WHOLE_IMAGE, Regions
from chiasm.encoders.tokenizer import SpecialIds, frame
from chiasm.models.batch import Clips, Words
from chiasm.nn.packing import owners_of, starts_of

_NOTHING = np.empty(0, np.int64)


def collate_text_and_table(
    samples: Sequence[Sample], special: SpecialIds, limits: tuple[int, int], imputes: bool
) -> Words:
    """[CLS] text [SEP] [CLS] name value name value ... [SEP], each cut to its own limit."""
    pieces, lengths = [], []
    for sample in samples:
        text = table = segments = entities = _NOTHING
        has_text, *has_others = sample.modalities
        if imputes or has_text or not any(has_others):  # Attention needs a token.
            text, segments = frame(sample.sentences, special, limits[0])
        if imputes or sample.entities:
            table, _ = frame([np.concatenate([_NOTHING, *sample.entities])], special, limits[1])
            numbers = owners_of(np.array([len(each) for each in sample.entities], np.int64))
            entities = np.pad(1 + numbers[: len(table) - 2], 1)
        pieces += [(text, segments, np.full_like(text, -1)), (table, np.ones_like(table), entities)]
        lengths.append(len(text) + len(table))
    ids, all_segments, all_entities = map(np.concatenate, zip(*pieces, strict=True))
    return Words(ids, all_segments, np.array(lengths), entities=all_entities)


def collate_clips(clips: Sequence[np.ndarray | None], width: int, most_tokens: int) -> Clips:
    room = np.zeros((1, width), np.float16)  # for the mean
    parts = [part for clip in clips if clip is not None for part in (room, clip[:most_tokens])]
    lengths = np.array([0 if clip is None else 1 + len(clip[:most_tokens]) for clip in clips])
    return hide_clips(Clips(np.concatenate([room[:0], *parts], dtype=np.float32), lengths), _NOTHING)


def hide_clips(clips: Clips, hidden: np.ndarray) -> Clips:
    """The model masks these tokens. This takes what they show out of their clips' means too."""
    starts = starts_of(clips.lengths)[clips.lengths > 0]
    in_view = np.ones((len(clips.features), 1), np.float32)
    in_view[starts] = in_view[hidden] = 0
    features = clips.features.copy()
    features[starts] = np.add.reduceat(features * in_view, starts) / np.add.reduceat(in_view, starts).clip(1)
    return replace(clips, features=features, hidden=hidden)


def with_zeros(
    samples: Sequence[Sample], shapes: Mapping[str, tuple[int, int]], feature_width: int
) -> list[Sample]:
    """Zero imputation. `shapes` are those of a whole clip of each role."""
    clips = {role: np.zeros(shape, np.float16) for role, shape in shapes.items()}
    box = np.array([WHOLE_IMAGE], np.float32)
    blank = Regions(np.zeros((1, feature_width), np.float16), box, box[:, :0])
    return [replace(s, photos=s.photos or (blank,), clips={**clips, **s.clips}) for s in samples]
