"""The routes. Each reads a body, hands it to the models' thread, and sends back what the Python API gave."""

import asyncio
import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.params import Depends
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import chiasm
from chiasm.errors import ChiasmError, DataError
from chiasm.serving import limits
from chiasm.serving.batching import Batcher, Work
from chiasm.serving.bodies import Draw, Embed, Predict, Search, complaint
from chiasm.serving.catalogue import Catalogue, IndexInfo, NotServed, RunInfo
from chiasm.serving.guard import Guard, refusal
from chiasm.serving.pages import add_pages
from chiasm.serving.showing import as_jpeg, as_json, thumbnail, without_paths

_INPUTS = {"image", "text", "table", "video", "audio", "tags"}
_INPUTS |= {"context", "choices", "boxes", "mentions", "span", "triple"}
_PHOTOS_AT_ONCE, _LONGEST_SIDE = 4, 1600
_JPEG: dict[int | str, Any] = {200: {"content": {"image/jpeg": {}}}}

_IndexName = Annotated[str | None, Query(alias="index", description="Which index, if several are served.")]


@dataclass(frozen=True)
class Info:
    version: str
    runs: list[RunInfo]
    indexes: list[IndexInfo]


def new_app(catalogue: Catalogue, batcher: Batcher, host: str, token: str | None) -> FastAPI:
    app = FastAPI(
        title="Chiasm",
        version=chiasm.__version__,
        docs_url=None,  # FastAPI's own pages load their scripts from another site.
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],  # for the schema alone
    )
    _add_models(app, catalogue, batcher)
    _add_galleries(app, catalogue)
    _add_refusals(app, catalogue)
    app.add_middleware(Guard, token=token, host=host, public=add_pages(app))
    return app


def _add_models(app: FastAPI, catalogue: Catalogue, batcher: Batcher) -> None:
    async def answer(kind: Hashable, work: Work, given: Any) -> Any:
        found = await asyncio.wrap_future(batcher.submit(kind, work, given))
        if isinstance(found, dict) and "error" in found:
            raise DataError(found["error"])
        if isinstance(found, ChiasmError):
            raise found
        return found

    async def of_run(verb: str, body: Predict | Embed) -> Any:
        """Requests share a batch if they differ only in their inputs."""
        run, options = catalogue.run(body.run), body.given("run")
        inputs = {role: options.pop(role) for role in sorted(_INPUTS.intersection(options))}
        # In one batch, equal inputs would draw different samples from their seed.
        kind = None if "sampling_seed" in options else (verb, run, json.dumps(options))
        return await answer(kind, partial(getattr(run, verb), **options), inputs)

    @app.post("/predict", openapi_extra=Predict.openapi())
    async def predict(request: Request) -> Response:
        """What `Run.predict` gives for one input, always with a `confidence`."""
        return as_json(await of_run("predict_each", await Predict.read(request)))

    @app.post("/embed", openapi_extra=Embed.openapi())
    async def embed(request: Request) -> Response:
        """One input's unit `vector`."""
        return as_json(await of_run("embed_each", await Embed.read(request)))

    @app.post("/draw", openapi_extra=Draw.openapi(), response_class=Response, responses=_JPEG)
    async def draw(request: Request) -> Response:
        """A JPEG of the photo with the boxes that were found, and a heat map for a `word`."""
        run = catalogue.run((body := await Draw.read(request)).run)
        picture = await answer(None, lambda each: [run.draw(**each[0])], body.given("run"))
        return await asyncio.to_thread(as_jpeg, picture)

    @app.post("/search", openapi_extra=Search.openapi())
    async def search(request: Request) -> Response:
        """The nearest `results`, each with its `id`, `score`, fields, and the address of its `image`."""
        index = catalogue.index((body := await Search.read(request)).index)
        rerank = None if body.rerank is None else catalogue.run(body.rerank)
        work = partial(index.search_many, rerank=rerank, candidates=body.candidates, return_exceptions=True)
        found = await answer(
            (index, rerank, body.candidates), work, body.given("index", "rerank", "candidates")
        )
        return as_json({"results": [without_paths(each, index, body.index) for each in found]})


def _add_galleries(app: FastAPI, catalogue: Catalogue) -> None:
    decoders = asyncio.Semaphore(_PHOTOS_AT_ONCE)

    @app.get("/info")
    def info() -> Info:
        """The runs and indexes by name, with the tasks of each run and the inputs that they read."""
        return Info(chiasm.__version__, catalogue.describe_runs(), catalogue.describe_indexes())

    @app.get("/items")
    def items(
        name: _IndexName = None,
        limit: Annotated[int, Query(ge=1, le=limits.RESULTS, description="How many.")] = 24,
        offset: Annotated[int, Query(ge=0, description="How many to pass over.")] = 0,
        where: Annotated[
            str | None, Query(max_length=limits.CHARACTERS, description="A filter, as in /search.")
        ] = None,
    ) -> Response:
        """A page of an index's `items`."""
        found = (index := catalogue.index(name)).items(limit, offset, where)
        return as_json({"items": [without_paths(each, index, name) for each in found]})

    @app.get("/photo", response_class=Response, responses=_JPEG)
    async def photo(
        id: Annotated[str, Query(description="The item's id.")],
        name: _IndexName = None,
        size: Annotated[int, Query(ge=1, le=_LONGEST_SIDE, description="The longest side.")] = _LONGEST_SIDE,
    ) -> Response:
        """An item's photo, as an upright JPEG with no metadata."""
        async with decoders:
            return await asyncio.to_thread(thumbnail, catalogue.index(name), id, size)


def _add_refusals(app: FastAPI, catalogue: Catalogue) -> None:
    """Each is `{"error": "the cause"}`."""

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return refusal(error)
        if isinstance(error, ChiasmError):
            status, cause = 404 if isinstance(error, NotServed) else 422, catalogue.for_clients(error)
        elif isinstance(error, RequestValidationError):
            status, cause = 422, complaint((fault := error.errors()[0]) | {"loc": fault["loc"][1:]})
        elif isinstance(error, ClientDisconnect):
            status, cause = 400, "The body broke off."
        else:  # Starlette raises it again, and uvicorn logs it.
            status, cause = 500, "The service failed. Its log has the cause."
        return refusal(HTTPException(status, cause))

    for kind in (HTTPException, ChiasmError, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
