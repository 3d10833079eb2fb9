"""A real service on a free loopback port, for the tests of the API and of the page."""

import json
import threading
from contextlib import contextmanager

import httpx
import pytest
from conftest import EXACT, TINY, perturb

import chiasm
from chiasm.data.exercises import write_exercises
from chiasm.serving.verbs import open_service

MARKUP = "<img src=x onerror=alert(1)>"
ODD_NAME = f"猫 & 100% #1 it's {MARKUP}.png"
ODD_KIND = """x' OR "1"="1"""


@contextmanager
def running(*sources, **options):
    service = open_service(*sources, port=0, **options)
    (thread := threading.Thread(target=service.run)).start()
    try:
        with httpx.Client(base_url=service.url, trust_env=False, timeout=60) as client:
            client.service = service
            yield client
    finally:
        service.stop()
        thread.join()


_MADE = {}  # Each test file that imports a fixture gets its own, whatever the scope.


@pytest.fixture(scope="session")
def served(tmp_path_factory, towers):
    """A run of four tasks, a zero-shot model, and an index whose names and fields are awkward."""
    if not _MADE:
        folder = tmp_path_factory.mktemp("served")
        tables, tasks = write_exercises(folder, 10), ["vqa", "grounding", "choice", "generate"]
        tables["generate"] = folder / "captions.jsonl"
        brief = {"steps": 1, "batch_size": 4, "validations": 1, **TINY}
        mixed = chiasm.finetune(*map(tables.get, tasks), task=tasks, out=folder / "mixed", **brief)
        photos = sorted((folder / "images").iterdir())
        (odd := folder / "images" / ODD_NAME).write_bytes(photos[9].read_bytes())
        rows = [
            {"id": each.name, "image": str(each), "file": str(each), "kind": "plain"} for each in photos[:6]
        ]
        rows.append({"id": odd.name, "image": str(odd), "kind": ODD_KIND})
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        chiasm.index(folder / "rows.jsonl", out=folder / "gallery", model=towers, **EXACT)
        _MADE.update(
            mixed=perturb(mixed, by=0.05),
            zero=chiasm.load(towers, **EXACT),
            gallery=chiasm.Index(folder / "gallery", **EXACT),
            photos=photos,
        )
    return _MADE


@pytest.fixture(scope="module")
def client(served):
    with running(served["mixed"], served["zero"], served["gallery"]) as opened:
        yield opened
