"""Making an index or bringing it up to date, and searching one in one call."""

from typing import TYPE_CHECKING, Any

from chiasm.config import HardwareSettings, PathLike, TableSettings, read_settings
from chiasm.data.columns import check_roles
from chiasm.data.tables import Data
from chiasm.errors import SettingsError
from chiasm.searching.folder import IndexFolder
from chiasm.searching.index import Index, Result
from chiasm.searching.indexing import Indexing

if TYPE_CHECKING:
    from chiasm.runs.requests import Modalities
    from chiasm.runs.run import Run


def index(
    data: Data,
    *,
    out: PathLike,
    model: "Run | PathLike | None" = None,
    of: "Modalities | None" = None,
    allow_drop: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Index:
    """Make `out` hold `data`, embedding only what is new. It remembers its model, `of` and columns.

    `of` names the modalities behind each vector. `allow_drop` lets most of the items go at once.
    """
    hardware = _hardware(settings)
    reading = read_settings(TableSettings, settings)
    if unused := sorted(reading.model_fields_set - {"column", "encoding", "separator"}):
        raise SettingsError(f"An index is made from raw photos, and takes no {unused[0]}.")
    check_roles(reading.column)
    folder = IndexFolder(out)
    with folder.claim():
        indexing = Indexing(folder, data, model, of, reading, hardware, overwrite)
        changes = indexing.update(allow_drop)
        made = Index(out, **hardware)
    made.changes = changes
    if indexing.run:
        made.run = indexing.run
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
