"""The cells that only some tasks read: choices, boxes, spans, relations and routes, and their truths."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from chiasm.data.buildings import Building, read_building
from chiasm.data.cells import names_in, one_text, path_in, pictures_in
from chiasm.data.columns import as_list, as_structure, as_text
from chiasm.data.examples import Box, Example, Mention, Picture, Question, Relation, Route, Row, Span, Truth
from chiasm.data.photos import Photo
from chiasm.errors import DataError

MAX_ITEMS = 1000  # choices, boxes, mentions or relations in a row

_OVERHANG = 0.1  # Annotators let a box leave the photo a little.
_ROLES = frozenset(
    {"context", "entities", "choices", "boxes", "mentions", "span", "triple", "graph"}
    | {"answers", "target_boxes", "relations", "target", "require"}
)

_Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_Name = Annotated[str, BeforeValidator(lambda cell: one_text(cell, "relation")), Field(min_length=1)]


class _Mention(BaseModel):
    part: Literal["text", "context", "choice"] = Field("text", alias="in")
    choice: int | None = None
    span: Span | str
    box: int


class _Relation(BaseModel):
    subject: _Name
    predicate: _Name
    object: _Name
    subject_box: _Box
    object_box: _Box


def _list_of(kind: Any) -> TypeAdapter:
    return TypeAdapter(Annotated[list[kind], Field(max_length=MAX_ITEMS)])


_BOXES = _list_of(_Box), "a box [x1, y1, x2, y2], or a list of them"
_LAYOUTS: dict[str, tuple[TypeAdapter, str]] = {
    "boxes": _BOXES,
    "target_boxes": _BOXES,
    "span": (TypeAdapter(Span | str), "[start, end] in characters, or the phrase itself"),
    "mentions": (_list_of(_Mention), "a list of {span, box}"),
    "relations": (_list_of(_Relation), "a list of {subject, predicate, object, subject_box, object_box}"),
    "relevance": (_list_of(FiniteFloat), "a list of numbers"),
    "heading": (TypeAdapter(FiniteFloat), "a number of radians"),
}


class QuestionReader:
    """For the rows of one table. It reads each building once."""

    def __init__(self, folder: Path, separator: str | None, digest: Callable[[Photo], str]) -> None:
        self.folder, self.separator, self.digest = folder, separator, digest
        self._buildings: dict[tuple[Path, Path | None], tuple[Building, dict[Path, Picture]] | str] = {}

    def read(self, cells: Mapping[str, Any], example: Example) -> tuple[Example, Truth, list[str]]:
        """The example with its question; the truth; and the roles that are filled."""
        if _ROLES.isdisjoint(cells):
            return example, Truth(), []
        found = {role: value for role in _LAYOUTS if (value := _parsed(role, cells.get(role))) is not None}
        written, photos = self._choices(cells.get("choices"))
        choices = tuple(one_text(each, "choice") for each in written)
        context = " ".join(names_in(cells.get("context"), None, "context"))
        boxes, path = tuple(found.get("boxes", ())), names_in(cells.get("path"), self.separator, "path")
        parts: dict[Any, Any] = {
            "text": cells.get("text"),
            "context": cells.get("context"),
            **dict(enumerate(written)),
        }
        pictures = example.pictures + tuple(picture for each in photos for picture in each)
        numbers = iter(range(len(example.pictures), len(pictures)))
        question = Question(
            context,
            names_in(cells.get("entities"), self.separator, "entities"),
            choices,
            tuple(tuple(next(numbers) for _ in each) for each in photos) if any(photos) else (),
            boxes,
            tuple(_mention(each, parts, len(boxes)) for each in found.get("mentions", ()) if boxes),
            _span(found["span"], parts["text"]) if "span" in found else None,
            self._triple(cells.get("triple")),
            self._route(cells, path, found.get("heading", 0.0)),
            names_in(cells.get("require"), self.separator or ",", "required word"),
        )
        truth = Truth(
            names_in(cells.get("answers"), self.separator, "answers"),
            _choice(cells.get("label"), choices) if choices else None,
            tuple(found.get("relevance", ())),
            tuple(found.get("target_boxes", ())),
            tuple(Relation(**dict(each)) for each in found["relations"]) if "relations" in found else None,
            path,
            self._targets(cells),
        )
        if truth.relevance and len(truth.relevance) != len(choices):
            raise DataError(f"it has {len(choices)} choices but a relevance for {len(truth.relevance)}")
        filled: dict[str, object] = {
            "context": context,
            "choices": choices,
            "answers": truth.answers,
            "path": path,
            "target": truth.targets,
        }
        filled |= {"graph": question.route, "relations": truth.relations is not None}
        roles = [role for role, value in (found | filled).items() if value]
        return replace(example, pictures=pictures, question=question), truth, roles

    def _choices(self, cell: Any) -> tuple[list[Any], list[tuple[Picture, ...]]]:
        """Each is a text, or a mapping with a `text`, an `image` or both."""
        listed = as_structure(cell)
        if not (items := listed if isinstance(listed, list) else as_list(cell, self.separator)):
            items = [cell] if as_text(cell) and listed != [] else []
        if len(items) == 1 or len(items) > MAX_ITEMS:
            raise DataError(f"its choices are no list of 2 to {MAX_ITEMS:,}; see --separator")
        each = [item if isinstance(item, Mapping) else {"text": item} for item in items]
        photos = [pictures_in(item.get("image"), self.folder, self.separator) for item in each]
        return [item.get("text") for item in each], photos

    def _targets(self, cells: Mapping[str, Any]) -> tuple[str, ...]:
        """A sentence may well hold the separator, so it splits only answers that stand in for targets."""
        targets = names_in(cells.get("target"), None, "target")
        if targets and targets == names_in(cells.get("answers"), None, "answers"):
            return names_in(cells["answers"], self.separator, "answers")
        return targets

    def _triple(self, cell: Any) -> tuple[str, ...]:
        if len(triple := names_in(cell, self.separator or ",", "triple")) not in (0, 3):
            raise DataError("its triple is not a subject, a predicate and an object, as in person,ride,horse")
        return triple

    def _route(self, cells: Mapping[str, Any], path: tuple[str, ...], heading: float) -> Route | None:
        if not ((graph := path_in(cells.get("graph"), self.folder, "graph")) and path):
            return None
        if (key := (graph, path_in(cells.get("views"), self.folder, "views"))) not in self._buildings:
            try:
                building = read_building(*key)
                sources = {view.source for views in building.views.values() for view in views}
                self._buildings[key] = building, {s: Picture(s, self.digest(s)) for s in sorted(sources)}
            except DataError as error:
                self._buildings[key] = str(error).removesuffix(".")
        if isinstance(known := self._buildings[key], str):
            raise DataError(known)
        building, views = known
        for before, node in zip((None, *path), path, strict=False):
            if node not in building.neighbours:
                raise DataError(f"its path has {node!r}, which is not in {graph}")
            if before is not None and node not in building.neighbours[before]:
                raise DataError(f"its path jumps from {before!r} to {node!r}, which {graph} does not join")
        return Route(building, path[0], heading, views)


def require_inside(row: Row, size: tuple[int, int]) -> None:
    """Boxes in another layout, or of another size of the photo, would train without a word of complaint."""
    related = [box for each in row.truth.relations or () for box in (each.subject_box, each.object_box)]
    boxes: list[Box] = [*row.example.question.boxes, *row.truth.boxes, *related]
    for box in boxes:
        if box[2] < box[0] or box[3] < box[1]:
            raise DataError(f"its box {list(box)} is not [x1, y1, x2, y2]; is it [x, y, width, height]?")
        if any(abs(edge / side - 0.5) > 0.5 + _OVERHANG for edge, side in zip(box, 2 * size, strict=True)):
            raise DataError(f"its box {list(box)} leaves the photo, which is {size[0]} x {size[1]} pixels")
    if boxes and max(map(max, boxes)) <= 1 < min(size):
        raise DataError("its boxes look like fractions of the photo; give them in pixels")


def _parsed(role: str, cell: Any) -> Any:
    if (value := as_structure(cell)) is None or not (isinstance(value, list | dict) or as_text(value)):
        return None
    if role.endswith("boxes") and isinstance(value, list) and value and not isinstance(value[0], list):
        value = [value]
    layout, described = _LAYOUTS[role]
    try:
        return layout.validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"[{step}]" for step in fault["loc"] if role != "span")
        raise DataError(f"its {role} must be {described} ({role}{where}: {fault['msg']})") from None


def _span(given: Span | str, written: Any) -> Span:
    """In the text as it is read, with its spaces tidied."""
    text = one_text(written, "text")
    if isinstance(given, str):
        pattern = re.escape(phrase := one_text(given, "span"))
        # "man" is not the one in "woman"; but Chinese has no breaks between its words.
        found = re.search(rf"(?<!\w){pattern}(?!\w)", text, re.I) or re.search(pattern, text, re.I)
        if found is None:
            raise DataError(f"its phrase {phrase!r} is not in its text")
        return found.span()
    raw = written if isinstance(written, str) else text
    if not 0 <= given[0] < given[1] <= len(raw) or not raw[slice(*given)].strip():
        raise DataError(f"its span {list(given)} holds no word of its text, of {len(raw)} characters")
    return len(one_text(raw[: given[0]] + "x", "text")) - 1, len(one_text(raw[: given[1]], "text"))


def _mention(given: _Mention, parts: Mapping[str | int, Any], boxes: int) -> Mention:
    part = given.choice if given.part == "choice" else given.part
    if part is None or part not in parts:
        raise DataError(f"a mention is in choice {part}, which it does not have")
    if not 0 <= given.box < boxes:
        raise DataError(f"a mention names box {given.box}, but it has {boxes} boxes, counted from 0")
    return Mention(part, _span(given.span, parts[part]), given.box)


def _choice(cell: Any, choices: tuple[str, ...]) -> int | None:
    if not (label := one_text(cell, "label")):
        return None
    readings = {int(label)} if label.isdecimal() and len(label) < 9 and int(label) < len(choices) else set()
    if label in choices and (isinstance(cell, str) or not readings):
        readings.add(choices.index(label))
    if len(readings) != 1:
        if readings:
            raise DataError(f"its label {label!r} is one choice's number, from 0, and another's text")
        raise DataError(f"its label {label!r} is neither a choice's number, from 0, nor its text")
    return readings.pop()
