"""One file for each task: its columns, head, loss, prediction and metrics."""

from chiasm.errors import SettingsError, suggest
from chiasm.tasks.base import Task
from chiasm.tasks.classify import Classify
from chiasm.tasks.pretraining import Pretraining
from chiasm.tasks.retrieval import Retrieval

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Retrieval, Pretraining)}


def find_task(name: str) -> type[Task]:
    if name not in TASKS:
        raise SettingsError(f"Unknown task {name!r}. {suggest(name, TASKS)}")
    return TASKS[name]
