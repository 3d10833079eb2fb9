"""The frozen layers of a two-tower model, as an extractor of patch tokens and vectors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.data import photos
from chiasm.data.photos import Photo, decode
from chiasm.encoders import hub, specimens, tower_weights
from chiasm.encoders.extractor import Extractor, Regions, as_float16, copy_files, digest_files
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.encoders.towers import PixelRules, TextTower, Tower, TowersShape, VisionTower
from chiasm.errors import SettingsError
from chiasm.nn.blank import without_weights
from chiasm.nn.blocks import StackShape
from chiasm.nn.frozen import freeze
from chiasm.nn.hardware import Hardware
from chiasm.nn.packing import Tokens
from chiasm.nn.trial import Trial, is_worth_int8

# A JPEG is decoded at a reduced size only while that leaves this many pixels for each one that is kept.
# Leaving only one would cost more accuracy than int8 does.
_OVERSAMPLING, _INT8_OVERSAMPLING = 4, 2
_LONGEST_STRIP = 16

_T = TypeVar("_T", bound=Tower)
_S = TypeVar("_S")


class TowersConfig(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["towers"] = "towers"
    source: str | None  # None when they start at random
    shape: TowersShape
    # The layers at the top of each tower that belong to the model. None is all, with the embeddings.
    unfrozen: int | None
    files_digest: str = ""


class TowerExtractor(Extractor):
    """What it gives depends on where the towers are cut.

    | `unfrozen` | A photo's `features`    | Its `vector` | A text                |
    | 0          | final patch states      | yes          | its vector, [1, E]    |
    | N          | states below the top N  | no           | the same, [length, W] |
    | None       | each patch's pixels     | no           | its framed ids        |
    """

    reads_text = True

    def __init__(self, config: TowersConfig, folder: Path, hardware: Hardware, trusted: bool = False) -> None:
        super().__init__(folder, hardware)
        self._config, self._trusted = config, trusted

    @property
    def config(self) -> TowersConfig:
        return self._config

    def describe(self) -> str:
        return self.config.model_dump_json(exclude={"source"}) + " placed" * self._crops

    @property
    def precision(self) -> str:
        shape = self.config.shape
        return "int8" if self._int8_depth(shape.vision) or self._int8_depth(shape.text) else super().precision

    def _int8_depth(self, stack: StackShape, spared: int = 0) -> int:
        """How many of a tower's layers to try in int8."""
        if self.config.unfrozen is None or not is_worth_int8(stack, self.hardware):
            return 0
        return stack.layers - max(self.config.unfrozen, spared)

    @property
    def _crops(self) -> bool:
        return self.config.shape.pixels.fit == "crop"

    def placed(self, regions: Regions, photo: Photo) -> Regions:
        if not self._crops:
            return regions
        rules, sides = self.config.shape.pixels, np.array(2 * photos.size(photo))
        boxes = 0.5 + (regions.boxes - 0.5) * (rules.size / rules.short_side * sides.min() / sides).clip(
            max=1
        )
        boxes[: int(regions.leads_with_whole)] = regions.boxes[0]
        return replace(regions, boxes=boxes.astype(np.float16))

    def prepare(self, photo: Photo) -> np.ndarray:
        rules = self.config.shape.pixels
        oversampling = _INT8_OVERSAMPLING if self.precision == "int8" else _OVERSAMPLING
        return np.asarray(_resized(decode(photo, at_least=oversampling * rules.size), rules))

    @torch.inference_mode()
    def extract(self, prepared: Sequence[np.ndarray]) -> list[Regions]:
        patch, top = self.config.shape.pixels.patch, self.config.unfrozen
        rows, columns = (side // patch for side in prepared[0].shape[:2])
        vectors = torch.empty(len(prepared), 0)
        if top is None:
            features = cut_patches(torch.from_numpy(np.stack(prepared)), patch)
        else:
            with self.hardware.autocast():
                tokens = self._embed(self.vision, prepared)
                vectors, states = (vectors, self.vision.below(tokens, top)) if top else self.vision(tokens)
            features = states.values.unflatten(0, (len(prepared), -1))
        boxes = cell_boxes(rows, columns, with_whole=features.shape[1] > rows * columns)
        return [
            Regions(each, boxes, boxes[:, :0], vector)
            for each, vector in zip(as_float16(features), vectors.cpu().numpy(), strict=True)
        ]

    def _embed(self, tower: VisionTower, prepared: Sequence[np.ndarray]) -> Tokens:
        """For int8, each photo alone: it would magnify last digits that depend on the size of a batch."""
        patch, parts = self.config.shape.pixels.patch, []
        for some in [[each] for each in prepared] if self.precision == "int8" else [prepared]:
            pixels = torch.from_numpy(np.stack(some))
            grid = pixels.shape[1] // patch, pixels.shape[2] // patch
            parts.append(tower.embedding(cut_patches(pixels, patch).to(self.hardware.device), grid))
        return Tokens(torch.cat([each.values for each in parts]), np.hstack([each.lengths for each in parts]))

    @torch.inference_mode()
    def extract_texts(self, texts: Sequence[np.ndarray]) -> list[np.ndarray]:
        framed, top = [self.config.shape.words.frame(ids) for ids in texts], self.config.unfrozen
        if top is None:
            return framed
        with self.hardware.autocast():
            tokens = self.text.embedding(framed)
            if not top:
                return list(self.text(tokens)[0][:, None].cpu().numpy())
            return np.split(as_float16(self.text.below(tokens, top).values), np.cumsum(tokens.lengths)[:-1])

    def weights(self, wanted: str = "") -> dict[str, Tensor]:
        """See `tower_weights.read_weights`."""
        assert self.config.source is not None
        if not self._trusted:
            self.require_digest(hub.model_files(self.folder), self.config.files_digest)
            self._trusted = True
        return tower_weights.read_weights(self.folder, self.config.source, self.config.shape, wanted)

    def top_weights(self) -> dict[str, Tensor]:
        """At least all that lie above the cut."""
        return self.weights("" if self.config.unfrozen else r"vision_model\.head|visual_projection|logit_")

    def word_table(self) -> Tensor:
        return self.weights(r"text_model\.embeddings")["text.embedding.words.weight"]

    def release(self) -> None:
        for name in ("vision", "text"):
            vars(self).pop(name, None)

    @cached_property
    def vision(self) -> VisionTower:
        tower, rules = self._load(VisionTower, "vision", "vis"), self.config.shape.pixels

        def vectors(images: Sequence[Image.Image]) -> Tensor:
            return tower(self._embed(tower, [self.prepare(image) for image in images]))[0]

        depth, shelf = self._int8_depth(self.config.shape.vision), tower.embedding.positions.num_embeddings
        self._quicken(tower, "image", depth, rules.most_patches or shelf, specimens.photos, vectors)
        return tower.to(self.hardware.device)

    @cached_property
    def text(self) -> TextTower:
        tower, rules = self._load(TextTower, "text", "text"), self.config.shape.words

        def texts() -> list[np.ndarray]:
            return [rules.frame(ids) for ids in Tokenizer.of_towers(self.folder)[0].encode(specimens.TEXTS)]

        depth = self._int8_depth(self.config.shape.text, spared=1)  # The last layer computes one row a text.
        self._quicken(tower, "text", depth, rules.length, texts, lambda some: tower(tower.embedding(some))[0])
        # The word table is most of the weights, and stays in its file: few of its rows are ever read.
        for part in (tower.embedding.positions, tower.stack, tower.head):
            part.to(self.hardware.device)
        return tower

    def _load(self, kind: type[_T], name: str, wanted: str) -> _T:
        with without_weights():
            tower = kind(self.config.shape, None)  # type: ignore[arg-type]
        weights = {key.removeprefix(f"{name}."): value for key, value in self.weights(wanted).items()}
        with hub.loading(str(self.config.source), tower_weights.ROLE):
            tower.load_state_dict(weights, assign=True)
        return tower.eval()

    def _quicken(
        self,
        tower: Tower,
        name: str,
        depth: int,
        shelf: int,
        samples: Callable[[], Sequence[_S]],
        vectors: Callable[[Sequence[_S]], Tensor],
    ) -> None:
        """Its first `depth` layers go to int8 if they pass; what stays plain is frozen."""
        stack, identity = tower.stack, f"{self.describe()} {name}"
        if depth:
            trial = Trial(f"the {name} tower", identity, stack, depth, shelf, samples, vectors)
            stack.shortcut = trial.shortcut(self.hardware)
        plain = stack.blocks[depth if stack.shortcut else 0 :]
        freeze(nn.ModuleList([tower.embedding, *plain, tower.head]), self.hardware)


class Checkpoint:
    """Pretrained towers, fetched, with all but their `unfrozen` top layers to be the extractor."""

    def __init__(self, source: str, unfrozen: int) -> None:
        self.files = hub.fetch(source, tower_weights.ROLE)
        shape, self.tokenizer = tower_weights.read_towers(self.files[0].parent, source)
        if unfrozen > (layers := min(shape.vision.layers, shape.text.layers)):
            raise SettingsError(f"--unfreeze can be at most {layers} for {source}.")
        digest = digest_files(self.files)
        self.config = TowersConfig(source=source, shape=shape, unfrozen=unfrozen, files_digest=digest)

    def extractor(self, hardware: Hardware, copied_to: Path | None = None) -> TowerExtractor:
        if copied_to:
            copy_files(self.files, copied_to)
        return TowerExtractor(self.config, copied_to or self.files[0].parent, hardware, trusted=True)


def _resized(image: Image.Image, rules: PixelRules) -> Image.Image:
    """With the sizes and rounding of transformers' image processors."""
    if rules.fit == "squash":
        return image.resize((rules.size, rules.size), rules.resample)
    if rules.fit == "flexible":
        return image.resize(_flexible_size(image.size, rules), rules.resample)
    # A long thin strip would grow to gigabytes, and only its middle is kept.
    x, y = (max(side - _LONGEST_STRIP * min(image.size), 0) // 2 for side in image.size)
    image = image.crop((x, y, image.width - x, image.height - y))
    width, height = (int(rules.short_side * side / min(image.size)) for side in image.size)
    left, top = (width - rules.size) // 2, (height - rules.size) // 2
    return image.resize((width, height), rules.resample).crop(
        (left, top, left + rules.size, top + rules.size)
    )


def _flexible_size(size: tuple[int, int], rules: PixelRules) -> tuple[int, int]:
    """The largest grid, in the photo's proportions rounded up, that has no more than the most patches."""
    width, height = size
    most = rules.most_patches
    grids = [(columns, -(-columns * height // width)) for columns in range(1, most + 1)]
    grids += [(-(-rows * width // height), rows) for rows in range(1, most + 1)]
    columns, rows = max((grid for grid in grids if math.prod(grid) <= most), key=math.prod)
    return columns * rules.patch, rows * rules.patch


def cut_patches(pixels: Tensor, patch: int) -> Tensor:
    """[B, height, width, 3] -> [B, rows * columns, patch * patch * 3]. What fills no patch is dropped."""
    rows, columns = (side // patch for side in pixels.shape[1:3])
    pixels = pixels[:, : rows * patch, : columns * patch]
    return pixels.reshape(-1, rows, patch, columns, patch, 3).transpose(2, 3).flatten(3).flatten(1, 2)


def cell_boxes(rows: int, columns: int, with_whole: bool) -> np.ndarray:
    y, x = np.divmod(np.arange(rows * columns), columns)
    cells = np.stack([x / columns, y / rows, (x + 1) / columns, (y + 1) / rows], 1)
    return np.concatenate([np.tile([0, 0, 1, 1], (int(with_whole), 1)), cells]).astype(np.float16)
