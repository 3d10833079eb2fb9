import json
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from checkpoints import save_towers

import chiasm
from chiasm.cli import main
from chiasm.data.scenes import write_scenes

# Equalities are stated in fp32; tests of bf16 ask for it by name.
EXACT = {"precision": "fp32", "device": "cpu"}
TINY = {"size": "tiny", **EXACT}
VISUALBERT = {"model": "visualbert", **TINY}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHIASM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("CHIASM_SHARED", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("no shared files; set CHIASM_SHARED")
    return folder


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 60)


def read_scene_rows(path):
    """With absolute paths, so that they can be passed as a list or written elsewhere."""
    rows = map(json.loads, path.read_text().splitlines())
    return [row | {"image": str(path.parent / row["image"])} for row in rows]


@pytest.fixture
def questions(scenes):
    return read_scene_rows(scenes.questions)


@pytest.fixture
def captions(scenes):
    return read_scene_rows(scenes.captions)


@pytest.fixture(scope="session")
def pretrained(scenes, tmp_path_factory):
    return chiasm.pretrain(scenes.captions, out=tmp_path_factory.mktemp("pretrained"), steps=10, **VISUALBERT)


@pytest.fixture(scope="session")
def classifier(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier")
    return chiasm.finetune(scenes.questions, out=out, task="classify", steps=40, **VISUALBERT)


@pytest.fixture
def messages():
    """All that Chiasm told the user."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("chiasm").addHandler(handler)
    yield lines
    logging.getLogger("chiasm").removeHandler(handler)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["chiasm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def towers(tmp_path_factory):
    """The folder of a tiny SigLIP, to stand in for a pretrained one."""
    save_towers("siglip", folder := tmp_path_factory.mktemp("towers"))
    return str(folder)
