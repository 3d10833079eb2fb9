"""Where a download keeps its annotation files and its photos."""

import os
from pathlib import Path

from chiasm.data.formats.reading import blaming
from chiasm.errors import DataError


def annotation_files(source: Path, *patterns: str) -> list[Path]:
    """`source` if it is a file; else what the patterns match in it, or in the folders just below."""
    if not source.is_dir():
        return [source]
    for depth in ("", "*/"):
        found = {path for pattern in patterns for path in source.glob(depth + pattern)}
        if found := {path for path in found if path.is_file() and not path.name.startswith(".")}:
            return sorted(found)
    raise DataError(f"Cannot find {' or '.join(patterns)} in {source}.")


def names_in(folder: Path) -> frozenset[str]:
    """Empty if there is no such folder."""
    with blaming(folder):
        return frozenset(os.listdir(folder) if folder.is_dir() else ())  # noqa: PTH208 (no Path for each)
