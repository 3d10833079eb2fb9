"""What a run is asked to do: the modalities that a request names, and the columns that it then reads."""

from collections.abc import Sequence
from dataclasses import replace

from chiasm.config import MODALITIES, DecodingSettings, as_names, flag
from chiasm.data.columns import INPUT_ROLES, QUESTION_ROLES, TRUTH_ROLES, Needs
from chiasm.data.examples import Row
from chiasm.data.labels import LabelSet
from chiasm.errors import SettingsError, listing, suggest
from chiasm.runs.folder import RunConfig
from chiasm.tasks import find_task
from chiasm.tasks.base import Task
from chiasm.tasks.cluster import Cluster
from chiasm.tasks.generate import Generate
from chiasm.tasks.subset_retrieval import SubsetRetrieval

Modalities = str | Sequence[str]  # as "text,table" or ["text", "table"]


def readable(config: RunConfig) -> list[str]:
    """Without towers, a model knows only the modalities that it was trained on."""
    known = INPUT_ROLES if "towers" in config.offers else config.sources
    return [role for role in MODALITIES if role in known]


def part_for(config: RunConfig, task: str | None) -> str:
    """Which of a mixture's tasks is meant."""
    if task not in config.parts:
        raise SettingsError(f"This run has several tasks. Choose one with --task: {listing(config.parts)}.")
    return task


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


def set_decoding(task: Task, decoding: DecodingSettings) -> None:
    """In place of those of the run's settings that it gives."""
    if not (given := decoding.model_dump(exclude_none=True)):
        return
    if not isinstance(task, Generate):
        raise SettingsError(f"{flag(next(iter(given)))} is for a run that writes text, not for {task.name}.")
    if decoding.samples and (decoding.beams or 1) > 1:
        raise SettingsError("Choose one of --beams and sampling, which --temperature and --top-p ask for.")
    searches = {"temperature": None, "top_p": None} if decoding.beams else {}
    task.settings = task.settings.model_copy(update=searches | given)


def asked_modalities(task: Task) -> list[str]:
    """Empty for all."""
    if not isinstance(task, Cluster | SubsetRetrieval):
        return []
    return list(dict.fromkeys([*(task.settings.query or ()), *(task.settings.gallery or ())]))


def only(rows: list[Row], roles: Sequence[str]) -> list[Row]:
    """The rows without their other modalities, which then need no extracting."""

    def cut(row: Row) -> Row:
        example = row.example.only(roles)
        return (
            replace(row, example=example)
            if example.modalities
            else row.failing(f"it has no {' or '.join(roles)}")
        )

    return [row if row.fault or not roles else cut(row) for row in rows]


def needs_of(config: RunConfig, task: Task, with_targets: bool) -> Needs:
    """The inputs that training read. One that it never saw missing may not be missing now."""
    required = [role for role in task.needs.required if with_targets or role not in TRUTH_ROLES]
    welcome = ("tags",) * bool(
        "tags" in config.offers or task.settings.require_tags
    ) + task.scored_by * with_targets
    welcome += tuple(role for role in task.needs.welcome if role in QUESTION_ROLES)
    if isinstance(task, Cluster | SubsetRetrieval):
        # The others are read too, to tell whether a row was trained on.
        asked, known = asked_modalities(task), readable(config)
        welcome += tuple(role for role in known if asked and role not in asked)
        return Needs(tuple(required), tuple(asked or known), every_column=bool(asked), welcome=welcome)
    read = [role for role in task.needs_for(config.offers).optional if role in config.sources]
    if isinstance(task, Generate) and "target" not in config.sources:  # It only ever wrote captions.
        read = [role for role in read if role not in ("text", "table")]
    # One question may well have none of these, and any model can read a context.
    spare = [
        role for role in task.needs.optional if role == "context" or (role == "mentions" and role in read)
    ]
    read, welcome = [role for role in read if role not in spare], (*welcome, *spare)
    relied_on = () if task.hides_inputs else config.always_filled
    return Needs(
        (*required, *(role for role in read if role in relied_on)),
        tuple(role for role in read if role not in relied_on),
        every_column="modalities" not in config.offers,
        welcome=welcome,
        sizes=task.needs.sizes,
        goal=task.needs.goal and with_targets,
        facts=task.needs.facts,
    )
