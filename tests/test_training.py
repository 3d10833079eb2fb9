"""Every model with every task: the equalities that training and use must keep."""

import base64
import copy
import io
import re
import shutil

import numpy as np
import pytest
import torch
from conftest import EXACT, TINY, VISUALBERT
from PIL import Image
from torch.testing import assert_close

import chiasm
from chiasm.config import Settings
from chiasm.data.rows import read_rows
from chiasm.encoders.alignment import caption_directions
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.store import Store
from chiasm.models import MODELS
from chiasm.objectives.base import prepare_lesson
from chiasm.runs.folder import RunFolder
from chiasm.tasks import TASKS
from chiasm.training import schedule
from chiasm.training.step import Stepper

every_model = pytest.mark.parametrize("model", MODELS)
every_task = pytest.mark.parametrize("task", TASKS)


def table_for(task, scenes):
    return scenes.questions if task == "classify" else scenes.captions


def train(task, scenes, out, **settings):
    verb = chiasm.pretrain if task == "pretrain" else chiasm.finetune
    return verb(table_for(task, scenes), out=out, task=task, **TINY | settings)


def stepper_for(run, data, **changes):
    settings, task = run.config.settings.model_copy(update=changes), run.config.new_task()
    cache = Store(run.extractor)
    corpus = Corpus(cache.fill(read_rows(data, task.needs, settings).all), run.tokenizer, cache).extracted()
    return Stepper(run.model, type(task)(settings, task.labels, task.offers).objectives(), corpus, settings)


@every_model
@every_task
def test_accumulated_equals_the_full_batch(model, task, scenes, tmp_path, device):
    run = train(task, scenes, tmp_path, model=model, steps=3, device=str(device))
    results = []
    for parts in (1, 5):  # 5 does not divide the batch.
        run.model.zero_grad()
        losses = stepper_for(run, table_for(task, scenes), accumulate=parts).backward(7)
        results.append({"losses": losses} | {name: p.grad for name, p in run.model.named_parameters()})
    assert_close(*results, atol=2e-5, rtol=1e-4)
    idle = {name for name, gradient in results[0].items() if gradient is None or not gradient.any()}
    assert idle <= {"body.space.logit_scale", "body.space.logit_bias"}  # Not every loss has a use for them.


@every_model
@every_task
def test_resumed_equals_unbroken(model, task, scenes, tmp_path, monkeypatch):
    settings = {"model": model, "steps": 12, "validations": 3, "dropout": 0.1, "precision": "auto"}
    unbroken = train(task, scenes, tmp_path / "unbroken", **settings)
    real_step, taken = Stepper.__call__, []

    def step_until_stopped(self, step, rate):
        taken.append(step)
        if len(taken) in (3, 10):  # Before any validation, and between two.
            raise KeyboardInterrupt
        return real_step(self, step, rate)

    monkeypatch.setattr(Stepper, "__call__", step_until_stopped)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(task, scenes, tmp_path / "broken", resume=True, **settings)
    resumed = train(task, scenes, tmp_path / "broken", resume=True, precision="auto")
    assert taken[10:] == list(range(4, 12))
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    assert resumed.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}
    assert not resumed.folder.checkpoint.exists()


def test_timed_run_equals_the_same_count_of_steps(scenes, tmp_path, monkeypatch):
    real = schedule.seconds_per_step
    monkeypatch.setattr(schedule, "seconds_per_step", lambda stepper, _: real(stepper, 0) and 600.0)
    timed = train("classify", scenes, tmp_path / "timed", max_minutes=105, dropout=0.1)
    assert timed.metrics["steps"] == 8
    counted = train("classify", scenes, tmp_path / "counted", steps=8, dropout=0.1)
    assert_close(timed.model.state_dict(), counted.model.state_dict(), atol=0, rtol=0)


@every_model
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 5e-3)])
def test_alone_equals_batched(model, precision, tolerance, scenes, captions, tmp_path, device):
    run = train("retrieval", scenes, tmp_path, model=model, steps=10, precision=precision, device=str(device))
    offers = run.model.body.offers  # Calibration would flatten the scores of so short a training.
    run.model.blend.set(towers=0.1 * ("towers" in offers), fusion="fusion" in offers, shift=0)
    if "towers" in offers:
        run.model.body.space.logit_bias.data.zero_()
    rows = [row | {"text": " and ".join([row["text"]] * (1 + n % 4))} for n, row in enumerate(captions[:70])]
    batched = [answer["score"] for answer in run.predict(rows)]
    alone = [run.predict(image=row["image"], text=row["text"])["score"] for row in rows]
    assert alone == pytest.approx(batched, abs=tolerance)
    assert np.ptp(batched) > 1e-3


@every_model
def test_saved_moved_and_loaded_equals_before(model, scenes, tmp_path, monkeypatch):
    live = []
    real = RunFolder.write_weights
    monkeypatch.setattr(
        RunFolder, "write_weights", lambda self, n: live.append(copy.deepcopy(n)) or real(self, n)
    )
    run = train("classify", scenes, tmp_path / "here", model=model, steps=5, validations=1)
    run.model = live[-1]  # The network in memory, which has never been through a file.
    before = run.predict(scenes.questions)
    shutil.move(tmp_path / "here", tmp_path / "over there")
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "empty cache"))
    after = chiasm.load(tmp_path / "over there", **EXACT).predict(scenes.questions)
    for now, then in zip(
        after, before, strict=True
    ):  # Mapped weights lie otherwise, and sums round otherwise.
        assert (now["label"], now["confidence"]) == (
            then["label"],
            pytest.approx(then["confidence"], abs=1e-6),
        )


def test_the_best_checkpoint_is_kept(classifier, scenes, tmp_path):
    """Here that is the start, which a wild learning rate can only spoil."""
    run = train("classify", scenes, tmp_path, model=classifier.path, steps=6, validations=2, learning_rate=5)
    assert [point["step"] for point in run.metrics["validations"]] == [0, 3, 6]
    assert run.metrics["best_step"] == 0
    assert_close(run.model.state_dict(), classifier.model.state_dict(), atol=0, rtol=0)


def test_a_second_stage_goes_on_from_the_first(pretrained, scenes, tmp_path):
    second = chiasm.pretrain(
        scenes.questions,
        out=tmp_path,
        model=pretrained.path,
        objectives="masked-words",
        steps=1,
        learning_rate=1e-9,
    )
    assert second.config.heads == ["masked-words"]
    first = pretrained.model.state_dict()
    for name, tensor in second.model.state_dict().items():
        if not name.startswith("body.space."):  # The shortlist's vectors are fitted to the new text.
            assert_close(tensor.cpu(), first[name], atol=1e-6, rtol=0)


def test_masking_follows_berts_recipe(pretrained, scenes):
    stepper = stepper_for(pretrained, scenes.captions, objectives=["masked-words"], batch_size=10_000)
    corpus, special, fusion = stepper.corpus, pretrained.tokenizer.special, pretrained.model.fusion
    rows = list(range(len(corpus))) * 20
    rngs = [np.random.default_rng(n) for n in range(len(rows))]
    lesson = prepare_lesson(fusion, stepper.objectives, corpus, rows, rngs)
    clean = prepare_lesson(fusion, [], corpus, rows, rngs).batch.words.ids
    ids, chosen, truth = lesson.batch.words.ids, lesson.batch.read_words, lesson.targets["masked-words"]
    assert (truth == clean[chosen]).all() and (np.delete(ids, chosen) == np.delete(clean, chosen)).all()
    assert not np.isin(truth, [special.start, special.end]).any()
    assert len(chosen) / (len(ids) - 2 * len(rows)) == pytest.approx(0.15, abs=0.01)
    assert np.mean(ids[chosen] == special.mask) == pytest.approx(0.8, abs=0.02)
    assert np.mean(ids[chosen] == truth) == pytest.approx(0.1, abs=0.02)


@pytest.mark.parametrize("objective", ["match", "two-caption-match"])
def test_a_photos_own_captions_are_never_negatives(objective, pretrained, captions):
    rows = captions[:12]  # So few photos that a careless draw would often hit the same one.
    stepper = stepper_for(pretrained, rows, objectives=[objective])
    true_pairs = {(row["text"], row["image"]) for row in rows}
    own = stepper.corpus.own_pairs() * 30
    pairs, labels = stepper.objectives[0].pair(own, stepper.corpus, np.random.default_rng(0).spawn(len(own)))
    for pair, label in zip(pairs, labels, strict=True):
        judged = pair.text if objective == "match" else pair.second_text
        assert ((rows[judged]["text"], rows[pair.photo]["image"]) in true_pairs) == label
        assert objective == "match" or rows[pair.text]["image"] == rows[pair.photo]["image"]
    assert labels.mean() == pytest.approx(0.5, abs=0.08)


def test_a_blind_model_has_no_image_gain(pretrained, scenes):
    blind = chiasm.load(pretrained.path, **EXACT)
    assert abs(blind.evaluate(scenes.captions)["image_gain"] - 1) > 1e-5
    torch.nn.init.zeros_(blind.model.fusion.regions.appearance.weight)
    assert blind.evaluate(scenes.captions)["image_gain"] == pytest.approx(1, abs=1e-6)


def test_retrieval_scores_follow_from_its_predictions(pretrained, captions):
    rows = [row for row in captions if row["split"] == "test"]
    images = list(dict.fromkeys(row["image"] for row in rows))
    run = chiasm.load(pretrained.path, **EXACT)
    torch.manual_seed(0)
    for parameter in run.model.parameters():  # Barely trained, it scores all pairs alike but for rounding.
        parameter.data += 0.1 * torch.randn_like(parameter)
    grid = run.predict([{"image": image, "text": row["text"]} for row in rows for image in images])
    scores = np.reshape([answer["score"] for answer in grid], (len(rows), len(images)))
    true_pairs = {(row["text"], row["image"]) for row in rows}
    right = np.array([[(row["text"], image) in true_pairs for image in images] for row in rows])
    own = np.array([[row["image"] == image for image in images] for row in rows])
    found = run.evaluate(captions, task="retrieval", candidates=len(rows))
    for k in (1, 5):
        for name, ranked, hits in ("t2i", scores, own), ("i2t", scores.T, right.T):
            expected = np.take_along_axis(hits, np.argsort(-ranked)[:, :k], 1).any(1).mean()
            assert found[f"{name}_r{k}"] == pytest.approx(100 * expected)
    assert pretrained.evaluate(captions, task="retrieval", max_photos=2)["photos"] == 2


def test_the_held_out_part_can_be_scored_again(questions, tmp_path):
    rows = [{name: row[name] for name in ("image", "text", "label")} for row in questions]
    run = chiasm.finetune(rows, out=tmp_path, task="classify", steps=5, **TINY)
    held_out = run.evaluate(rows, split="val")
    assert held_out["accuracy"] == run.metrics["validation"]["accuracy"]
    assert held_out["rows_seen_in_training"] == 0
    assert run.evaluate(rows)["rows_seen_in_training"] == len(rows) - held_out["rows"]


@every_model
@pytest.mark.parametrize("inputs", [("image",), ("text",), ("table",), ("image", "text", "table")])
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
        return {name: cells[name] for name in inputs} | {"label": colour}

    rows = [row(number, source) for number, source in enumerate(questions[:120])]
    run = chiasm.finetune(
        rows[:100], out=tmp_path, task="classify", model=model, steps=40, batch_size=32, **TINY
    )
    assert run.evaluate(rows[100:])["accuracy"] == 100


def test_the_report_stands_alone_and_escapes_text(questions, tmp_path):
    rows = [row | {"text": row["text"] + " <script>alert(1)</script>"} for row in questions]
    page = chiasm.finetune(rows, out=tmp_path, task="classify", steps=20, **TINY).folder.report.read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert page.count("<polyline") == 5 and 'card right"' in page and 'card wrong"' in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert sources and all(source.startswith("data:image/jpeg") for source in sources)
    assert Image.open(io.BytesIO(base64.b64decode(sources[0].partition(",")[2]))).size == (96, 96)


def test_the_learning_rate_rises_then_falls():
    plan = schedule.Schedule(steps=20, validations=3, validation_rows=1)
    rates = [plan.learning_rate(step, Settings(learning_rate=1.0)) for step in range(20)]
    assert rates[:3] == [0.5, 1, 1] and rates[-1] == pytest.approx(1 / 18)
    assert [done for done in range(1, 21) if plan.validates_after(done)] == [7, 14, 20]


def test_words_beside_a_wrong_photo_are_masked_but_not_scored(pretrained, scenes):
    stepper = stepper_for(pretrained, scenes.captions, batch_size=200)
    [lesson] = stepper.lessons(0)
    words, matched = lesson.batch.words, lesson.targets["match"]
    of_true_pair = np.repeat(matched, words.lengths) == 1
    masked = words.ids == pretrained.tokenizer.special.mask
    assert of_true_pair[lesson.batch.read_words].all()
    assert masked[~of_true_pair].mean() == pytest.approx(masked[of_true_pair].mean(), abs=0.04)


@pytest.mark.parametrize("plain_start", [False, True])
def test_regions_start_near_their_words_unless_asked_not_to(plain_start, scenes, captions, tmp_path):
    run = train(
        "pretrain", scenes, tmp_path, steps=1, learning_rate=1e-9, plain_start=plain_start, **VISUALBERT
    )
    fusion, corpus = run.model.fusion, stepper_for(run, [r for r in captions if r["split"] != "train"]).corpus
    features, directions = caption_directions(corpus, fusion.words.weight)
    projected = fusion.regions.appearance(features)
    agreement = torch.cosine_similarity(projected, directions - directions.mean(0)).mean()
    assert (agreement > 0.15) != plain_start


def test_held_out_groups_of_text_are_found_again(tmp_path):
    rows = [
        {"text": f"note {n}", "label": n % 2, "patient": n // 5, "split": "AB"[n % 2]} for n in range(100)
    ]
    settings = {"task": "classify", "steps": 1, "group_by": "patient", "column": {"split": ""}}
    run = chiasm.finetune(rows, out=tmp_path, **settings, **TINY)
    held_out = run.evaluate(rows, split="validation")
    assert (held_out["rows"], held_out["rows_seen_in_training"]) == (10, 0)
    assert run.evaluate(rows)["rows_seen_in_training"] == 90
