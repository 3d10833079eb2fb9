"""Region features that another detector has stored, in place of raw photos."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NoReturn

import numpy as np
from pydantic import BaseModel

from chiasm.config import TableSettings
from chiasm.console import progress
from chiasm.data.examples import Picture
from chiasm.data.features import FeatureFiles, open_features, photo_key
from chiasm.data.photos import Photo
from chiasm.encoders.cache import Arrays
from chiasm.encoders.extractor import WHOLE_IMAGE, ClipRules, Extractor, Regions, tag_bytes
from chiasm.errors import DataError, SettingsError
from chiasm.nn.hardware import Hardware

_ADAPT = "To train it for {}, run `chiasm finetune DATA --task TASK --model RUN{} --adapt --out NEW`."


class StoredConfig(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["stored"] = "stored"
    made_by: str  # the extractor whose features the model knows
    width: int
    needs_boxes: bool = True
    max_regions: int | None = None
    whole_image: bool = True  # The mean of the regions comes first.
    gives_tags: bool = False
    published: bool = True  # False for a checkpoint's own CNN, whose features no file holds.
    clips: ClipRules | None = None


def unconverted(cnn: str, width: int, whole_image: bool) -> StoredConfig:
    return StoredConfig(made_by=cnn, width=width, whole_image=whole_image, published=False)


def maker_of(files: FeatureFiles, settings: TableSettings) -> str:
    return settings.features_from or " or ".join(sorted(files.extractors))


class StoredExtractor(Extractor):
    def __init__(self, config: StoredConfig, folder: Path, hardware: Hardware) -> None:
        super().__init__(folder, hardware)
        self._config = config
        self._files: FeatureFiles | None = None

    @property
    def config(self) -> StoredConfig:
        return self._config

    @property
    def gives_tags(self) -> bool:
        return self.config.gives_tags

    @property
    def knows_places(self) -> bool:
        return self.config.needs_boxes

    def describe(self) -> str:
        return self.config.model_dump_json(exclude={"clips"})

    def read_from(self, settings: TableSettings) -> None:
        """Another detector's features often have the same width, and would give confident nonsense."""
        config = self.config
        if not config.published:
            raise SettingsError(
                f"This model saw photos through {config.made_by}, which was not converted. "
                + _ADAPT.format("raw photos or stored --features", "")
            )
        if not settings.features:
            if config.clips:  # Its rows need no photo, and `regions` refuses any that has one.
                return
            self._refuse_photos()
        files = open_features(settings.features)
        maker, advice = maker_of(files, settings), _ADAPT.format("these", " --features FILES")
        if (maker, files.width) != (config.made_by, config.width):
            if files.width == config.width and not settings.features_from:
                advice = f"If they are from {config.made_by}, say so with --features-from. {advice}"
            raise SettingsError(
                f"This model reads features from {config.made_by}, {config.width} wide. "
                f"These are from {maker}, {files.width} wide. {advice}"
            )
        if config.needs_boxes and not files.has_boxes:
            raise DataError("This model reads the regions' boxes, and these --features have none.")
        self._files = files

    def regions(self, photo: Photo) -> Regions:
        if self._files is None or not isinstance(photo, Path):
            self._refuse_photos()
        stored, kept = self._files[photo_key(photo.name)], slice(self.config.max_regions)
        features, classes = stored.features[kept], stored.classes[kept]
        boxes = np.zeros((len(features), 4), np.float32)
        # Weights that never saw a box would make noise of one.
        if stored.boxes is not None and self.config.needs_boxes:
            boxes = stored.boxes[kept]
        if self.config.whole_image:
            features = np.vstack([stored.features.mean(0), features])
            boxes, classes = (
                np.vstack([np.array(WHOLE_IMAGE, np.float32), boxes]),
                np.pad(classes, [(1, 0), (0, 0)]),
            )
        return Regions(features, boxes, classes, tag_bytes=tag_bytes(stored.tags))

    def prepare(self, photo: Photo) -> np.ndarray:
        self._refuse_photos()

    def extract(self, prepared: Sequence[np.ndarray]) -> list[Regions]:
        self._refuse_photos()

    def release(self) -> None:
        pass

    def _refuse_photos(self) -> NoReturn:
        raise SettingsError(
            f"This model reads stored features from {self.config.made_by}, not raw photos. "
            f"Name their files with --features. {_ADAPT.format('raw photos', '')}"
        )


class FeatureShelf:
    """It reads the user's files each time. A copy in the cache could take hundreds of gigabytes."""

    def __init__(self, extractor: StoredExtractor) -> None:
        self.extractor, self._sources = extractor, dict[str, Photo]()

    def admit(self, pictures: Sequence[Picture]) -> dict[str, str]:
        """Returns, by digest, why any cannot be read."""
        faults = {}
        with progress("Reading features", len(pictures)) as bar:
            for picture in pictures:
                try:
                    self.extractor.regions(picture.source)
                    self._sources[picture.digest] = picture.source
                except DataError as error:
                    faults[picture.digest] = str(error)
                bar.advance()
        return faults

    def __getitem__(self, digest: str) -> Arrays:
        return vars(self.extractor.regions(self._sources[digest]))
