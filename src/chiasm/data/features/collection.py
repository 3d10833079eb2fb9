"""Several feature files as one mapping from photos to their regions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chiasm.data.features.keys import photo_key
from chiasm.data.features.layouts import KNOWN_LAYOUTS, open_store
from chiasm.data.features.records import Store, StoredPhoto, UnknownLayout, stamp
from chiasm.errors import DataError, first_line, listing

_RECORDS_TRIED = 8
_REMEMBERED = 4


class _Place(NamedTuple):
    path: Path
    store: Store
    key: str  # As the store spells it.

    def read(self) -> StoredPhoto:
        with _explained(f"the features of {self.key!r} in {self.path}"):
            return self.store.read(self.key)


class FeatureFiles:
    """Looks photos up by their `photo_key`, from any thread."""

    width: int
    has_boxes: bool
    extractors: frozenset[str]  # Those from which files in all of these layouts are published.

    def __init__(self, paths: Sequence[Path]) -> None:
        if not paths:
            raise DataError("No feature files were given.")
        self._paths = list(paths)
        self._places: dict[str, _Place] = {}
        self._rivals: dict[str, _Place] = {}
        self._stamps: dict[Path, tuple[int, int] | None] = {}
        photos, extractors = zip(*map(self._add, paths), strict=True)
        widths = [photo.features.shape[1] for photo in photos]
        if len(set(widths)) > 1:
            found = listing(f"{path} has {width}" for path, width in zip(paths, widths, strict=True))
            raise DataError(f"The feature files differ in width: {found}.")
        self.width = widths[0]
        self.has_boxes = photos[0].boxes is not None
        self.extractors = frozenset.intersection(*extractors)
        if not self.extractors:
            pairs = zip(paths, extractors, strict=True)
            found = listing(f"{path} is from {' or '.join(sorted(names))}" for path, names in pairs)
            raise DataError(f"The feature files come from different extractors: {found}.")

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def require(self, key: str) -> None:
        if key not in self:
            raise DataError(f"there are no features for {key!r} in {listing(map(str, self._paths))}")

    def __getitem__(self, key: str) -> StoredPhoto:
        self.require(key)
        place = self._places[key]
        photo = place.read()
        # Two datasets may each have a photo 42, while two splits of one may both hold the same.
        if (rival := self._rivals.get(key)) and not np.array_equal(rival.read().features, photo.features):
            raise DataError(
                f"{key!r} is ambiguous: it could be {place.key!r} in {place.path} "
                f"or {rival.key!r} in {rival.path}"
            )
        if (width := photo.features.shape[1]) != self.width:
            raise DataError(
                f"the features of {place.key!r} in {place.path} are {width} wide, "
                f"but the first photo's are {self.width}"
            )
        return photo

    def _add(self, path: Path) -> tuple[StoredPhoto, frozenset[str]]:
        """Take in the keys at `path`, and return its first photo and its extractors."""
        with _explained(f"features from {path}"):
            store = open_store(path.absolute())
        self._stamps |= {source: stamp(source) for source in store.sources}
        for key in store.keys:
            place, name = _Place(path, store, key), photo_key(key)
            if self._places.setdefault(name, place) is not place:
                self._rivals.setdefault(name, place)
        errors = []
        for key in islice(store.keys, _RECORDS_TRIED):  # One bad record should not close off the rest.
            try:
                return _Place(path, store, key).read(), store.extractors(key)
            except DataError as error:
                errors.append(error)
        raise errors[0] if errors else DataError(f"cannot read features from {path}: it holds no photos")

    def _is_current(self) -> bool:
        return all(stamp(source) == seen for source, seen in self._stamps.items())


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except UnknownLayout as error:
        raise DataError(f"cannot read {what}: {error}. The known layouts are {KNOWN_LAYOUTS}.") from None
    except KeyError as error:
        raise DataError(f"cannot read {what}: it has no field {error}") from None
    except Exception as error:  # Pickle, JSON, YAML, LMDB and NumPy each signal damage in their own ways.
        raise DataError(f"cannot read {what}: {first_line(error)}") from None


_opened: dict[tuple[Path, ...], FeatureFiles] = {}
_opening = threading.Lock()


def open_features(paths: Sequence[str]) -> FeatureFiles:
    """Indexing is slow, so the last few are remembered for as long as their files stay the same."""
    with _explained(f"features from {listing(map(str, paths))}"):
        expanded = [Path(path).expanduser() for path in paths]
        name = tuple(path.resolve() for path in expanded)
    with _opening:
        files = _opened.pop(name, None)
        if files is None or not files._is_current():
            files = FeatureFiles(expanded)
        _opened[name] = files
        if len(_opened) > _REMEMBERED:
            del _opened[next(iter(_opened))]
        return files
