"""Pictures of predictions, checked by their pixels on a plain photo."""

import io

import numpy as np
import pytest
from PIL import Image

from chiasm.data.drawing import check_picture_name, draw, save_picture
from chiasm.errors import DataError

GREY = (90, 90, 90)
PHOTO = Image.new("RGB", (100, 30), GREY)  # It is drawn eight times as large.
LEFT, MIDDLE, RIGHT = [5, 10, 25, 25], [40, 10, 60, 25], [75, 10, 95, 25]


def marked(image):
    return (np.asarray(image) != GREY).any(2)


def left_edge(image, box):
    """How thick it is, at three quarters of the photo's height."""
    return marked(image)[180, box[0] * 8 - 8 : box[0] * 8 + 8].sum()


def grounding(*boxes, confidences=(0.8,)):
    return {"box": boxes[0], "boxes": boxes, "confidence": confidences[0], "confidences": confidences}


def relation(object_box=RIGHT, name="cat"):
    names = {"subject": name, "predicate": name, "object": "mat"}
    return names | {"subject_box": LEFT, "object_box": object_box, "confidence": 0.5}


def warmth(heat):
    return np.asarray(draw(PHOTO, {}, np.array(heat)).convert("L"), int)


@pytest.mark.parametrize(
    ("size", "drawn"), [((100, 30), (800, 240)), ((900, 9), (900, 9)), ((1, 6400), (1, 1600))]
)
def test_the_size_is_fit_to_look_at(size, drawn):
    assert draw(Image.new("L", size), {"relations": [relation()]}).size == drawn


def test_boxes_are_on_the_upright_photo():
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    PHOTO.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    assert draw(file.getvalue(), grounding(RIGHT)) == draw(PHOTO, grounding(RIGHT))


def test_close_rivals_are_thinner_and_the_rest_left_out():
    image = draw(PHOTO, grounding(LEFT, MIDDLE, RIGHT, confidences=[0.6, 0.15, 0.14]))
    assert left_edge(image, LEFT) > left_edge(image, MIDDLE) > left_edge(image, RIGHT) == 0


@pytest.mark.parametrize("box", [[-50, -50, 500, 500], [60, 20, 10, 5], [9, 9, 9, 9], [0, 0, np.nan, 9]])
def test_odd_boxes_still_show(box):
    assert marked(draw(PHOTO, grounding(box))).any()


def test_five_relations_are_drawn():
    image = draw(PHOTO, {"relations": [relation()] * 5 + [relation(MIDDLE)]})
    assert left_edge(image, LEFT) and left_edge(image, RIGHT) and not left_edge(image, MIDDLE)
    assert marked(image)[140, 15 * 8 : 85 * 8].all()  # the line that joins them
    assert marked(draw(PHOTO, {"relations": [relation(LEFT)]})).any()


def test_a_verdict_is_green_or_red():
    verified = {"triple": ["cat", "on", "mat"], "subject_box": LEFT, "object_box": RIGHT, "confidence": 0.9}
    for holds in True, False:
        red, green, _ = draw(PHOTO, verified | {"holds": holds}).getpixel((30 * 8, 140))
        assert (green > red) == holds


@pytest.mark.parametrize("name", ["一只猫", "🐈‍⬛ café", "a\nb\0\ud800", "", "long " * 500])
def test_any_name_can_be_a_label(name):
    assert left_edge(draw(PHOTO, {"relations": [relation(name=name)]}), RIGHT)


@pytest.mark.parametrize("prediction", [{"answer": "yes"}, {"relations": []}, {"error": "no text"}])
def test_with_nothing_to_draw_the_photo_is_untouched(prediction):
    assert not marked(draw(PHOTO, prediction)).any()


def test_heat_is_smooth_and_peaks_on_its_patch():
    grid = [[x / 4, y / 4, (x + 1) / 4, (y + 1) / 4, (x, y) == (2, 1)] for x in range(4) for y in range(4)]
    light = warmth(grid)
    y, x = np.unravel_index(light.argmax(), light.shape)
    assert 400 < x < 600 and 60 < y < 120
    assert np.abs(np.diff(light)).max() <= 4
    assert np.ptp(warmth([[*patch[:4], 1] for patch in grid])) <= 2


def test_heat_is_weight_per_area():
    light = warmth([[0, 0, 0.6, 1, 0.7], [0.7, 0.4, 0.9, 0.6, 0.3]])
    assert light[120, 640] > light[120, 240] > light[10, 790]


def test_the_photo_shows_through_the_heat():
    heat = np.array([[0, 0, 1, 1, 1]])
    assert draw(PHOTO, {}, heat) != draw(Image.new("RGB", PHOTO.size), {}, heat)


def test_heat_without_weight_or_area():
    for heat in np.zeros((0, 5)), [[0, 0, 1, 1, 0]], [[0, 0, 1, 1, np.nan]]:
        assert np.ptp(warmth(heat)) == 0
    assert warmth([[0.5, 0.5, 0.5, 0.5, 1]])[120, 400] > GREY[0]
    with pytest.raises(DataError, match="shape"):
        warmth(np.ones((7, 7)))


@pytest.mark.parametrize(("name", "format"), [("a.png", "PNG"), ("a.JPG", "JPEG"), ("a.webp", "WEBP")])
def test_saving(tmp_path, name, format):
    save_picture(path := tmp_path / "new" / name, PHOTO)
    with Image.open(path) as saved:
        assert (saved.format, saved.size) == (format, PHOTO.size)
    assert [*path.parent.iterdir()] == [path]


def test_other_names_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"\.png, \.jpg"):
        check_picture_name(tmp_path / "a.pdf")
    with pytest.raises(DataError):
        save_picture(tmp_path / "a", PHOTO)
