"""What is sent out: JSON with no path of the server's in it, and pictures that are written anew."""

import io
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Response
from PIL import Image
from pydantic_core import to_json

from chiasm.config import CLIP_ROLES
from chiasm.data import photos
from chiasm.errors import DataError
from chiasm.searching.index import Index, Result
from chiasm.serving.catalogue import NotServed


def as_json(value: Any) -> Response:
    content = to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist())
    return Response(content, media_type="application/json")


def as_jpeg(picture: Image.Image) -> Response:
    picture.info.clear()
    picture.save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return Response(content.getvalue(), media_type="image/jpeg")


def without_paths(item: Result, index: Index, name: str | None) -> Result:
    """Its `image` becomes an address. Wherever else it names one of its files, only the name is left."""
    others = item["images"] if isinstance(item.get("images"), list) else []
    files = (item["image"], *others, *map(item.get, CLIP_ROLES))
    paths = {each for each in files if isinstance(each, str) and Path(each).is_absolute()}

    def shortened(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shortened, value))
        return Path(value).name if isinstance(value, str) and value in paths else value

    query = urlencode({"id": item["id"]} | ({} if name is None else {"index": name}))
    address = f"/photo?{query}" if item["image"] or "image" in index.of else None
    return {key: shortened(value) for key, value in item.items()} | {"id": item["id"], "image": address}


def thumbnail(index: Index, id: str, size: int) -> Response:
    """It is always decoded, so that whatever now lies at its path, only a picture can leave."""
    try:
        picture = photos.decode(index.photo(id), at_least=size)
    except DataError:
        raise NotServed("The index has no such photo, or its file can no longer be read.") from None
    picture.thumbnail((size, size))
    return as_jpeg(picture)
