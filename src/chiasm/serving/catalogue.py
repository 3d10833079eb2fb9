"""The runs and indexes that are served, by name, and what each can be asked."""

import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from chiasm.config import PathLike
from chiasm.data.examples import writable
from chiasm.errors import SettingsError, listing
from chiasm.runs.folder import RunConfig
from chiasm.runs.requests import needs_of, readable
from chiasm.runs.run import Run
from chiasm.runs.verbs import load
from chiasm.runs.zero_shot import ZeroShot
from chiasm.searching.folder import IndexFolder
from chiasm.searching.index import Index
from chiasm.serving.bodies import Predict
from chiasm.tasks.classify import Classify
from chiasm.tasks.generate import Generate
from chiasm.tasks.subset_retrieval import SubsetRetrieval

_T = TypeVar("_T")

_PATH = re.compile(r"""(?<![^\s'"(])(?:/|[A-Za-z]:\\|\\\\)[^\s'"]*[^\s'".,:;)]""")
_FLAG = re.compile(r"(`[^`]*`)|(?<!\S)--(?=[a-z])")  # but for those in a quoted command


class NotServed(SettingsError):
    """A request names a run, an index or an item that is not there."""


@dataclass(frozen=True)
class Ability:
    """One way to ask a run."""

    task: str  # what a request calls it
    kind: str  # the same, but for a mixture's `vqa-2`
    required: list[str]
    optional: list[str]


@dataclass(frozen=True)
class RunInfo:
    name: str
    model: str
    tasks: list[Ability]
    embeds: list[str]
    fuses: bool  # It can then draw heat maps, and rerank if it does retrieval.


@dataclass(frozen=True)
class IndexInfo:
    name: str
    items: int
    columns: list[str]
    reads: list[str]


class Catalogue:
    def __init__(self, sources: "Sequence[Run | Index | PathLike]", hardware: Mapping[str, Any]) -> None:
        self.runs, self.indexes = dict[str, Run](), dict[str, Index]()
        for source in sources:
            opened = source if isinstance(source, Run | Index) else _open(source, hardware)
            name = first = writable(Path(os.path.abspath(opened.path)).name)  # noqa: PTH100
            for number in range(2, len(sources) + 2):
                if name in self.runs or name in self.indexes:
                    name = f"{first}-{number}"
            if isinstance(opened, Run):
                self.runs[name] = opened
            else:
                self.indexes[name] = opened

    def run(self, name: str | None) -> Run:
        return _named(self.runs, name, "run")

    def index(self, name: str | None) -> Index:
        return _named(self.indexes, name, "index")

    def describe_runs(self) -> list[RunInfo]:
        return [
            RunInfo(
                name, run.config.model, abilities(run), readable(run.config), "fusion" in run.config.offers
            )
            for name, run in self.runs.items()
        ]

    def describe_indexes(self) -> list[IndexInfo]:
        return [
            IndexInfo(name, len(index), list(index.columns), readable(index.run.config))
            for name, index in self.indexes.items()
        ]

    def warm_up(self) -> None:
        """Load the weights now: a damaged run is then told at the start, and no client waits for them."""
        Image.linear_gradient("L").save(photo := io.BytesIO(), "PNG")
        usual: dict[str, Any] = {"image": photo.getvalue(), "text": "a photo"}
        if_required = {"choices": ["yes", "no"], "boxes": [[0, 0, 128, 128], [128, 128, 256, 256]]}
        for run in self.runs.values():
            if not (tasks := abilities(run)):
                run.embed_each([{role: usual.get(role) for role in readable(run.config)}])
            for each in (each for each in tasks if "labels" not in each.required):
                inputs = {role: usual.get(role) for role in each.optional}
                inputs |= {role: (usual | if_required).get(role, "a") for role in each.required}
                run.predict_each([inputs], task=each.task)
        for index in self.indexes.values():
            index.search_many([{role: value} for role, value in usual.items()], return_exceptions=True)

    def for_clients(self, error: object) -> str:
        """The Python API's message, with names in place of the server's paths, and fields for flags."""
        message = str(error)
        served: dict[str, Run | Index] = {**self.runs, **self.indexes}
        for name, each in sorted(served.items(), key=lambda item: -len(str(item[1].path))):
            message = message.replace(str(each.path), name)
        return writable(_FLAG.sub(r"\1", _PATH.sub("a file", message)))


def abilities(run: Run) -> list[Ability]:
    config = run.config
    if config.parts:
        return [replace(each, task=name) for name in config.parts for each in _trained(config.part(name))]
    by_names = Ability(Classify.name, Classify.name, ["labels"], ["image", "text"])
    return [by_names] * isinstance(run, ZeroShot) + _trained(config)


def _trained(config: RunConfig) -> list[Ability]:
    """The tasks that have a head, and need nothing that a request cannot give, such as a building."""
    found, fields, stand_in = [], Predict.model_fields, config.new_task().predicts_as
    for task in map(config.new_task, (stand_in, Generate.name) if stand_in else (config.task,)):
        needs = needs_of(config, task, with_targets=False)
        has_head = any(each.head in config.heads for each in task.objectives())
        if (has_head or isinstance(task, SubsetRetrieval)) and all(role in fields for role in needs.required):
            optional = dict.fromkeys(role for role in (*needs.optional, *needs.welcome) if role in fields)
            found.append(Ability(task.name, task.name, list(needs.required), list(optional)))
    return found


def _open(source: PathLike, hardware: Mapping[str, Any]) -> Run | Index:
    return Index(source, **hardware) if IndexFolder(source).is_index() else load(source, **hardware)


def _named(served: Mapping[str, _T], name: str | None, kind: str) -> _T:
    if not served:
        raise NotServed(f"No {kind} is served here.")
    if name is None and len(served) > 1:
        raise SettingsError(f"Say which {kind}: {listing(served)}.")
    if name is not None and name not in served:
        raise NotServed(f"No {kind} of that name is served. Choose from: {listing(served)}.")
    return next(iter(served.values())) if name is None else served[name]
