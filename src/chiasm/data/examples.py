"""What a row holds: an example for the model to see, and the truth to hold its answer against."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chiasm.data.buildings import Building
from chiasm.data.media import Media
from chiasm.data.photos import Photo

Box = tuple[float, float, float, float]  # x1, y1, x2, y2
Span = tuple[int, int]  # in characters, the end excluded

# How an agent is told of its moves: by the turn that each takes, in eighths of a circle to the right.
TURNS = ("straight", "slightly right", "right", "sharp right", "back", "sharp left", "left", "slightly left")
STOP = "stop"

_DIGEST_LENGTH = 32


@dataclass(frozen=True, slots=True)
class Picture:
    source: Photo
    digest: str = ""
    size: tuple[int, int] = (1, 1)  # upright, in pixels; read only for the tasks that have boxes
    boxes: tuple[Box, ...] = ()  # in fractions: the regions to extract, in place of a detector's

    def at(self, boxes: tuple[Box, ...]) -> "Picture":
        """Its digest grows, so that the cache tells the two apart."""
        fractions = tuple(map(self.in_fractions, boxes))
        return replace(self, digest=self.digest[:_DIGEST_LENGTH] + _digest(fractions), boxes=fractions)

    def in_fractions(self, box: Box) -> Box:
        x1, y1, x2, y2 = (
            min(max(edge / side, 0.0), 1.0) for edge, side in zip(box, 2 * self.size, strict=True)
        )
        return x1, y1, x2, y2

    def in_pixels(self, fractions: np.ndarray) -> list[list[float]]:
        return (fractions.astype(float) * (2 * self.size)).round(2).tolist()


@dataclass(frozen=True, slots=True)
class Clip:
    """A video or a sound."""

    role: str
    source: Media
    digest: str = ""
    is_track: bool = False  # It is the sound of the row's video, which may have none.


class Mention(NamedTuple):
    part: str | int  # "text", "context", or the number of a choice
    span: Span
    box: int


class Relation(NamedTuple):
    subject: str
    predicate: str
    object: str
    subject_box: Box
    object_box: Box


@dataclass(frozen=True, slots=True)
class Route:
    """Where a walk begins."""

    building: Building
    start: str
    heading: float
    views: Mapping[Path, Picture]  # all the building's

    def __repr__(self) -> str:
        return repr((self.building.digest, self.start, self.heading))


@dataclass(frozen=True, slots=True)
class Question:
    """What some tasks ask, beside the modalities. Boxes are in pixels of the first photo."""

    context: str = ""
    entities: tuple[str, ...] = ()  # names by which to look facts up
    choices: tuple[str, ...] = ()
    choice_photos: tuple[tuple[int, ...], ...] = ()  # each choice's own, among the example's pictures
    boxes: tuple[Box, ...] = ()
    mentions: tuple[Mention, ...] = ()
    span: Span | None = None
    triple: tuple[str, ...] = ()  # a subject, predicate and object to verify
    route: Route | None = None
    required: tuple[str, ...] = field(default=(), repr=False)  # words for a text to hold; as `Truth.targets`


@dataclass(frozen=True, slots=True)
class Truth:
    answers: tuple[str, ...] = ()  # one for each person asked
    choice: int | None = None
    relevance: tuple[float, ...] = ()  # of each choice
    boxes: tuple[Box, ...] = ()
    relations: tuple[Relation, ...] | None = None
    path: tuple[str, ...] = ()
    # Texts to write. The digest of a run's data holds the `repr`, which must not change for other tasks.
    targets: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Example:
    """What a model may see. It never holds a target."""

    pictures: tuple[Picture, ...] = ()
    text: str = ""
    table: tuple[tuple[str, str], ...] = ()
    tags: tuple[str, ...] = ()  # what its photos show, in place of the detector's
    clips: tuple[Clip, ...] = ()  # at most one of each role
    question: Question = Question()

    @property
    def fields(self) -> tuple[tuple[str, str], ...]:
        """The table's, and the context as one with no name."""
        return (*self.table, ("", context)) if (context := self.question.context) else self.table

    @property
    def modalities(self) -> tuple[str, ...]:
        filled = {"text": self.text, "table": self.table, "image": self.pictures}
        return (*(role for role, value in filled.items() if value), *(clip.role for clip in self.clips))

    def only(self, roles: Collection[str]) -> "Example":
        return Example(
            self.pictures if "image" in roles else (),
            self.text if "text" in roles else "",
            self.table if "table" in roles else (),
            self.tags if "image" in roles else (),
            tuple(clip for clip in self.clips if clip.role in roles),
            self.question,
        )

    @property
    def is_pair(self) -> bool:
        return bool(self.pictures and self.text)

    @property
    def fingerprints(self) -> list[str]:
        """What a model could recognise it by: its photos and video, or else its sound, or else its words."""
        files = [each.digest[:_DIGEST_LENGTH] for each in self.pictures]
        files += [clip.digest for clip in self.clips if clip.role == "video"]
        # A shop's jingle would tie all its products together.
        return (
            files
            or [clip.digest for clip in self.clips]
            or [_digest(self.question.route or (self.text, self.fields, *self.question.choices))]
        )


@dataclass(frozen=True, slots=True)
class Row:
    id: str  # its rank in the table, from 1, when it has no `id`
    place: str  # the file and line, for messages
    example: Example = Example()
    labels: tuple[str, ...] = ()
    split: str = ""  # train, val, test, or "" when the table does not say
    group: str = ""  # the `--group-by` value
    corpus: int = 0  # which of a training's tables it is from
    fault: str = ""  # why the row cannot be used
    lacks: str = ""  # the role that is empty, if that is why
    truth: Truth = Truth()
    set: str = ""  # shared by the rows that are scored together
    subset: str = ""  # a benchmark's own name for its split
    benchmark: str = ""

    def failing(self, fault: object) -> "Row":
        return replace(self, example=Example(), fault=str(fault))

    @property
    def complaint(self) -> str:
        return writable(f"{self.place}: {self.fault}")


def writable(text: str) -> str:
    """Spell out what no file can hold: half an emoji, or the bytes of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_DIGEST_LENGTH]
