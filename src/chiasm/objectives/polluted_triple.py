"""Oscar's contrastive loss: is the triple of text, tags and regions intact? As published, class 0 says so."""

from dataclasses import replace

import numpy as np

from chiasm.encoders.corpus import Corpus, Pair
from chiasm.objectives.match import Match

_INTACT, _WRONG_TAGS, _WRONG_TEXT = range(3)


class PollutedTriple(Match):
    """Half the rows have another photo's tags or caption in place of their tags."""

    name = head = "polluted-triple"
    needs = "tags"

    def corrupt(self, pair: Pair, corpus: Corpus, rng: np.random.Generator) -> tuple[Pair, int]:
        if (draw := rng.random()) >= 0.5:
            return pair, _INTACT
        other = corpus.wrong_text(pair.photo, rng)
        if corpus.belongs(other, pair.photo):
            return pair, _INTACT
        if draw < 0.25:
            return self.with_text_of(other, pair, corpus)
        tags = corpus.tags_of(Pair(other, other))
        if set(tags.split()) == set(corpus.tags_of(pair).split()):  # Their order is only the detector's.
            return pair, _INTACT
        return replace(pair, tags=tags), _WRONG_TAGS

    def with_text_of(self, other: int, pair: Pair, corpus: Corpus) -> tuple[Pair, int]:
        return replace(pair, tags=corpus.rows[other].example.text), _WRONG_TAGS


class ThreeWayTriple(PollutedTriple):
    """VinVL's form: a quarter have wrong tags, and a quarter a wrong text."""

    name = head = "three-way-triple"
    classes = 3

    def with_text_of(self, other: int, pair: Pair, corpus: Corpus) -> tuple[Pair, int]:
        return replace(pair, text=other), _WRONG_TEXT
