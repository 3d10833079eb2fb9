"""Boxes, arrows and labels that can be read on any photo."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_FINE = 2  # Pillow does not smooth lines, so they are drawn larger and reduced.
_INK = (16, 16, 24)
_EDGE = (*_INK, 150)  # around every line, for photos of the line's own colour
_LONGEST_LABEL = 48
# Pillow's own font has little more than ASCII. These come with Linux, macOS or Windows.
_SYSTEM_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "Hiragino Sans GB.ttc",
    "msyh.ttc",
    "DejaVuSans.ttf",
    "Arial Unicode.ttf",
    "arial.ttf",
)


class Canvas:
    """Takes boxes in the pixels of a photo of `size`, of which `image` is a resized copy."""

    def __init__(self, image: Image.Image, size: tuple[int, int]) -> None:
        self._image = image
        self._layer = Image.new("RGBA", (image.width * _FINE, image.height * _FINE))
        self._pen = ImageDraw.Draw(self._layer)
        self._size = np.array(self._layer.size)
        self._scale = self._size / size
        self._unit = max(self._layer.size) / 800
        self._labels: list[tuple[str, Colour, np.ndarray, bool]] = []

    def box(self, box: Sequence[float], colour: Colour, label: str, thin: bool = False) -> None:
        """A thin box has a smaller label, and none if there is no room."""
        start, end = self._corners(box)
        for ink, width in self._strokes(colour, 1.5 if thin else 3.5):
            self._pen.rectangle([*(start - width / 2), *(end + width / 2)], outline=ink, width=round(width))
        # Above the top left corner if there is room, or else in or by another.
        (x1, y1), (x2, y2) = start - self._unit, end + self._unit
        spots = [(x1, y1, 0, 1), (x1, y1, 0, 0), (x2, y1, 1, 1), (x1, y2, 0, 1), (x2, y2, 1, 1)]
        self._labels.append((label, colour, np.array(spots), thin))

    def arrow(self, source: Sequence[float], target: Sequence[float], colour: Colour, label: str) -> None:
        """From the middle of one box to the middle of another."""
        start, end = (self._corners(box).mean(0) for box in (source, target))
        length = math.dist(start, end)
        along = (end - start) / length if length else np.array([1.0, 0.0])
        head, across = min(16 * self._unit, length), along[::-1] * (1, -1)
        neck = end - head * along
        tip = [*end, *(neck + 0.45 * head * across), *(neck - 0.45 * head * across)]
        for ink, width in self._strokes(colour, 3):
            self._pen.line([*start, *neck], ink, round(width))
            self._pen.line([*tip, *tip[:4]], ink, round(width - 2 * self._unit), joint="curve")
            self._pen.polygon(tip, ink)
            self._pen.circle(tuple(start), width / 2 + 3.5 * self._unit, ink)
        # On the line if that leaves its ends in view. Labels of one pair pile up below the first.
        if length > 90 * self._unit:
            (x, y), first = (start + end) / 2, 0.5
        else:
            x, y, first = (start[0] + end[0]) / 2, max(start[1], end[1]) + 12 * self._unit, 0.0
        spots = [(x, y, 0.5, first - 1.1 * row) for row in (0, 1, 2, 3, 4, -1, -2, -3, -4, -5)]
        self._labels.append((label, colour, np.array(spots), False))

    def finish(self) -> Image.Image:
        """Labels go over all the lines. The last drawn chooses its place first."""
        taken: list[np.ndarray] = []
        for label, colour, spots, minor in reversed(self._labels):
            font, text = _fit(label, round((14 if minor else 17) * self._unit))
            margin = np.array([6, 3]) * self._unit
            _, top, _, bottom = font.getbbox("Ag")
            size = np.array([font.getlength(text), bottom - top]) + 2 * margin
            # A spot is a point, and the share of the label that lies left of it and above it.
            starts = np.maximum(np.minimum(spots[:, :2] - spots[:, 2:] * size, self._size - size), 0)
            places = [np.array([start, start + size]) for start in starts]
            place = min(places, key=lambda each: _overlap(each, taken))
            if text and not (minor and _overlap(place, taken)):
                taken.append(place)
                self._pen.rounded_rectangle(place.round().ravel().tolist(), 3 * self._unit, colour)
                self._pen.text(tuple(place[0] + margin - (0, top)), text, _INK, font)
        layer = self._layer.reduce(_FINE)
        return Image.composite(layer.convert("RGB"), self._image, layer)

    def _corners(self, box: Sequence[float]) -> np.ndarray:
        """[2, 2], kept far enough inside for a line along the photo's edge to show."""
        corners = np.sort(np.nan_to_num(np.asarray(box, float)).reshape(2, 2), 0) * self._scale
        inset = np.minimum(2 * self._unit, self._size / 2)
        return corners.clip(inset, self._size - inset)

    def _strokes(self, colour: Colour, width: float) -> list[tuple[tuple[int, ...], float]]:
        return [(_EDGE, (width + 2) * self._unit), (colour, width * self._unit)]


def _overlap(place: np.ndarray, others: Iterable[np.ndarray]) -> float:
    sides = (np.minimum(place[1], other[1]) - np.maximum(place[0], other[0]) for other in others)
    return sum(float(each.clip(min=0).prod()) for each in sides)


def _fit(label: str, size: int) -> tuple[Font, str]:
    """The font that has most of a label's characters, and the label on one line without the rest."""
    label = " ".join(label.split())
    if len(label) > _LONGEST_LABEL:  # Its end is a confidence.
        label = f"{label[: _LONGEST_LABEL - 13]}...{label[-10:]}"
    if label.isascii() and label.isprintable():
        return _own_font(size), label
    fonts = _own_font(size), *_system_fonts(size)
    font, text = max(((font, _drawable(label, font)) for font in fonts), key=lambda each: len(each[1]))
    return font, " ".join(text.split())


def _drawable(text: str, font: Font) -> str:
    if not isinstance(font, ImageFont.FreeTypeFont):  # Pillow was built without FreeType.
        return text.encode("ascii", "ignore").decode()
    missing = bytes(font.getmask("\uffff"))  # No font has this one.
    return "".join(c for c in text if c == " " or (c.isprintable() and bytes(font.getmask(c)) != missing))


@cache
def _own_font(size: int) -> Font:
    return ImageFont.load_default(size)


@cache
def _system_fonts(size: int) -> list[Font]:
    fonts: list[Font] = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError, ImportError):
            fonts.append(ImageFont.truetype(name, size))
    return fonts
