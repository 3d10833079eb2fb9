"""What a family makes of a checkpoint. It starts with the parts of BERT, which they all share."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from chiasm.converting.checkpoint import Checkpoint, Weights, within
from chiasm.converting.facts import Facts
from chiasm.converting.layers import read_stack
from chiasm.encoders.regions import RegionsConfig
from chiasm.encoders.stored import StoredConfig
from chiasm.models.heads import HeadShape
from chiasm.nn.blocks import Activation
from chiasm.objectives.word_head import WORD_HEAD


@dataclass(frozen=True)
class StoredHead:
    weights: Weights
    shape: HeadShape | None = None  # None for one that its objective builds


@dataclass(frozen=True)
class Use:
    """What choosing a `--task` means."""

    head: str
    options: dict[str, Any] = field(default_factory=dict)  # of the model
    settings: dict[str, Any] = field(default_factory=dict)  # of the run


class Conversion:
    extractor: StoredConfig | RegionsConfig  # Each family sets it.

    def __init__(self, checkpoint: Checkpoint, facts: Facts) -> None:
        self.checkpoint, self.facts = checkpoint, facts
        self.body: Weights = {}
        self.architecture: dict[str, Any] = {"pooler": False}  # fields of `Architecture`
        self.heads: dict[str, StoredHead] = {}
        self.headless_objectives: list[str] = []  # They were trained through another's head.
        self.uses: dict[str, Use] = {}  # by --task, the default first
        self.settings: dict[str, Any] = {}  # of the use that was chosen
        self.backbone: Weights = {}  # of a CNN that comes along

    @property
    def width(self) -> int:
        return self.body["words.weight"].shape[1]

    def take_bert(self, embeddings: str, encoder: str, norm: str = "LayerNorm", segments: int = 2) -> None:
        checkpoint = self.checkpoint
        tables = {"words": "word", "positions": "position", "segments": "token_type"}
        for ours, theirs in tables.items():
            self.body[f"{ours}.weight"] = checkpoint.take(f"{embeddings}.{theirs}_embeddings.weight")
        self.body["segments.weight"] = self.body["segments.weight"][:segments]
        self.take({"embedding_norm": f"{embeddings}.{norm}"})
        checkpoint.drop(rf"{embeddings}\.position_ids")  # Some versions of transformers store 0, 1, 2...
        self.architecture["stack"], blocks = read_stack(checkpoint, self.facts, f"{encoder}.layer")
        self.body |= within("stack", blocks)

    def take(self, modules: dict[str, str]) -> None:
        self.body |= self.checkpoint.layers(modules)

    def take_pooler(self, module: str) -> None:
        self.take({"pooler": f"{module}.dense"})
        self.architecture["pooler"] = True

    def take_region_embeddings(self, module: str) -> int:
        """ViLBERT's, which SCALE inherits. Returns the width of the features."""
        width = self.checkpoint.size(f"{module}.image_embeddings")[1]
        self.take(
            {
                "appearance": f"{module}.image_embeddings",
                "geometry": f"{module}.image_location_embeddings",
                "visual_norm": f"{module}.LayerNorm",
            }
        )
        return width

    def take_projection(self, module: str, box_columns: int) -> int:
        """Of features that end in `box_columns` numbers about the box. Returns the width of the others."""
        rows, columns = self.checkpoint.size(module)
        self.take({"appearance": module})
        weight, width = self.body["appearance.weight"], columns - box_columns
        self.body["appearance.weight"] = weight[:, :width]
        self.body["geometry.weight"] = weight[:, width:] if box_columns else torch.zeros(rows, 6)
        return width

    def take_word_head(self, module: str, may_be_untied: bool = False) -> None:
        checkpoint, table = self.checkpoint, self.body["words.weight"]
        weights = checkpoint.layers({"dense": "dense", "norm": "LayerNorm"}, f"{module}.transform.")
        weights["bias"] = checkpoint.take(f"{module}.bias")
        checkpoint.drop_copy(f"{module}.decoder.bias", weights["bias"])
        if not may_be_untied:
            checkpoint.drop_copy(f"{module}.decoder.weight", table)
        elif not (decoder := checkpoint.take(f"{module}.decoder.weight")).equal(table):
            weights["decoder.weight"], self.architecture["word_head"] = decoder, "untied"
        self.heads[WORD_HEAD] = StoredHead(weights)

    def take_head(
        self,
        name: str,
        last: str,
        dense: str | None = None,
        norm: str | None = None,
        activation: Activation | None = None,
        reads: str = "summary",
    ) -> HeadShape:
        """From the modules that stand for those of `Head`. The activation defaults to the layers' own."""
        inner = {ours: theirs for ours, theirs in {"dense": dense, "norm": norm}.items() if theirs}
        weights = self.checkpoint.layers(inner)
        weights |= {kind: self.checkpoint.take(f"{last}.{kind}") for kind in ("weight", "bias")}
        return self.add_head(name, weights, activation, reads)

    def add_head(
        self, name: str, weights: Weights, activation: Activation | None = None, reads: str = "summary"
    ) -> HeadShape:
        stack, dense = self.architecture["stack"], weights.get("dense.weight")
        shape = HeadShape(
            reads=reads,
            inputs=(weights["weight"] if dense is None else dense).shape[-1],
            outputs=len(weights["weight"]),
            inner_width=None if dense is None else len(dense),
            activation=activation or stack.activation,
            norm_eps=stack.norm_eps if "norm.weight" in weights else None,
        )
        self.heads[name] = StoredHead(weights, shape)
        return shape

    def take_rows(self, tables: dict[str, str], required: bool = True) -> None:
        """Vectors that are stored as tables of one row. One that a task's model never had is zero."""
        for ours, theirs in tables.items():
            self.body[ours] = self.row(theirs, self.width, required)

    def row(self, table: str, width: int, required: bool) -> Tensor:
        if not required and not self.checkpoint.has(table):
            return torch.zeros(width)
        if self.checkpoint.size(table) != (1, width):
            raise self.checkpoint.fault(f"{table}.weight is not one vector of {width} numbers")
        return self.checkpoint.take(f"{table}.weight")[0]
