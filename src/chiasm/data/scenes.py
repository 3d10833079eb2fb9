"""Generated scenes of coloured shapes, with captions, questions and boxes. For the demo and the tests."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageDraw

from chiasm.data.output import write_rows

SIDE = 96
COLOURS = {
    "red": (220, 50, 47),
    "green": (40, 160, 70),
    "blue": (45, 90, 220),
    "yellow": (240, 200, 30),
    "purple": (150, 60, 180),
    "black": (30, 30, 30),
}
SHAPES = ("circle", "square", "triangle", "cross")

_CELL = SIDE // 3
_ROW_NAMES = ("top", "middle", "bottom")

_T = TypeVar("_T")


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    row: str
    box: tuple[int, int, int, int]  # x1, y1, x2, y2 in pixels

    @property
    def name(self) -> str:
        return f"{self.colour} {self.shape}"

    @property
    def cell(self) -> tuple[int, int]:
        """Its column and row in the 3 x 3 grid."""
        x1, y1, x2, y2 = self.box
        return (x1 + x2) // 2 // _CELL, (y1 + y2) // 2 // _CELL


@dataclass(frozen=True)
class Scene:
    id: str
    image: str  # relative to the tables
    split: str
    things: list[Thing]


@dataclass(frozen=True)
class SceneFiles:
    captions: Path
    questions: Path
    scenes: list[Scene] = field(repr=False, compare=False)


def invent_scene(rng: np.random.Generator) -> list[Thing]:
    """No two things share a colour, a shape or a cell, so each question has one answer."""
    count = int(rng.integers(2, 4))
    colours, shapes, cells = (rng.permutation(choices)[:count] for choices in (len(COLOURS), len(SHAPES), 9))
    things = []
    for colour, shape, cell in zip(colours, shapes, cells.tolist(), strict=True):
        size = int(rng.integers(22, 28))
        x, y = (
            place * _CELL + (_CELL - size) // 2 + int(rng.integers(-2, 3)) for place in (cell % 3, cell // 3)
        )
        things.append(
            Thing(list(COLOURS)[colour], SHAPES[shape], _ROW_NAMES[cell // 3], (x, y, x + size, y + size))
        )
    return things


def draw_scene(things: list[Thing], rng: np.random.Generator) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.integers(235, 256, 3).tolist()))
    for thing in things:
        draw_shape(image, thing.colour, thing.shape, thing.box)
    return image


def draw_shape(image: Image.Image, colour: str, shape: str, box: tuple[int, int, int, int]) -> None:
    pen, fill, (x1, y1, x2, y2) = ImageDraw.Draw(image), COLOURS[colour], box
    x2, y2 = x2 - 1, y2 - 1  # Pillow draws the last pixel too.
    x, y, arm = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 6
    if shape == "circle":
        pen.ellipse((x1, y1, x2, y2), fill)
    elif shape == "square":
        pen.rectangle((x1, y1, x2, y2), fill)
    elif shape == "triangle":
        pen.polygon([(x, y1), (x2, y2), (x1, y2)], fill)
    else:
        pen.rectangle((x1, y - arm, x2, y + arm), fill)
        pen.rectangle((x - arm, y1, x + arm, y2), fill)


def any_of(items: Sequence[_T], rng: np.random.Generator) -> _T:
    return items[int(rng.integers(len(items)))]


def split_of(number: int) -> str:
    return {8: "val", 9: "test"}.get(number % 10, "train")


def captions_for(things: list[Thing]) -> list[str]:
    names = [f"a {thing.name}" for thing in things]
    placed = [f"a {thing.name} in the {thing.row} row" for thing in things]
    return [" and ".join(names), " and ".join(reversed(names)), *placed]


def questions_for(things: list[Thing]) -> list[tuple[str, str]]:
    return [
        pair
        for thing in things
        for pair in (
            (f"what colour is the {thing.shape}?", thing.colour),
            (f"what shape is the {thing.colour} thing?", thing.shape),
        )
    ]


def write_scenes(folder: Path, count: int, seed: int = 0) -> SceneFiles:
    """`images/`, and two tables over them. A tenth of the scenes are for val, and a tenth for test."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    captions: list[dict[str, Any]] = []
    questions: list[dict[str, Any]] = []
    scenes = []
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        things = invent_scene(rng)
        image = f"images/{number:05}.png"
        draw_scene(things, rng).save(folder / image)
        scenes.append(Scene(f"{number:05}", image, split_of(number), things))
        shared = {
            "image": image,
            "split": split_of(number),
            "boxes": [list(thing.box) for thing in things],
            "tags": [thing.name for thing in things],
        }
        captions += [{"text": text} | shared for text in captions_for(things)]
        questions += [{"text": text, "label": label} | shared for text, label in questions_for(things)]
    files = SceneFiles(folder / "captions.jsonl", folder / "questions.jsonl", scenes)
    write_rows(files.captions, captions)
    write_rows(files.questions, questions)
    return files
