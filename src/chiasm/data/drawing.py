"""A prediction as a picture: its boxes and relations, and where the model looked."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from chiasm.data.canvas import Canvas
from chiasm.data.heat import paint_heat
from chiasm.data.photos import Photo, decode
from chiasm.errors import DataError
from chiasm.files import replacing

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SMALLEST, _LARGEST = 800, 1600  # of the longer side
_RIVAL_SHARE = 0.25
_RELATIONS = 5

# All light, to carry dark text.
_GREEN, _RED, _BLUE, _WHITE = (64, 232, 140), (255, 122, 112), (92, 200, 255), (245, 245, 245)
_COLOURS = (_GREEN, (255, 206, 56), _BLUE, (255, 140, 204), (255, 158, 72), (188, 164, 255))


def draw(photo: Photo, prediction: Mapping[str, Any], heat: np.ndarray | None = None) -> Image.Image:
    """`heat` is [N, 5]: each token's x1, y1, x2, y2 in fractions of the photo, and its weight."""
    upright = decode(photo)
    image = _resized(upright)
    image.info.clear()  # A grey or CMYK photo's colour profile would be saved with these RGB pixels.
    canvas = Canvas(image if heat is None else paint_heat(image, heat), upright.size)
    if "relations" in prediction:
        ranked = prediction["relations"][:_RELATIONS]
        # In full, since arrows may share an end and their labels crowd together.
        labels = ["{subject} {predicate} {object} {confidence:.0%}".format_map(each) for each in ranked]
        _relations(canvas, ranked, labels)
    elif "holds" in prediction:
        _verdict(canvas, prediction)
    elif prediction.get("box") is not None:
        _grounding(canvas, prediction)
    return canvas.finish()


def check_picture_name(path: Path) -> None:
    """Refuse a bad name before any work is done."""
    if path.suffix.lower() not in _FORMATS:
        raise DataError(f"Cannot write {path}: a picture's name must end in one of {', '.join(_FORMATS)}.")


def save_picture(path: Path, image: Image.Image) -> None:
    check_picture_name(path)
    with replacing(path) as partial:
        # JPEG's usual subsampling smears thin coloured lines.
        image.save(partial, _FORMATS[path.suffix.lower()], quality=92, subsampling=0)


def _resized(image: Image.Image) -> Image.Image:
    scale = min(max(longer := max(image.size), _SMALLEST), _LARGEST) / longer
    width, height = (max(round(side * scale), 1) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def _grounding(canvas: Canvas, prediction: Mapping[str, Any]) -> None:
    best = prediction["confidence"]
    ranked = [*zip(prediction.get("boxes", ()), prediction.get("confidences", ()), strict=True)]
    for box, confidence in reversed(ranked[1:]):
        if confidence >= _RIVAL_SHARE * best:
            canvas.box(box, _WHITE, f"{confidence:.0%}", thin=True)
    canvas.box(prediction["box"], _GREEN, f"{best:.0%}")


def _verdict(canvas: Canvas, prediction: Mapping[str, Any]) -> None:
    subject, predicate, object = prediction["triple"]
    answer, colour = ("yes", _GREEN) if prediction["holds"] else ("no", _RED)
    triple = {**prediction, "subject": subject, "object": object}
    _relations(canvas, [triple], [f"{predicate}? {answer} {prediction['confidence']:.0%}"], [colour, _BLUE])


def _relations(
    canvas: Canvas,
    ranked: Sequence[Mapping[str, Any]],
    labels: Sequence[str],
    palette: Sequence[tuple[int, int, int]] = _COLOURS,
) -> None:
    """Each thing is drawn once, in its own colour, and an arrow has its subject's."""
    pairs = [[(each[end], tuple(each[f"{end}_box"])) for end in ("subject", "object")] for each in ranked]
    colours = dict(zip(dict.fromkeys(thing for pair in pairs for thing in pair), cycle(palette)))
    # The best come last, and so lie on top.
    for (name, box), colour in reversed(colours.items()):
        canvas.box(box, colour, name)
    for (subject, object), label in reversed([*zip(pairs, labels, strict=True)]):
        canvas.arrow(subject[1], object[1], colours[subject], label)
