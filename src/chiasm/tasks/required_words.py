"""The words that a text must hold, a user's or a detector's, in the pieces that a model can write."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional as F

from chiasm.config import DecodingSettings
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.lexicon import END, UNKNOWN, Lexicon, Piece
from chiasm.encoders.tokenizer import spells_spaced_words
from chiasm.errors import DataError
from chiasm.nn.constraints import Demand, Form, Phrase
from chiasm.nn.decoding import Alphabet
from chiasm.objectives.writer import Tables

MOST_PHRASES, MOST_PIECES = 8, 32
_TAGS_TO_CHOOSE_FROM = 3
# A caption does not name these, or has better words for them.
_IDLE_TAGS = {
    *("person", "people", "man", "woman", "boy", "girl", "human", "mammal", "animal", "plant", "food"),
    *("body", "head", "face", "hair", "eye", "ear", "nose", "mouth", "neck", "arm", "hand", "leg", "foot"),
    *("clothing", "footwear", "furniture", "vehicle", "background", "wall", "sky"),
}


class Speller:
    """A word that the lexicon lacks becomes a new token. The model reads and rates it as the known piece
    that is nearest in meaning, so that `zebra` goes where `horse` would."""

    def __init__(self, lexicon: Lexicon, tables: Tables) -> None:
        self.lexicon, self.tables = lexicon, tables
        self.letters = [letters for letters, _ in lexicon.pieces]
        self._novel: dict[str, int] = {}
        self._stand_ins: list[int] = []

    @property
    def alphabet(self) -> Alphabet:
        known = np.arange(len(self.lexicon.pieces))
        return Alphabet(END, UNKNOWN, self.lexicon.joins, np.append(known, self._stand_ins).astype(np.int64))

    def demand(self, corpus: Corpus, row: int, settings: DecodingSettings) -> Demand:
        words = list(dict.fromkeys([*(settings.require or ()), *corpus.rows[row].example.question.required]))
        tags = [tag for tag in best_tags(corpus, row) if tag not in words] if settings.require_tags else []
        if len(words) > MOST_PHRASES:
            raise DataError(f"it requires {len(words)} words; the limit is {MOST_PHRASES}")
        phrases: list[Phrase] = [(self._form(word),) for word in words]
        phrases += [(self._form(tag), *self._known_plurals(tag)) for tag in tags]
        demand = Demand(tuple(phrases), len(words) + min(settings.require_tags or 0, len(tags)), len(words))
        if demand.length > (most := min(MOST_PIECES, self.tables.fusion.architecture.positions - 2)):
            raise DataError(f"its required words are {demand.length} pieces long; the limit is {most}")
        return demand

    def _form(self, phrase: str) -> Form:
        words: list[list[Piece]] = []
        for piece in self.lexicon.split([phrase])[0]:
            goes_on = words and spells_spaced_words(piece[0][0])
            words[-1].append(piece) if goes_on else words.append([piece])
        return tuple(token for word in words for token in self._tokens(word))

    def _tokens(self, word: Sequence[Piece]) -> list[int]:
        numbers = self.lexicon.numbers
        if all(letters in numbers for letters, _ in word):
            return [numbers[letters] for letters, _ in word]
        if (whole := "".join(letters for letters, _ in word)) not in self._novel:
            self._novel[whole] = len(self.letters)
            self.letters.append(whole)
            ids = torch.tensor([meaning for _, meaning in word], device=self.tables.fusion.device)
            likeness = (self._meanings @ self.tables.fusion.word_table(ids).mean(0)).float().cpu().numpy()
            # It must begin a word, and be one.
            fits = [
                each[:1].isspace() == whole[0].isspace() and each.strip().isalpha() for each in self.letters
            ]
            self._stand_ins.append(
                int(np.argmax(np.where(fits[: len(likeness)] & ~self.lexicon.joins, likeness, -np.inf)))
            )
        return [self._novel[whole]]

    def _known_plurals(self, tag: str) -> list[Form]:
        forms = [tuple(each.tolist()) for each in self.lexicon.encode([tag + "s", tag + "es"])]
        return [form for form in forms if UNKNOWN not in form and len(form) <= len(self._form(tag))]

    @cached_property
    def _meanings(self) -> torch.Tensor:
        return F.normalize(self.tables.fusion.word_table(self.tables.head.ids))


def best_tags(corpus: Corpus, row: int) -> list[str]:
    """The row's own, in their order; or else those of its detector, the surest first."""
    tags, names = list(corpus.rows[row].example.tags), corpus.store.extractor.class_names
    for photo in map(corpus.store.photo, () if tags else corpus.digests[row]):
        if names and photo.classes.size:
            surest = photo.classes[np.argsort(-photo.classes.max(1), kind="stable")]
            tags += [names[each.argmax()] for each in surest if each.any()]
        else:
            tags += photo.tags.split()
    return [tag for tag in dict.fromkeys(tags) if tag.lower() not in _IDLE_TAGS][:_TAGS_TO_CHOOSE_FROM]
