"""Each photo's regions are extracted once, and shared by all runs through the disk."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from chiasm.console import log, progress
from chiasm.data.rows import Picture, Row, distinct_pictures, with_photo_faults
from chiasm.encoders.regions import RegionExtractor, Regions
from chiasm.errors import DataError, RunError
from chiasm.files import replacing

_CPU_BATCH, _GPU_BATCH = 8, 64
_WORTH_A_MESSAGE = 20


def cache_folder() -> Path:
    return Path(os.environ.get("CHIASM_CACHE") or user_cache_path("chiasm", appauthor=False))


class RegionStore(ABC):
    """Regions by photo digest."""

    def __init__(self, extractor: RegionExtractor) -> None:
        self.extractor = extractor

    @abstractmethod
    def __contains__(self, digest: str) -> bool: ...

    @abstractmethod
    def __getitem__(self, digest: str) -> Regions: ...

    @abstractmethod
    def __setitem__(self, digest: str, regions: Regions) -> None: ...

    def absent(self, rows: Sequence[Row]) -> list[Picture]:
        return [picture for picture in distinct_pictures(rows) if picture.digest not in self]

    def fill(self, rows: Sequence[Row]) -> list[Row]:
        """Extract what is absent. Returns the rows, with a fault on those that would not decode."""
        absent, faults = self.absent(rows), {}
        if len(absent) >= _WORTH_A_MESSAGE:
            log.info(f"Extracting regions from {len(absent):,} new photos.")
        with progress("Extracting", len(absent)) as bar:
            for picture, result in _extract_all(self.extractor, absent):
                if isinstance(result, DataError):
                    faults[picture.digest] = str(result)
                else:
                    self[picture.digest] = result
                bar.advance()
        return with_photo_faults(rows, faults)


class RegionMemory(RegionStore):
    def __init__(self, extractor: RegionExtractor) -> None:
        super().__init__(extractor)
        self._held: dict[str, Regions] = {}

    def __contains__(self, digest: str) -> bool:
        return digest in self._held

    def __getitem__(self, digest: str) -> Regions:
        return self._held[digest]

    def __setitem__(self, digest: str, regions: Regions) -> None:
        self._held[digest] = regions


class RegionCache(RegionStore):
    """One memory-mapped file for each photo and extractor, written atomically."""

    def __init__(self, extractor: RegionExtractor) -> None:
        super().__init__(extractor)
        self.folder = cache_folder() / "regions" / extractor.identity

    def __contains__(self, digest: str) -> bool:
        try:
            with safe_open(self.path(digest), "numpy"):
                return True
        except (OSError, SafetensorError):  # A power cut can leave a file short.
            return False

    def __getitem__(self, digest: str) -> Regions:
        return Regions(**load_file(self.path(digest)))

    def __setitem__(self, digest: str, regions: Regions) -> None:
        try:
            with replacing(self.path(digest)) as partial:
                partial.write_bytes(save(vars(regions)))
        except OSError as error:
            raise RunError(
                f"Cannot write to the cache {self.folder}: {error.strerror}. "
                "Set CHIASM_CACHE to another folder."
            ) from None

    def path(self, digest: str) -> Path:
        return self.folder.joinpath(digest[:2], f"{digest}.safetensors")


def _extract_all(
    extractor: RegionExtractor, pictures: Sequence[Picture]
) -> Iterator[tuple[Picture, Regions | DataError]]:
    """In any order. Threads decode ahead of the networks, and photos of one shape share a batch."""
    batch_size = _CPU_BATCH if extractor.hardware.device.type == "cpu" else _GPU_BATCH
    waiting: dict[tuple[int, ...], list[tuple[Picture, np.ndarray]]] = defaultdict(list)

    def flush(shape: tuple[int, ...]) -> Iterator[tuple[Picture, Regions]]:
        batch, prepared = zip(*waiting.pop(shape), strict=True)
        return zip(batch, extractor.extract(prepared), strict=True)

    for picture, pixels in _prepare_ahead(extractor, pictures, 8 * batch_size):
        if isinstance(pixels, DataError):
            yield picture, pixels
            continue
        waiting[pixels.shape].append((picture, pixels))
        if len(waiting[pixels.shape]) == batch_size:
            yield from flush(pixels.shape)
    for shape in list(waiting):
        yield from flush(shape)


def _prepare_ahead(
    extractor: RegionExtractor, pictures: Sequence[Picture], chunk: int
) -> Iterator[tuple[Picture, np.ndarray | DataError]]:
    """At most two chunks are in memory: one in use, and the next being decoded."""

    def prepare(picture: Picture) -> tuple[Picture, np.ndarray | DataError]:
        try:
            return picture, extractor.prepare(picture.source)
        except DataError as error:
            return picture, error

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        ready = pool.map(prepare, pictures[:chunk])
        for start in range(0, len(pictures), chunk):
            following = pool.map(prepare, pictures[start + chunk : start + 2 * chunk])
            yield from ready
            ready = following
