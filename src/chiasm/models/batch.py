"""Samples collated without padding. Batches stay in NumPy until a model encodes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from chiasm.config import MODALITIES
from chiasm.encoders.corpus import Sample
from chiasm.encoders.extractor import Regions
from chiasm.encoders.tokenizer import SpecialIds, frame
from chiasm.nn.memory import Memory
from chiasm.nn.packing import owners_of, to_device


def _none() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Words:
    ids: np.ndarray  # [words]
    segments: np.ndarray  # [words]
    lengths: np.ndarray  # [B]
    hidden: np.ndarray = field(default_factory=_none)  # indices of those to guess,
    hidden_ids: np.ndarray = field(default_factory=_none)  # and what stood there
    # [words], where a table is a modality of its own: -1 in the text; in the table, 0 for the marks around
    # it, then 2n + 1 in its nth name and 2n + 2 in that one's value.
    entities: np.ndarray | None = None
    positions: np.ndarray | None = None  # [words], where they do not simply count up

    @property
    def in_table(self) -> np.ndarray:
        return np.zeros(len(self.ids), bool) if self.entities is None else self.entities >= 0


@dataclass(frozen=True)
class Visuals:
    """A photo that several samples show is stored once."""

    features: np.ndarray  # [distinct regions, F]
    boxes: np.ndarray  # [distinct regions, 4]
    picks: np.ndarray  # [regions], indexing the two above
    segments: np.ndarray  # [regions]: 0 for a sample's first photo, 1 for the others
    lengths: np.ndarray  # [sets]
    sets: np.ndarray  # [B]: which set of photos each sample shows
    shown: list[tuple[Regions, ...]]  # each set's photos
    hidden: np.ndarray = field(default_factory=_none)  # indices into `picks`, of those to show as masked
    is_masked: bool = False  # Regions have been chosen to guess, though it may be that none was.
    blanked: bool = False  # Their pixels are gone, so stored features no longer describe the photos.

    @property
    def photos(self) -> list[Regions]:
        """The distinct ones, in the order of `features`."""
        return list(dict.fromkeys(photo for photos in self.shown for photo in photos))


@dataclass(frozen=True)
class Clips:
    """The samples' videos, or their sounds. Each one's first token is the mean of its others in view."""

    features: np.ndarray  # [tokens, F]
    lengths: np.ndarray  # [B], 0 for a sample that has none
    # Ascending indices of the masked, whose states are read.
    hidden: np.ndarray = field(default_factory=_none)


@dataclass(frozen=True)
class Batch:
    words: Words
    visuals: Visuals
    # Ascending indices of those whose final states are wanted.
    read_words: np.ndarray = field(default_factory=_none)
    read_visuals: np.ndarray = field(default_factory=_none)  # likewise, into `visuals.picks`
    # [B, W], zeros for a sample with no text: how a frozen tower sums each text up, hidden words and all.
    text_summaries: np.ndarray | None = None
    causal: bool = False  # No token sees a later word of the first sentence, and no photo sees any.
    # [N, 2] indices of a word and of the region that it names.
    mentions: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    tasks: np.ndarray | None = None  # [B], for a model with task tokens
    clips: Mapping[str, Clips] = field(default_factory=dict)  # by role
    given: np.ndarray | None = None  # [B, 5]: the modalities that each sample has, unlike imputed ones
    is_prefix: bool = False  # Text will be written after it, which needs the `memory` of its pass.
    fused: bool = True  # If not, only each modality's own vector is wanted.

    def reading(self, words: np.ndarray | None = None, visuals: np.ndarray | None = None) -> "Batch":
        """With these final states wanted too."""
        return replace(
            self,
            read_words=self.read_words if words is None else np.union1d(self.read_words, words),
            read_visuals=self.read_visuals if visuals is None else np.union1d(self.read_visuals, visuals),
        )


@dataclass(frozen=True)
class Modalities:
    """Of a model that has all five, in the order of `MODALITIES`. All is 0 for one that a sample lacks."""

    present: np.ndarray  # [B, 5]
    vectors: Tensor  # [B, 5, E] of unit length, each from its own encoder alone
    weights: Tensor  # [B, 5, 5]: of the contrast between two
    task_weights: Tensor  # [B, 5]: of the guesses at what is hidden
    clips: Mapping[str, Tensor] = field(default_factory=dict)  # [len(hidden), W] states, by role


@dataclass(frozen=True)
class Encoded:
    batch: Batch
    summary: Tensor  # [B, summary width], in fp32
    words: Tensor  # [len(read_words), W]
    visuals: Tensor  # [len(read_visuals), visual width]
    answers: Tensor | None = None  # [B, W]: the state at the [MASK] that a model adds to a question
    codes: Tensor | None = None  # [regions]: each visual token's entry in a dictionary
    modalities: Modalities | None = None
    memory: Memory = field(default_factory=dict)

    def weighed(self, guesses: Tensor, role: str, lengths: np.ndarray, rows: np.ndarray) -> Tensor:
        """The guesses at these tokens of a modality, times its weight in their samples if it has one."""
        if self.modalities is None:
            return guesses
        owners = to_device(owners_of(lengths)[rows], guesses.device)
        return guesses * self.modalities.task_weights[owners, MODALITIES.index(role), None]

    def words_at(self, rows: np.ndarray) -> Tensor:
        return _at(self.words, self.batch.read_words, rows)

    def visuals_at(self, rows: np.ndarray) -> Tensor:
        return _at(self.visuals, self.batch.read_visuals, rows)


def _at(states: Tensor, read: np.ndarray, rows: np.ndarray) -> Tensor:
    return states.index_select(0, to_device(np.searchsorted(read, rows), states.device))


def collate_words(samples: Sequence[Sample], special: SpecialIds, limit: int) -> Words:
    """Tags follow as a second segment, in the room that the text leaves."""
    framed = [frame(sample.sentences, special, limit) for sample in samples]
    for number, ((ids, segments), sample) in enumerate(zip(framed, samples, strict=True)):
        if len(tags := sample.tags[: max(limit - len(ids) - 1, 0)]):
            framed[number] = np.r_[ids, tags, special.end], np.r_[segments, np.ones(len(tags) + 1, np.int64)]
    all_ids, all_segments = zip(*framed, strict=True)
    return Words(
        np.concatenate(all_ids), np.concatenate(all_segments), np.array([len(each) for each in all_ids])
    )


def collate_visuals(
    shown: Sequence[tuple[Regions, ...]], feature_width: int, share_sets: bool = False
) -> Visuals:
    """Each sample's photos are a set of their own, unless those with the same photos are to `share_sets`."""
    numbers = {photos: number for number, photos in enumerate(dict.fromkeys(shown))}
    sets = list(numbers if share_sets else shown)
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
        np.concatenate([photo.features for photo in rows_of] or [np.empty((0, feature_width), np.float16)]),
        np.concatenate([np.empty((0, 4), np.float16), *(photo.boxes for photo in rows_of)]),
        np.array(picks, np.int64),
        np.array(segments, np.int64),
        np.array([sum(len(photo.boxes) for photo in photos) for photos in sets]),
        np.array([numbers[photos] for photos in shown]) if share_sets else np.arange(len(shown)),
        sets,
    )
