"""The files of a run, and `config.json`, which describes the rest."""

import json
import shutil
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from chiasm.config import Settings
from chiasm.data.labels import LabelSet
from chiasm.encoders.extractor import Extractor
from chiasm.encoders.patches import TowerExtractor, TowersConfig
from chiasm.encoders.regions import RegionExtractor, RegionsConfig
from chiasm.encoders.stored import StoredConfig, StoredExtractor
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import RunError, first_line
from chiasm.files import replacing, write_json
from chiasm.models import MODELS
from chiasm.models.base import Architecture, Branch, Model
from chiasm.models.heads import Head, HeadShape
from chiasm.models.network import Network
from chiasm.nn.blank import without_weights
from chiasm.nn.hardware import Hardware
from chiasm.objectives.word_head import WORD_HEAD, WordHead
from chiasm.tasks import TASKS, find_task
from chiasm.tasks.base import Task
from chiasm.tasks.mixture import Mixture

FORMAT_VERSION = 1


class Part(BaseModel, frozen=True, extra="forbid"):
    """One task of several. Its fields stand in place of the run's."""

    task: str
    heads: list[str]
    head_shapes: dict[str, HeadShape]
    labels: LabelSet
    sources: dict[str, str]
    always_filled: list[str]
    settings: Settings


class RunConfig(BaseModel, frozen=True, extra="forbid"):
    format_version: int = FORMAT_VERSION
    model: str
    architecture: Architecture
    extractor: RegionsConfig | StoredConfig | TowersConfig = Field(discriminator="kind")
    task: str
    heads: list[str]  # Only those that this run trained.
    head_shapes: dict[str, HeadShape] = {}  # of those that came from a checkpoint
    labels: LabelSet
    sources: dict[str, str]  # Each role that training read, and from which column.
    always_filled: list[str]  # The inputs that no training row lacked.
    data_digest: str
    settings: Settings
    parts: dict[str, Part] = {}  # by name, if its task is a mixture

    def part(self, name: str) -> "RunConfig":
        return self.model_copy(update=dict(self.parts[name]) | {"parts": {}})

    @property
    def offers(self) -> frozenset[Branch]:
        """Its model's, with tags only if it reads them."""
        return MODELS[self.model].offers - ({"tags"} if not self.settings.tags else set())

    def new_task(self, name: str | None = None) -> Task:
        offers = MODELS[self.model].offers
        if self.parts:
            return Mixture(self.settings, offers, {each: self.part(each).new_task() for each in self.parts})
        return find_task(name or self.task, offers)(self.settings, self.labels, offers)

    def new_extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        if isinstance(self.extractor, TowersConfig):
            return TowerExtractor(self.extractor, folder, hardware)
        if isinstance(self.extractor, StoredConfig):
            return StoredExtractor(self.extractor, folder, hardware)
        return RegionExtractor(self.extractor, folder, hardware)

    def new_network(self, extractor: Extractor) -> Network:
        """With random weights, not yet moved to the device."""
        network = self.assemble(extractor.hardware)
        network.body.attach(extractor)
        return network

    def restore_network(self, weights: dict[str, Tensor], extractor: Extractor) -> Network:
        with without_weights():
            network = self.assemble(extractor.hardware)
        network.load_state_dict(weights, assign=True)
        network.body.attach(extractor)
        return network.to(extractor.hardware.device)

    def assemble(self, hardware: Hardware, body: Model | None = None) -> Network:
        body = body or MODELS[self.model](self.architecture)
        if self.parts:
            parts = {name: self.part(name).assemble(hardware, body).as_part() for name in self.parts}
            return Network(body, parts, hardware)
        objectives = {each.head: each for each in self.new_task().objectives()}
        heads = {
            name: each.new_head(body) for name, each in objectives.items() if name not in self.head_shapes
        }
        if WORD_HEAD in self.heads and WORD_HEAD not in heads:  # A task's checkpoint may have kept it.
            heads[WORD_HEAD] = WordHead(body)
        return Network(
            body, heads | {name: Head(shape) for name, shape in self.head_shapes.items()}, hardware
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.trained_inputs = path / "trained_inputs.txt"
        self.tokenizer = path / "tokenizer"
        self.extractor = path / "extractor"
        self.facts = path / "facts.jsonl"
        self.weights = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.json"
        self.report = path / "report.html"

    @property
    def own_files(self) -> list[Path]:
        """All of the above, `config.json` first."""
        return [each for each in vars(self).values() if each != self.path]

    def is_run(self) -> bool:
        return self.config.is_file() and self.trained_inputs.is_file()

    def read_config(self) -> RunConfig:
        if not self.is_run():
            found = "it is not a Chiasm run folder" if self.path.exists() else "there is no such folder"
            raise RunError(f"Cannot open the run {self.path}: {found}.")
        try:
            stored = json.loads(self.config.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise RunError(f"{self.path} was made by a newer Chiasm. Upgrade to open it.")
            config = RunConfig(**stored)
        except ValidationError as error:
            fault = error.errors()[0]
            raise RunError(f"{self.config} is damaged at {fault['loc'][0]!r}: {fault['msg']}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{self.config} is damaged: {first_line(error)}") from None
        if config.model not in MODELS or not all(
            each.task in TASKS for each in config.parts.values() or [config]
        ):
            raise RunError(f"{self.path} is a {config.model} run for {config.task}, unknown to this Chiasm.")
        return config

    def write_config(self, config: RunConfig) -> None:
        write_json(self.config, config.model_dump(mode="json"))

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.tokenizer)

    def read_weights(self) -> dict[str, Tensor]:
        if not self.weights.is_file():
            raise RunError(f"{self.path} has no weights yet. If its training was stopped, use --resume.")
        try:
            return load_file(self.weights)
        except SafetensorError as error:
            raise RunError(f"{self.weights} is damaged: {first_line(error)}") from None

    def read_network(self, config: RunConfig, extractor: Extractor) -> Network:
        weights = self.read_weights()
        try:
            return config.restore_network(weights, extractor)
        except RuntimeError as error:
            raise RunError(f"{self.weights} does not fit its config: {first_line(error)}") from error

    def write_weights(self, network: Network) -> None:
        write_tensors(self.weights, network.state_dict())

    def read_trained_inputs(self) -> set[str]:
        """The `fingerprints` of all examples that this run, or one that it started from, was trained on."""
        return set(self.trained_inputs.read_text().split())

    def write_trained_inputs(self, digests: set[str]) -> None:
        self.trained_inputs.write_text("\n".join(sorted(digests)))


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, metadata)
            shutil.copymode(path.with_name("config.json"), partial)  # It makes files that only we can read.
        except SafetensorError as error:  # How it reports a full disk.
            raise RunError(f"Cannot write {path}: {first_line(error)}") from None
