"""One input in place of a table, and how a prediction names its row."""

from pathlib import Path
from typing import Any

from chiasm.config import TableSettings
from chiasm.data.columns import Needs
from chiasm.data.examples import Row, writable
from chiasm.data.rows import read_rows
from chiasm.data.tables import Data
from chiasm.errors import DataError, SettingsError


def one_or_the_other(data: Data, **inputs: Any) -> dict[str, Any]:
    given = {role: value for role, value in inputs.items() if value is not None}
    if (data is None) == (not given):
        raise SettingsError("Give either data, or one input's --image and --text.")
    return given


def one_row(given: dict[str, Any], needs: Needs, reading: TableSettings) -> Row:
    reads = list(dict.fromkeys([*needs.required, *needs.optional, *needs.welcome]))
    if unread := [role for role in given if role not in reads]:
        raise DataError(f"Cannot use the {unread[0]}: this reads only {' and '.join(reads)}.")
    if lacking := [role for role in needs.required if role not in given]:
        raise DataError(f"This run needs {' and '.join(needs.required)}, but got no {lacking[0]}.")
    return read_rows(
        [dict.fromkeys(reads) | given], needs, reading.model_copy(update={"column": {}, "separator": None})
    ).all[0]


def heading(row: Row) -> dict[str, str]:
    """Enough for a reader of the predictions to tell which row one is for."""
    paths = [str(picture.source) for picture in row.example.pictures if isinstance(picture.source, Path)]
    cells = {
        "id": row.id,
        "benchmark": row.benchmark,
        "image": writable("; ".join(paths)),
        "text": row.example.text,
    }
    clips = (clip for clip in row.example.clips if isinstance(clip.source, Path) and not clip.is_track)
    cells |= {clip.role: writable(str(clip.source)) for clip in clips}
    return {name: cell for name, cell in cells.items() if cell}
