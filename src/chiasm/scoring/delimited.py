"""Submissions with no header, whose lines are cells between commas."""

import csv
from pathlib import Path

from chiasm.data.formats.reading import blaming


def read_cells(path: Path) -> list[tuple[str, list[str]]]:
    """Each line that is not blank, with its place for `blaming`."""
    with blaming(path), path.open(encoding="utf-8-sig", newline="") as lines:
        reader = csv.reader(lines)
        rows = [(f"line {reader.line_num}", [cell.strip() for cell in row]) for row in reader]
    return [(place, cells) for place, cells in rows if any(cells)]
