"""Which row each draw of a training takes. It follows from the seed and the draw's number alone."""

from collections.abc import Sequence

import numpy as np

_PATTERN_LENGTH = 1000


class RowOrder:
    """Each table is shuffled anew for each pass over it. Without `weights`, all the rows are one table."""

    def __init__(
        self,
        tables: Sequence[int],
        weights: Sequence[float] | None,
        entropy: Sequence[int],
        groups: Sequence[int] | None = None,  # Rows with the same number are drawn one after another.
    ) -> None:
        self.groups = None if groups is None else np.array(groups)
        numbers = np.array(tables) * bool(weights)
        self.rows = [np.flatnonzero(numbers == table) for table in range(len(weights or [1]))]
        shares = np.array(weights or [1.0]) * [len(rows) > 0 for rows in self.rows]
        self.counts = np.ceil(shares / shares.sum() * _PATTERN_LENGTH).astype(int).tolist()
        # Each table's turns are spread evenly, so that every batch holds about its share.
        turns = [((turn + 0.5) / n, table, turn) for table, n in enumerate(self.counts) for turn in range(n)]
        self.pattern, self.entropy = [turn[1:] for turn in sorted(turns)], entropy
        self._shuffled: dict[int, tuple[int, np.ndarray]] = {}

    def __getitem__(self, draw: int) -> int:
        rounds, place = divmod(draw, len(self.pattern))
        table, turn = self.pattern[place]
        epoch, place = divmod(rounds * self.counts[table] + turn, len(self.rows[table]))
        if self._shuffled.get(table, (None,))[0] != epoch:
            rng = np.random.default_rng([*self.entropy, epoch, table])
            rows = rng.permutation(self.rows[table])
            if self.groups is not None:
                rows = rows[np.argsort(rng.permutation(len(self.groups))[self.groups[rows]], kind="stable")]
            self._shuffled[table] = epoch, rows
        return int(self._shuffled[table][1][place])
