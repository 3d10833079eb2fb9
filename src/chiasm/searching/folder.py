"""The files of an index, and `index.json`, which describes the rest."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from chiasm.config import PathLike, Subset, TableSettings
from chiasm.errors import DataError, first_line
from chiasm.files import replacing
from chiasm.searching.pinning import Pin

FORMAT_VERSION = 1

_TABLES = "items-*.lance"


class Settled(BaseModel, frozen=True, extra="forbid"):
    """What the last update left, if it ran to its end."""

    state: str  # of the whole collection
    listing: str = ""  # of its files, if it is a folder
    rows: int
    skipped: int
    first_skipped: str


class Manifest(BaseModel, frozen=True, extra="forbid"):
    format_version: int = FORMAT_VERSION
    model: Pin
    of: Subset  # the modalities behind each vector
    source: str | None  # None for a data frame
    reading: TableSettings
    # Each start has a table of its own, so that no reader takes one model's vectors for another's.
    table: str = Field(default_factory=lambda: f"items-{uuid.uuid4().hex[:12]}", pattern=r"^items-\w+$")
    partitioned_rows: int = 0  # how many there were when the approximate index was built
    settled: Settled | None = None


class IndexFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = self.path / "index.json"

    def is_index(self) -> bool:
        return self.manifest.is_file()

    def table(self, manifest: Manifest) -> Path:
        return self.path / f"{manifest.table}.lance"

    def read(self) -> Manifest:
        if not self.is_index():
            found = "it is not a Chiasm index" if self.path.exists() else "there is no such folder"
            raise DataError(f"Cannot open the index {self.path}: {found}. `chiasm index` makes one.")
        try:
            stored = json.loads(self.manifest.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise DataError(f"{self.path} was made by a newer Chiasm. Upgrade to open it.")
            return Manifest(**stored)
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self.manifest} is damaged, or not Chiasm's: {first_line(error)}") from None

    def earlier(self, overwrite: bool) -> Manifest | None:
        """What an update goes on from. A damaged `index.json` is overwritten only beside a table of ours."""
        if not self.is_index() or (overwrite and any(self.path.glob(_TABLES))):
            return None
        manifest = self.read()
        return None if overwrite else manifest

    def write(self, manifest: Manifest) -> None:
        """After each change to the table too: it is how an open `Index` learns of one."""
        with replacing(self.manifest) as partial:  # In ASCII, as a path need not be valid Unicode.
            partial.write_text(json.dumps(manifest.model_dump(), indent=2) + "\n")

    def remove_leftovers(self, manifest: Manifest) -> None:
        """Of an overwritten index, or of a crash."""
        for table in set(self.path.glob(_TABLES)) - {self.table(manifest)}:
            shutil.rmtree(table)
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other writers out. If this made the folder and no index comes of it, it is removed again."""
        path, was_there = self.path, self.path.exists()
        if was_there and not self.is_index() and (path.is_file() or any(path.glob("[!.]*"))):
            raise DataError(f"{path} exists and is not an index. Choose a new or empty folder for --out.")
        path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock := path / ".chiasm-lock").acquire(blocking=False)
        except Timeout:
            raise DataError(f"Another `chiasm index` is writing {path}. Wait for it to end.") from None
        try:
            with held:
                yield
        finally:
            if not was_there and not self.is_index():
                lock.unlink(missing_ok=True)
                path.rmdir()
