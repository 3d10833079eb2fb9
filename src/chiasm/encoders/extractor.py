"""The frozen part of a model, which runs once for each photo or text."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from blake3 import blake3
from pydantic import BaseModel
from torch import Tensor

from chiasm.config import ModelSettings, TableSettings
from chiasm.data.examples import Box
from chiasm.data.media import Media
from chiasm.data.photos import Photo
from chiasm.encoders import sound
from chiasm.errors import DataError, RunError, SettingsError
from chiasm.files import cache_folder, replacing, stamp
from chiasm.nn.hardware import Hardware

# Raise it whenever a change to decoding or extraction alters the output: it is in the cache's key.
_RECIPE_VERSION = 2
_PRECISIONS = ("fp32", "bf16", "int8")

_LARGE_FILE_BYTES = 64 << 20

WHOLE_IMAGE = [0.0, 0.0, 1.0, 1.0]


@dataclass(frozen=True, eq=False)
class Regions:
    """One photo as detected regions, grid cells or patches."""

    features: np.ndarray  # [R, F], in float16 when extracted here
    boxes: np.ndarray  # [R, 4]: x1, y1, x2, y2 in fractions of the upright photo
    classes: np.ndarray  # [R, C]: the detector's distribution, if there is one
    vector: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # from a frozen tower
    pixels: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # for a CNN that trains
    tag_bytes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))  # The cache holds no text.

    @property
    def tags(self) -> str:
        return self.tag_bytes.tobytes().decode()

    @property
    def leads_with_whole(self) -> bool:
        """Whether the first token stands for the whole image."""
        return self.boxes[0].tolist() == WHOLE_IMAGE

    def averaged(self, hidden: np.ndarray | None = None) -> "Regions":
        """With the mean of the regions that are not `hidden` in place of the whole image."""
        if not self.leads_with_whole or len(self.boxes) == 1:
            return self
        features = self.features.copy()
        in_view = features[1:] if hidden is None else features[1:][~hidden[1:]]
        features[0] = torch.from_numpy(in_view).sum(0, dtype=torch.float32).numpy() / max(len(in_view), 1)
        return replace(self, features=features)


def tag_bytes(tags: Iterable[str]) -> np.ndarray:
    return np.frombuffer(bytearray(" ".join(tags).encode(errors="replace")), np.uint8)


class ClipRules(BaseModel, frozen=True, extra="forbid"):
    """How a model reads video and sound."""

    frames: int = 12
    audio_seconds: float = 12.0
    stored: dict[str, int] = {}  # the roles that it reads from `.npy` files, and their widths

    @classmethod
    def of(cls, settings: ModelSettings, stored: dict[str, int] | None = None) -> "ClipRules":
        return cls(
            **settings.model_dump(include={"frames", "audio_seconds"}, exclude_none=True), stored=stored or {}
        )

    def most_tokens(self, role: str) -> int:
        return self.frames if role == "video" else sound.token_count(self.audio_seconds)


class Extractor(ABC):
    """Its weights lie in `folder`, and load when the first input needs them."""

    reads_text: ClassVar[bool] = False

    def __init__(self, folder: Path, hardware: Hardware) -> None:
        self.folder, self.hardware = folder, hardware

    @property
    @abstractmethod
    def config(self) -> Any: ...

    @abstractmethod
    def describe(self) -> str:
        """All that shapes the output, but for the precision. Weights count by content, not by name."""

    @property
    def precision(self) -> str:
        """The lowest that any of its output may have."""
        return self.hardware.precision

    @property
    def identity(self) -> str:
        return self._identity_in(self.precision)

    @property
    def finer_identities(self) -> list[str]:
        """Its own in each higher precision, whose output serves as well."""
        return [self._identity_in(each) for each in _PRECISIONS[: _PRECISIONS.index(self.precision)]]

    def _identity_in(self, precision: str) -> str:
        return hashlib.sha256(f"{_RECIPE_VERSION} {self.describe()} {precision}".encode()).hexdigest()[:24]

    @abstractmethod
    def prepare(self, photo: Photo) -> np.ndarray:
        """[height, width, 3] bytes. Photos of one shape are batched, with no padding."""

    @abstractmethod
    def extract(self, prepared: Sequence[np.ndarray]) -> list[Regions]:
        """The photos must have one shape."""

    @property
    def takes_boxes(self) -> bool:
        """Whether it can describe a row's own boxes, in place of those that it would detect."""
        return False

    @property
    def knows_places(self) -> bool:
        """Whether its tokens' boxes tell where they lie."""
        return True

    def placed(self, regions: Regions, photo: Photo) -> Regions:
        """With boxes in fractions of the whole photo, if `prepare` cut some of it off."""
        return regions

    def extract_at(self, prepared: Sequence[np.ndarray], given: Sequence[Sequence[Box]]) -> list[Regions]:
        """`extract`, but at a photo's `given` boxes, in fractions, where it has any."""
        return self.extract(prepared)

    def extract_texts(self, texts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Word-piece ids to what the model reads in their place, if `reads_text`."""
        raise NotImplementedError

    @property
    def clip_rules(self) -> ClipRules | None:
        """None unless its model reads all five modalities."""
        return getattr(self.config, "clips", None)

    def prepare_video(self, video: Media) -> np.ndarray:
        """[frames, height, width, 3] bytes."""
        raise DataError("stored --features bring no network for a video's frames; give its features as .npy")

    def extract_frames(self, prepared: np.ndarray) -> np.ndarray:
        """[frames, F], each of a whole frame."""
        raise NotImplementedError

    @property
    def class_names(self) -> list[str]:
        return []

    @property
    def gives_tags(self) -> bool:
        """Whether its model reads the photos' tags."""
        return False

    def read_from(self, settings: TableSettings) -> None:
        """Refuse features that are not the kind that its model was trained on."""
        if settings.features:
            raise SettingsError(
                "This model reads raw photos, not stored --features. One that reads regions learns to use "
                "them with `chiasm finetune DATA --model RUN --features FILES --adapt --out NEW`."
            )

    def without_backbone(self) -> "Extractor":
        """For a model that will run its own CNN on the pixels, and so needs no features."""
        return self

    @abstractmethod
    def release(self) -> None:
        """Free the networks' memory until another input needs them."""

    def require_digest(self, files: Iterable[Path], digest: str) -> None:
        """Other weights under this identity would spoil the cache that all runs share."""
        if digest_files(files) != digest:
            raise RunError(f"The files in {self.folder} are not the ones that the run was trained with.")


def as_float16(values: Tensor) -> np.ndarray:
    largest = torch.finfo(torch.float16).max
    return values.clamp(-largest, largest).half().cpu().numpy()


def copy_files(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True)
    for path in files:
        shutil.copyfile(path, folder / path.name)


def digest_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(path.name.encode() + _digest_file(path))
    return digest.hexdigest()[:32]


def _digest_file(path: Path) -> bytes:
    """Towers weigh gigabytes and are checked at each load, so the cache notes an untouched file's digest."""
    name = hashlib.sha256(ascii((path.resolve(), stamp(path))).encode()).hexdigest()[:32]
    note, is_large = cache_folder() / "digests" / name, path.stat().st_size > _LARGE_FILE_BYTES
    with suppress(OSError):
        if is_large and len(noted := note.read_bytes()) == blake3.digest_size:
            return noted
    digest = blake3(max_threads=blake3.AUTO).update_mmap(path).digest()
    if is_large:
        with suppress(OSError), replacing(note) as partial:
            partial.write_bytes(digest)
    return digest
