"""A start from an earlier run."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from chiasm.config import ModelSettings, Settings, flag
from chiasm.console import log
from chiasm.data.rows import Row
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.errors import DataError, SettingsError
from chiasm.models.base import Architecture
from chiasm.models.network import Network
from chiasm.nn.hardware import Hardware
from chiasm.objectives.masked_words import MaskedWords
from chiasm.runs.folder import RunFolder
from chiasm.tasks.base import Task
from chiasm.training.start.base import Start, refuse_foreign_text


class FromRun(Start):
    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        self.parent = RunFolder(Path(settings.model).expanduser())
        self.config = config = self.parent.read_config()
        super().__init__(settings, rows, config.model)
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
        self.trained_inputs = self.parent.read_trained_inputs()
        self.weights, self.tokenizer = self.parent.read_weights(), self.parent.read_tokenizer()
        self.kept_heads: list[str] = []
        refuse_foreign_text(self.tokenizer, rows, settings.model, "Start a new model, without --model.")

    def extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        if self.parent.extractor.is_dir():  # Archives and git drop it when it is empty.
            shutil.copytree(self.parent.extractor, folder, copy_function=shutil.copyfile)
        return self.config.new_extractor(folder, hardware)

    def architecture(self, photos: Sequence[Regions]) -> Architecture:
        before = self.config.architecture
        if photos and "image" not in self.config.sources:
            raise DataError(f"The run {self.settings.model} was trained without photos. Start a new model.")
        limit = self.settings.max_text_tokens or before.max_text_tokens
        return before.model_copy(update={"dropout": self.settings.dropout, "max_text_tokens": limit})

    def load_weights(self, network: Network, task: Task, corpus: Corpus, photos: Sequence[Regions]) -> None:
        before, labels = self.config.restore_network(self.weights, corpus.store.extractor), self.config.labels
        network.body.load_state_dict(before.body.state_dict())
        if (task.labels.names, task.labels.several) == (labels.names, labels.several):
            self.kept_heads = [name for name in network.heads if name in before.heads]
        elif task.labels.names and labels.names:
            log.warning(
                f"These labels are not those of {self.settings.model}, so its classifier is not kept."
            )
        for name in self.kept_heads:
            network.heads[name].load_state_dict(before.heads[name].state_dict())
        answering = [
            set(heads) - {MaskedWords.head} for heads in (self.kept_heads, before.heads, network.heads)
        ]
        if answering[0] == answering[1] == answering[2]:
            network.blend.load_state_dict(before.blend.state_dict())

    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        for objective in task.objectives():
            if objective.head not in self.kept_heads:
                objective.start_head(network, corpus, {})
