"""VQA accuracy (Antol et al., 2015), with every quirk of the official evaluator's normalisation."""

import re
from collections.abc import Sequence
from functools import lru_cache

_AGREEING = 3  # This many people make an answer wholly right.
_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_DIGIT_COMMA = re.compile("[0-9],[0-9]")
_FULL_STOP = re.compile(r"\.(?![0-9])")
_MOST_FULL_STOPS = 32  # The evaluator passes a regular expression flag where the count belongs.
_ARTICLES = ("a", "an", "the")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
# Each is restored from a spelling that lacks one apostrophe.
_CONTRACTIONS = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've
    hasn't haven't he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't
    mightn't've must've mustn't needn't not've o'clock oughtn't shan't she'd've should've shouldn't
    shouldn't've somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've who'd
    who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'd've
    y'all'll you'd you'd've you'll you're you've
"""
_SPELLINGS = {
    **{
        word[:at] + word[at + 1 :]: word
        for word in _CONTRACTIONS.split()
        for at, letter in enumerate(word)
        if letter == "'"
    },
    "somebody'd": "somebodyd",  # The evaluator has this one the wrong way round.
    **{word: str(number) for number, word in enumerate(_NUMBERS)},
    "none": "0",
}

# VQA v2's two million validation answers are mostly repeats. The bound is for a long-lived process.
_remembered = lru_cache(maxsize=2**18)


@_remembered
def normalise(answer: str) -> str:
    words = _without_punctuation(_trimmed(answer)).lower().split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in _ARTICLES)


def credit(matches: int, people: int) -> float:
    """From 0 to 1: the mean, with each person left out in turn, of the matches among the rest over three.

    Fewer than four people could never give full marks that way, so they need only all agree.
    """
    if people <= _AGREEING:
        return matches / people
    left_out, kept = min(matches - 1, _AGREEING), min(matches, _AGREEING)
    return (matches * left_out + (people - matches) * kept) / (people * _AGREEING)


def soft_accuracy(prediction: str, answers: Sequence[str]) -> float:
    """One question's percentage. Where the people all agree, nothing is normalised: "Yes" is not "yes"."""
    clean = normalise if len(set(map(_trimmed, answers))) > 1 else _trimmed
    return 100 * credit([*map(clean, answers)].count(clean(prediction)), len(answers))


def soft_accuracy_before_2021(prediction: str, answers: Sequence[str]) -> float:
    """The evaluator's earlier rule, which normalised the prediction always and the answers only in part."""
    if len(set(answers)) > 1:
        answers = [*map(_without_punctuation, answers)]
    return 100 * credit(answers.count(normalise(prediction)), len(answers))


@_remembered
def _trimmed(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@_remembered
def _without_punctuation(answer: str) -> str:
    has_number = _DIGIT_COMMA.search(answer)
    replacements = {
        ord(mark): "" if has_number or f"{mark} " in answer or f" {mark}" in answer else " "
        for mark in _MARKS
        if mark in answer
    }
    return _FULL_STOP.sub("", answer.translate(replacements), count=_MOST_FULL_STOPS)
