"""One `chiasm index`. When nothing has changed, it imports neither torch nor LanceDB."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chiasm.config import MODALITIES, PathLike, TableSettings, as_names
from chiasm.console import log
from chiasm.data.columns import Needs, expected_keys, find_sources
from chiasm.data.rows import leave_out_bad
from chiasm.data.tables import Data, Table, read_table
from chiasm.errors import SettingsError
from chiasm.searching.collection import Collection, listing_of, read_collection
from chiasm.searching.folder import IndexFolder, Manifest, Settled
from chiasm.searching.pinning import open_model, open_pinned, pin_of

if TYPE_CHECKING:
    from chiasm.runs.requests import Modalities
    from chiasm.runs.run import Run


@dataclass(frozen=True)
class Changes:
    """In rows, but for `embedded`: one vector may serve several, or be had already."""

    rows: int
    added: int = 0
    updated: int = 0
    dropped: int = 0
    skipped: int = 0
    embedded: int = 0


class Indexing:
    """Making one reads the data and checks the model; `update` writes. The caller holds the claim."""

    def __init__(
        self,
        folder: IndexFolder,
        data: Data,
        model: "Run | PathLike | None",
        of: "Modalities | None",
        reading: TableSettings,
        hardware: dict[str, Any],
        overwrite: bool,
    ) -> None:
        self.folder, self.hardware = folder, hardware
        self.run: Run | None = None  # if it had to be opened
        before = folder.earlier(overwrite)
        remembered = before.reading if before else TableSettings()
        reading = reading.with_defaults(separator=remembered.separator, encoding=remembered.encoding)
        source = str(Path(data).expanduser().resolve()) if isinstance(data, str | os.PathLike) else None
        # A `--column` template could name files outside the folder.
        is_whole = source and Path(source).is_dir() and not (reading.column or remembered.column)
        self.listing = listing_of(Path(str(source)), reading) if is_whole else ""
        self.collection: Collection | None = None  # if it had to be read
        if before:
            self.manifest = manifest = self._checked(before, model, of)
            if (settled := self._settled()) and self.listing and settled.listing == self.listing:
                return
        table = read_table(data, expected_keys(reading.column, remembered.column), reading.encoding)
        if not before:
            self.run = run = open_model(model, hardware)
            remembered = run.config.settings
            reading = reading.with_defaults(separator=remembered.separator)
            roles = _modalities(run, table, of, reading, remembered)
            manifest = Manifest(model=pin_of(run, folder.path), of=roles, source=source, reading=reading)
        self.collection = read_collection(table, manifest.of, reading, remembered.column)
        self.is_same_source = source is not None and source == manifest.source
        reading = reading.model_copy(update={"column": remembered.column | reading.column})
        self.manifest = manifest.model_copy(update={"source": source, "reading": reading})

    def update(self, allow_drop: bool) -> Changes:
        settled, collection = self._settled(), self.collection
        if collection and not (settled and settled.state == collection.state):
            return self._write(collection, allow_drop)
        assert settled is not None
        settled = settled.model_copy(update={"listing": self.listing})
        if (manifest := self.manifest.model_copy(update={"settled": settled})) != self.folder.read():
            self.folder.write(manifest)
        if settled.skipped:
            log.warning(f"Skipped {settled.skipped:,} rows as before, first {settled.first_skipped}.")
        return Changes(settled.rows, skipped=settled.skipped)

    def _settled(self) -> Settled | None:
        return self.manifest.settled if self.folder.table(self.manifest).exists() else None

    def _checked(self, before: Manifest, model: "Run | PathLike | None", of: "Modalities | None") -> Manifest:
        if of is not None and set(as_names(of)) != set(before.of):
            raise SettingsError(
                f"{self.folder.path} holds vectors --of {','.join(before.of)}. --overwrite makes others."
            )
        if before.model.is_named(model) and before.model.is_untouched():
            return before
        self.run, pin = open_pinned(before.model, self.folder.path, model, self.hardware)
        return before.model_copy(update={"model": pin})

    def _write(self, collection: Collection, allow_drop: bool) -> Changes:
        from chiasm.searching.updating import Update
        from chiasm.searching.writing import Writer

        folder, manifest = self.folder, self.manifest.model_copy(update={"settled": None})
        writer = Writer(folder.table(manifest))
        update, embedder = Update(collection, writer), None
        update.refuse_if_all_bad()
        if not allow_drop:
            update.refuse_mass_loss(self.is_same_source, folder.path)
        if update.to_embed:
            from chiasm.searching.embedding import Embedder

            self.run = self.run or open_pinned(manifest.model, folder.path, None, self.hardware)[0]
            embedder = Embedder(self.run, manifest.of)
        if writer.table is not None or not folder.is_index():  # An overwritten one serves until a commit.
            folder.write(manifest)
        update.apply(embedder, committed=lambda: folder.write(manifest))
        rows, bad = leave_out_bad([*(entry.row for entry in update.kept), *update.written, *update.bad])
        folder.remove_leftovers(manifest)
        partitioned_rows = writer.finish(manifest.partitioned_rows)
        first = bad[0].complaint if bad else ""
        settled = Settled(
            state=collection.state,
            listing=self.listing,
            rows=len(rows),
            skipped=len(bad),
            first_skipped=first,
        )
        folder.write(manifest.model_copy(update={"settled": settled, "partitioned_rows": partitioned_rows}))
        added = sum(row.id not in update.stored for row in update.written)
        return Changes(
            len(rows), added, len(update.written) - added, update.dropped, len(bad), update.embedded
        )


def _modalities(
    run: "Run", table: Table, of: "Modalities | None", reading: TableSettings, trained: TableSettings
) -> list[str]:
    """By default the photo, if the run compares photos with texts; or else all that it can read."""
    from chiasm.runs.requests import named_modalities, readable

    if (asked := of if of is not None else run.config.settings.gallery) is not None:
        return sorted(named_modalities(run.config, asked, "of"), key=MODALITIES.index)
    known = sorted(readable(run.config), key=lambda role: role != "image")  # An error names the first.
    found = find_sources(table, Needs(optional=tuple(known)), reading.column, trained.column)
    roles = [role for role in MODALITIES if role in found]
    if "modalities" in run.config.offers or not run.model.body.aligns:
        return roles
    if "image" not in roles:
        log.warning(f"Indexing only the {' and '.join(roles)}. Name any photos with --column image=NAME.")
        return roles
    if unused := [role for role in roles if role != "image" and role in reading.column]:
        log.info(f"Indexing only the image. With --of image,{','.join(unused)} the words would count too.")
    return ["image"]
