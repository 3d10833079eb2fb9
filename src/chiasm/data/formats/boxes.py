"""An annotation's boxes, in pixels of the upright photo that is on disk."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image
from pydantic import Field, PositiveInt

from chiasm.data.formats.reading import Record, load_csv

Box = tuple[float, float, float, float]
Size = tuple[int, int]

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
# The EXIF orientations that exchange x and y, and whether each then mirrors x and y.
_QUARTER_TURNS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Sized(Record):
    width: PositiveInt | None = None
    height: PositiveInt | None = None

    @property
    def size(self) -> Size | None:
        return (self.width, self.height) if self.width and self.height else None


class _Original(Sized):
    file_name: str
    width: PositiveInt | None = Field(None, validation_alias="original_width")
    height: PositiveInt | None = Field(None, validation_alias="original_height")


def from_corner_and_size(box: Box) -> Box:
    x, y, width, height = box
    return x, y, x + width, y + height


class Scaler:
    """Reads each photo's header, and each sizes.csv, once."""

    def __init__(self) -> None:
        self._header, self._originals = cache(_read_header), cache(_read_originals)

    def fit(self, boxes: Iterable[Box], photo: Path, stated: Size | None = None) -> list[list[float]]:
        """`stated` is the size of the photo that the boxes were drawn on."""
        stated = stated or self._originals(photo.parent).get(photo.name)
        if stated and (header := self._header(photo)):
            boxes = (_moved(box, stated, *header) for box in boxes)
        return [[round(float(value), 2) for value in box] for box in boxes]


def _moved(box: Box, stated: Size, stored: Size, orientation: int) -> Box:
    x1, y1, x2, y2 = box
    width, height = stored
    if orientation in _QUARTER_TURNS:
        width, height = height, width
        if stated == stored != (width, height):  # Drawn on the photo as it is stored, on its side.
            mirror_x, mirror_y = _QUARTER_TURNS[orientation]
            left, right = (width - y2, width - y1) if mirror_x else (y1, y2)
            top, bottom = (height - x2, height - x1) if mirror_y else (x1, x2)
            return left, top, right, bottom
    across, down = width / stated[0], height / stated[1]
    return x1 * across, y1 * down, x2 * across, y2 * down


def _read_header(photo: Path) -> tuple[Size, int] | None:
    try:
        with Image.open(photo, formats=_FORMATS) as image:
            return image.size, image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Absent photos are counted later, and a damaged one makes a bad row in training.
        return None


def _read_originals(folder: Path) -> dict[str, Size | None]:
    files = [path for path in (folder.parent / "sizes.csv", folder / "sizes.csv") if path.is_file()]
    return {each.file_name: each.size for file in files for _, each in load_csv(file, _Original)}
