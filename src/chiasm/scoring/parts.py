"""References that an importer reads. They may hold several splits; those with predictions are scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from chiasm.console import log
from chiasm.data.formats import FORMATS
from chiasm.data.formats.reading import Record, blaming, checked, load_lines
from chiasm.errors import listing
from chiasm.scoring.matching import match


class Reference(Record):
    id: str
    split: str = "test"
    subset: str | None = None
    dataset: str | None = None

    @property
    def part(self) -> str:
        return " ".join(filter(None, (self.dataset, self.subset or self.split)))


E = TypeVar("E", bound=Reference)
T = TypeVar("T")


def read_examples(format: str, references: Path, layout: type[E]) -> list[E]:
    """From the dataset as it is shipped, or from the rows that `chiasm import` made of it."""
    if _is_imported(references):
        return [each for _, each in load_lines(references, layout)]
    with blaming(references):
        return [checked(row, layout) for row in FORMATS[format](references.absolute(), None)]


def match_parts(file: Path, given: Sequence[tuple[str, T]], examples: list[E]) -> tuple[list[E], list[T]]:
    """The examples of each part that has any prediction, and their predictions."""
    ids = {id for id, _ in given}
    parts = {each.part for each in examples if each.id in ids}
    scored = [each for each in examples if each.part in parts] or examples
    found = match(file, given, [each.id for each in scored])
    log.info(f"Scoring {len(scored):,} examples of {listing(sorted(parts))}.")
    return scored, [found[each.id] for each in scored]


def _is_imported(references: Path) -> bool:
    if references.suffix != ".jsonl":
        return False
    _, first = next(load_lines(references, dict), ("", {}))
    return "id" in first
