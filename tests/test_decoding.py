"""The search, on a made-up model that is small enough to try every text of."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chiasm.nn.constraints import Demand
from chiasm.nn.decoding import Alphabet, Search, decode

UNWRITTEN, END, WORDS, JOINING, NOVEL = 0, 1, (2, 3, 4, 5), 5, 6
ALPHABET = Alphabet(END, UNWRITTEN, np.arange(6) == JOINING, np.array([0, 1, 2, 3, 4, 5, 3]))


def logs_after(seed, text):
    return torch.from_numpy(np.random.default_rng([seed, *text, 9]).normal(0, 1.5, 6)).float().log_softmax(0)


def log_chance(seed, text):
    read = ALPHABET.stand_ins[[*text, END]].tolist()
    return sum(float(logs_after(seed, read[:place])[token]) for place, token in enumerate(read))


class MadeUpPen:
    def __init__(self, seeds):
        self.seeds = list(seeds)

    def begin(self, slots):
        self.texts = [[()] * slots for _ in self.seeds]
        return self.logits()

    def extend(self, parents, tokens):
        self.texts = [
            [(*own[parent], token) for parent, token in zip(*grown, strict=True)]
            for own, *grown in zip(self.texts, parents, tokens.tolist(), strict=True)
        ]
        return self.logits()

    def narrow(self, prefixes):
        self.seeds, self.texts = ([each[n] for n in prefixes] for each in (self.seeds, self.texts))

    def logits(self):
        both = zip(self.seeds, self.texts, strict=True)
        return torch.stack([logs_after(seed, text) for seed, own in both for text in own])


def holds(text, form):
    return any(tuple(text[start : start + len(form)]) == form for start in range(len(text)))


def search(seeds, demands=None, rngs=(), **options):
    return decode(MadeUpPen(seeds), ALPHABET, Search(**options), demands or [Demand()] * len(seeds), rngs)


@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("required", [(), (4,), (2, 3)])
def test_beams_enough_find_the_best_text(penalty, required):
    def merit(seed, text):
        total = log_chance(seed, text)
        if len(text) == 3:  # The end takes the place of the likeliest next token.
            logs = logs_after(seed, text)
            sealed = required and text[-len(required) :] == required and not holds(text[:-1], required)
            total += float(logs[1 : 5 if sealed else 6].max() - logs[END])
        return total / (len(text) + 1) ** penalty

    def allowed(text):
        first = next((n for n in range(4) if holds(text[:n], required)), None)
        return not required or (first is not None and text[first : first + 1] != (JOINING,))

    texts = [text for length in (1, 2, 3) for text in product(WORDS, repeat=length) if allowed(text)]
    demand = Demand(((required,),), 1, 1) if required else Demand()
    found = search(range(4), [demand] * 4, max_tokens=3, beams=64, length_penalty=penalty, early_stop=False)
    assert [tuple(each.tokens) for each in found] == [max(texts, key=lambda t: merit(s, t)) for s in range(4)]


@pytest.mark.parametrize("early_stop", [True, False])
def test_one_beam_is_greedy(early_stop):
    for seed, found in enumerate(search(range(20), max_tokens=30, early_stop=early_stop)):
        text = [2 + int(logs_after(seed, [])[2:].argmax())]
        while (token := 1 + int(logs_after(seed, text)[1:].argmax())) != END:
            text.append(token)
        assert found.tokens == text
        assert found.log_chance == pytest.approx(log_chance(seed, text) / (len(text) + 1), abs=1e-5)


FORMS = st.lists(st.sampled_from([2, 3, 4, NOVEL]), min_size=1, max_size=3).map(tuple)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(FORMS, max_size=5), min_size=1, max_size=3),
    st.sampled_from([1, 3, None]),
    st.integers(1, 8),
)
def test_required_phrases_appear_and_batch_mates_do_not_matter(of_rows, beams, max_tokens):
    demands = [Demand(tuple((form,) for form in forms), len(forms), len(forms)) for forms in of_rows]
    options = {"max_tokens": max_tokens} | ({"beams": beams} if beams else {"temperature": 1.0})
    seeds = range(len(demands))
    together = search(seeds, demands, [np.random.default_rng(seed) for seed in seeds], **options)
    for seed, forms, found in zip(seeds, of_rows, together, strict=True):
        assert found.tokens and all(holds(found.tokens, form) for form in forms)
        assert search([seed], [demands[seed]], [np.random.default_rng(seed)], **options) == [found]


def test_some_of_the_tags_will_do():
    demand = Demand((((2, 2),), ((3, 3), (3, 4)), ((4, 4),), ((NOVEL,),)), least=3, musts=1)
    for found in search(range(6), [demand] * 6, max_tokens=6, beams=2):
        met = [any(holds(found.tokens, form) for form in phrase) for phrase in demand.phrases]
        assert met[0] and sum(met) >= 3


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (1.0, 0.6)])
def test_samples_follow_the_chances(temperature, top_p):
    count, options = 1500, Search(1, temperature=temperature, top_p=top_p)
    rngs = np.random.default_rng(0).spawn(count)
    found = decode(MadeUpPen([3]), ALPHABET, options, [Demand()] * count, rngs, per_prefix=count)
    chances = (logs_after(3, [])[2:] / temperature).softmax(0)
    chances *= torch.stack([chances[chances > each].sum() < top_p for each in chances])
    drawn = Counter(each.tokens[0] for each in found)
    assert [drawn[word] / count for word in WORDS] == pytest.approx(chances / chances.sum(), abs=0.04)
