"""An index in use."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from chiasm.config import MODALITIES, HardwareSettings, PathLike, read_settings
from chiasm.data import photos
from chiasm.data.examples import writable
from chiasm.errors import ChiasmError, DataError, RunError, SettingsError, suggest
from chiasm.files import stamp
from chiasm.searching.conditions import Where, read_filter
from chiasm.searching.folder import IndexFolder
from chiasm.searching.pinning import open_model, open_pinned

if TYPE_CHECKING:
    from chiasm.runs.run import Run
    from chiasm.searching.embedding import Embedder
    from chiasm.searching.indexing import Changes
    from chiasm.searching.reranking import Reranker
    from chiasm.searching.snapshot import Snapshot

MOST_RESULTS, MOST_RERANKED = 10_000, 1_000

Result = dict[str, Any]  # `id`, `image`, `score`, and the row's own fields

_T = TypeVar("_T")


class NoSuchPhoto(DataError, KeyError):
    """The index has no such item, or the item no photo."""

    __str__ = DataError.__str__  # KeyError's would quote the message.


@dataclass(frozen=True)
class _Request:
    inputs: dict[str, Any]
    k: int
    where: Where


class Index:
    """An index folder, opened. It follows later updates, and loads its model for the first search.

    `model` says where that is, if it has moved. `settings` are `device` and `precision`.
    """

    def __init__(self, path: PathLike, model: "Run | PathLike | None" = None, **settings: Any) -> None:
        self._hardware = read_settings(HardwareSettings, settings).model_dump(exclude_unset=True)
        self._folder, self._model = IndexFolder(path), model
        self._manifest = self._folder.read()
        self.path, self.of = self._folder.path, tuple(self._manifest.of)
        self.changes: Changes | None = None  # if `chiasm.index` returned it
        self._opened: tuple[str, Snapshot | None] | None = None
        self._last_reranker: tuple[object, Reranker] | None = None

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r}, model={self._manifest.model.name!r}, of={self.of!r})"

    def __len__(self) -> int:
        return self.count()

    @cached_property
    def run(self) -> "Run":
        """The model that made it. Any other is refused."""
        return open_pinned(self._manifest.model, self.path, self._model, self._hardware)[0]

    @property
    def columns(self) -> list[str]:
        """Those that `where` can name."""
        return self._read(lambda now: [column.name for column in now.columns], [])

    def count(self, where: Where = None) -> int:
        """Of items. Rows that name the same photo, such as its captions, are one."""
        return self._read(lambda now: len(now.passing(read_filter(where, now.columns))), 0)

    def items(self, limit: int = 100, offset: int = 0, where: Where = None) -> list[Result]:
        """A page of them, with no `score`."""
        _check_count("limit", limit, MOST_RESULTS, least=0)
        _check_count("offset", offset, np.iinfo(np.int64).max, least=0)

        def page(now: "Snapshot") -> list[Result]:
            return now.shown(now.passing(read_filter(where, now.columns))[offset:][:limit].tolist())

        return self._read(page, [])

    def photo(self, id: str) -> Path | bytes:
        """An item's first photo: its path, or its file's content if the data held that."""

        def of_row(now: "Snapshot") -> list[Path | bytes]:
            row = now.row_of(writable(str(id)))
            return [] if row is None else now.inputs([row])[0]["image"]

        found = self._read(of_row, list[Path | bytes]())[:1]
        if "image" not in self.of:  # Nothing has shown these to be photos.
            found = [
                each for each in found if isinstance(each, bytes) or each.suffix.lower() in photos.SUFFIXES
            ]
        if not found:
            raise NoSuchPhoto(f"This index has no photo with the id {id!r}.")
        return found[0]

    def search(
        self,
        text: str | None = None,
        *,
        image: Any = None,
        table: Mapping[str, Any] | None = None,
        video: Any = None,
        audio: Any = None,
        k: int = 10,
        where: Where = None,
        rerank: "Run | PathLike | None" = None,
        candidates: int | None = None,
    ) -> list[Result]:
        """The `k` items most like all of the inputs together, among those that pass `where`.

        A `rerank` run orders the best `candidates` again, and each score is then its chance of a match.
        """
        query = {"text": text, "image": image, "table": table, "video": video, "audio": audio}
        return self.search_many([query], k=k, where=where, rerank=rerank, candidates=candidates)[0]

    def search_many(
        self,
        queries: Sequence[Mapping[str, Any]],
        *,
        k: int = 10,
        where: Where = None,
        rerank: "Run | PathLike | None" = None,
        candidates: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """`search` for each query, embedded in one batch. A query may have a `k` and a `where` of its own.

        With `return_exceptions`, a bad query fails alone: its `ChiasmError` stands in place of its results.
        """
        if candidates is not None:
            _check_count("--candidates", candidates, MOST_RERANKED)
        most = MOST_RESULTS if rerank is None else MOST_RERANKED
        outcomes: list[Any] = list(queries)

        def advance(step: Callable[[Any], Any]) -> None:
            for number, outcome in enumerate(outcomes):
                try:
                    outcomes[number] = outcome if isinstance(outcome, ChiasmError) else step(outcome)
                except ChiasmError as error:
                    if not return_exceptions:
                        raise
                    outcomes[number] = error

        advance(lambda query: self._request({"k": k, "where": where}, query, most))
        if inputs := [each.inputs for each in outcomes if isinstance(each, _Request)]:
            reranker = None if rerank is None else self._reranker(rerank)
            vectors = iter(self._embedder.queries(inputs))
            advance(lambda request: self._answer(request, next(vectors), reranker, candidates))
        return outcomes

    def _request(self, usual: dict[str, Any], query: Mapping[str, Any], most: int) -> _Request:
        """Checked before any model loads."""
        if not isinstance(query, Mapping):
            raise SettingsError(f"A query is a mapping such as {{'text': ...}}, not {type(query).__name__}.")
        for name in query.keys() - {*MODALITIES, *usual}:
            raise SettingsError(f"A query has no {name!r}. {suggest(str(name), [*MODALITIES, *usual])}")
        given = usual | {name: value for name, value in query.items() if value is not None}
        if isinstance(given.get("text"), str) and not given["text"].strip():
            del given["text"]
        if not (inputs := {role: given[role] for role in MODALITIES if role in given}):
            raise SettingsError("Give words or an --image to search by.")
        _check_count("k", given["k"], most)
        self._read(lambda now: now.expression(read_filter(given["where"], now.columns)), None)
        return _Request(inputs, given["k"], given["where"])

    def _answer(
        self,
        request: _Request,
        vector: np.ndarray | ChiasmError,
        reranker: "Reranker | None",
        candidates: int | None,
    ) -> list[Result]:
        if isinstance(vector, ChiasmError):
            raise vector
        count = max(request.k, candidates or reranker.candidates) if reranker else request.k

        def nearest(now: "Snapshot") -> tuple[list[Result], list[dict[str, Any]]]:
            where = read_filter(request.where, now.columns)
            if not (hits := now.nearest(vector, count, where)):
                now.explain(where)
            return list(hits.values()), now.inputs(list(hits)) if reranker else []

        results, items = self._read(nearest, (list[Result](), list[dict[str, Any]]()))
        return (reranker.reorder(request.inputs, self.of, results, items) if reranker else results)[
            : request.k
        ]

    @cached_property
    def _embedder(self) -> "Embedder":
        from chiasm.searching.embedding import Embedder

        return Embedder(self.run, self.of)

    def _reranker(self, model: "Run | PathLike") -> "Reranker":
        from chiasm.searching.reranking import Reranker

        if (last := self._last_reranker) is None or last[0] != model:
            if not isinstance(model, str | os.PathLike):
                run = model
            else:
                run = self.run if self._manifest.model.is_named(model) else open_model(model, self._hardware)
            self._last_reranker = last = model, Reranker(run)
        return last[1]

    def _read(self, read: Callable[["Snapshot"], _T], of_empty: _T) -> _T:
        """On the newest version. An update frees the older ones' files as it ends, perhaps in mid-read."""
        from chiasm.searching.lance import StorageError, storing

        def attempt() -> _T:
            with storing(self.path, "read"):
                return of_empty if (now := self._newest()) is None else read(now)

        try:
            return attempt()
        except StorageError:
            self._opened = None
            return attempt()

    def _newest(self) -> "Snapshot | None":
        from chiasm.searching.snapshot import Snapshot

        opened, version = self._opened, stamp(self._folder.manifest)
        if opened is None or opened[0] != version:
            manifest = self._folder.read()
            if (manifest.model.digest, manifest.of) != (self._manifest.model.digest, self._manifest.of):
                raise RunError(f"{self.path} has been made anew with other vectors. Open it again.")
            snapshot = Snapshot.open(self._folder.table(manifest), must_exist=bool(manifest.settled))
            self._opened = opened = version, snapshot
        return opened[1]


def _check_count(name: str, count: Any, most: int, least: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not least <= count <= most:
        raise SettingsError(f"{name} must be a whole number from {least} to {most:,}, not {count!r}.")
