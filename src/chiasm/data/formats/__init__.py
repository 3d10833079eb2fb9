"""Importers: a public dataset, as it is shipped, to rows. One file for each."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chiasm.config import PathLike
from chiasm.console import log
from chiasm.data.formats import flickr8k
from chiasm.data.output import check_output, write_rows
from chiasm.errors import DataError, SettingsError, suggest

# (source, folder of photos if given) -> rows whose `image` is a Path
Importer = Callable[[Path, Path | None], list[dict[str, Any]]]

FORMATS: dict[str, Importer] = {"flickr8k": flickr8k.read}


def import_dataset(format: str, source: PathLike, output: PathLike, images: PathLike | None = None) -> int:
    """Write a public dataset as rows for `pretrain` and `finetune`. Returns how many."""
    if format not in FORMATS:
        raise SettingsError(f"Unknown format {format!r}. {suggest(format, FORMATS)}")
    source, output = Path(source), Path(output)
    check_output(output, source)
    for path in (source, images):
        if path is not None and not Path(path).exists():
            raise DataError(f"There is no file or folder at {path}.")
    rows = FORMATS[format](source, None if images is None else Path(images))
    folder = output.parent.resolve()
    write_rows(output, [row | {"image": _portable(row["image"], folder)} for row in rows])
    splits = Counter(row["split"] for row in rows)
    log.info(f"Wrote {len(rows):,} rows to {output} ({', '.join(f'{n:,} {s}' for s, n in splits.items())}).")
    return len(rows)


def _portable(photo: Path, folder: Path) -> str:
    """Relative when the photo lies under the table's folder, so that the two can move together."""
    photo = Path(os.path.abspath(photo))  # noqa: PTH100 (`resolve` would ask the disk for every row)
    return (photo.relative_to(folder) if photo.is_relative_to(folder) else photo).as_posix()
