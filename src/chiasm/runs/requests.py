"""What a run is asked to do: the modalities that a request names, and the columns that it then reads."""

from collections.abc import Sequence

from chiasm.config import MODALITIES, as_names, flag
from chiasm.data.columns import INPUT_ROLES, Needs
from chiasm.data.labels import LabelSet
from chiasm.errors import SettingsError, listing, suggest
from chiasm.runs.folder import RunConfig
from chiasm.tasks import find_task
from chiasm.tasks.base import Task
from chiasm.tasks.cluster import Cluster
from chiasm.tasks.subset_retrieval import SubsetRetrieval

Modalities = str | Sequence[str]  # as "text,table" or ["text", "table"]


def readable(config: RunConfig) -> list[str]:
    """Without towers, a model knows only the modalities that it was trained on."""
    known = INPUT_ROLES if "towers" in config.offers else config.sources
    return [role for role in MODALITIES if role in known]


def named_modalities(config: RunConfig, given: Modalities, option: str) -> list[str]:
    for name in (names := as_names(given)) or [""]:
        if name not in MODALITIES:
            raise SettingsError(f"{flag(option)} cannot be {name!r}. {suggest(name, MODALITIES)}")
        if name not in readable(config):
            raise SettingsError(f"This run reads no {name}, only: {listing(readable(config))}.")
    return list(dict.fromkeys(names))


def task_on_vectors(
    config: RunConfig,
    task: str | None,
    query: Modalities | None,
    gallery: Modalities | None,
    clusters: int | None,
) -> Task | None:
    """If the request is one that needs no head, but only the rows' vectors. Its options imply its task."""
    given = {"query": query, "gallery": gallery}
    sides = {
        side: named_modalities(config, roles, side) for side, roles in given.items() if roles is not None
    }
    implied = Cluster.name if clusters is not None else SubsetRetrieval.name if sides else config.task
    name, settings = find_task(task or implied).name, config.settings
    if sides or name == Cluster.name:  # In place of those that it was trained with.
        settings = settings.model_copy(update=dict.fromkeys(given) | sides)
    if name == Cluster.name and gallery is None:
        return Cluster(settings, config.offers, clusters)
    if name == SubsetRetrieval.name and clusters is None and (sides or "modalities" in config.offers):
        return SubsetRetrieval(settings, LabelSet(), config.offers)
    if sides or clusters is not None:
        raise SettingsError("--query and --gallery are for retrieval; --query and --clusters for cluster.")
    return None


def needs_of(config: RunConfig, task: Task, with_targets: bool) -> Needs:
    """The inputs that training read. One that it never saw missing may not be missing now."""
    required = [role for role in task.needs.required if with_targets or role in MODALITIES]
    welcome = ("tags",) * ("tags" in config.offers) + task.scored_by * with_targets
    if isinstance(task, Cluster | SubsetRetrieval):
        asked = dict.fromkeys([*(task.settings.query or ()), *(task.settings.gallery or ())])
        return Needs(
            tuple(required), tuple(asked or readable(config)), every_column=bool(asked), welcome=welcome
        )
    read = [role for role in task.needs_for(config.offers).optional if role in config.sources]
    relied_on = () if task.hides_inputs else config.always_filled
    return Needs(
        (*required, *(role for role in read if role in relied_on)),
        tuple(role for role in read if role not in relied_on),
        every_column="modalities" not in config.offers,
        welcome=welcome,
    )
