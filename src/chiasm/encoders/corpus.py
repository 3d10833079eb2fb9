"""Rows with their words tokenised and their photos extracted, ready to be paired in any way."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from chiasm.config import CLIP_ROLES, MODALITIES
from chiasm.data.examples import Box, Example, Row
from chiasm.encoders.extractor import Regions
from chiasm.encoders.store import Store
from chiasm.encoders.tokenizer import Tokenizer

Hidden = tuple[str, ...]  # Modalities. Only a model that has all five tells the table from the text.
WORDS: Hidden = ("text", "table")

_TRIES = 30
_ROWS_TO_SPELL = 5000
_NO_WORDS = (np.empty(0, np.int32),)

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Pair:
    """One row's words with one row's photos and clips, by index; and perhaps a third row's words too."""

    text: int
    photo: int
    second_text: int | None = None
    hidden: Hidden = ()
    tags: str | None = None  # in place of those of its photos
    # A task may compose an input of its own: these then stand in place of the row's words and photos.
    sentences: tuple[np.ndarray, ...] | None = None
    digests: tuple[str, ...] | None = None
    mentions: tuple[
        tuple[int, np.ndarray, Box], ...
    ] = ()  # a sentence, its pieces, and their box in fractions
    asking: tuple[int, ...] = ()  # the rows that share this input, each with a question of its own


@dataclass(frozen=True, slots=True)
class Sample:
    """One input to a model."""

    sentences: tuple[np.ndarray, ...]  # word-piece ids, with no special tokens
    photos: tuple[Regions, ...]
    extracted_text: np.ndarray | None = None  # what a text tower made of the first row's words
    tags: np.ndarray = field(default_factory=lambda: _NO_WORDS[0])  # word-piece ids
    # For a model with all five modalities, whose `sentences` then leave the table out.
    entities: tuple[np.ndarray, ...] = ()  # word-piece ids of a name, its value, the next name and so on
    clips: Mapping[str, np.ndarray] = field(default_factory=dict)  # [tokens, F], by role

    @property
    def modalities(self) -> list[bool]:
        """Whether it has each of the five."""
        others = (self.entities, self.photos, *(role in self.clips for role in CLIP_ROLES))
        return [any(map(len, self.sentences)), *map(bool, others)]


def sentences_of(example: Example) -> tuple[str, ...]:
    """The text, then any table fields and context as a second sentence."""
    fields = "; ".join(f"{name}: {value}" if name else value for name, value in example.fields)
    return (example.text, fields) if fields else (example.text,)


def unknown_share(tokenizer: Tokenizer, rows: Sequence[Row]) -> float:
    some = spread(rows, _ROWS_TO_SPELL)
    return tokenizer.unknown_share(
        [text for row in some for text in (*sentences_of(row.example), *row.truth.targets)]
    )


def spread(items: Sequence[_T], most: int) -> Sequence[_T]:
    """An even sample."""
    return items[:: -(-len(items) // most) or 1]


class Corpus:
    """Rows with equal words share a text number, and rows with equal photos a photo number."""

    def __init__(
        self, rows: Sequence[Row], tokenizer: Tokenizer, store: Store, with_tower: bool = True
    ) -> None:
        """Some tasks have no use for a text tower's vectors, which take long to extract."""
        self.with_tower = with_tower and store.extractor.reads_text
        self.rows, self.tokenizer, self.store = rows, tokenizer, store
        written = [sentences_of(row.example) for row in rows]
        joined = [". ".join(filter(None, each)) if store.extractor.reads_text else "" for each in written]
        distinct = list(dict.fromkeys([*joined, *(sentence for each in written for sentence in each)]))
        ids = dict(zip(distinct, tokenizer.encode(distinct), strict=True))
        self.sentences = [tuple(ids[sentence] for sentence in sentences) for sentences in written]
        self.tower_texts = [ids[text] for text in joined]  # A tower reads text and fields as one.
        self.digests = [tuple(picture.digest for picture in row.example.pictures) for row in rows]
        self.text_numbers, self.photo_numbers = _numbered(written), _numbered(self.digests)
        self._true_pairs = set(zip(self.text_numbers, self.photo_numbers, strict=True))
        self._rivals: tuple[list[int], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def extracted(self) -> "Corpus":
        """With its texts in the store too. Its photos must be there already."""
        self.store.fill_texts(self.texts_to_extract() if self.with_tower else ())
        return self

    def texts_to_extract(self) -> list[np.ndarray]:
        return [self.tower_texts[pair.text] for pair in self.own_pairs() if self.has_words(pair)]

    def own_pairs(self, hidden: Hidden = ()) -> list[Pair]:
        return [Pair(row, row, hidden=hidden) for row in range(len(self))]

    def photos_of(self, pair: Pair) -> tuple[str, ...]:
        if "image" in pair.hidden:
            return ()
        return self.digests[pair.photo] if pair.digests is None else pair.digests

    def has_words(self, pair: Pair) -> bool:
        example = self.rows[pair.text].example
        return bool(example.text or example.fields) and "text" not in pair.hidden

    def words_of(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        return [self.tower_texts[pair.text] if self.has_words(pair) else _NO_WORDS[0] for pair in pairs]

    def extracted_text(self, pair: Pair) -> np.ndarray:
        return self.store.text(self.tower_texts[pair.text])

    def samples(self, pairs: Sequence[Pair]) -> list[Sample]:
        """Pairs that show one photo share one `Regions`, which a model then encodes once."""
        digests = {digest for pair in pairs for digest in self.photos_of(pair)}
        regions = {digest: self.store.photo(digest) for digest in digests}
        tags = [_NO_WORDS[0]] * len(pairs)
        if self.store.extractor.gives_tags:
            tags = self.tokenizer.encode([self.tags_of(pair, regions.__getitem__) for pair in pairs])
        if self.store.extractor.clip_rules:
            return [self._of_five(pair, regions) for pair in pairs]
        return [
            Sample(
                (_NO_WORDS if "text" in pair.hidden else pair.sentences or self.sentences[pair.text])
                + (() if pair.second_text is None else self.sentences[pair.second_text]),
                tuple(regions[digest] for digest in self.photos_of(pair)),
                self.extracted_text(pair)
                if self.with_tower and self.has_words(pair) and not pair.sentences
                else None,
                of_pair,
            )
            for pair, of_pair in zip(pairs, tags, strict=True)
        ]

    def _of_five(self, pair: Pair, regions: Mapping[str, Regions]) -> Sample:
        texts = [row for row in (pair.text, pair.second_text) if row is not None]
        clips = [clip for clip in self.rows[pair.photo].example.clips if clip.role not in pair.hidden]
        sentences = pair.sentences or tuple(self.sentences[row][0] for row in texts)
        return Sample(
            _NO_WORDS if "text" in pair.hidden else sentences,
            tuple(regions[digest] for digest in self.photos_of(pair)),
            entities=() if "table" in pair.hidden or pair.sentences else self.entities[pair.text],
            clips={clip.role: self.store.clips[clip] for clip in clips},
        )

    @cached_property
    def entities(self) -> list[tuple[np.ndarray, ...]]:
        written = [[part for each in row.example.fields for part in each] for row in self.rows]
        distinct = list(dict.fromkeys(part for parts in written for part in parts))
        ids = dict(zip(distinct, self.tokenizer.encode(distinct), strict=True))
        return [tuple(ids[part] for part in parts) for parts in written]

    @cached_property
    def contents(self) -> np.ndarray:
        """[rows, modalities]: equal numbers for equal content, and -1 where a row has none."""
        numbers: dict[object, int] = {(): -1, "": -1}
        found = []
        for row, photos in zip(self.rows, self.digests, strict=True):
            clips = {clip.role: (clip.role, clip.digest) for clip in row.example.clips}
            parts = row.example.text, row.example.table, photos, *(clips.get(role, "") for role in CLIP_ROLES)
            found.append([numbers.setdefault(part, len(numbers)) for part in parts])
        return np.array(found).reshape(-1, len(MODALITIES))

    @cached_property
    def label_numbers(self) -> np.ndarray:
        """[rows]: equal numbers for equal labels, and -1 for none."""
        return np.array(_numbered([(), *(row.labels for row in self.rows)])[1:]) - 1

    def only(self, roles: Collection[str], rows: Sequence[int]) -> "Corpus":
        """These rows, with no other modalities."""
        cut = [replace(self.rows[row], example=self.rows[row].example.only(roles)) for row in rows]
        return Corpus(cut, self.tokenizer, self.store).extracted()

    def part(self, rows: Iterable[int]) -> "Corpus":
        return Corpus([self.rows[row] for row in rows], self.tokenizer, self.store, self.with_tower)

    def tags_of(self, pair: Pair, photo: Callable[[str], Regions] | None = None) -> str:
        """They go with the photos: the row's own if it has any, else the detector's."""
        if pair.tags is not None:
            return pair.tags
        given = () if "image" in pair.hidden else self.rows[pair.photo].example.tags
        return " ".join(given or ((photo or self.store.photo)(each).tags for each in self.photos_of(pair)))

    def is_pair(self, row: int) -> bool:
        return self.rows[row].example.is_pair

    @cached_property
    def paired(self) -> "Corpus":
        """Without the rows that have only a text or only a photo."""
        return self if len(self._paired_rows) == len(self) else self.part(self._paired_rows)

    @cached_property
    def _paired_rows(self) -> np.ndarray:
        return np.flatnonzero([row.example.is_pair for row in self.rows])

    def belongs(self, text: int, photo: int) -> bool:
        """Whether any row has these words with this photo."""
        return (self.text_numbers[text], self.photo_numbers[photo]) in self._true_pairs

    def with_rivals(self, rows: list[int], logits: np.ndarray) -> "Corpus":
        """A view whose `hard` wrong texts and photos are drawn from `rows` by [text, photo] `logits`."""
        _ = self._paired_rows  # Found once, for all the views.
        view, index = copy.copy(self), np.array(rows)
        view._rivals = rows, np.where(self.relevance(index[:, None], index), -np.inf, logits)
        return view

    def wrong_text(self, row: int, rng: np.random.Generator, hard: bool = False) -> int:
        """A row whose words are not about this row's photo; `belongs` tells if there was none."""
        others = self._candidates(row, rng, hard, axis=1)
        return next((other for other in others if not self.belongs(other, row)), row)

    def wrong_photo(self, row: int, rng: np.random.Generator, hard: bool = False) -> int:
        """A row whose photo this row's words are not about; `belongs` tells if there was none."""
        others = self._candidates(row, rng, hard, axis=0)
        return next((other for other in others if not self.belongs(row, other)), row)

    def _candidates(self, row: int, rng: np.random.Generator, hard: bool, axis: int) -> list[int]:
        at_random = self._paired_rows[rng.integers(len(self._paired_rows), size=_TRIES)].tolist()
        if self._rivals is None or not hard:
            return at_random
        rows, logits = self._rivals
        noisy = logits.take(rows.index(row), axis) + rng.gumbel(size=len(rows))  # a draw from the softmax
        return [rows[noisy.argmax()], *at_random]

    def sibling(self, row: int, rng: np.random.Generator) -> int:
        """Another row of the same photo, or this one if it is the only one."""
        others = [
            other
            for other in self.rows_of_photo[self.photo_numbers[row]]
            if other != row and self.is_pair(other)
        ]
        return int(rng.choice(others)) if others else row

    @cached_property
    def rows_of_photo(self) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(max(self.photo_numbers) + 1)]
        for row, number in enumerate(self.photo_numbers):
            rows[number].append(row)
        return rows

    @cached_property
    def first_rows_of_photos(self) -> np.ndarray:
        return np.unique(self.photo_numbers, return_index=True)[1]

    def relevance(self, text_rows: np.ndarray, photo_rows: np.ndarray) -> np.ndarray:
        """`belongs`, for arrays that broadcast against each other."""
        texts, photos = self._numbers
        asked, true = texts[text_rows] * len(self) + photos[photo_rows], self._true_codes
        return true[np.searchsorted(true, asked).clip(max=len(true) - 1)] == asked

    @cached_property
    def _true_codes(self) -> np.ndarray:
        return np.unique(self._numbers[0] * len(self) + self._numbers[1])

    @cached_property
    def _numbers(self) -> np.ndarray:
        return np.array([self.text_numbers, self.photo_numbers])

    def all_sentences(self) -> list[np.ndarray]:
        return [sentence for sentences in self.sentences for sentence in sentences]


def _numbered(values: Sequence[tuple[str, ...]]) -> list[int]:
    numbers: dict[tuple[str, ...], int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]
