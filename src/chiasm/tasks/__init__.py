"""One file for each task: its columns, head, loss, prediction and metrics."""

from chiasm.errors import SettingsError, suggest
from chiasm.models.base import Branch
from chiasm.tasks.base import Task
from chiasm.tasks.choice import Choice
from chiasm.tasks.classify import Classify
from chiasm.tasks.cluster import Cluster
from chiasm.tasks.generate import Generate
from chiasm.tasks.grounding import Grounding
from chiasm.tasks.modality_pretraining import ModalityPretraining
from chiasm.tasks.navigate import Navigate
from chiasm.tasks.pretraining import Pretraining
from chiasm.tasks.relation import Relations
from chiasm.tasks.retrieval import Retrieval
from chiasm.tasks.subset_retrieval import SubsetRetrieval
from chiasm.tasks.vqa import Vqa

# Those that a model trains for.
TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Classify, Retrieval, Vqa, Choice, Grounding, Relations, Generate, Navigate, Pretraining)
}

_ALL = TASKS | {Cluster.name: Cluster}
_OF_FIVE_MODALITIES: dict[str, type[Task]] = {
    task.name: task for task in (SubsetRetrieval, ModalityPretraining)
}


def find_task(name: str, offers: frozenset[Branch] = frozenset()) -> type[Task]:
    """In the form that fits a model."""
    if name not in _ALL:
        raise SettingsError(f"Unknown task {name!r}. {suggest(name, _ALL)}")
    return _OF_FIVE_MODALITIES.get(name, _ALL[name]) if "modalities" in offers else _ALL[name]
