"""Rows with their words tokenised and their photos extracted, ready to be paired in any way."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from chiasm.console import log
from chiasm.data.rows import Example, Row
from chiasm.encoders.regions import Regions
from chiasm.encoders.tokenizer import Tokenizer, framed_length

TOLERABLE_UNKNOWN_SHARE = 0.01

_TRIES = 30


class RegionSource(Protocol):
    def __getitem__(self, digest: str, /) -> Regions: ...


@dataclass(frozen=True, slots=True)
class Pair:
    """One row's words with one row's photos, by index; and perhaps a third row's words after them."""

    text: int
    photo: int
    second_text: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One input to a model."""

    sentences: tuple[np.ndarray, ...]  # word-piece ids, with no special tokens
    photos: tuple[Regions, ...]


def sentences_of(example: Example) -> tuple[str, ...]:
    """The text, then any table fields as a second sentence."""
    fields = "; ".join(f"{name}: {value}" if name else value for name, value in example.table)
    return (example.text, fields) if fields else (example.text,)


class Corpus:
    """Rows with equal words share a text number, and rows with equal photos a photo number."""

    def __init__(self, rows: Sequence[Row], tokenizer: Tokenizer, regions: RegionSource) -> None:
        self.rows, self.tokenizer, self.regions = rows, tokenizer, regions
        written = [sentences_of(row.example) for row in rows]
        distinct = list(dict.fromkeys(sentence for sentences in written for sentence in sentences))
        ids = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
        self.sentences = [tuple(ids[sentence] for sentence in sentences) for sentences in written]
        self.digests = [tuple(picture.digest for picture in row.example.pictures) for row in rows]
        self.text_numbers, self.photo_numbers = _numbered(written), _numbered(self.digests)
        self._true_pairs = set(zip(self.text_numbers, self.photo_numbers, strict=True))

    def __len__(self) -> int:
        return len(self.rows)

    def own_pairs(self) -> list[Pair]:
        return [Pair(row, row) for row in range(len(self))]

    def samples(self, pairs: Sequence[Pair]) -> list[Sample]:
        """Pairs that show one photo share one `Regions`, which a model then encodes once."""
        digests = {digest for pair in pairs for digest in self.digests[pair.photo]}
        regions = {digest: self.regions[digest] for digest in digests}
        return [
            Sample(
                self.sentences[pair.text]
                + (() if pair.second_text is None else self.sentences[pair.second_text]),
                tuple(regions[digest] for digest in self.digests[pair.photo]),
            )
            for pair in pairs
        ]

    def belongs(self, text: int, photo: int) -> bool:
        """Whether any row has these words with this photo."""
        return (self.text_numbers[text], self.photo_numbers[photo]) in self._true_pairs

    def wrong_text(self, row: int, rng: np.random.Generator) -> int:
        """A row whose words are not about this row's photo; `belongs` tells if there was none."""
        others = rng.integers(len(self), size=_TRIES).tolist()
        return next((other for other in others if not self.belongs(other, row)), row)

    def wrong_photo(self, row: int, rng: np.random.Generator) -> int:
        """A row whose photo this row's words are not about; `belongs` tells if there was none."""
        others = rng.integers(len(self), size=_TRIES).tolist()
        return next((other for other in others if not self.belongs(row, other)), row)

    def sibling(self, row: int, rng: np.random.Generator) -> int:
        """Another row of the same photo, or this one if it is the only one."""
        others = [other for other in self.rows_of_photo[self.photo_numbers[row]] if other != row]
        return int(rng.choice(others)) if others else row

    @cached_property
    def rows_of_photo(self) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(max(self.photo_numbers) + 1)]
        for row, number in enumerate(self.photo_numbers):
            rows[number].append(row)
        return rows

    def all_sentences(self) -> list[np.ndarray]:
        return [sentence for sentences in self.sentences for sentence in sentences]


def cut_rows(corpus: Corpus, limit: int) -> list[Row]:
    return [row for row, ids in zip(corpus.rows, corpus.sentences, strict=True) if framed_length(ids) > limit]


def report_text_losses(corpus: Corpus, limit: int) -> int:
    """Tell the user of words that the model will not see. Returns the number of rows to be cut."""
    if cut := cut_rows(corpus, limit):
        log.warning(
            f"Cut the text of {len(cut):,} of {len(corpus):,} rows to {limit} tokens, first {cut[0].place}."
        )
    if (unknown := corpus.tokenizer.unknown_share(corpus.all_sentences())) > TOLERABLE_UNKNOWN_SHARE:
        log.warning(f"{unknown:.0%} of the word pieces are not in this model's vocabulary.")
    return len(cut)


def _numbered(values: Sequence[tuple[str, ...]]) -> list[int]:
    numbers: dict[tuple[str, ...], int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]
