"""Changes to an index's table. Each is one commit, which a crash leaves whole or not at all."""

import math
import warnings
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from chiasm.console import log
from chiasm.searching import lance, snapshot
from chiasm.searching.fields import Column

ROWS_IN_FILE = 20_000  # A small change then rewrites little.

_IDS_AT_ONCE = 10_000


class Writer:
    """The caller holds the folder's claim."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._writing():
            # `before` stays as the table was, so that a vector can be copied from a row since replaced.
            self.table, self.before = lance.open_table(path), lance.open_table(path)

    def stored(self) -> list[dict[str, Any]]:
        if self.before is None:
            return []
        with self._writing():
            return lance.scan(self.before, ["id", "state", "content", "marks", "digests"]).to_pylist()

    def stored_vectors(self, rows: Sequence[int]) -> np.ndarray:
        with self._writing():
            return lance.as_matrix(lance.take(self.before, rows, ["vector"])["vector"])

    def put(
        self, records: list[dict[str, Any]], vectors: np.ndarray, columns: Sequence[Column], are_new: bool
    ) -> None:
        """In place of any rows with these ids. A new column is empty in the rows that are yet to be put."""
        width = vectors.shape[1]
        wanted, flat = (
            lance.schema_of(columns, width),
            pa.FixedSizeListArray.from_arrays(vectors.ravel(), width),
        )
        with self._writing():
            had = wanted if self.table is None else self.table.schema
            if new := [field for field in wanted if field.name not in had.names]:
                self.table.add_columns(new)
            schema, place = pa.schema([*had, *new]), had.get_field_index("vector")
            rows = pa.Table.from_pylist(records, schema.remove(place)).add_column(place, schema[place], flat)
            if self.table is None:
                self.table = lance.connect(self.path.parent).create_table(self.path.stem, rows)
            elif are_new:
                self.table.add(rows)
            else:
                self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(
                    rows
                )

    def keep_columns(self, columns: Sequence[Column]) -> None:
        """Only once no row relies on the others."""
        with self._writing():
            if gone := set(self.table.schema.names) - set(lance.schema_of(columns, 1).names):
                self.table.drop_columns(sorted(gone))

    def drop(self, ids: Sequence[str]) -> None:
        with self._writing():
            for start in range(0, len(ids), _IDS_AT_ONCE):
                self.table.delete(lance.col("id").isin(ids[start : start + _IDS_AT_ONCE]))

    def finish(self, partitioned_rows: int) -> int:
        """Index the vectors if they are many, and free the old versions. Returns `partitioned_rows` anew."""
        with self._writing():
            self._tidy()
            rows = self.table.count_rows()
            still_fits = self.before is not None and partitioned_rows / 2 <= rows <= 2 * partitioned_rows
            if rows > snapshot.MOST_EXACT_ROWS and not still_fits:
                log.info(f"Building the approximate index of {rows:,} vectors.")
                config = lance.IvfRq("dot", math.isqrt(rows), num_bits=5, max_iterations=20, sample_rate=128)
                self.table.create_index("vector", config=config)
                self.table.create_index("id", config=lance.BTree())
                partitioned_rows = rows
                self._tidy()
            self._tidy()  # Lance updates the approximate index last, after it has freed the old versions.
        return partitioned_rows

    def _tidy(self) -> None:
        """With no other writer, a file that no version names was left by a crash."""
        with warnings.catch_warnings(action="ignore"):  # It warns of readers, but ours try again.
            self.table.optimize(
                cleanup_older_than=timedelta(0),
                delete_unverified=True,
                compaction_options={"target_rows_per_fragment": ROWS_IN_FILE},
            )

    def _writing(self) -> Any:
        return lance.storing(self.path.parent, "write")
