"""What is to be exported, and the reasons why a run cannot be."""

from collections.abc import Sequence
from dataclasses import dataclass

from chiasm.config import CLIP_ROLES
from chiasm.encoders.patches import TowersConfig
from chiasm.encoders.stored import StoredConfig
from chiasm.errors import RunError
from chiasm.runs.folder import RunConfig
from chiasm.runs.requests import needs_of
from chiasm.runs.run import Run
from chiasm.tasks import Classify, Retrieval, Vqa
from chiasm.tasks.base import Task


@dataclass(frozen=True)
class Request:
    run: Run  # of one task
    task: Task
    roles: frozenset[str]  # the inputs that the file takes
    required: frozenset[str]  # those of them that no row may lack
    labels: Sequence[str] | None  # a zero-shot model's

    @classmethod
    def of(cls, whole: Run, task_name: str | None, labels: Sequence[str] | None) -> "Request":
        run, task = whole.answering(task_name, labels)
        if obstacle := _obstacle(run.config, task):
            raise RunError(f"Cannot export {run.path}: {obstacle}.")
        needs, config = needs_of(run.config, task, with_targets=False), run.config
        has_context = "context" in task.needs.optional and (
            "context" in config.sources or config.settings.facts
        )
        roles = {"image"} if labels else {*needs.required, *needs.optional, *["context"] * bool(has_context)}
        return cls(run, task, frozenset(roles), frozenset(needs.required), labels)

    @property
    def reads_photos(self) -> bool:
        return "image" in self.roles

    @property
    def reads_context(self) -> bool:
        return not self.roles.isdisjoint({"table", "context"})

    @property
    def reads_words(self) -> bool:
        return "text" in self.roles or self.reads_context

    @property
    def is_exclusive(self) -> bool:
        """Whether a row's chances sum to 1."""
        return isinstance(self.task, Classify) and not self.task.labels.several

    @property
    def table_is_modality(self) -> bool:
        return "modalities" in self.run.config.offers


def _obstacle(config: RunConfig, task: Task) -> str | None:
    extractor, architecture = config.extractor, config.architecture
    if "modalities" in config.offers and not isinstance(task, Classify):
        return f"{config.model} is exported for classify and vqa only"
    if type(task) not in (Classify, Vqa, Retrieval):
        return f"it answers {task.name}, and only classify, vqa and retrieval have an ONNX form"
    if isinstance(extractor, TowersConfig) and extractor.shape.pixels.fit == "flexible":
        return "its towers (NaFlex) give each photo a grid of its own. Those of a fixed size can be exported"
    if isinstance(extractor, StoredConfig) and not extractor.published:
        return f"it saw photos through {extractor.made_by}, which was not converted"
    if clips := [role for role in CLIP_ROLES if role in architecture.clip_widths]:
        return f"it reads {' and '.join(clips)}, which only Chiasm can decode into features"
    if architecture.options.get("missing") == "zeros":
        return "it was trained with --missing zeros"
    return None
