"""What a model can write: the word pieces of its training targets, as they were spelt there.

A tokenizer folds case, strips accents and forgets spaces, so its ids cannot give a text back. A piece of a
lexicon keeps its own letters and the space before it, and borrows its meaning from the tokenizer's id.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from chiasm.encoders.tokenizer import Tokenizer, is_unspaced, spells_spaced_words

Piece = tuple[str, int]

UNKNOWN, END = 0, 1  # The first stands for the pieces that found no room, and is never written.
MOST_NEW_PIECES = 16_384
_NEGLIGIBLE_SHARE, _LEAST_TO_PRUNE = 0.01, 4096

_LOOSE_MARK = re.compile(r" (?=[.,](?: |$)|(?:'(?:s|re|ve|ll|m|d)|n't)\b)")
_INNER_SPACE = re.compile(r"(?<=(\S)) (?=(\S))")


class Lexicon:
    def __init__(self, pieces: Sequence[Piece], tokenizer: Tokenizer) -> None:
        self.pieces, self.tokenizer = pieces, tokenizer
        self.numbers = {letters: number for number, (letters, _) in reversed(list(enumerate(pieces)))}

    @classmethod
    def learn(cls, texts: Iterable[str], tokenizer: Tokenizer, known: Sequence[Piece] = ()) -> "Lexicon":
        """The `known` pieces keep their numbers, and new ones follow, the commonest first."""
        start = cls(known or [("", tokenizer.special.unknown), ("", tokenizer.special.end)], tokenizer)
        counts = Counter(piece for pieces in start.split(list(texts)) for piece in pieces)
        # The head is half of a step, and in a large corpus nearly half its pieces are met only once.
        singles = sum(count == 1 for count in counts.values())
        if len(counts) > _LEAST_TO_PRUNE and singles < _NEGLIGIBLE_SHARE * counts.total():
            counts = Counter({piece: count for piece, count in counts.items() if count > 1})
        new: dict[str, int] = {}
        for letters, meaning in sorted(counts, key=lambda piece: (-counts[piece], piece)):
            if letters not in start.numbers and len(new) < MOST_NEW_PIECES:
                new.setdefault(letters, meaning)
        return cls([*start.pieces, *new.items()], tokenizer)

    @classmethod
    def of_word_pieces(cls, tokenizer: Tokenizer) -> "Lexicon":
        """All of a BERT's, for a checkpoint that was trained to write those."""
        marks, pieces = (tokenizer.special.unknown, tokenizer.special.end), []
        for meaning in (each for each in range(tokenizer.size) if each not in marks):
            letters = tokenizer.decode([meaning])
            pieces.append(
                (letters.removeprefix("##") if letters.startswith("##") else spaced(letters), meaning)
            )
        return cls([*(("", mark) for mark in marks), *pieces], tokenizer)

    def split(self, texts: Sequence[str]) -> list[list[Piece]]:
        """A first word gets a space too, so that it is the same piece as elsewhere."""
        return self.tokenizer.written_pieces([spaced(text) for text in texts])

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [
            np.array([self.numbers.get(letters, UNKNOWN) for letters, _ in pieces])
            for pieces in self.split(texts)
        ]

    @cached_property
    def joins(self) -> np.ndarray:
        """Of bool: the pieces that go on with the word before them."""
        return np.array([bool(letters) and spells_spaced_words(letters[0]) for letters, _ in self.pieces])


def spaced(text: str) -> str:
    return text if text and is_unspaced(text[0]) else f" {text}"


def as_prose(letters: Iterable[str]) -> str:
    """Many corpora come tokenised, with a space before each full stop or between Chinese words."""
    text = _LOOSE_MARK.sub("", " ".join("".join(letters).split()).replace(" ' s", " 's"))
    return _INNER_SPACE.sub(lambda gap: "" if all(map(_is_han_or_its_mark, gap.groups())) else " ", text)


def _is_han_or_its_mark(character: str) -> bool:
    """Korean is wide too, but spaces its words; Thai is narrow, and spaces its clauses."""
    is_wide = unicodedata.east_asian_width(character) in "WF"
    return is_wide and (is_unspaced(character) or unicodedata.category(character)[0] == "P")
