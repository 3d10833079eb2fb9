"""Importers: a public dataset, as it is shipped, to rows. One file for each family."""

import gc
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from chiasm.config import PathLike
from chiasm.console import log
from chiasm.data.formats import (
    coco,
    entities,
    flickr8k,
    gqa,
    img2dataset,
    karpathy,
    kvqa,
    m5product,
    multi30k,
    nlvr,
    r2r,
    refcoco,
    snli_ve,
    vcr,
    visdial,
    visual_genome,
    vqa,
    vrd,
)
from chiasm.data.formats.reading import Row
from chiasm.data.output import check_output, write_rows
from chiasm.errors import DataError, SettingsError, listing, suggest

# (source, folder of photos if given) -> rows
Importer = Callable[[Path, Path | None], Iterable[Row]]

FORMATS: dict[str, Importer] = {
    "coco": coco.read,
    "conceptual-captions": img2dataset.read,
    "flickr30k-entities": entities.read,
    "flickr8k": flickr8k.read,
    "gqa": gqa.read,
    "karpathy": karpathy.read,
    "kvqa": kvqa.read,
    "m5product": m5product.read,
    "multi30k": multi30k.read,
    "nlvr": nlvr.read_nlvr,
    "nlvr2": nlvr.read_nlvr2,
    "nocaps": coco.read_nocaps,
    "okvqa": vqa.read_okvqa,
    "r2r": r2r.read,
    "refcoco": refcoco.read,
    "sbu": img2dataset.read,
    "snli-ve": snli_ve.read,
    "vcr": vcr.read,
    "visdial": visdial.read,
    "visual-genome": visual_genome.read,
    "vqa": vqa.read_vqa,
    "vrd": vrd.read,
}

_PATH_COLUMNS = ("image", "video", "audio", "graph")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Records hold no cycles, and searching millions of them for some takes 40% of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def import_dataset(format: str, source: PathLike, output: PathLike, images: PathLike | None = None) -> int:
    """Write a public dataset as rows for `pretrain` and `finetune`. Returns how many."""
    if format not in FORMATS:
        raise SettingsError(f"Unknown format {format!r}. {suggest(format, FORMATS)}")
    source, output = _absolute(source), Path(output)
    check_output(output, source)
    if not source.exists():
        raise DataError(f"There is no file or folder at {source}.")
    # Flickr8k has no evaluator or leaderboard for the name to select.
    benchmark = {} if format == "flickr8k" else {"benchmark": format}
    rows = [
        {name: cell for name, cell in row.items() if cell is not None} | benchmark
        for row in FORMATS[format](source, None if images is None else _absolute(images))
    ]
    if not rows:
        raise DataError(f"{source} holds no {format} examples.")
    if repeated := [id for id, count in Counter(row["id"] for row in rows).items() if count > 1]:
        log.warning(f"{len(repeated):,} ids occur more than once in {source}: {listing(repeated, 3)}.")
    for column in _PATH_COLUMNS:
        _make_portable(rows, column, _absolute(output).parent)
    write_rows(output, rows)
    splits = Counter(row["split"] for row in rows)
    log.info(f"Wrote {len(rows):,} rows to {output} ({', '.join(f'{n:,} {s}' for s, n in splits.items())}).")
    return len(rows)


def _absolute(path: PathLike) -> Path:
    """Links are kept: a linked annotation file belongs with the photos beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _make_portable(rows: list[Row], column: str, folder: Path) -> None:
    """Relative when a file lies under the table's folder, so that the two can move together."""
    absent = []

    @cache
    def written(path: Path) -> str:
        if not os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises on a name that is too long)
            absent.append(str(path))
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()

    for row in rows:
        if cell := row.get(column):
            row[column] = list(map(written, cell)) if isinstance(cell, list) else written(cell)
    if absent:
        advice = " If the photos lie elsewhere, name their folder with --images." * (column == "image")
        log.warning(
            f"{len(absent):,} of {written.cache_info().currsize:,} {column} files are absent: "
            f"{listing(absent, 1)}. Their rows are written all the same.{advice}"
        )
