"""All that a request may say, as JSON or as a form.

The Python API takes a string for a path. Here a file is always bytes, and no field is passed on unless it
is listed, so a request can name nothing on the server.
"""

import asyncio
import base64
import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request

from chiasm.config import DecodingSettings, as_names
from chiasm.data import photos
from chiasm.data.cells import MAX_PHOTOS_IN_ROW
from chiasm.data.questions import MAX_ITEMS
from chiasm.serving import limits

_JSON, _FORMS = "application/json", ("multipart/form-data", "application/x-www-form-urlencoded")
_DATA_URL = re.compile(r"\Adata:[^,]{0,100};base64,")
_NAMED_LENGTH = 60


def _content(value: Any) -> Any:
    try:
        if isinstance(value, str):
            return base64.b64decode("".join(_DATA_URL.sub("", value).split()), validate=True)
    except ValueError:
        raise ValueError("upload the file, or give its base64; no path is read and no URL fetched") from None
    return value


def _parsed(value: Any) -> Any:
    """A form has only text, so it spells a list or a mapping out in JSON."""
    return _json(value.encode()) if isinstance(value, str) and value.startswith(("[", "{")) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value := _parsed(value), list) else [value]


def _names(value: Any) -> Any:
    return as_names(value) if isinstance(value := _parsed(value), str) else value


def _json(text: bytes) -> Any:
    if sum(map(text.count, b",[{")) > limits.VALUES:
        raise ValueError(f"it holds more than the limit of {limits.VALUES:,} values")
    return from_json(text, allow_inf_nan=False, cache_strings=False)


_File = Annotated[
    bytes, BeforeValidator(_content), WithJsonSchema({"type": "string", "contentEncoding": "base64"})
]
_Photos = Annotated[list[_File], Field(min_length=1, max_length=MAX_PHOTOS_IN_ROW), BeforeValidator(_listed)]
_Text = Annotated[str, Field(max_length=limits.CHARACTERS)]
_Names = Annotated[list[_Text], Field(max_length=limits.NAMES), BeforeValidator(_names)]
_Value = bool | int | float | _Text | None
_Cell = _Value | list[_Value]
_Fields = Annotated[dict[_Text, _Cell], Field(max_length=limits.NAMES), BeforeValidator(_parsed)]
_Filter = Annotated[dict[_Text, _Cell | dict[_Text, _Cell]] | _Text, BeforeValidator(_parsed)]
_Span = Annotated[tuple[int, int] | _Text, BeforeValidator(_parsed)]
_Boxes = Annotated[
    list[tuple[float, float, float, float]], Field(max_length=MAX_ITEMS), BeforeValidator(_parsed)
]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Choice(_Strict):
    text: _Text | None = None
    image: _Photos | None = None


class Mention(_Strict):
    part: str = Field("text", alias="in", pattern="^(text|context|choice)$")
    choice: int | None = None
    span: _Span
    box: int


class Body(_Strict):
    image: _Photos | None = Field(None, description="A photo's file, or several.")
    text: _Text | None = Field(None, description="A caption, question, phrase or prompt.")
    table: _Fields | None = Field(None, description='Named fields, as {"brand": "Acme"}.')
    video: _File | None = Field(None, description="scale: a video's file.")
    audio: _File | None = Field(None, description="scale: a sound's file. The default is the video's.")

    @classmethod
    async def read(cls, request: Request) -> Self:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind not in (_JSON, *_FORMS):
            raise HTTPException(415, f"Send {_JSON} or {_FORMS[0]}, and say so in Content-Type.")
        try:
            body = cls.model_validate(_json(await request.body()) if kind == _JSON else await _form(request))
        except ValidationError as error:
            raise HTTPException(422, complaint(error.errors(include_input=False)[0])) from None
        except ValueError as error:
            raise HTTPException(400, f"Cannot read the body: {error}.") from None
        if await asyncio.to_thread(sum, map(photos.pixel_count, body.photos)) > limits.PIXELS:
            raise HTTPException(413, f"A request's photos may have {limits.PIXELS:,} pixels at most.")
        return body

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        """What FastAPI would say of this body, if it could read both forms."""
        schema = {"schema": {"$ref": f"#/components/schemas/{cls.__name__}"}}
        return {"requestBody": {"required": True, "content": {_JSON: schema, _FORMS[0]: schema}}}

    @property
    def photos(self) -> list[bytes]:
        return self.image or []

    def given(self, *but: str) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_none=True, exclude=set(but))


class _ForRun(Body):
    run: _Text | None = Field(None, description="Which run, if several are served.")


class Embed(_ForRun):
    of: _Text = Field("joint", description="Some modalities, as image or text,table; or joint: all of them.")


class _Question(_ForRun):
    task: _Text | None = Field(None, description="Which task, if the run has several.")
    tags: _Names | None = Field(None, description="oscar: what the photo shows.")
    context: _Text | None = Field(None, description="Facts or history, to read beside the text.")
    choices: (
        Annotated[list[_Text | Choice], Field(max_length=limits.NAMES), BeforeValidator(_listed)] | None
    ) = Field(None, description="choice: the options, each a text or a {text, image}.")
    boxes: _Boxes | None = Field(None, description="Candidates, each [x1, y1, x2, y2] in pixels.")
    mentions: Annotated[list[Mention], Field(max_length=MAX_ITEMS), BeforeValidator(_listed)] | None = Field(
        None, description="choice: words that name boxes, each a {span, box}."
    )
    span: _Span | None = Field(None, description="grounding: the phrase of the text, or its [start, end].")
    triple: _Names | None = Field(None, description="relation: one to verify, as person,ride,horse.")

    @property
    def photos(self) -> list[bytes]:
        of_choices = (each.image or () for each in self.choices or () if isinstance(each, Choice))
        return super().photos + [photo for each in of_choices for photo in each]


class Predict(DecodingSettings, _Question):
    labels: _Names | None = Field(None, description="A zero-shot model's classes.")
    query: _Names | None = Field(None, description="scale: the modalities on one side of a match.")
    gallery: _Names | None = Field(None, description="scale: those on the other side.")
    require: _Names | None = Field(None, description="Words that the text must hold, as zebra,红色.")


class Draw(_Question):
    image: _Photos = Field(description="The photo's file.")
    word: _Text | None = Field(None, description="A word or phrase of the text, for a heat map.")


class Search(Body):
    index: _Text | None = Field(None, description="Which index, if several are served.")
    k: int = Field(10, ge=1, le=limits.RESULTS, description="How many results.")
    where: _Filter | None = Field(None, description='As {"price": {"<": 20}}, or "price<20 AND colour=red".')
    rerank: _Text | None = Field(None, description="A served run with fusion layers, to rank the best again.")
    candidates: int | None = Field(None, ge=1, le=limits.RERANKED, description="How many it ranks again.")


BODIES = (Predict, Embed, Draw, Search)


def complaint(fault: Any) -> str:
    """Of one of pydantic's errors. Unlike them it does not repeat the input, which may be megabytes."""
    field = repr(str(fault["loc"][0])[:_NAMED_LENGTH]) if fault["loc"] else "the body"
    cause = "there is no such field" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"Cannot use {field}: {cause.removeprefix('Value error, ')}."


async def _form(request: Request) -> dict[str, Any]:
    """A name that repeats gives a list."""
    found: dict[str, list[str | bytes]] = {}
    async with request.form() as form:
        for name, value in form.multi_items():
            found.setdefault(name, []).append(value if isinstance(value, str) else await value.read())
    return {name: values if values[1:] else values[0] for name, values in found.items()}
