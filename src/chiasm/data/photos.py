"""The one image decoder, and the content digest that names a photo in caches and splits."""

import hashlib
import io
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from chiasm.errors import DataError, first_line

Photo = Path | bytes | Image.Image | np.ndarray

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 1 << 30
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
)

# Pillow would also open formats such as EPS, by handing the file to an interpreter.
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"]
if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")

# We hold photos to MAX_PIXELS ourselves, and damaged EXIF is no reason to trouble the user.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", message="Corrupt EXIF data", module="PIL")


def describe(photo: Photo) -> str:
    return str(photo) if isinstance(photo, Path) else "the photo in memory"


def digest(photo: Photo) -> str:
    """Equal for copies of one file, whatever their names."""
    try:
        if isinstance(photo, Path):
            if not photo.is_file():
                raise DataError(f"there is no photo at {photo}")
            if photo.stat().st_size > MAX_FILE_BYTES:
                raise DataError(f"{photo} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
            content = photo.read_bytes()
        elif isinstance(photo, bytes):
            content = photo
        else:
            image = decode(photo)
            content = repr(image.size).encode() + image.tobytes()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {describe(photo)}: {first_line(error)}") from None
    return hashlib.sha256(content).hexdigest()[:32]


def decode(photo: Photo, at_least: int | None = None) -> Image.Image:
    """An upright RGB image. A large JPEG may come out smaller, with both sides `at_least` long."""
    try:
        if isinstance(photo, np.ndarray):
            return _upright_rgb(_from_array(photo))
        if isinstance(photo, Image.Image):
            return _upright_rgb(photo)
        with Image.open(io.BytesIO(photo) if isinstance(photo, bytes) else photo, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            return _upright_rgb(image)
    except Image.DecompressionBombError:
        cause = f"it has more pixels than the limit of {MAX_PIXELS:,}"
    except UnidentifiedImageError:
        cause = "it is not an image in a known format"
        if "HEIF" not in _FORMATS:
            cause += " (HEIC needs the pillow-heif package)"
    except Exception as error:  # Decoders signal damage with many types, from OSError to struct.error.
        cause = first_line(error)
    raise DataError(f"cannot read {describe(photo)}: {cause}")


def size(photo: Photo) -> tuple[int, int]:
    """The width and height of the upright photo. Of a JPEG, only the header is read."""
    if isinstance(photo, Path | bytes):
        file = io.BytesIO(photo) if isinstance(photo, bytes) else photo
        with suppress(Exception), Image.open(file, formats=["JPEG"]) as image:  # `decode` names any fault.
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.height, image.width) if is_turned else image.size
    return decode(photo).size


def pixel_count(content: bytes) -> int:
    """From the header alone. 0 if that is unreadable: `decode` names the fault."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return MAX_PIXELS + 1
    except Exception:
        return 0


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ValueError(f"an array must be height x width or height x width x 3, not {array.shape}")
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255).astype(np.uint8)
    if array.dtype != np.uint8:
        raise ValueError(f"pixels must be uint8, or floats from 0 to 1; these are {array.dtype}")
    return Image.fromarray(array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(Exception):  # Viewers show a photo with damaged EXIF as it is stored, and so do we.
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        image = _from_array(np.asarray(image))
    # 16-bit grey, which `convert` would clip to white. 32-bit files may hold 8 or 16.
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
