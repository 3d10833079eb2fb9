"""Each photo and text is extracted once, and kept."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from chiasm.console import log, progress
from chiasm.data.examples import Picture, Row
from chiasm.data.rows import distinct_pictures, with_photo_faults
from chiasm.encoders.ahead import prepare_ahead
from chiasm.encoders.cache import DiskShelf, MemoryShelf
from chiasm.encoders.clips import ClipStore
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.stored import FeatureShelf, StoredExtractor
from chiasm.errors import DataError
from chiasm.files import cache_folder

_CPU_BATCH, _GPU_BATCH = 8, 64
_TEXTS_FOR_A_PHOTO = 4  # Batches of about as many tokens.
_WORTH_A_MESSAGE = 20


class Store:
    """`shared` keeps them in the cache on the disk; otherwise they last as long as this object.

    With `vectors_only`, no more than its vector is kept of a photo that is not stored whole already.
    """

    def __init__(self, extractor: Extractor, shared: bool = True, vectors_only: bool = False) -> None:
        self.extractor, self.vectors_only = extractor, vectors_only
        self.photos, self.vectors, self.texts = (
            _disk_shelf(kind, extractor) if shared else MemoryShelf()
            for kind in ("photos", "vectors", "texts")
        )
        self.given = FeatureShelf(extractor) if isinstance(extractor, StoredExtractor) else None
        self.clips = ClipStore(extractor, shared)

    def photo(self, digest: str) -> Regions:
        return Regions(**(self.photos if self.given is None else self.given)[digest])

    def photo_features(self, digest: str) -> np.ndarray:
        return self.photos.part(digest, "features")

    def photo_vector(self, digest: str) -> np.ndarray:
        return (self.vectors if self._is_brief(digest) else self.photos).part(digest, "vector")

    def text(self, ids: np.ndarray) -> np.ndarray:
        return self.texts.part(_key(ids), "values")

    def absent(self, rows: Sequence[Row]) -> list[Picture]:
        return [] if self.given is not None else self._unextracted(self._boxed(rows))

    def absent_texts(self, texts: Iterable[np.ndarray]) -> list[np.ndarray]:
        distinct = {_key(ids): ids for ids in texts} if self.extractor.reads_text else {}
        return [ids for key, ids in distinct.items() if key not in self.texts]

    def fill(self, rows: Sequence[Row]) -> list[Row]:
        """Extract the absent photos and clips. Returns the rows, with a fault where one would not decode."""
        return self.clips.fill(self.fill_photos(rows))

    def fill_photos(self, rows: Sequence[Row]) -> list[Row]:
        if not self.extractor.knows_places and (row := next(filter(_has_boxes, rows), None)):
            raise DataError(
                f"{row.place} has boxes, but this model's stored features have none to match them with."
            )
        if self.given is not None:
            return with_photo_faults(rows, self.given.admit(distinct_pictures(rows)))
        rows = self._boxed(rows)
        absent, faults = self._unextracted(rows), {}
        if len(absent) >= _WORTH_A_MESSAGE:
            log.info(f"Extracting {len(absent):,} new photos.")
        with progress("Extracting", len(absent)) as bar:
            for picture, result in _extract_all(self.extractor, absent):
                if isinstance(result, DataError):
                    faults[picture.digest] = str(result)
                elif self.vectors_only:
                    self.vectors[picture.digest] = {"vector": result.vector}
                else:
                    self.photos[picture.digest] = vars(self.extractor.placed(result, picture.source))
                bar.advance()
        return with_photo_faults(rows, faults)

    def fill_texts(self, texts: Iterable[np.ndarray]) -> None:
        absent, size = self.absent_texts(texts), _TEXTS_FOR_A_PHOTO * _batch_size(self.extractor)
        if len(absent) >= _TEXTS_FOR_A_PHOTO * _WORTH_A_MESSAGE:
            log.info(f"Extracting {len(absent):,} new texts.")
        with progress("Extracting", len(absent)) as bar:
            for start in range(0, len(absent), size):
                some = absent[start : start + size]
                for ids, values in zip(some, self.extractor.extract_texts(some), strict=True):
                    self.texts[_key(ids)] = {"values": values}
                bar.advance(len(some))

    def _boxed(self, rows: Sequence[Row]) -> Sequence[Row]:
        return [_at_its_boxes(row) for row in rows] if self.extractor.takes_boxes else rows

    def _unextracted(self, boxed: Sequence[Row]) -> list[Picture]:
        pictures = distinct_pictures(boxed)
        return [p for p in pictures if not (self._is_brief(p.digest) or p.digest in self.photos)]

    def _is_brief(self, digest: str) -> bool:
        return self.vectors_only and digest in self.vectors


def _disk_shelf(kind: str, extractor: Extractor) -> DiskShelf:
    folder = cache_folder() / kind
    return DiskShelf(folder / extractor.identity, (folder / each for each in extractor.finer_identities))


def _has_boxes(row: Row) -> bool:
    return bool(row.example.question.boxes or row.truth.boxes or row.truth.relations)


def _at_its_boxes(row: Row) -> Row:
    example = row.example
    if not (example.pictures and example.question.boxes):
        return row
    first = example.pictures[0].at(example.question.boxes)
    return replace(row, example=replace(example, pictures=(first, *example.pictures[1:])))


def _key(ids: np.ndarray) -> str:
    return hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()[:32]


def _batch_size(extractor: Extractor) -> int:
    return _CPU_BATCH if extractor.hardware.device.type == "cpu" else _GPU_BATCH


def _extract_all(
    extractor: Extractor, pictures: Sequence[Picture]
) -> Iterator[tuple[Picture, Regions | DataError]]:
    """In any order. Threads decode ahead of the networks, and photos of one shape share a batch."""
    batch_size = _batch_size(extractor)
    waiting: dict[tuple[int, ...], list[tuple[Picture, np.ndarray]]] = defaultdict(list)

    def flush(shape: tuple[int, ...]) -> Iterator[tuple[Picture, Regions]]:
        batch, prepared = zip(*waiting.pop(shape), strict=True)
        return zip(batch, extractor.extract_at(prepared, [each.boxes for each in batch]), strict=True)

    for picture, pixels in prepare_ahead(
        lambda each: extractor.prepare(each.source), pictures, 8 * batch_size
    ):
        if isinstance(pixels, DataError):
            yield picture, pixels
            continue
        waiting[pixels.shape].append((picture, pixels))
        if len(waiting[pixels.shape]) == batch_size:
            yield from flush(pixels.shape)
    for shape in list(waiting):
        yield from flush(shape)
