"""A pretrained two-tower model, used as a run with no training."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from chiasm.config import HardwareSettings, Settings, TableSettings, as_names
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.examples import Example, Row
from chiasm.data.labels import LabelSet
from chiasm.data.rows import distinct_pictures, read_labels, read_rows
from chiasm.data.splits import assign_splits, narrow_to_split, select_split
from chiasm.data.tables import SPLIT_NAMES, Data
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.patches import Checkpoint, TowerExtractor
from chiasm.encoders.store import Store
from chiasm.errors import RunError, SettingsError
from chiasm.models.base import Architecture, Origin
from chiasm.models.network import Network
from chiasm.nn.hardware import choose_hardware
from chiasm.objectives.contrast import Contrast
from chiasm.objectives.labels import VectorLabels
from chiasm.runs.folder import RunConfig
from chiasm.runs.run import Run
from chiasm.tasks import find_task
from chiasm.tasks.base import Task
from chiasm.tasks.classify import Classify
from chiasm.tasks.retrieval import Retrieval

MOST_PHOTOS_KEPT_WHOLE = 20_000


class ZeroShot(Run):
    """It retrieves, embeds, and classifies by the names of the labels."""

    MODEL = "siglip"

    extractor: TowerExtractor

    def __init__(self, source: str, settings: HardwareSettings) -> None:
        self.path, self.hardware = Path(source), choose_hardware(settings)
        try:
            checkpoint = Checkpoint(source, unfrozen=0)
        except RunError as error:
            raise RunError(f"{source} is not a run folder. {error}") from error
        self.extractor, self.tokenizer = checkpoint.extractor(self.hardware), checkpoint.tokenizer
        self.config = RunConfig(
            model=self.MODEL,
            architecture=Architecture.on_towers(checkpoint.config, self.tokenizer, None, Settings()),
            extractor=checkpoint.config,
            task=Retrieval.name,
            heads=[Contrast.head, VectorLabels.head],
            labels=LabelSet(),
            sources={role: role for role in INPUT_ROLES},
            always_filled=[],
            data_digest="",
            settings=Settings(),
        )
        self._last_classifier: ZeroShot | None = None

    @cached_property
    def model(self) -> Network:
        network = self.config.new_network(self.extractor)
        network.body.start_from(Origin(self.extractor.top_weights()))
        network.to(self.hardware.device).eval()
        nothing = Corpus([Row("", "", Example())], self.tokenizer, Store(self.extractor, shared=False))
        for objective in self.config.new_task().objectives():
            objective.start_head(network, nothing, {})
        return network

    @property
    def metrics(self) -> dict[str, Any]:
        return {}

    def predict(self, data: Data = None, **options: Any) -> Any:
        if data is None and not options.get("labels") and options.get("text") is None:
            raise SettingsError("Give classes to choose from, as in --labels cat,dog, or a --text to match.")
        return super().predict(data, **options)

    def _trained_inputs(self) -> set[str]:
        return set()

    def _for(
        self, task: str | None, labels: Sequence[str] | None, data: Data, reading: TableSettings
    ) -> tuple[Run, Task]:
        name = find_task(task).name if task else None
        found = None if name == Retrieval.name or data is None else read_labels(data, reading)
        if name is None and not labels and not found:
            name = Retrieval.name
        if name not in (None, Classify.name):
            return super()._for(name, labels, data, reading)
        in_data = LabelSet.of([Row("", "", labels=each) for each in found or ()])
        names = list(dict.fromkeys(as_names(labels) if isinstance(labels, str) else labels or in_data.names))
        if len(names) < 2:
            raise SettingsError("Name two or more classes, as in --labels cat,dog.")
        chosen = LabelSet(names=names, shares=[1 / len(names)] * len(names), several=in_data.several)
        if self._last_classifier is None or self._last_classifier.config.labels != chosen:
            self._last_classifier = None
            classifier = copy.copy(self)
            vars(classifier).pop("model", None)
            classifier.config = self.config.model_copy(update={"task": Classify.name, "labels": chosen})
            self._last_classifier = classifier
        return self._last_classifier, self._last_classifier.config.new_task()

    def _needs(self, task: Task, with_targets: bool) -> Needs:
        """Any of the inputs will do."""
        needs = super()._needs(task, with_targets)
        return replace(needs, every_column=False) if isinstance(task, Classify) else needs

    def _read(
        self, data: Data, task: Task, needs: Needs, reading: TableSettings, split: str | None
    ) -> list[Row]:
        """Nothing was held out of a training, but `val` gives the rows that one would hold out."""
        rows = read_rows(data, needs, reading, narrow=partial(narrow_to_split, split)).all
        trains = SPLIT_NAMES.get(split or "") == "train"
        return select_split(
            rows, split, lambda: rows if trains else assign_splits(rows, self.config.settings)
        )

    def _store(self, rows: Sequence[Row], shared: bool) -> Store:
        """Patches are a hundred times as large as vectors, and only a later training would read them."""
        return Store(
            self.extractor, shared, vectors_only=len(distinct_pictures(rows)) > MOST_PHOTOS_KEPT_WHOLE
        )
