"""The web page, and the API's reference. Neither loads anything from another site."""

from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from jinja2 import Template
from pydantic.json_schema import models_json_schema

from chiasm.serving.bodies import BODIES

_FOLDER = files("chiasm.serving") / "page"
_FILES = {
    "/": ("index.html", "text/html"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "answers", "gallery", "tools")},
}


def add_pages(app: FastAPI) -> set[str]:
    """After all the routes of the API. Returns the paths that need no token."""
    schema = app.openapi()
    _, bodies = models_json_schema(
        [(each, "validation") for each in BODIES], ref_template="#/components/schemas/{model}"
    )
    schema["components"]["schemas"] |= bodies["$defs"] | {"HTTPValidationError": _ERROR}
    del schema["components"]["schemas"]["ValidationError"]
    reference = Template((_FOLDER / "docs.html").read_text("utf-8"), autoescape=True)
    pages = {path: ((_FOLDER / name).read_text("utf-8"), kind) for path, (name, kind) in _FILES.items()}
    pages["/docs"] = reference.render(schema=schema, fields_of=_fields_of), "text/html"
    pages["/health"] = '{"status":"ok"}', "application/json"

    async def send_page(request: Request) -> Response:
        content, kind = pages[request.scope["path"]]
        return Response(content, media_type=kind)

    for path in pages:
        app.add_route(path, send_page, include_in_schema=False)
    app.openapi = lambda: schema  # type: ignore[method-assign]
    return {*pages, "/openapi.json"}


_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}


def _fields_of(operation: dict[str, Any], schema: dict[str, Any]) -> list[tuple[str, str, str]]:
    """The name, kind and description of each field of a body, or else of a query."""
    fields = {each["name"]: each["schema"] for each in operation.get("parameters", ())}
    if "requestBody" in operation:
        name = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        fields = schema["components"]["schemas"][name]["properties"]
    return [(name, _kind(field), field["description"]) for name, field in fields.items()]


def _kind(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(_kind(each) for each in field["anyOf"] if each.get("type") != "null")
    if "items" in field:
        return f"list of {_kind(field['items'])}"
    return "file" if "contentEncoding" in field else field.get("type", "object")
