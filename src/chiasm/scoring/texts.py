"""Generated texts to their references, whichever way the two files name a photo."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from chiasm.data.columns import as_list, as_text
from chiasm.data.features.keys import photo_key
from chiasm.data.formats.reading import tidy
from chiasm.data.tables import SPLIT_NAMES, read_table
from chiasm.errors import DataError, listing
from chiasm.scoring.parts import Reference

Cells = Mapping[str, Any]

_MEDIA = ("image", "video", "audio")
_TARGETS = ("target", "answers", "caption", "text")  # The first that a table has is read.
_OUTPUTS = ("output", "caption")
_NAMES = ("image_id", "id", *_MEDIA)


class Item(Reference):
    """A photo with its prompt, if it has one, and all that people wrote for them."""

    texts: list[str]
    domain: str = ""


class Items:
    """Rows gathered as the `generate` task gathers them. Those with no reference are left out."""

    def __init__(self, rows: Sequence[Cells], source: Path) -> None:
        target = next((name for name in _TARGETS if any(name in row for row in rows)), "target")
        items: dict[tuple[str, ...], Item] = {}
        self._named: dict[tuple[str, ...], Item | None] = {}  # None where a name fits several
        for number, row in enumerate(rows, 1):
            cells = {name: as_text(row.get(name)) for name in (*_NAMES, "split", "subset", "domain")}
            listed = as_list(row.get(target), None)
            if not (texts := [*filter(None, map(as_text, [row.get(target)] if listed is None else listed))]):
                continue
            medium, prompt = _medium(row), "" if target in ("caption", "text") else _prompt(row)
            name = cells["image_id"] or cells["id"] or medium or f"row {number}"
            key = (cells["image_id"] or medium or prompt or name, prompt, as_text(row.get("context")))
            if key not in items:
                split = SPLIT_NAMES.get(cells["split"].lower(), cells["split"]) or source.name
                subset, domain = cells["subset"], cells["domain"]
                items[key] = Item(id=name, split=split, subset=subset, domain=domain, texts=[])
            (item := items[key]).texts.extend(texts)
            for alias in (
                ("id", cells["id"]),
                ("photo", cells["image_id"]),
                ("file", photo_key(medium), prompt),
            ):
                if any(alias[1:]) and self._named.setdefault(alias, item) is not item:
                    self._named[alias] = None
        self.all = list(items.values())
        _make_ids_distinct(self.all)

    def outputs_in(self, predictions: Path) -> list[tuple[str, str]]:
        """Each item's id with its text. Several rows may give an item the same text."""
        return list(dict.fromkeys((self._find(row), text) for row, text in _outputs(predictions)))

    def _find(self, row: Cells) -> str:
        photo, id, medium = as_text(row.get("image_id")), as_text(row.get("id")), _medium(row)
        file = photo_key(medium or photo or id.partition("#")[0])
        # Beside an `image_id`, an `id` only counts the results.
        own = ("photo", photo) if photo else ("id", id)
        aliases = own, ("file", file, _prompt(row)), ("file", file, ""), ("photo", file)
        found = next(filter(None, map(self._named.get, aliases)), None)
        return found.id if found else photo or medium or id


def read_references(path: Path) -> list[Cells]:
    return [row for _, row in _rows(path, _TARGETS)]


def _outputs(path: Path) -> Iterator[tuple[Cells, str]]:
    for place, row in _rows(path, _OUTPUTS):
        output = next((row[name] for name in _OUTPUTS if row.get(name) is not None), None)
        if error := as_text(row.get("error")):
            raise DataError(f"{path}, {place}: it has an error in place of a text: {error.rstrip('.')}.")
        if not isinstance(output, str | int | float):
            raise DataError(f"{path}, {place}: it needs one text as its {' or '.join(_OUTPUTS)}.")
        if not any(as_text(row.get(name)) for name in _NAMES):
            raise DataError(f"{path}, {place}: it has none of {listing(_NAMES)}.")
        yield row, as_text(output)


def _rows(path: Path, wanted: Sequence[str]) -> Iterator[tuple[str, Cells]]:
    table = read_table(path, (*_NAMES, *wanted))
    if table.columns.keys().isdisjoint(wanted):
        names = listing(table.columns.values())
        raise DataError(f"{path} needs one of the columns {listing(wanted)}. Its columns are: {names}.")
    for record in table.records:
        if record.fault:
            raise DataError(f"{path}, {record.place}: {record.fault.rstrip('.')}.")
        yield record.place, record.cells


def _medium(row: Cells) -> str:
    return next(filter(None, (as_text(row.get(name)) for name in _MEDIA)), "")


def _prompt(row: Cells) -> str:
    return tidy(as_text(row.get("text")))


def _make_ids_distinct(items: Iterable[Item]) -> None:
    """A photo may have several prompts, and its rows no ids."""
    seen: set[str] = set()
    for number, item in enumerate(items, 1):
        if item.id in seen:
            item.id += f" (item {number})"
        seen.add(item.id)
