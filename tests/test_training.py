"""The training loop and its stages. What holds for each model is in test_models.py."""

import base64
import io
import re

import numpy as np
import pytest
import torch
from conftest import EXACT, TINY, VISUALBERT, perturb, stepper_for, train
from PIL import Image
from torch.testing import assert_close

import chiasm
from chiasm.config import Settings
from chiasm.encoders.alignment import caption_directions
from chiasm.objectives.base import prepare_lesson
from chiasm.training import schedule


def test_timed_run_equals_the_same_count_of_steps(scenes, tmp_path, monkeypatch):
    real = schedule.seconds_per_step
    monkeypatch.setattr(schedule, "seconds_per_step", lambda stepper, _: real(stepper, 0) and 600.0)
    timed = train("classify", scenes, tmp_path / "timed", max_minutes=105, dropout=0.1)
    assert timed.metrics["steps"] == 8
    counted = train("classify", scenes, tmp_path / "counted", steps=8, dropout=0.1)
    assert_close(timed.model.state_dict(), counted.model.state_dict(), atol=0, rtol=0)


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
    ids, chosen, truth = (
        lesson.batch.words.ids,
        lesson.batch.read_words,
        lesson.targets["masked-words"].values,
    )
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
    pairs, targets = stepper.objectives[0].pair(own, stepper.corpus, np.random.default_rng(0).spawn(len(own)))
    for pair, label in zip(pairs, targets.values, strict=True):
        judged = pair.text if objective == "match" else pair.second_text
        assert ((rows[judged]["text"], rows[pair.photo]["image"]) in true_pairs) == label
        assert objective == "match" or rows[pair.text]["image"] == rows[pair.photo]["image"]
    assert targets.values.mean() == pytest.approx(0.5, abs=0.08)


def test_a_blind_model_has_no_image_gain(pretrained, scenes):
    blind = chiasm.load(pretrained.path, **EXACT)
    assert abs(blind.evaluate(scenes.captions)["image_gain"] - 1) > 1e-5
    torch.nn.init.zeros_(blind.model.fusion.appearance.weight)
    assert blind.evaluate(scenes.captions)["image_gain"] == pytest.approx(1, abs=1e-6)


def test_retrieval_scores_follow_from_its_predictions(pretrained, captions):
    rows = [row for row in captions if row["split"] == "test"]
    images = list(dict.fromkeys(row["image"] for row in rows))
    run = perturb(chiasm.load(pretrained.path, **EXACT))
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
    words, matched = lesson.batch.words, lesson.targets["match"].values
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
    projected = fusion.appearance(features)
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
