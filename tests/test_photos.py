import io

import numpy as np
import pytest
from PIL import Image

from chiasm.data import photos
from chiasm.errors import DataError

# Four flat quarters, each of another shade: any turn or flip shows.
GREY = np.kron([[30, 100], [170, 255]], np.ones((16, 24))).astype(np.uint8)
UPRIGHT = Image.fromarray(GREY).convert("RGB")


def saved(image, format, **options):
    image.save(content := io.BytesIO(), format, **options)
    return content.getvalue()


def assert_upright(photo):
    image = photos.decode(photo)
    assert (image.mode, image.size) == ("RGB", UPRIGHT.size)
    assert np.abs(np.asarray(image) - GREY[..., None].astype(int)).mean() < 3


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("L", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "TIFF"),
        ("RGB", "HEIF"),
    ],
)
def test_formats_agree(mode, format):
    assert_upright(saved(UPRIGHT.convert(mode), format))


def test_sixteen_bits_palettes_and_transparency():
    assert_upright(saved(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG"))
    assert_upright(saved(Image.fromarray(GREY.astype(np.int32)), "TIFF"))
    assert_upright(saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"))
    assert_upright(saved(UPRIGHT.quantize(4), "PNG"))
    clear = UPRIGHT.convert("RGBA")
    clear.paste((0, 0, 0, 0), (24, 16, 48, 32))  # The white quarter, as see-through black.
    assert_upright(saved(clear, "PNG"))


@pytest.mark.parametrize(
    ("orientation", "stored"),
    {
        2: "FLIP_LEFT_RIGHT",
        3: "ROTATE_180",
        4: "FLIP_TOP_BOTTOM",
        5: "TRANSPOSE",
        6: "ROTATE_90",
        7: "TRANSVERSE",
        8: "ROTATE_270",
    }.items(),
)
def test_exif_orientation(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(UPRIGHT.transpose(Image.Transpose[stored]), "JPEG", exif=exif)
    assert_upright(content)
    assert_upright(Image.open(io.BytesIO(content)))


def test_paths_bytes_images_and_arrays_predict_alike(classifier, questions):
    path, text = questions[0]["image"], questions[0]["text"]
    image = Image.open(path)
    forms = [saved(image, "PNG"), image, np.asarray(image), np.asarray(image) / 255]
    expected = classifier.predict(image=path, text=text)
    assert [classifier.predict(image=form, text=text) for form in forms] == [expected] * 4


@pytest.mark.parametrize(
    ("photo", "cause"),
    [
        (b"", "not an image"),
        (saved(UPRIGHT, "EPS"), "not an image"),
        (saved(UPRIGHT.resize((600, 400)), "JPEG")[:-800], "truncated"),
        (np.zeros((3, 20, 20), np.uint8), "height x width"),
        (np.full((20, 20), 200.0), "uint8"),
    ],
    ids=["empty", "postscript", "truncated", "channels first", "floats to 255"],
)
def test_an_unreadable_photo_names_its_cause(photo, cause):
    with pytest.raises(DataError, match=cause):
        photos.decode(photo)


def test_too_many_pixels_are_refused():
    with pytest.raises(DataError, match="limit of 150,000,000"):
        photos.decode(saved(Image.new("1", (13_000, 12_000)), "PNG"))
