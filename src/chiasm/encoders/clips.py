"""Videos and sounds as rows of features, extracted once and kept."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from chiasm.config import CLIP_ROLES, Settings
from chiasm.console import log, progress
from chiasm.data import media
from chiasm.data.cells import is_stored
from chiasm.data.examples import Clip, Row
from chiasm.data.rows import distinct_clips
from chiasm.encoders import sound
from chiasm.encoders.ahead import prepare_ahead
from chiasm.encoders.cache import DiskShelf, MemoryShelf
from chiasm.encoders.extractor import ClipRules, Extractor, as_float16
from chiasm.errors import DataError, first_line
from chiasm.files import cache_folder

_RECIPE_VERSION = 1  # Raise it with any change to how clips are decoded, or to `sound`.
_CLIPS_AHEAD, _WORTH_A_MESSAGE = 16, 20


def rules_for(settings: Settings, rows: Sequence[Row]) -> ClipRules:
    """A role is read from stored features if that is what most of the rows give."""
    stored, clips = {}, distinct_clips(rows)
    for role in CLIP_ROLES:
        sources = [clip.source for clip in clips if clip.role == role and not clip.is_track]
        files = list(filter(is_stored, sources))
        for source in files if 2 * len(files) > len(sources) else ():
            with suppress(DataError):  # The store names it.
                stored[role] = _read_stored(source).shape[1]
                break
    return ClipRules.of(settings, stored)


class ClipStore:
    def __init__(self, extractor: Extractor, shared: bool) -> None:
        self.extractor, self.rules = extractor, extractor.clip_rules or ClipRules()
        self.shelves = {
            role: DiskShelf(cache_folder() / role / self._identity(role)) if shared else MemoryShelf()
            for role in CLIP_ROLES
        }

    def __getitem__(self, clip: Clip) -> np.ndarray:
        """[tokens, F] in float16. A silent sound has no tokens."""
        return self.shelves[clip.role].part(clip.digest, "features")

    def absent(self, rows: Sequence[Row]) -> list[Clip]:
        return [clip for clip in distinct_clips(rows) if clip.digest not in self.shelves[clip.role]]

    def widths(self, rows: Sequence[Row]) -> dict[str, int]:
        return {role: self[clip].shape[1] for role, clip in {c.role: c for c in distinct_clips(rows)}.items()}

    def fill(self, rows: Sequence[Row]) -> list[Row]:
        """Returns the rows: with a fault where a clip would not decode, and without silent sound tracks."""
        absent, faults = self.absent(rows), {}
        if len(absent) >= _WORTH_A_MESSAGE:
            log.info(f"Extracting {len(absent):,} new videos and sounds.")
        with progress("Extracting", len(absent)) as bar:
            for clip, values in prepare_ahead(self._prepare, absent, _CLIPS_AHEAD):
                if isinstance(values, DataError):
                    faults[clip.role, clip.digest] = str(values)
                else:
                    features = self.extractor.extract_frames(values) if values.ndim > 2 else values
                    self.shelves[clip.role][clip.digest] = {"features": features}
                bar.advance()
        return [self._checked(row, faults) if row.example.clips else row for row in rows]

    def _checked(self, row: Row, faults: dict[tuple[str, str], str]) -> Row:
        clips = row.example.clips
        if found := [faults[key] for clip in clips if (key := (clip.role, clip.digest)) in faults]:
            return row.failing(found[0])
        silent = [clip for clip in clips if clip.role == "audio" and not len(self[clip])]
        example = replace(row.example, clips=tuple(clip for clip in clips if clip not in silent))
        if silent and not (silent[0].is_track and example.modalities):
            return row.failing(f"{media.describe(silent[0].source)} has no sound: it is empty or silent")
        return replace(row, example=example)

    def _prepare(self, clip: Clip) -> np.ndarray:
        """Features; or a video's pixels, for the extractor."""
        name, width = media.describe(clip.source), self.rules.stored.get(clip.role)
        if width and clip.is_track:
            return np.empty((0, width), np.float16)
        if is_stored(clip.source) != bool(width):
            kind = f"stored features, in .npy files {width} wide" if width else "the recordings themselves"
            raise DataError(f"this model reads {clip.role} as {kind}, unlike {name} (see --adapt)")
        if width:
            features = _read_stored(clip.source)[: self.rules.most_tokens(clip.role)].astype(np.float32)
            if features.shape[1] != width or not np.isfinite(features).all():
                raise DataError(f"{name} must hold finite features {width} wide; it is {features.shape}")
            return as_float16(torch.from_numpy(features))
        if clip.role == "video":
            return self.extractor.prepare_video(clip.source)
        try:
            return sound.sound_tokens(media.samples(clip.source, sound.RATE, self.rules.audio_seconds))
        except media.NoSound:
            return sound.sound_tokens(np.empty(0, np.float32))

    def _identity(self, role: str) -> str:
        """Sound needs no network, so all extractors share it."""
        rules = self.rules
        recipe = (self.extractor.identity, rules.frames) if role == "video" else rules.audio_seconds
        described = f"{_RECIPE_VERSION} {recipe} {rules.stored.get(role)}"
        return hashlib.sha256(described.encode()).hexdigest()[:24]


def _read_stored(source: media.Media) -> np.ndarray:
    try:
        features = np.lib.format.open_memmap(os.fsdecode(source), mode="r")
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {media.describe(source)}: {first_line(error)}") from None
    if features.ndim != 2 or not features.size or features.dtype.kind not in "fiu":
        raise DataError(f"{media.describe(source)} must hold rows of numbers; its shape is {features.shape}")
    return features
