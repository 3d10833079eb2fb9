"""SOHO (Huang et al., 2021, arXiv:2104.03135): no detector, but a CNN that trains and a visual dictionary.

photo -> CNN -> 1 x 1 conv, 2 x 2 max pool -> nearest entry (in pre-training) + 2-D sines -> LayerNorm -+
[CLS] text [SEP] -> BERT's embeddings -> LayerNorm -----------------------------------------> blocks <-+
"""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from chiasm.config import Settings, Size
from chiasm.encoders.backbones import RANDOM_CNN
from chiasm.models.base import Architecture, Origin
from chiasm.models.batch import Batch, Encoded, Visuals, collate_visuals
from chiasm.models.bert_based import BertBased
from chiasm.nn.blocks import initialise
from chiasm.nn.dictionary import Dictionary, UpdateRule
from chiasm.nn.hardware import full_precision
from chiasm.nn.packing import Tokens, owners_of, to_device

_BACKBONES = {"tiny": RANDOM_CNN, "small": "timm/resnet18.a1_in1k"}
_ENTRIES = {"tiny": 256, "small": 1024}


class Options(BaseModel, frozen=True, extra="forbid"):
    """The defaults are the paper's model. A converted checkpoint has the release's."""

    pool_first: bool = False  # Then the release's batch norm, folded into the conv, stands for our norm.
    entries: int = 0
    rule: UpdateRule = "paper"
    momentum: float = 0.8
    mix: Literal["entry", "gate", "sum"] = "entry"  # What the layers read: the entry, or it and the cell.


class Soho(BertBased):
    offers = BertBased.offers | {"a dictionary"}
    default_objectives = ("masked-words", "masked-entries", "match")
    own_settings = ("dictionary_size",)
    sees_whole_image = False
    sub_cells = 2

    def __init__(self, architecture: Architecture) -> None:
        self.options = options = Options(**architecture.options)
        super().__init__(architecture)
        width, mixes = architecture.stack.width, options.entries and options.mix != "entry"
        self.neck_norm = nn.Identity() if options.pool_first else nn.LayerNorm(width)
        self.dictionary = (
            Dictionary(options.entries, width, options.rule, options.momentum) if options.entries else None
        )
        self.entry_map = nn.Linear(width, width) if mixes else None
        self.gate = nn.Linear(2 * width, 2) if mixes and options.mix == "gate" else None
        self.hidden_cell = nn.Parameter(torch.randn(width))
        self.cell_norm = nn.LayerNorm(width)
        self._step_cells: list[Tensor] = []
        self.apply(initialise)

    @classmethod
    def sight(cls, size: Size) -> dict[str, Any]:
        backbone = _BACKBONES.get(size, "timm/resnet50.a1_in1k")
        return {"visuals": "grid", "backbone": backbone, "train_backbone": True}

    @classmethod
    def defaults(cls, architecture: Architecture, settings: Settings) -> dict[str, Any]:
        """The paper holds the CNN still for 10 of 40 epochs. A short training needs more cheap steps."""
        frozen = 0.0 if settings.task != "pretrain" else 0.8 if settings.size == "small" else 0.25
        return super().defaults(architecture, settings) | {"frozen_share": frozen}

    @classmethod
    def configure(cls, architecture: Architecture, settings: Settings) -> Architecture:
        options = Options(**architecture.options)
        entries = options.entries or _ENTRIES.get(settings.size or "", 2048)
        if settings.dictionary_size is not None:
            entries = settings.dictionary_size
        changes: dict[str, Any] = {"entries": entries if settings.task == "pretrain" else 0}
        if changes["entries"] != options.entries:  # A new dictionary is the paper's.
            changes |= Options().model_dump(include={"rule", "momentum", "mix"})
        return architecture.model_copy(update={"pooler": False, "options": options.model_dump() | changes})

    @classmethod
    def objectives_for(cls, architecture: Architecture, settings: Settings) -> list[str]:
        has_cells_to_guess = architecture.options["entries"] and settings.visuals != "pooled"
        return list(cls.default_objectives) if has_cells_to_guess else ["masked-words", "match"]

    @torch.no_grad()
    def start_from(self, origin: Origin) -> None:
        if origin.weights and not origin.plain:  # Cells enter the layers as BERT's words would.
            self.cell_norm.load_state_dict(
                {n: origin.weights[f"embedding_norm.{n}"] for n in ("weight", "bias")}
            )
        super().start_from(origin)

    @torch.no_grad()
    def start_seeing(self, origin: Origin) -> None:
        super().start_seeing(origin)
        if not origin.photos:
            return
        typical = collate_visuals([(photo,) for photo in origin.photos], self.architecture.feature_width)
        if isinstance(self.neck_norm, nn.LayerNorm) and not origin.plain:
            # Most of the sines hardly change over a photo, and would drown the cells in a constant.
            self.neck_norm.bias.copy_(-place_waves(self.boxes_of(typical), self.visual_width).mean(0))
        if self.dictionary and self.dictionary.rule == "paper":
            self.dictionary.fill(self._neck(to_device(typical.features, self.device)))

    def before_step(self, cnn_trains: bool) -> None:
        super().before_step(cnn_trains)
        self._step_cells.clear()

    def after_step(self) -> None:
        super().after_step()
        if self.dictionary and sum(map(len, self._step_cells)):
            self.dictionary.update(torch.cat(self._step_cells))
        self._step_cells.clear()

    def forward(self, batch: Batch) -> Encoded:
        values, codes = self._embed(batch.visuals)
        return replace(self.fuse(batch, *self.beside_words(batch, values)), codes=codes)

    def embed_visuals(self, visuals: Visuals) -> Tensor:
        return self._embed(visuals)[0]

    def fuse(self, batch: Batch, words: Tokens, visuals: Tokens) -> Encoded:
        cells = Tokens(self.cell_norm(visuals.values), visuals.lengths)
        return self.one_stream(batch, self.normed(words, self.embedding_norm), cells)

    def cells_of(self, visuals: Visuals) -> Tensor:
        """[cells, W], before the dictionary."""
        return self.pick(self._neck(self.features_of(visuals)), visuals)

    def _neck(self, features: Tensor) -> Tensor:
        parts = features.unflatten(1, (self.appearance.in_features, -1)).mT  # [cells, sub-cells, C]
        if self.options.pool_first:
            return self.appearance(parts.amax(1)).float()
        projected = self.appearance(parts.flatten(0, 1)).unflatten(0, parts.shape[:2])
        return self.neck_norm(projected.amax(1).float())

    def _embed(self, visuals: Visuals) -> tuple[Tensor, Tensor | None]:
        values, codes = self.cells_of(visuals), None
        if self.dictionary is None:
            values = self.hide(values, visuals, self.hidden_cell)
        else:
            if self.training and torch.is_grad_enabled():
                self._step_cells.append(values.detach())
            entries, codes = self.dictionary(values)
            values = self._mix(entries, values)
            if len(visuals.hidden):
                values = self.hidden_cell.where(hidden_twins(visuals, codes)[:, None], values)
        return values + place_waves(self.boxes_of(visuals), self.visual_width), codes

    def _mix(self, entries: Tensor, cells: Tensor) -> Tensor:
        if self.entry_map is None:
            return entries
        with full_precision(cells):
            entries = self.entry_map(entries)
            if self.gate is None:
                return entries + cells
            of_entry, of_cell = self.gate(torch.cat([entries, cells], 1)).softmax(1).split(1, 1)
            return of_entry * entries + of_cell * cells


def hidden_twins(visuals: Visuals, codes: Tensor) -> Tensor:
    """[cells] of bool: those with a hidden cell's entry, in its sample. Left in view, they would tell it."""
    keys = codes * len(visuals.lengths) + to_device(owners_of(visuals.lengths), codes.device)
    return (keys[:, None] == keys[to_device(visuals.hidden, codes.device)]).any(1)


def place_waves(boxes: Tensor, width: int) -> Tensor:
    """[R, 4] -> [R, W]: sines and cosines in turn, of each box's lower edge and then of its right one."""
    channels = torch.arange(width // 2, device=boxes.device)
    angles = 2 * math.pi * boxes[:, [3, 2], None] / 10_000 ** (2 * (channels // 2) / len(channels))
    return angles.sin().where(channels % 2 == 0, angles.cos()).flatten(1)
