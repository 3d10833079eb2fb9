"""What every kind of start does."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from chiasm.config import Settings
from chiasm.console import log
from chiasm.data.examples import STOP, TURNS, Row
from chiasm.data.facts import read_facts
from chiasm.data.labels import LabelSet
from chiasm.data.rows import distinct_pictures
from chiasm.encoders.corpus import Corpus, sentences_of, spread, unknown_share
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.lexicon import Lexicon, Piece
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.errors import DataError, SettingsError
from chiasm.models import MODELS
from chiasm.models.base import Architecture, Branch
from chiasm.models.heads import HeadShape
from chiasm.models.network import Network
from chiasm.nn.hardware import Hardware
from chiasm.runs.folder import Part, RunConfig
from chiasm.runs.zero_shot import ZeroShot
from chiasm.tasks.base import Task
from chiasm.tasks.mixture import Mixture
from chiasm.tasks.pretraining import Pretraining, require_fit, require_inputs
from chiasm.training.data import TrainingData

_UNUSABLE_UNKNOWN_SHARE = 0.2
_PHOTOS_TO_SAMPLE = 256
_MOST_DEFAULT_TOKENS = 128


class Start(ABC):
    own_settings: ClassVar[tuple[str, ...]] = ()  # Those that mean nothing to the other kinds.

    tokenizer: Tokenizer

    def __init__(self, settings: Settings, rows: Sequence[Row], model: str | None = None) -> None:
        self.settings, self.model = settings, model or settings.model
        self.trained_inputs: set[str] = set()
        require_fit(settings.objectives or (), self.model)

    @classmethod
    def offers(cls, settings: Settings) -> frozenset[Branch]:
        """Its model's, with tags only if it will read them. Known before the data is read."""
        offers = MODELS[settings.model if settings.model in MODELS else ZeroShot.MODEL].offers
        return offers - {"tags"} if settings.tags is False else offers

    def require_inputs(self, settings: Settings, classes: bool) -> None:
        require_inputs(
            settings.objectives or (),
            regions=settings.visuals != "pooled",
            classes=classes,
            tags=bool(settings.tags),
            dictionary=settings.dictionary_size != 0,
        )

    def labels(self, task: type[Task], rows: Sequence[Row]) -> LabelSet:
        return task.labels_in(rows)

    def known_pieces(self) -> Sequence[Piece]:
        """Those that it can write already."""
        return ()

    def head_shapes(self, task: Task) -> dict[str, HeadShape]:
        """Of the heads that it brings, where they are not as their objectives would make them."""
        return {}

    @abstractmethod
    def extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        """Put the extractor's files into `folder`."""

    @abstractmethod
    def architecture(self, photos: Sequence[Regions], clip_widths: dict[str, int]) -> Architecture: ...

    @abstractmethod
    def load_weights(
        self, network: Network, aligned: bool, corpus: Corpus, photos: Sequence[Regions]
    ) -> None:
        """Of the body. It is `aligned` if the rows' text describes their photos."""

    @abstractmethod
    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        """Once the network is on its device."""

    def build(
        self, tasks: Mapping[str, type[Task]], data: TrainingData, store: Store
    ) -> tuple[RunConfig, Network, Corpus]:
        """The new run's config, its network and its training corpus."""
        pictures = distinct_pictures(data.train)
        photos = [store.photo(picture.digest) for picture in spread(pictures, _PHOTOS_TO_SAMPLE)]
        architecture = self.architecture(photos, store.clips.widths(data.train))
        if architecture.max_text_tokens > architecture.positions:
            raise SettingsError(f"--max-text-tokens can be at most {architecture.positions} for this model.")
        architecture = MODELS[self.model].configure(architecture, self.settings)
        parts = {
            name: self._part(task, data.of_table(number) if len(tasks) > 1 else data, architecture, photos)
            for number, (name, task) in enumerate(tasks.items())
        }
        whole = dict(next(iter(parts.values())))
        architecture = MODELS[self.model].configure(
            architecture, whole["settings"]
        )  # Now with its objectives.
        if len(parts) > 1:
            settings = whole["settings"].model_copy(
                update=self.settings.model_dump(include={"batch_size", "accumulate"})
            )
            whole |= {
                "task": Mixture.name,
                "heads": [],
                "head_shapes": {},
                "labels": LabelSet(),
                "parts": parts,
            }
            whole |= {"sources": data.sources, "always_filled": [], "settings": settings}
        config = RunConfig(
            model=self.model,
            architecture=architecture,
            extractor=store.extractor.config,
            data_digest=data.digest,
            **whole,
        )
        task = config.new_task()
        corpus = task.corpus_of(data.train, self.tokenizer, store)
        torch.manual_seed(config.settings.seed)
        network = config.new_network(store.extractor)
        self.load_weights(network, task.text_describes_photo, _typical(task, corpus), photos)
        network.to(network.hardware.device)
        for _, each, own, rows in (
            task.each(network, corpus) if isinstance(task, Mixture) else [("", task, network, corpus)]
        ):
            if each.text_describes_photo:
                own.body.space.fit(_typical(each, rows))
            self.start_heads(own, each, _typical(each, rows))
        return config, network, corpus

    def _part(
        self, task: type[Task], data: TrainingData, architecture: Architecture, photos: Sequence[Regions]
    ) -> Part:
        model, settings = MODELS[self.model], self.settings
        if task.batch_sizes:
            settings = settings.with_defaults(batch_size=task.batch_sizes["towers" not in model.offers])
        settings = settings.with_defaults(
            **model.defaults(architecture, settings), max_text_tokens=architecture.max_text_tokens
        )
        if architecture.cnn is None:
            if self.settings.frozen_share is not None:
                raise SettingsError("--frozen-share is for a CNN that trains. Add --train-backbone.")
            settings = settings.model_copy(update={"frozen_share": None})
        in_effect = _in_effect(settings, data.train, photos)
        if issubclass(task, Pretraining):
            usable = task.usable(model.objectives_for(architecture, in_effect), data.train)
            if not (in_effect := in_effect.with_defaults(objectives=usable)).objectives:
                raise DataError(f"None of {self.model}'s objectives has anything to learn from these rows.")
            self.require_inputs(in_effect, classes=architecture.region_classes > 0)
            settings = settings.with_defaults(objectives=in_effect.objectives)
            task.require_use(data.train, settings.objectives or ())
        labels = self.labels(task, data.train)
        writing = task(settings, labels, model.offers).objectives()
        if texts := [text for each in writing for row in data.train for text in each.texts_to_write(row)]:
            lexicon = Lexicon.learn(texts, self.tokenizer, self.known_pieces())
            labels = labels.model_copy(update={"pieces": list(lexicon.pieces)})
            settings = _with_room_for(lexicon.encode(texts), settings, architecture)
        chosen = task(settings, labels, model.offers)
        return Part(
            task=task.name,
            heads=list(dict.fromkeys(objective.head for objective in chosen.objectives())),
            head_shapes=self.head_shapes(chosen),
            labels=labels,
            sources=data.sources,
            always_filled=data.always_filled,
            settings=settings,
        )


def _typical(task: Task, corpus: Corpus) -> Corpus:
    return corpus.paired if task.text_describes_photo else corpus


def _with_room_for(targets: Sequence[np.ndarray], settings: Settings, architecture: Architecture) -> Settings:
    if (settings.max_tokens or 0) > (most := architecture.positions - 2):
        raise SettingsError(f"--max-tokens can be at most {most} for this model.")
    limit = settings.max_tokens or min(max(map(len, targets)), most, _MOST_DEFAULT_TOKENS)
    if cut := sum(len(target) > limit for target in targets):
        log.warning(f"Cut {cut:,} of {len(targets):,} targets to {limit} pieces. See --max-tokens.")
    return settings.with_defaults(max_tokens=limit)


def _in_effect(settings: Settings, rows: Sequence[Row], photos: Sequence[Regions]) -> Settings:
    """The settings that say outright what these come to, by which to choose and check the objectives."""
    changes: dict[str, object] = {"visuals": "pooled"} if settings.max_regions == 0 else {}
    tagged = any(photo.tags for photo in photos) or any(row.example.tags for row in rows)
    if settings.tags and photos and not tagged:
        log.warning("The photos have no tags: there is no `tags` column, and no detector names objects.")
        changes["tags"] = False
    return settings.model_copy(update=changes)


def texts_of(rows: Sequence[Row], settings: Settings | None = None) -> list[str]:
    """All that a vocabulary made from these rows should spell."""
    texts = [text for row in rows for text in (*sentences_of(row.example), *row.example.question.choices)]
    texts += [text for row in rows for text in row.truth.targets]
    texts += read_facts(settings) if settings and settings.facts else []
    return [*texts, *TURNS, STOP] if any(row.example.question.route for row in rows) else texts


def refuse_foreign_text(tokenizer: Tokenizer, rows: Sequence[Row], source: str, advice: str) -> None:
    if (unknown := unknown_share(tokenizer, rows)) > _UNUSABLE_UNKNOWN_SHARE:
        raise DataError(f"{source} cannot spell {unknown:.0%} of this text. {advice}")
