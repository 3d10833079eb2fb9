"""Where a new run starts: from a text encoder and an extractor, or from an earlier run."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

from chiasm.config import ModelSettings, Settings, flag
from chiasm.console import log
from chiasm.data.rows import Row, distinct_pictures
from chiasm.encoders import hub
from chiasm.encoders.bert import load_bert
from chiasm.encoders.cache import RegionStore
from chiasm.encoders.corpus import TOLERABLE_UNKNOWN_SHARE, Corpus, sentences_of
from chiasm.encoders.regions import ExtractorConfig, RegionExtractor, Regions
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import DataError, SettingsError, suggest
from chiasm.models import MODELS
from chiasm.models.base import Architecture
from chiasm.models.network import Network
from chiasm.models.sizes import PRESETS, RANDOM_START, RANDOM_START_POSITIONS, default_learning_rate
from chiasm.nn.hardware import Hardware
from chiasm.runs.folder import RunConfig, RunFolder
from chiasm.tasks.base import Task
from chiasm.tasks.pretraining import Pretraining
from chiasm.training.data import TrainingData

_MIN_REGIONS, _MAX_REGIONS = 10, 36
_UNUSABLE_UNKNOWN_SHARE = 0.2
_TEXTS_TO_SAMPLE = 5000
_PHOTOS_TO_SAMPLE = 256

_T = TypeVar("_T")


class Start(ABC):
    model: str
    tokenizer: Tokenizer
    trained_inputs: set[str]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def extractor(self, folder: Path, hardware: Hardware) -> RegionExtractor:
        """Put the extractor's files into `folder`."""

    @abstractmethod
    def architecture(self, photos: Sequence[Regions]) -> Architecture: ...

    @abstractmethod
    def initialise(self, network: Network, task: Task, corpus: Corpus, photos: Sequence[Regions]) -> bool:
        """Load what weights there are, onto the device. Returns whether every head is already trained."""

    def build(
        self, task: type[Task], data: TrainingData, store: RegionStore
    ) -> tuple[RunConfig, Network, Corpus, bool]:
        """The new run's config, its network, its training corpus, and `initialise`'s answer."""
        pictures = distinct_pictures(data.train)
        photos = [store[picture.digest] for picture in _spread(pictures, _PHOTOS_TO_SAMPLE)]
        architecture = self.architecture(photos)
        if architecture.max_text_tokens > architecture.positions:
            raise SettingsError(f"--max-text-tokens can be at most {architecture.positions} for this model.")
        settings = self.settings.with_defaults(learning_rate=default_learning_rate(architecture.stack))
        if task is Pretraining:
            settings = settings.with_defaults(objectives=list(MODELS[self.model].default_objectives))
        labels = task.labels_in(data.train)
        config = RunConfig(
            model=self.model,
            architecture=architecture,
            extractor=store.extractor.config,
            task=task.name,
            heads=[objective.head for objective in task(settings, labels).objectives()],
            labels=labels,
            sources=data.sources,
            always_filled=data.always_filled,
            data_digest=data.digest,
            settings=settings,
        )
        hardware = store.extractor.hardware
        corpus = Corpus(data.train, self.tokenizer, store)
        torch.manual_seed(settings.seed)
        network = config.new_network(hardware)
        trained = self.initialise(network, config.new_task(), corpus, photos)
        return config, network, corpus, trained


class FromScratch(Start):
    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        preset = PRESETS[settings.size or "small"]
        source = settings.text_encoder or preset.text_encoder
        self.model, self.trained_inputs, self.text = settings.model, set(), None
        if source is None:
            self.tokenizer = Tokenizer.learn(text for row in rows for text in sentences_of(row.example))
        else:
            folder, self.tokenizer = _fetch_text_encoder(source)
            unknown = _unknown_share(self.tokenizer, rows)
            wider = None if settings.text_encoder else preset.multilingual_text_encoder
            if wider and unknown > TOLERABLE_UNKNOWN_SHARE:
                log.info(f"{source} cannot spell {unknown:.0%} of this text, so {wider} is used.")
                source = wider
                folder, self.tokenizer = _fetch_text_encoder(source)
            _refuse_foreign_text(self.tokenizer, rows, source)
            self.text = load_bert(folder, source)
        defaults = {name: getattr(preset, name) for name in ("detector", "backbone", "image_size", "dropout")}
        least = settings.min_regions or 0
        most = max(_MAX_REGIONS, least) if settings.max_regions is None else settings.max_regions
        if least > most:
            raise SettingsError("--min-regions cannot be above --max-regions.")
        super().__init__(
            settings.with_defaults(
                size="small",
                text_encoder=source,
                min_regions=min(_MIN_REGIONS, most),
                max_regions=most,
                **defaults,
            )
        )

    def extractor(self, folder: Path, hardware: Hardware) -> RegionExtractor:
        config = ExtractorConfig(**self.settings.model_dump(include=set(ExtractorConfig.model_fields)))
        return RegionExtractor.create(config, folder, hardware)

    def architecture(self, photos: Sequence[Regions]) -> Architecture:
        text = self.text
        positions = len(text.weights["positions.weight"]) if text else RANDOM_START_POSITIONS
        return Architecture(
            stack=text.stack if text else RANDOM_START,
            vocabulary=len(text.weights["words.weight"]) if text else self.tokenizer.size,
            positions=positions,
            special=self.tokenizer.special,
            max_text_tokens=self.settings.max_text_tokens or min(128, positions),
            feature_width=photos[0].features.shape[1] if photos else 1,
            dropout=self.settings.dropout or 0.0,
        )

    def initialise(self, network: Network, task: Task, corpus: Corpus, photos: Sequence[Regions]) -> bool:
        aligning = task.text_describes_photo and not self.settings.plain_start
        network.fusion.start_from(
            self.text.weights if self.text else {}, photos, corpus if aligning else None
        )
        network.to(network.hardware.device)
        if self.text:  # Layers that start at random give a head nothing to fit to.
            for objective in task.objectives():
                objective.start_head(network, corpus, self.text.word_head)
        return False


class FromRun(Start):
    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        super().__init__(settings)
        self.parent = RunFolder(Path(settings.model).expanduser())
        self.config = config = self.parent.read_config()
        inherited = {
            name: getattr(config.settings, name)
            for name in ModelSettings.model_fields
            if name not in ("model", "max_text_tokens")
        }
        for name, value in inherited.items():
            if getattr(settings, name) not in (None, value):
                raise SettingsError(
                    f"{flag(name)} is fixed by the run {settings.model}, where it is {value}."
                )
        self.settings = settings.with_defaults(**inherited, dropout=config.architecture.dropout)
        self.model, self.trained_inputs = config.model, self.parent.read_trained_inputs()
        self.weights = self.parent.read_weights()
        self.tokenizer = Tokenizer.load(self.parent.tokenizer)
        _refuse_foreign_text(self.tokenizer, rows, settings.model)

    def extractor(self, folder: Path, hardware: Hardware) -> RegionExtractor:
        if self.parent.extractor.is_dir():  # Archives and git drop it when it is empty.
            shutil.copytree(self.parent.extractor, folder, copy_function=shutil.copyfile)
        return RegionExtractor(self.config.extractor, folder, hardware)

    def architecture(self, photos: Sequence[Regions]) -> Architecture:
        before = self.config.architecture
        if photos and "image" not in self.config.sources:
            raise DataError(f"The run {self.settings.model} was trained without photos. Start a new model.")
        limit = self.settings.max_text_tokens or before.max_text_tokens
        return before.model_copy(update={"dropout": self.settings.dropout, "max_text_tokens": limit})

    def initialise(self, network: Network, task: Task, corpus: Corpus, photos: Sequence[Regions]) -> bool:
        before = self.config.restore_network(self.weights, network.hardware)
        network.fusion.load_state_dict(before.fusion.state_dict())
        network.to(network.hardware.device)
        same_labels = list(task.labels) == self.config.labels
        kept = [name for name in network.heads if name in before.heads and same_labels]
        for objective in task.objectives():
            if objective.head in kept:
                network.heads[objective.head].load_state_dict(before.heads[objective.head].state_dict())
            else:
                objective.start_head(network, corpus, {})
        return len(kept) == len(network.heads)


def start_kind(settings: Settings) -> type[FromScratch] | type[FromRun]:
    if settings.model in MODELS:
        if "model" in settings.model_fields_set and RunFolder(Path(settings.model)).is_run():
            raise SettingsError(
                f"--model {settings.model} is both a model's name and a run here. "
                f"Write ./{settings.model} for the run, or rename it."
            )
        return FromScratch
    if not Path(settings.model).expanduser().is_dir():
        hint = suggest(settings.model, MODELS)
        raise SettingsError(f"--model {settings.model} is neither a model's name nor a run folder. {hint}")
    return FromRun


def _fetch_text_encoder(source: str) -> tuple[Path, Tokenizer]:
    folder = hub.fetch(source, "text encoder")[0].parent
    return folder, Tokenizer.pretrained(folder, source)


def _unknown_share(tokenizer: Tokenizer, rows: Sequence[Row]) -> float:
    texts = [text for row in _spread(rows, _TEXTS_TO_SAMPLE) for text in sentences_of(row.example)]
    return tokenizer.unknown_share(tokenizer.encode(texts))


def _refuse_foreign_text(tokenizer: Tokenizer, rows: Sequence[Row], source: str) -> None:
    if (unknown := _unknown_share(tokenizer, rows)) > _UNUSABLE_UNKNOWN_SHARE:
        raise DataError(
            f"{source} cannot spell {unknown:.0%} of this text. Start a new model from a --text-encoder "
            "for its language, such as google-bert/bert-base-multilingual-cased."
        )


def _spread(items: Sequence[_T], most: int) -> Sequence[_T]:
    return items[:: -(-len(items) // most) or 1]
