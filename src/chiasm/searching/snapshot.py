"""One version of an index's table, to read: filters, nearest vectors and rows."""

import json
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from chiasm.console import log
from chiasm.errors import SettingsError, suggest
from chiasm.searching import lance
from chiasm.searching.conditions import ORDERINGS, Condition, Filter
from chiasm.searching.fields import Column, magnitude
from chiasm.searching.lance import Expr, col, lit

MOST_EXACT_ROWS = 100_000

_ORDER = dict(zip(ORDERINGS, (operator.lt, operator.le, operator.gt, operator.ge), strict=True))
_REMEMBERED_FILTERS, _MOST_SUGGESTED, _LONGEST_QUOTED = 16, 2000, 50
# A text lies far from all photos, so its best ones are spread over many of the sqrt(rows) partitions.
PROBED_PARTITIONS = 120
_REFINED = 3  # times as many as are asked for are scored again from their whole vectors

Hits = dict[int, dict[str, Any]]  # rows and their results, best first


class Snapshot:
    """Rows are named by their `_rowid`. Of one item's rows, the first that passes a filter stands for it."""

    def __init__(self, table: lance.Table) -> None:
        self.table, self.columns, self.rows = table, Column.among(table.schema.names), table.count_rows()
        self.passing = lru_cache(_REMEMBERED_FILTERS)(self._passing)
        self._checked: set[Column] = set()

    @classmethod
    def open(cls, path: Path, must_exist: bool) -> "Snapshot | None":
        """None if nothing has been written yet."""
        if (table := lance.open_table(path)) is None and must_exist:
            raise lance.StorageError(f"{path} is missing. Run `chiasm index` again.")
        return None if table is None else cls(table)

    def nearest(self, vector: np.ndarray, count: int, where: Filter) -> Hits:
        """The items with the greatest dot products."""
        if self.rows > MOST_EXACT_ROWS:
            return self._probe(vector, count, where)
        (rows, order, matrix), passing = self._matrix, self.passing(where)
        # Unlike BLAS, `einsum` gives equal vectors equal scores, and starts no threads to vie with torch's.
        scores = np.einsum("ij,j->i", matrix, vector)[order[np.searchsorted(rows, passing, sorter=order)]]
        best = np.argsort(-scores, kind="stable")[:count]
        found = passing[best].tolist()
        return dict(zip(found, map(_scored, self.shown(found), scores[best].tolist()), strict=True))

    def shown(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        cells = lance.take(self.table, rows, ["shown"])["shown"].to_pylist() if rows else ()
        return list(map(json.loads, cells))

    def inputs(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Each row's `image`, a list of paths or of files' contents; its `text`; and its `tags`."""
        found = []
        for record in lance.take(self.table, rows, ["inputs", "photos"]).to_pylist() if rows else ():
            inputs = json.loads(record["inputs"])
            both = zip(inputs["image"], record["photos"], strict=True)
            found.append(inputs | {"image": [Path(path) if path else content for path, content in both]})
        return found

    def row_of(self, name: str) -> int | None:
        return next(iter(lance.scan(self.table, ["id"], col("id") == lit(name))["_rowid"].to_pylist()), None)

    def expression(self, where: Filter) -> Expr | None:
        if not where:
            return None
        return _all([_any([_all(list(map(self._test, each))) for each in options]) for options in where])

    def explain(self, where: Filter) -> None:
        """When nothing passes, the likeliest cause is a value that no row has."""
        for each in (each for options in where for conditions in options for each in conditions):
            if each.operator == "=" and each.values and not len(self.passing((((each,),),))):
                cells = lance.scan(self.table, [each.column.text])[0].unique().drop_null()[:_MOST_SUGGESTED]
                known = filter(None, dict.fromkeys("\n".join(cells.to_pylist()).split("\n")))
                wanted = each.values[0][:_LONGEST_QUOTED]
                log.warning(f"No row's {each.column.name} is {wanted!r}. {suggest(wanted, known)}")
                return

    def _passing(self, where: Filter) -> np.ndarray:
        """One row for each item, in order."""
        found = lance.scan(self.table, ["item"], self.expression(where)).sort_by("_rowid")
        first = np.unique(found["item"].to_numpy(), return_index=True)[1]
        return found["_rowid"].to_numpy()[np.sort(first)]

    @cached_property
    def _matrix(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All rows, the order that sorts them, and their vectors."""
        found = lance.scan(self.table, ["vector"])
        rows = found["_rowid"].to_numpy()
        return rows, rows.argsort(), lance.as_matrix(found["vector"])

    def _probe(self, vector: np.ndarray, count: int, where: Filter) -> Hits:
        limit, test = count, self.expression(where)
        while True:
            query = self.table.search(vector, "vector").distance_type("dot").refine_factor(_REFINED)
            if test is None:
                query = query.nprobes(PROBED_PARTITIONS)
            else:  # The rows that pass may all lie in far partitions.
                query = query.where(test, prefilter=True).nprobes(self.rows)
            query = query.select(["item", "shown", "_distance"]).with_row_id(True).limit(limit)
            found, items = query.to_arrow().to_pylist(), dict[int, Any]()
            for each in sorted(found, key=lambda each: (each["_distance"], each["_rowid"])):
                items.setdefault(each["item"], each)
            if len(items) >= count or len(found) < limit:
                best = list(items.values())[:count]
                return {
                    row["_rowid"]: _scored(json.loads(row["shown"]), 1 - row["_distance"]) for row in best
                }
            limit *= 8  # Some items have many rows.

    def _test(self, condition: Condition) -> Expr:
        column, values, text = condition.column, condition.values, col(condition.column.text)
        if condition.operator == "~":
            return text.contains(values[0])
        if condition.operator in _ORDER:
            if (bound := magnitude(values[0])) is None:
                raise SettingsError(
                    f"{column.name} {condition.operator} takes a number such as 19.5 or a date such as "
                    f"2024-12-31, not {values[0]!r}."
                )
            self._check_numbers(column)
            return _ORDER[condition.operator](col(column.number), lit(bound))
        if not values:
            return lit(condition.operator == "!=")
        if column.has_lists:
            test = _any([text.contains(f"\n{each}\n") if each else text == lit("\n") for each in values])
        else:
            test = text.isin(values)
        return test if condition.operator == "=" else ~test

    def _check_numbers(self, column: Column) -> None:
        """A price written as 19,99 would otherwise be left out unnoticed."""
        if column in self._checked:
            return
        names = [column.text] + [column.number] * column.has_numbers
        filled = lance.scan(self.table, names, col(column.text) != lit(column.spell(())))
        others = filled.filter(filled[column.number].is_null()) if column.has_numbers else filled
        example = (
            f", such as {others[column.text][0].as_py().strip()[:_LONGEST_QUOTED]!r}" if len(others) else ""
        )
        if not column.has_numbers:
            raise SettingsError(
                f"{column.name} has no numbers as 19.5 or dates as 2024-12-31, only text{example}."
            )
        if example:
            log.warning(
                f"{len(others):,} cells of {column.name} are no number or date{example}, and are left out."
            )
        self._checked.add(column)


def _scored(shown: dict[str, Any], score: float) -> dict[str, Any]:
    return {"id": shown["id"], "image": shown["image"], "score": score} | shown


def _joined(join: Callable[[Expr, Expr], Expr], tests: list[Expr]) -> Expr:
    """As a balanced tree: a long chain would overflow the engine's stack."""
    half = len(tests) // 2
    return join(_joined(join, tests[:half]), _joined(join, tests[half:])) if half else tests[0]


def _all(tests: list[Expr]) -> Expr:
    return _joined(operator.and_, tests)


def _any(tests: list[Expr]) -> Expr:
    return _joined(operator.or_, tests)
