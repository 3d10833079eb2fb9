"""A start from an earlier run, or from a converted checkpoint."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from chiasm.config import CLIP_ROLES, ModelSettings, Settings, flag
from chiasm.console import log
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.extractor import Extractor, Regions
from chiasm.encoders.lexicon import Piece
from chiasm.encoders.stored import StoredConfig
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.answers import normalise
from chiasm.models import MODELS
from chiasm.models.base import Architecture, Branch, Origin
from chiasm.models.bert_based import BertBased
from chiasm.models.heads import HeadShape
from chiasm.models.network import Network
from chiasm.nn.hardware import Hardware
from chiasm.objectives.labels import SummaryLabels
from chiasm.objectives.word_head import WORD_HEAD
from chiasm.objectives.writer import WRITER
from chiasm.runs.folder import RunConfig, RunFolder
from chiasm.tasks import Classify, Vqa
from chiasm.tasks.base import Task
from chiasm.training.start.base import Start, refuse_foreign_text
from chiasm.training.start.sight import SIGHT_SETTINGS, Sight, class_count

_OF_THE_EXTRACTOR = ("appearance.", "cnn.", "space.", "clip_maps.")
_ENOUGH_ANSWERS = 0.9


class FromRun(Start):
    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        self.parent = RunFolder(Path(settings.model).expanduser())
        self.config = config = self.parent.read_config()
        super().__init__(settings, rows, config.model)
        free = ("model", "max_text_tokens", *(SIGHT_SETTINGS if settings.adapt else ()))
        if settings.adapt and config.settings.size is None:  # It then only chooses the new extractor.
            free += ("size",)
        inherited = {
            name: getattr(config.settings, name) for name in ModelSettings.model_fields if name not in free
        }
        for name, value in inherited.items():
            if getattr(settings, name) not in (None, value):
                advice = (
                    " --adapt frees it." if name in SIGHT_SETTINGS and "towers" not in self._offers else ""
                )
                raise SettingsError(
                    f"{flag(name)} is fixed by the run {settings.model}, where it is {value}.{advice}"
                )
        self.settings = settings.with_defaults(**inherited, dropout=config.architecture.dropout)
        self.sight = None
        if settings.adapt:
            if not issubclass(model := MODELS[self.model], BertBased):
                raise SettingsError(f"{self.model} cannot --adapt: its towers are part of it.")
            self.sight = Sight(self.settings, model, rows)
            self.settings = self.sight.settings
            if config.data_digest and bool(settings.features) != isinstance(config.extractor, StoredConfig):
                log.warning(
                    "Photos and stored features cannot be told to be the same, so rows that are held out now "
                    f"may be ones that {settings.model} trained on. A `split` column keeps them apart."
                )
        if config.settings.facts and not settings.facts and Vqa.name in str(settings.task):
            log.warning(f"{settings.model} read facts. To go on with them, pass --facts {self.parent.facts}.")
        self.trained_inputs = self.parent.read_trained_inputs()
        self.parent.read_weights()  # A fault in them should not wait for the extraction.
        self.tokenizer = self.parent.read_tokenizer()
        refuse_foreign_text(self.tokenizer, rows, settings.model, "Start a new model, without --model.")

    @classmethod
    def offers(cls, settings: Settings) -> frozenset[Branch]:
        return RunFolder(Path(settings.model).expanduser()).read_config().offers

    def extractor(self, folder: Path, hardware: Hardware) -> Extractor:
        if self.sight:
            return self.sight.extractor(folder, hardware)
        if self.parent.extractor.is_dir():  # Archives and git drop it when it is empty.
            shutil.copytree(self.parent.extractor, folder, copy_function=shutil.copyfile)
        return self.config.new_extractor(folder, hardware)

    def architecture(self, photos: Sequence[Regions], clip_widths: dict[str, int]) -> Architecture:
        before = self.config.architecture
        new = ["photos"] * bool(
            photos and {"image", "graph"}.isdisjoint([*self.config.sources, *self.config.always_filled])
        )
        new += [role for role in clip_widths if role not in before.clip_widths]
        if new and not self.sight:
            advice = "Start a new model" + ("." if "towers" in self._offers else ", or pass --adapt.")
            raise DataError(f"The run {self.settings.model} was trained without {new[0]}. {advice}")
        limit = self.settings.max_text_tokens or before.max_text_tokens
        changes = {"dropout": self.settings.dropout, "max_text_tokens": limit}
        tasks = {self.settings.task, self.config.task}
        if len(tasks) > 1 and tasks != {
            Classify.name,
            Vqa.name,
        }:  # No head is left that reads the added [MASK].
            changes["asks"] = False
        if self.sight:
            changes |= self.sight.architecture(photos, clip_widths)
        elif photos and "visual states" in self._offers:  # Not every file of features holds its classes.
            classes = class_count(photos, self.settings)
            changes["region_classes"] = classes if before.region_classes in (0, classes) else 0
        return before.model_copy(update=changes)

    def labels(self, task: type[Task], rows: Sequence[Row]) -> LabelSet:
        """A list of answers, and with it the head, is kept if it serves the new rows nearly as well."""
        own, before = task.labels_in(rows), self.config.labels
        if task is not Vqa or not before.names or before.several:
            return own
        known = set(map(normalise, before.names))
        served = sum(
            share for name, share in zip(own.names, own.shares, strict=True) if normalise(name) in known
        )
        if served < _ENOUGH_ANSWERS * sum(own.shares):
            return own
        names, shares = zip(*sorted(zip(before.names, before.shares, strict=True)), strict=True)
        return LabelSet(names=list(names), shares=list(shares))

    def known_pieces(self) -> Sequence[Piece]:
        return self._writer()[0].labels.pieces

    def head_shapes(self, task: Task) -> dict[str, HeadShape]:
        kept = self._kept_heads(task)
        return {name: shape for name, shape in self._earlier(task)[0].head_shapes.items() if name in kept}

    def load_weights(
        self, network: Network, aligned: bool, corpus: Corpus, photos: Sequence[Regions]
    ) -> None:
        self.before = before = self.parent.read_network(self.config, corpus.store.extractor)
        body = network.body
        ours, dropped = body.state_dict(), _OF_THE_EXTRACTOR if self.sight else ()
        # A stage may have parts that the last had not, or lack some: SOHO's dictionary is for pre-training.
        theirs = {
            k: v for k, v in before.body.state_dict().items() if k in ours and not k.startswith(dropped)
        }
        body.load_state_dict(ours | theirs)
        if self.sight and isinstance(body, BertBased):
            aligned = aligned and not self.settings.plain_start
            body.to("cpu").start_seeing(Origin({}, photos, corpus, aligned, plain=True, cnn=self.sight.cnn))

    def start_heads(self, network: Network, task: Task, corpus: Corpus) -> None:
        kept, (config, name) = self._kept_heads(task), self._earlier(task)
        before = self.before.part(name) if name else self.before
        if task.labels.names and config.labels.names and not kept:
            log.warning(
                f"These labels are not those of {self.settings.model}, so its classifier is not kept."
            )
        for name in kept:
            weights = before.heads[name].state_dict()
            if name == SummaryLabels.head:  # A checkpoint's classes are in its own order, and ours sorted.
                order = [config.labels.numbers[label] for label in task.labels.names]
                weights |= {kind: weights[kind][order] for kind in ("weight", "bias")}
            network.heads[name].load_state_dict(weights)
        answering = [set(heads) - {WORD_HEAD} for heads in (kept, before.heads, network.heads)]
        if answering[0] == answering[1] == answering[2]:
            network.blend.load_state_dict(before.blend.state_dict())
        for objective in task.objectives():
            if objective.head not in kept:
                source = self.before.part(part) if (part := self._writer()[1]) else self.before
                useful = [source.heads[each] for each in objective.starts_from if each in source.heads]
                objective.start_head(network, corpus, useful[0].state_dict() if useful else {})

    @property
    def _offers(self) -> frozenset[str]:
        return MODELS[self.model].offers

    def _earlier(self, task: Task) -> tuple[RunConfig, str | None]:
        """The earlier run; or if that was a mixture, its part for this task and that part's name."""
        fitting = (name for name, part in self.config.parts.items() if part.task == task.name)
        same = [name for name in fitting if self.config.parts[name].labels.names == task.labels.names]
        return (self.config.part(same[0]), same[0]) if same else (self.config, None)

    def _writer(self) -> tuple[RunConfig, str | None]:
        """As `_earlier`, but the part that writes, if one does."""
        writing = [name for name, part in self.config.parts.items() if part.labels.pieces]
        return (self.config.part(writing[0]), writing[0]) if writing else (self.config, None)

    def _kept_heads(self, task: Task) -> set[str]:
        config = self._earlier(task)[0]
        before = config.labels
        same_labels = (task.labels.names, task.labels.several) == (sorted(before.names), before.several)
        same_labels &= task.labels.predicates == before.predicates
        return {
            each.head
            for each in task.objectives()
            if each.head in config.heads
            and (same_labels or not each.needs_labels)
            and (each.head != WRITER or task.labels.pieces == before.pieces)
            # Those guess the old extractor's output.
            and not (self.sight and each.learns_from in ("image", *CLIP_ROLES))
        }
