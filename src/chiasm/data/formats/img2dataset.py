"""Conceptual Captions, SBU or any other list of captioned URLs, as img2dataset's `files` format leaves it."""

import re
from collections.abc import Iterator
from pathlib import Path

from chiasm.console import log
from chiasm.data import photos
from chiasm.data.formats.finding import names_in
from chiasm.data.formats.reading import Record, Row, blaming, checked, load, tidy
from chiasm.data.formats.subsets import split_columns, subset_in
from chiasm.errors import DataError

_SHARD = "[0-9]" * 5


class _Sample(Record):
    key: str
    caption: str | None
    status: str = "success"


def read(source: Path, images: Path | None) -> Iterator[Row]:
    """`source` is the download's folder, a folder of such downloads, or one shard's Parquet file."""
    failed = 0
    for shard in _shards(source):
        download, folder = shard.parent, images / shard.name if images else shard
        split = split_columns(subset_in(re.split("[_-]", download.name.lower())[-1]) or "train")
        # Every download numbers its keys from 0.
        prefix = f"{download.name}/" if download.parent == source else ""
        files = (folder / name for name in sorted(names_in(folder)))
        found = {path.stem: path for path in files if path.suffix in photos.SUFFIXES}
        for sample in sorted(_samples(shard), key=lambda sample: sample.key):
            if sample.status != "success":
                failed += 1
                continue
            photo = found.get(sample.key) or folder / f"{sample.key}.jpg"
            yield {"id": prefix + sample.key, "image": photo, "text": tidy(sample.caption or "")} | split
    if failed:
        log.warning(f"Left out {failed:,} photos that img2dataset could not download.")


def _shards(source: Path) -> list[Path]:
    if source.suffix == ".parquet" and source.is_file():
        return [source.with_suffix("")]
    patterns = (f"{depth}{_SHARD}{suffix}" for depth in ("", "*/") for suffix in ("", ".parquet", ".tar"))
    shards = sorted({path.with_suffix("") for pattern in patterns for path in source.glob(pattern)})
    if not shards:
        raise DataError(
            f"Cannot find shards such as 00000/ in {source}. Chiasm fetches no URL: download the photos with "
            "`img2dataset --output_format files`, and name its output folder as the source."
        )
    for shard in shards:
        if shard.with_suffix(".tar").exists() and not shard.is_dir():
            raise DataError(f"{shard}.tar is a WebDataset shard. To import it, unpack it into {shard}/.")
    return shards


def _samples(shard: Path) -> list[_Sample]:
    import pyarrow.parquet

    if not (file := shard.with_suffix(".parquet")).exists():  # Each photo has the same record beside it.
        return [load(path, _Sample) for path in shard.glob("[0-9]*.json")]
    with blaming(file), pyarrow.parquet.ParquetFile(file) as table:
        return checked(table.read(list(_Sample.model_fields)).to_pylist(), list[_Sample])
