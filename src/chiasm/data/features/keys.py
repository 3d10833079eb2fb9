"""One name for a photo, however a table or a feature file spells it."""

import re

_EXTENSIONS = re.compile(r"(\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|npy))+$", re.IGNORECASE)
_COCO = re.compile(r"(?:COCO_[^_]+_)?([0-9]{12})")


def photo_key(name: str) -> str:
    """The name without folders or extension. COCO's names, padded to 12 digits, give the bare id."""
    stem = _EXTENSIONS.sub("", name.replace("\\", "/").rpartition("/")[2])
    return str(int(coco[1])) if (coco := _COCO.fullmatch(stem)) else stem
