"""The commands `index` and `search`."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import chiasm
from chiasm.cli import printing
from chiasm.cli.arguments import Data, Json, one_input
from chiasm.cli.options import with_settings
from chiasm.config import HardwareSettings, TableSettings

_LONGEST_SHOWN = 60


@with_settings(TableSettings, HardwareSettings, without=("features", "features_from", "facts", "fact_count"))
def index(
    data: Data,
    out: Annotated[Path, Option("--out", help="The index folder to make, or to bring up to date.")],
    model: Annotated[
        str | None, Option(help="A run, or a SigLIP or CLIP hub id. Default: the index's own, or SigLIP 2.")
    ] = None,
    of: Annotated[
        str | None, Option(help="What each vector is of, as image,text. Default: the image; for scale, all.")
    ] = None,
    allow_drop: Annotated[
        bool, Option("--allow-drop", help="Go on even if most of the index's items would be dropped.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Start afresh, as for another model.")] = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Make a collection searchable. Run it again to add, change or drop items."""
    made = chiasm.index(
        data, out=out, model=model, of=of, allow_drop=allow_drop, overwrite=overwrite, **settings
    )
    assert made.changes is not None
    counts = asdict(made.changes)
    if json:
        printing.as_json({"index": made.path, **counts})
    else:
        rows = counts.pop("rows")
        done = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        print(f"{made.path} holds {rows:,} rows: {done or 'nothing has changed'}.")


@with_settings(HardwareSettings)
def search(
    index: Annotated[Path, Argument(help="A folder that `chiasm index` made.")],
    words: Annotated[list[str] | None, Argument(help="What to look for.")] = None,
    text: Annotated[str | None, Option(help="The same as WORDS.")] = None,
    image: Annotated[list[str] | None, Option(help="A photo to look for the like of. May repeat.")] = None,
    table: Annotated[
        list[str] | None, Option(help="A field of the query, as brand=Acme. May repeat.")
    ] = None,
    video: Annotated[str | None, Option(help="scale: the query's video.")] = None,
    audio: Annotated[str | None, Option(help="scale: the query's sound. The default is the video's.")] = None,
    k: Annotated[int, Option("-k", help="How many results.")] = 10,
    where: Annotated[
        list[str] | None,
        Option(help="Only rows with colour=red, 'price<20' or 'size IN (S, M)'. May repeat."),
    ] = None,
    rerank: Annotated[str | None, Option(help="A run whose fusion layers order the best again.")] = None,
    candidates: Annotated[int | None, Option(help="How many they read. Default: that run's, or -k.")] = None,
    model: Annotated[str | None, Option(help="Where the index's model is now, if it has moved.")] = None,
    json: Json = False,
    **settings: Any,
) -> None:
    """Find an index's items by words, by a photo, or by several modalities together."""
    query = one_input(image, " ".join(filter(None, [*(words or ()), text])), table, video, audio)
    with _uncollected():
        results = chiasm.search(
            index, **query, k=k, where=where, rerank=rerank, candidates=candidates, model=model, **settings
        )
    if json:
        printing.as_json({"results": results})
    else:
        print("\n".join(map(_line, results)) or "No item passes the filter.")


@contextmanager
def _uncollected() -> Iterator[None]:
    """One search is mostly imports. Looking for garbage among them, and again at exit, adds a quarter."""
    atexit.register(gc.freeze)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _line(result: dict[str, Any]) -> str:
    """A cell may hold line breaks, or codes that a terminal would obey."""
    score, image = result.pop("score"), result.pop("image")
    if image and Path(image).as_posix().endswith(f"/{result['id']}"):
        del result["id"]
    cells = [f"{name}: {_short(str(value))}" for name, value in result.items() if value not in (None, "")]
    line = "  ".join([f"{score:.3f}", *[image] * bool(image), *cells])
    return "".join(character if character.isprintable() else " " for character in line)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_SHOWN else text[: _LONGEST_SHOWN - 3] + "..."
