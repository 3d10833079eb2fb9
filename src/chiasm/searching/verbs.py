"""Making an index or bringing it up to date, and searching one in one call."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chiasm.config import MODALITIES, HardwareSettings, PathLike, TableSettings, as_names, read_settings
from chiasm.console import log
from chiasm.data import columns
from chiasm.data.columns import Needs
from chiasm.data.rows import leave_out_bad
from chiasm.data.tables import Data, Table, read_table
from chiasm.errors import SettingsError
from chiasm.searching.collection import Collection, read_collection
from chiasm.searching.folder import IndexFolder, Manifest, Settled
from chiasm.searching.index import Changes, Index, Result
from chiasm.searching.pinning import open_model, open_pinned, pin_of

if TYPE_CHECKING:
    from chiasm.runs.run import Run

UNUSED_SETTINGS = ("features", "features_from", "facts", "fact_count")


def index(
    data: Data,
    *,
    out: PathLike,
    model: "Run | PathLike | None" = None,
    of: str | Sequence[str] | None = None,
    overwrite: bool = False,
    allow_drop: bool = False,
    **settings: Any,
) -> Index:
    """Make `out` hold `data`, embedding only what is new. It remembers its model, `of` and columns.

    `of` names the modalities behind each vector. `allow_drop` lets most of the items go at once.
    """
    hardware = _hardware(settings)
    reading = read_settings(TableSettings, settings)
    if unused := [name for name in UNUSED_SETTINGS if getattr(reading, name) is not None]:
        raise SettingsError(f"An index is made from raw photos, and takes no {unused[0]}.")
    columns.check_roles(reading.column)
    folder = IndexFolder(out)
    with folder.claim():
        before = folder.read() if folder.is_index() else None
        if before and (overwrite or not (before.settled or folder.table(before).exists())):
            before = None
        remembered = before.reading if before else TableSettings()
        reading = reading.with_defaults(separator=remembered.separator, encoding=remembered.encoding)
        table = read_table(data, columns.expected_keys(reading.column, remembered.column), reading.encoding)
        source = str(Path(data).expanduser().resolve()) if isinstance(data, str | os.PathLike) else None
        run = None
        if before is None:
            run = open_model(model, hardware)
            trained = run.config.settings
            reading, remembered = reading.with_defaults(separator=trained.separator), trained
            roles = _modalities(run, table, of, reading, remembered)
            manifest = Manifest(model=pin_of(run, folder.path), of=roles, source=source, reading=reading)
        elif of is not None and set(as_names(of)) != set(before.of):
            raise SettingsError(
                f"{folder.path} holds vectors --of {','.join(before.of)}. Pass --overwrite to make others."
            )
        else:
            manifest = before
        if before and not (before.model.is_named(model) and before.model.is_untouched()):
            run, pin = open_pinned(before.model, folder.path, model, hardware)
            manifest = manifest.model_copy(update={"model": pin})
        collection = read_collection(table, manifest.of, reading, remembered.column)
        reading = reading.model_copy(update={"column": remembered.column | reading.column})
        is_same_source = source is not None and source == manifest.source
        manifest = manifest.model_copy(update={"source": source, "reading": reading})
        if (
            (settled := manifest.settled)
            and settled.state == collection.state
            and folder.table(manifest).exists()
        ):
            changes = _confirm(folder, manifest, settled)
        else:
            opened = _update(
                folder, manifest, collection, run, hardware, None if allow_drop else is_same_source
            )
            changes, run = opened
    made = Index(out, **hardware)
    made.changes = changes
    if run:
        made.run = run
    return made


def search(index: Index | PathLike, text: str | None = None, **options: Any) -> list[Result]:
    """`Index(index).search(text)`, with the options of both."""
    opening = _hardware(options) | ({"model": model} if (model := options.pop("model", None)) else {})
    if not isinstance(index, Index):
        index = Index(index, **opening)
    elif opening:
        index = Index(index.path, **opening)
    return index.search(text, **options)


def _hardware(options: dict[str, Any]) -> dict[str, Any]:
    """Takes them out of `options`."""
    given = {name: options.pop(name) for name in HardwareSettings.model_fields if name in options}
    return read_settings(HardwareSettings, given).model_dump(exclude_unset=True)


def _modalities(
    run: "Run", table: Table, of: str | Sequence[str] | None, reading: TableSettings, trained: TableSettings
) -> list[str]:
    """By default the photo, if the run compares photos with texts; or else all that it can read."""
    from chiasm.runs.requests import named_modalities, readable

    if (asked := of if of is not None else run.config.settings.gallery) is not None:
        return sorted(named_modalities(run.config, asked, "of"), key=MODALITIES.index)
    known = sorted(readable(run.config), key=lambda role: role != "image")
    had = columns.find_sources(table, Needs(optional=tuple(known)), reading.column, trained.column)
    if "image" in had and "modalities" not in run.config.offers and run.model.body.aligns:
        return ["image"]
    return [role for role in MODALITIES if role in had]


def _confirm(folder: IndexFolder, manifest: Manifest, settled: Settled) -> Changes:
    """Nothing has changed, and neither the table nor the model need be opened."""
    if manifest != folder.read():
        folder.write(manifest)
    if settled.skipped:
        log.warning(f"Skipped {settled.skipped:,} rows as before, first {settled.first_skipped}.")
    return Changes(settled.rows, skipped=settled.skipped)


def _update(
    folder: IndexFolder,
    manifest: Manifest,
    collection: Collection,
    run: "Run | None",
    hardware: dict[str, Any],
    is_same_source: bool | None,
) -> "tuple[Changes, Run | None]":
    from chiasm.searching.updating import Update
    from chiasm.searching.writing import Writer

    writer = Writer(folder.table(manifest))
    update = Update(collection, writer)
    update.refuse_if_all_bad()
    if is_same_source is not None:
        update.refuse_mass_loss(is_same_source, folder.path)
    embedder = None
    if update.to_embed:
        from chiasm.searching.embedding import Embedder

        run = run or open_pinned(manifest.model, folder.path, None, hardware)[0]
        embedder = Embedder(run, manifest.of)
    manifest = manifest.model_copy(update={"settled": None})
    if writer.table is not None or not folder.is_index():  # An overwritten index serves until a first commit.
        folder.write(manifest)
    update.apply(embedder, lambda: folder.write(manifest))
    rows, bad = [entry.row for entry in update.kept] + update.written, update.bad
    leave_out_bad(rows + bad)
    folder.remove_other_tables(manifest)
    partitioned = writer.finish(manifest.partitioned_rows)
    settled = Settled(
        state=collection.state,
        rows=len(rows),
        skipped=len(bad),
        first_skipped=bad[0].complaint if bad else "",
    )
    folder.write(manifest.model_copy(update={"settled": settled, "partitioned_rows": partitioned}))
    added = sum(row.id not in update.stored for row in update.written)
    return Changes(
        len(rows), added, len(update.written) - added, update.dropped, len(bad), update.embedded
    ), run
