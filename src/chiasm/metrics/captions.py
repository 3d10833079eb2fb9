"""BLEU, ROUGE-L and CIDEr-D as the COCO caption evaluator computes them (Chen et al., 2015), times 100."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from statistics import fmean
from typing import NamedTuple

from chiasm.metrics.caption_words import UNSPACED, tokenise

_ORDERS = range(1, 5)
_LENGTH_SIGMA = 6
_ROUGE_BETA = 1.2

Words = list[str]
Gram = tuple[str, ...]


def caption_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """One candidate and at least one reference for each item. CIDEr depends on the whole set of items."""
    cider = Cider(references)
    pairs = list(zip(map(tokenise, candidates), cider.references, strict=True))
    return {
        "cider": fmean(cider.score(candidate, item) for item, candidate in enumerate(candidates)),
        **_bleu(pairs),
        "rouge_l": fmean(_rouge_l(*pair) for pair in pairs),
    }


def translation_scores(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """sacreBLEU's corpus BLEU and chrF, for which case and punctuation count."""
    from sacrebleu import BLEU, CHRF

    streams = _streams(references)
    is_chinese = 2 * sum(bool(UNSPACED.search(texts[0])) for texts in references) > len(references)
    bleu = BLEU(tokenize="zh" if is_chinese else "13a", force=True)
    return {
        "sacrebleu": bleu.corpus_score(candidates, streams).score,
        "chrf": CHRF().corpus_score(candidates, streams).score,
    }


def tokenised_bleu(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Of texts that come tokenised, with no smoothing, as Moses computes it."""
    from sacrebleu import BLEU

    bleu = BLEU(tokenize="none", smooth_method="none", force=True)
    return bleu.corpus_score(candidates, _streams(references)).score


def _streams(references: Sequence[Sequence[str]]) -> list:
    """sacreBLEU takes every item's first reference, then every second, with None where there is none."""
    return list(zip_longest(*references))


class _Vector(NamedTuple):
    counts: Counter[Gram]
    norms: list[float]  # [orders], of the counts weighted by rarity
    bigrams: int


class Cider:
    """CIDEr-D (Vedantam et al., 2015) with the document frequencies of a corpus fixed, as a reward needs."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        self.references = [[tokenise(text) for text in texts] for texts in references]
        frequencies = Counter(
            chain.from_iterable({*chain.from_iterable(map(_grams, texts))} for texts in self.references)
        )
        # Most n-grams belong to one item. They weigh the same as unseen ones, and need no entry.
        self._rarest = math.log(len(references)) ** 2
        self._squared_weights = {
            gram: math.log(len(references) / items) ** 2 for gram, items in frequencies.items() if items > 1
        }
        self._vectors: dict[int, list[_Vector]] = {}

    def score(self, candidate: str, item: int) -> float:
        """Against the references of the item at that place in the corpus."""
        if item not in self._vectors:
            self._vectors[item] = [self._vector(words) for words in self.references[item]]
        ours = self._vector(tokenise(candidate))
        return 1000 * fmean(self._similarity(ours, theirs) for theirs in self._vectors[item])

    def _vector(self, words: Words) -> _Vector:
        counts, squares = Counter(_grams(words)), [0.0] * len(_ORDERS)
        for gram, count in counts.items():
            squares[len(gram) - 1] += count * count * self._squared_weights.get(gram, self._rarest)
        return _Vector(counts, [math.sqrt(square) or 1 for square in squares], max(len(words) - 1, 0))

    def _similarity(self, ours: _Vector, theirs: _Vector) -> float:
        cosines = 0.0
        # A set's order, and so the sum's last digit, would differ from one process to the next.
        for gram in filter(theirs.counts.__contains__, ours.counts):
            order, count = len(gram) - 1, theirs.counts[gram]
            product = min(ours.counts[gram], count) * count * self._squared_weights.get(gram, self._rarest)
            cosines += product / (ours.norms[order] * theirs.norms[order])
        penalty = math.exp(-((ours.bigrams - theirs.bigrams) ** 2) / (2 * _LENGTH_SIGMA**2))
        return penalty * cosines / len(_ORDERS)


def _grams(words: Words) -> Iterator[Gram]:
    shifted = [words[start:] for start in range(len(_ORDERS))]
    return chain.from_iterable(zip(*shifted[:n], strict=False) for n in _ORDERS)


def _bleu(pairs: Sequence[tuple[Words, list[Words]]]) -> dict[str, float]:
    matches: Counter[int] = Counter()
    totals: Counter[int] = Counter()
    wanted_length = 0
    for words, references in pairs:
        allowed = [Counter(_grams(reference)) for reference in references]
        for gram, count in Counter(_grams(words)).items():
            matches[len(gram)] += min(count, max([counts.get(gram, 0) for counts in allowed]))
            totals[len(gram)] += count
        wanted_length += min((abs(len(other) - len(words)), len(other)) for other in references)[1]
    # The small terms are the evaluator's, and stand in for smoothing.
    precisions = [(matches[n] + 1e-15) / (totals[n] + 1e-9) for n in _ORDERS]
    brevity = math.exp(min(0, 1 - (wanted_length + 1e-9) / (totals[1] + 1e-15)))
    return {f"bleu{n}": 100 * brevity * math.prod(precisions[:n]) ** (1 / n) for n in _ORDERS}


def _rouge_l(words: Words, references: list[Words]) -> float:
    """The best precision and the best recall may come from different references."""
    words, references = words or [""], [other or [""] for other in references]
    common = [_longest_common_subsequence(words, other) for other in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(words)
    recall = max(length / len(other) for length, other in zip(common, references, strict=True))
    return 100 * (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _longest_common_subsequence(first: Words, second: Words) -> int:
    """Its length. A row of the usual table is held in the bits of one integer (Hyyrö, 2004)."""
    places: dict[str, int] = {}
    for place, word in enumerate(first):
        places[word] = places.get(word, 0) | 1 << place
    row = everywhere = (1 << len(first)) - 1
    for word in second:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & everywhere
    return len(first) - row.bit_count()
