"""Every model: the equalities that training and use must keep, and that it learns."""

import copy
import shutil

import numpy as np
import pytest
from conftest import (
    BRIEF,
    EXACT,
    TINY,
    gradients_however_split,
    perturb,
    read_scene_rows,
    stepper_for,
    table_for,
    train,
)
from torch.testing import assert_close

import chiasm
from chiasm.data.scenes import draw_scene, invent_scene
from chiasm.models import MODELS
from chiasm.runs.folder import RunFolder
from chiasm.training.step import Stepper

TASKS = ("classify", "retrieval", "pretrain")  # test_tasks.py has the others.

every_model = pytest.mark.parametrize("model", MODELS)
every_task = pytest.mark.parametrize("task", TASKS)

# Where a case is slow and turns on what `BertBased` shares, VisualBERT stands for its subclasses.
ONE_OF_EACH_BASE = ("chiasm", "siglip", "visualbert")
# Not every loss has a use for these.
SCALE_AND_BIAS = {"body.space.logit_scale", "body.space.logit_bias"}
# These serve only a missing photo or a hidden region.
STAND_INS = {f"body.{name}" for name in ("no_photo", "hidden_token", "hidden_appearance", "hidden_cell")}
# Scenes have no table. Only the contrast reads the poolers, and it does not read the joint layers.
OF_TABLE = ("body.encoders.table.", "body.poolers.table.")
UNREAD_IN_SCALE = {
    "pretrain": OF_TABLE,
    "classify": (*OF_TABLE, "body.poolers."),
    "retrieval": (*OF_TABLE, "body.joint"),
}


def idle(gradients):
    return {name for name, gradient in gradients.items() if not gradient.any()}


@every_model
@every_task
def test_accumulated_equals_the_full_batch(model, task, trained, few_scenes, device):
    run = perturb(trained(model, task, EXACT | {"device": str(device)}), by=0.02)
    stepper = stepper_for(run, table_for(task, few_scenes), batch_size=16)
    unused = idle(gradients_however_split(stepper, parts=5))  # 5 does not divide the batch.
    if (model, task) == ("vl-bert", "pretrain"):  # Its recipe has no match, so nothing reads its summary.
        unused -= {"body.pooler.weight", "body.pooler.bias"}
    if model == "scale":
        unread = {name for name, _ in run.model.named_parameters() if name.startswith(UNREAD_IN_SCALE[task])}
        assert unread <= unused
        unused -= unread
    assert unused <= SCALE_AND_BIAS | STAND_INS


@pytest.mark.parametrize("model", [name for name, kind in MODELS.items() if "visual states" in kind.offers])
def test_every_parameter_gets_a_gradient(model, trained, few_scenes):
    """With the optional layers too, in one step that has a use for everything."""
    run = perturb(trained(model, text_layers=1, visual_layers=1), by=0.02)
    objectives = {*run.config.settings.objectives, "masked-region-features"}
    objectives |= set() if "polluted-triple" in objectives else {"match"}
    rows = read_scene_rows(few_scenes.captions)[:12]
    if "modalities" in MODELS[model].offers:
        rows = [row | {"table": {"caption": row["text"]}} for row in rows]
    stepper = stepper_for(run, rows, objectives=list(objectives), batch_size=12)
    stepper.corpus.digests[0] = ()
    assert idle(gradients_however_split(stepper)) == set()


@pytest.mark.parametrize(
    ("model", "task"),
    [(model, task) for model in MODELS for task in TASKS if task == "pretrain" or model in ONE_OF_EACH_BASE],
)
def test_resumed_equals_unbroken(model, task, few_scenes, tmp_path, monkeypatch):
    settings = {
        "model": model,
        "steps": 6,
        "batch_size": 32,
        "validations": 3,
        "dropout": 0.1,
        "precision": "auto",
    }
    if model == "soho":  # Its CNN thaws after the checkpoint, which has no moments for it.
        settings["frozen_share"] = 0.5
    real_step, taken, latest = Stepper.__call__, [], {}

    def step_until_stopped(self, step, rate):
        taken.append(step)
        if len(taken) in (8, 12):  # Before any validation, and between two.
            raise KeyboardInterrupt
        latest["network"] = self.network
        return real_step(self, step, rate)

    monkeypatch.setattr(Stepper, "__call__", step_until_stopped)
    unbroken = train(task, few_scenes, tmp_path / "unbroken", **settings)
    last_weights = latest["network"].state_dict()  # The run may have kept an earlier step's.
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(task, few_scenes, tmp_path / "broken", resume=True, **settings)
    resumed = train(task, few_scenes, tmp_path / "broken", resume=True, precision="auto")
    assert taken[12:] == [2, 3, 4, 5]
    assert_close(latest["network"].state_dict(), last_weights, atol=0, rtol=0)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    assert resumed.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}
    assert not resumed.folder.checkpoint.exists()


@every_model
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3)])
def test_alone_equals_batched(model, precision, tolerance, trained, captions, device):
    run = perturb(trained(model, "retrieval", {"precision": precision, "device": str(device)}), by=0.02)
    offers = run.model.body.offers  # Calibration would flatten the scores of so short a training.
    run.model.blend.set(towers=0.1 * ("towers" in offers), fusion="fusion" in offers, shift=0)
    if "towers" in offers:
        run.model.body.space.logit_bias.data.zero_()
    rows = [row | {"text": " and ".join([row["text"]] * (1 + n % 4))} for n, row in enumerate(captions[:70])]
    batched = [answer["score"] for answer in run.predict(rows)]
    inputs = [role for role in ("image", "text", "tags") if role in run.config.sources]
    alone = [run.predict(**{role: row[role] for role in inputs})["score"] for row in rows[::3]]
    assert alone == pytest.approx(batched[::3], abs=tolerance)
    assert np.ptp(batched) > 1e-3


@every_model
def test_saved_moved_and_loaded_equals_before(model, few_scenes, tmp_path, monkeypatch):
    live = []
    real = RunFolder.write_weights
    monkeypatch.setattr(
        RunFolder, "write_weights", lambda self, n: live.append(copy.deepcopy(n)) or real(self, n)
    )
    run = train("classify", few_scenes, tmp_path / "here", model=model, **BRIEF)
    run.model = live[-1]  # The network in memory, which has never been through a file.
    before = run.predict(few_scenes.questions, split="test")
    shutil.move(tmp_path / "here", tmp_path / "over there")
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "empty cache"))
    loaded = chiasm.load(tmp_path / "over there", **EXACT)
    assert_close(loaded.model.state_dict(), live[-1].state_dict(), atol=0, rtol=0)
    # Weights that are mapped from a file are aligned otherwise, and their sums round otherwise.
    loaded.model = copy.deepcopy(loaded.model)
    assert loaded.predict(few_scenes.questions, split="test") == before


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (model, inputs)
        for model in MODELS
        for inputs in ("image", "text", "table", "image text table")
        if model in ONE_OF_EACH_BASE or inputs == "text"  # Each model has its own way to do without a photo.
    ],
)
def test_classify_learns_from_any_input(model, inputs, questions, tmp_path):
    def row(number, source):
        colour = ("red", "blue")[number % 2]
        pixels = np.full((20, 20, 3), number, np.uint8)
        pixels[..., 2 * (number % 2)] = 255
        cells = {
            "image": [pixels, source["image"]],
            "text": f"{colour} {number}",
            "table": {"hue": colour, "n": number},
        }
        return {name: cells[name] for name in inputs.split()} | {"label": colour}

    rows = [row(number, source) for number, source in enumerate(questions[:120])]
    run = chiasm.finetune(
        rows[:100], out=tmp_path, task="classify", model=model, steps=30, batch_size=16, **TINY
    )
    assert run.evaluate(rows[100:])["accuracy"] == 100


@pytest.fixture(scope="module")
def close_ups():
    """One thing from each scene, and two questions about it. No `tags` give the answers away."""
    rows = []
    for number in range(120):
        rng = np.random.default_rng(number)
        thing = invent_scene(rng)[0]
        shared = {
            "image": draw_scene([thing], rng).crop(thing.box),
            "split": "train" if number % 5 else "val",
        }
        answers = {"what colour is it?": thing.colour, "what shape is it?": thing.shape}
        rows += [shared | {"text": text, "label": label} for text, label in answers.items()]
    return rows


@every_model
def test_it_learns_to_answer_from_the_picture(model, close_ups, tmp_path):
    """A blind model gets about 21%, and one that does not read the question at most 50%."""
    steps = 40 if "towers" in MODELS[model].offers else 150
    settings = {"steps": steps, "batch_size": 16, "learning_rate": 2e-3, "validations": 1}
    run = chiasm.finetune(close_ups, out=tmp_path, task="classify", model=model, **settings, **TINY)
    assert run.metrics["validations"][-1]["values"]["accuracy"] > 65  # The last step's, not a fitted start's.
