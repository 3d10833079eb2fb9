import json
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import save_towers

import chiasm
from chiasm.cli import main
from chiasm.data.labels import LabelSet
from chiasm.data.rows import read_rows
from chiasm.data.scenes import write_scenes
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.lexicon import Lexicon
from chiasm.encoders.store import Store
from chiasm.objectives.base import prepare_lesson
from chiasm.training.step import Stepper

# Tiny models leave a second thread idle, so the workers divide the cores between them.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

# Equalities are stated in fp32; tests of bf16 ask for it by name.
EXACT = {"precision": "fp32", "device": "cpu"}
TINY = {"size": "tiny", **EXACT}
VISUALBERT = {"model": "visualbert", **TINY}
BRIEF = {"steps": 2, "batch_size": 8, "validations": 1}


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


@pytest.fixture(scope="session")
def few_scenes(tmp_path_factory):
    """The first of `scenes`, for trainings that need only run."""
    return write_scenes(tmp_path_factory.mktemp("few_scenes"), 20)


def table_for(task, scenes):
    return scenes.questions if task == "classify" else scenes.captions


def train(task, scenes, out, **settings):
    verb = chiasm.pretrain if task == "pretrain" else chiasm.finetune
    return verb(table_for(task, scenes), out=out, task=task, **TINY | settings)


@pytest.fixture(scope="session")
def trained(few_scenes, tmp_path_factory):
    """A brief run of any model, trained once and opened anew for each test, which may then change it."""
    paths = {}

    def run(model, task="pretrain", hardware=EXACT, **settings):
        if (key := repr((model, task, sorted(settings.items())))) not in paths:
            out = tmp_path_factory.mktemp("trained")
            with torch.enable_grad():
                paths[key] = train(task, few_scenes, out, model=model, **BRIEF | settings).path
        return chiasm.load(paths[key], **hardware)

    return run


def perturb(run, by=0.1):
    """Barely trained, a model has layers that are still silent, and scores all pairs alike."""
    generator = torch.Generator().manual_seed(0)
    for parameter in run.model.parameters():
        parameter.data += by * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return run


def stepper_for(run, data, **changes):
    """On all the rows of `data`. An objective whose head the run lacks gets a new one."""
    settings, task, store = (
        run.config.settings.model_copy(update=changes),
        run.config.new_task(),
        Store(run.extractor),
    )
    run.extractor.read_from(settings)
    rows = read_rows(data, task.needs_for(run.config.offers), settings).all
    corpus = Corpus(store.fill(rows), run.tokenizer, store).extracted()
    labels = task.labels
    if "captioning" in (settings.objectives or ()) and not labels.pieces:
        labels = LabelSet(pieces=Lexicon.learn([row.example.text for row in rows], run.tokenizer).pieces)
    objectives = type(task)(settings, labels, task.offers).objectives()
    torch.manual_seed(0)
    for each in objectives:
        if each.head not in run.model.heads:
            run.model.heads[each.head] = each.new_head(run.model.body).to(run.hardware.device)
    return Stepper(run.model, objectives, corpus, settings, task.draws_by_photo)


def lesson_of(stepper, repeats=1):
    rows = list(range(len(stepper.corpus))) * repeats
    rngs = np.random.default_rng(0).spawn(len(rows))
    return prepare_lesson(stepper.network.fusion, stepper.on_fusion, stepper.corpus, rows, rngs)


def gradients_however_split(stepper, parts=3):
    """The losses and gradients of one step, having checked that taking it in parts changes none."""
    results = []
    for count in (1, parts):
        stepper.network.zero_grad()
        stepper.settings = stepper.settings.model_copy(update={"accumulate": count})
        losses = stepper.backward(7)
        trainable = {name: p for name, p in stepper.network.named_parameters() if p.requires_grad}
        # One part may run a layer on no rows, which gives zeros where the whole gives nothing.
        found = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trainable.items()}
        results.append({"losses": losses} | found)
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
    return results[0]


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
