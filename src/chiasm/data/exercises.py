"""Tables over the generated scenes, for each understanding task. For tests and benchmarks.

None can be answered from its words alone, and all are easy with the picture.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from chiasm.data.output import write_rows
from chiasm.data.scenes import COLOURS, SHAPES, Scene, Thing, any_of, questions_for, split_of, write_scenes

T = TypeVar("T")
_Row = dict[str, Any]
_Rng = np.random.Generator

_ANSWERS, _MOST_ODD_ANSWERS = 10, 2
_CHOICES = 4
_COUNTS = ("1", "2", "3", "4")

# Three of each, so that the three facts on a place are all there is to know about it.
_SYMBOLS, _MEANINGS = ("red", "green", "blue"), ("luck", "peace", "wealth")
_PLACE_STARTS = ("Ash", "Bel", "Cor", "Dun", "Elm", "Fen", "Gar", "Hal", "Kel", "Lin", "Mar", "Nor")
_PLACE_ENDS = ("by", "dale", "ford", "gate", "ham", "ley", "mouth", "stead", "ton", "wick")
_PLACES_ASKED = 2

# Each is given whether the left picture, and the right one, has the colour.
_CLAIMS: dict[str, Callable[[bool, bool], bool]] = {
    "the left picture has something {}": lambda left, _: left,
    "the right picture has something {}": lambda _, right: right,
    "both pictures have something {}": lambda left, right: left and right,
}
_PAIRS_TRIED = 32


class _Place(NamedTuple):
    name: str
    meanings: dict[str, str]  # by colour


def write_exercises(folder: Path, count: int, seed: int = 0) -> dict[str, Path]:
    """The scenes and their tables, by name. `facts` is not an exercise, but what `facts_vqa` looks up."""
    scenes = write_scenes(folder, count, seed).scenes
    rng = np.random.default_rng([seed, 0, 1])  # Apart from each scene's own stream.
    places, peers = _invent_places(rng), dict[str, list[Scene]]()
    for scene in scenes:
        peers.setdefault(scene.split, []).append(scene)
    exercises: dict[str, Callable[[Scene, _Rng], Iterator[_Row]]] = {
        "vqa": _vqa,
        "facts_vqa": partial(_facts_vqa, places),
        "pairs": partial(_pairs, peers),
        "choice": _choice,
        "mentions": _mentions,
        "grounding": _grounding,
        "referring": _referring,
        "relation": _relation,
        "relation_detection": _relation_detection,
    }
    tables = {"facts": [fact for listed in places.values() for place in listed for fact in _facts(place)]}
    for (name, exercise), own_rng in zip(exercises.items(), rng.spawn(len(exercises)), strict=True):
        tables[name] = [
            {"id": f"{scene.id}-{rank}", "image": scene.image, "split": scene.split} | row
            for scene in scenes
            for rank, row in enumerate(exercise(scene, own_rng))
        ]
    paths = {name: folder / f"{name}.jsonl" for name in tables}
    for name, rows in tables.items():
        write_rows(paths[name], rows)
    return paths


def _shuffled(items: Sequence[T], rng: _Rng) -> list[T]:
    return [items[index] for index in rng.permutation(len(items))]


def _boxes(things: Sequence[Thing]) -> list[list[int]]:
    return [list(thing.box) for thing in things]


def _kind_of(answer: str) -> tuple[str, ...]:
    return next(tuple(kind) for kind in (COLOURS, SHAPES, _COUNTS, _MEANINGS) if answer in kind)


def _answers(truth: str, rng: _Rng) -> list[str]:
    """A few disagree, as in VQA."""
    wrong = [answer for answer in _kind_of(truth) if answer != truth]
    odd = [any_of(wrong, rng) for _ in range(rng.integers(_MOST_ODD_ANSWERS + 1))]
    return _shuffled(odd + [truth] * (_ANSWERS - len(odd)), rng)


def _vqa(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    for text, truth in (*questions_for(scene.things), ("how many things are there?", str(len(scene.things)))):
        yield {"text": text, "answers": _answers(truth, rng)}


def _invent_places(rng: _Rng) -> dict[str, list[_Place]]:
    """By split. Each split has every order of the meanings equally often, so a guess gains nothing."""
    names = _shuffled([start + end for start, end in product(_PLACE_STARTS, _PLACE_ENDS)], rng)
    orders, places = list(permutations(_MEANINGS)), dict[str, list[_Place]]()
    for number, name in enumerate(names):
        listed = places.setdefault(split_of(number), [])
        listed.append(_Place(name, dict(zip(_SYMBOLS, orders[len(listed) % len(orders)], strict=True))))
    return places


def _facts(place: _Place) -> list[_Row]:
    return [{"fact": f"in {place.name}, {colour} stands for {it}"} for colour, it in place.meanings.items()]


def _facts_vqa(places: Mapping[str, list[_Place]], scene: Scene, rng: _Rng) -> Iterator[_Row]:
    for thing in (thing for thing in scene.things if thing.colour in _SYMBOLS):
        for place in _shuffled(places[scene.split], rng)[:_PLACES_ASKED]:
            yield {
                "text": f"what does the colour of the {thing.shape} stand for in {place.name}?",
                "answers": _answers(place.meanings[thing.colour], rng),
            }


def _pairs(peers: Mapping[str, list[Scene]], scene: Scene, rng: _Rng) -> Iterator[_Row]:
    """A sentence is true as often as it is false. A split of very few scenes may give no rows."""
    claim, colour, pool = any_of(list(_CLAIMS), rng), any_of(list(COLOURS), rng), peers[scene.split]
    found: dict[bool, list[list[str]]] = {True: [], False: []}
    for indices in rng.integers(len(pool), size=(_PAIRS_TRIED, 2)):
        left, right = (pool[index] for index in indices)
        truth = _CLAIMS[claim](*(any(it.colour == colour for it in side.things) for side in (left, right)))
        if left is not right and (images := [left.image, right.image]) not in found[truth]:
            found[truth].append(images)
    each = min(int(rng.integers(1, 3)), *map(len, found.values()))
    labelled = [(images, truth) for truth, pairs in found.items() for images in pairs[:each]]
    for images, truth in _shuffled(labelled, rng):
        yield {"image": images, "text": claim.format(colour), "label": str(truth), "set": scene.id}


def _choices(truth: str, scene: Scene, rng: _Rng) -> _Row:
    """The other things' traits are among them, so it is not enough to see what the scene holds."""
    shown = {trait for thing in scene.things for trait in (thing.colour, thing.shape)}
    shown_first = sorted(_shuffled(_kind_of(truth), rng), key=lambda trait: trait not in shown)
    choices = _shuffled(shown_first[:_CHOICES], rng)
    return {"choices": choices, "label": choices.index(truth)}


def _choice(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    for text, truth in questions_for(scene.things):
        yield {"text": text} | _choices(truth, scene, rng)


def _mentions(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    things = _shuffled(scene.things, rng)
    for box, thing in enumerate(things):
        for trait, truth in ("colour", thing.colour), ("shape", thing.shape):
            name = (
                f"thing {rng.integers(1, 10)}"  # Not the box's number, which would stand in for the mention.
            )
            text = f"what {trait} is {name}?"
            mention = {"in": "text", "choice": None, "span": _span(name, text), "box": box}
            yield {"text": text, "boxes": _boxes(things), "mentions": [mention]} | _choices(truth, scene, rng)


def _span(phrase: str, text: str) -> list[int]:
    return [start := text.index(phrase), start + len(phrase)]


def _grounding(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    phrases = {f"a {thing.name}": thing for thing in _shuffled(scene.things, rng)}
    text = " and ".join(phrases)
    for phrase, thing in phrases.items():
        yield {"text": text, "span": _span(phrase, text), "target_boxes": _boxes([thing])}


def _referring(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    for thing in scene.things:
        yield {
            "text": f"the {any_of((thing.name, thing.shape, f'{thing.colour} thing'), rng)}",
            "target_boxes": _boxes([thing]),
            "boxes": _boxes(_shuffled(scene.things, rng)),
        }


def _predicate(subject: Thing, other: Thing) -> str:
    """One for each pair, as the usual recall takes only a pair's best predicate."""
    (x, y), (other_x, other_y) = subject.cell, other.cell
    if y != other_y:
        return "above" if y < other_y else "below"
    return "left of" if x < other_x else "right of"


def _relation_detection(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    relations = [
        {"subject": subject.shape, "predicate": _predicate(subject, other), "object": other.shape}
        | {"subject_box": list(subject.box), "object_box": list(other.box)}
        for subject, other in permutations(scene.things, 2)
    ]
    yield {"relations": relations}


def _relation(scene: Scene, rng: _Rng) -> Iterator[_Row]:
    for row in _relation_detection(scene, rng):
        yield row | {"boxes": _boxes(_shuffled(scene.things, rng))}
