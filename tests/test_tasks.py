"""VQA, choice, grounding, relations, navigation and mixtures. benchmarks/exercises.py shows them learn."""

import json
import re
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoints import save_towers
from conftest import EXACT, TINY, gradients_however_split, lesson_of, perturb, stepper_for
from PIL import Image
from torch.testing import assert_close

import chiasm
from chiasm.config import Settings, TableSettings
from chiasm.data.exercises import write_exercises
from chiasm.data.routes import write_buildings
from chiasm.data.rows import read_rows
from chiasm.metrics.answers import soft_accuracy
from chiasm.metrics.boxes import grounding_recall
from chiasm.models import MODELS
from chiasm.nn.boxes import distinct
from chiasm.tasks import TASKS
from chiasm.training.data import read_training_data
from chiasm.training.mixing import MixedStepper
from chiasm.training.step import Stepper

TASK_OF = {
    "vqa": "vqa",
    "choice": "choice",
    "mentions": "choice",
    "grounding": "grounding",
    "referring": "grounding",
    "relation": "relation",
    "relation_detection": "relation",
    "routes": "navigate",
}
ONE_STEP = {"steps": 1, "batch_size": 4, "validations": 1, **TINY}


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exercises")
    found = write_exercises(folder, 20) | {"routes": write_buildings(folder / "b", 10)}
    found["routes"].write_text("\n".join(found["routes"].read_text().splitlines()[::3]))
    return found


def rows_of(table, split=None):
    def absolute(cell):
        return [*map(absolute, cell)] if isinstance(cell, list) else str(table.parent / cell)

    rows = (row for row in map(json.loads, table.read_text().splitlines()) if split in (None, row["split"]))
    return [row | {role: absolute(row[role]) for role in ("image", "graph") if role in row} for row in rows]


@pytest.fixture(scope="session")
def tuned(tables, tmp_path_factory):
    """A one-step run, made once and opened anew for each test, with weights that tell inputs apart."""
    paths = {}

    def run(name, model="chiasm", hardware=EXACT):
        if (name, model) not in paths:
            out = tmp_path_factory.mktemp("tuned")
            paths[name, model] = chiasm.finetune(
                tables[name], out=out, task=TASK_OF[name], model=model, **ONE_STEP
            ).path
        return perturb(chiasm.load(paths[name, model], **hardware), by=0.05)

    return run


def parsed(task, rows, **settings):
    return read_rows(rows, TASKS[task].needs, TableSettings(**settings)).all


FITTING = [
    (model, name)
    for model, kind in MODELS.items()
    for name in ("vqa", "mentions", "grounding", "relation_detection", "routes")
    if name == "vqa" or "fusion" in kind.offers
] + [(model, name) for model in ("chiasm", "visualbert") for name in ("referring", "relation")]


@pytest.mark.parametrize(("model", "name"), FITTING)
def test_each_model_steps_saves_loads_and_predicts_whatever_the_batch(model, name, tuned, tables, device):
    run, rows = tuned(name, model, EXACT | {"device": str(device)}), rows_of(tables[name], "train")[:12:2]
    stepper = stepper_for(run, rows, batch_size=4)
    stepper.share = 0.9  # Policy gradient has begun.
    gradients = gradients_however_split(stepper)
    assert gradients["losses"].isfinite().all()
    assert all(each.any() for key, each in gradients.items() if re.match(r"heads\.(?!probe).*weight", key))
    batched = [answer["confidence"] for answer in run.predict(rows)]
    assert [run.predict([row])[0]["confidence"] for row in rows[::3]] == pytest.approx(batched[::3], abs=1e-4)


def test_a_model_without_fusion_is_refused_before_any_data_is_read(tmp_path):
    with pytest.raises(chiasm.SettingsError, match="grounding needs a model with fusion"):
        chiasm.finetune("absent.csv", out=tmp_path, task="grounding", model="siglip")


@pytest.mark.parametrize("name", ["mentions", "referring", "relation", "routes", "vqa"])
@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_nested_cells_read_the_same_from_any_table(name, suffix, tables, tmp_path):
    rows, path = rows_of(tables[name])[:4], tmp_path / f"rows{suffix}"
    frame = pd.DataFrame(rows)
    frame.to_csv(path, index=False) if suffix == ".csv" else frame.to_parquet(path)
    expected, *others = (
        [(row.fault, repr(row.example.question), row.truth) for row in parsed(TASK_OF[name], data)]
        for data in (rows, path, pd.read_parquet(path) if suffix == ".parquet" else frame)
    )
    assert others == [expected, expected] and not any(fault for fault, *_ in expected)


@pytest.mark.parametrize(
    ("name", "cells", "cause"),
    [
        ("grounding", {"target_boxes": [60, 60, 20, 20]}, "x, y, width, height"),
        ("grounding", {"target_boxes": [[0, 0, 500, 40]]}, "leaves the photo, which is 96 x 96"),
        ("grounding", {"target_boxes": [[0.1, 0.1, 0.5, 0.5]]}, "fractions"),
        ("grounding", {"target_boxes": [[1, 2, 3]]}, "target_boxes must be"),
        ("grounding", {"target_boxes": "[[1, 2, NaN, 9]]"}, "finite"),
        ("grounding", {"span": [3, 900]}, "holds no word"),
        ("grounding", {"span": "a zebra"}, "not in its text"),
        ("choice", {"choices": "red"}, "no list of 2"),
        ("choice", {"label": 4}, "neither"),
        ("choice", {"choices": ["1", "2"], "label": "1"}, "one choice's number, from 0, and another's text"),
        ("mentions", {"mentions": [{"span": [0, 4], "box": 9}]}, "names box 9"),
        ("relation", {"relations": [{"subject": "a"}]}, "relations must be"),
        ("routes", {"path": ["x0y0", "x2y2"]}, "jumps"),
        ("routes", {"path": ["attic"]}, "'attic', which is not in"),
        ("routes", {"graph": "absent.json"}, "absent.json"),
    ],
)
def test_a_bad_cell_names_its_cause(name, cells, cause, tables):
    [row] = parsed(TASK_OF[name], [rows_of(tables[name])[0] | cells])
    assert cause in row.fault


def test_a_span_follows_its_words_when_spaces_are_tidied(tables):
    [row] = parsed("grounding", [rows_of(tables["grounding"])[0] | {"text": "a woman, a man", "span": "man"}])
    assert row.example.question.span == (11, 14)
    text = "  a   red\ncircle  and 蓝色 方块"
    spans = [[2, 16], "A Red Circle", [22, 27]]
    rows = parsed("grounding", [rows_of(tables["grounding"])[0] | {"text": text, "span": s} for s in spans])
    assert [row.example.text[slice(*row.example.question.span)] for row in rows] == [
        *["a red circle"] * 2,
        "蓝色 方块",
    ]


def test_a_column_that_is_named_as_the_answer_is_no_input(tables):
    given = rows_of(tables["grounding"])[0]
    [row] = parsed("grounding", [given | {"boxes": given["target_boxes"]}], column={"target_boxes": "boxes"})
    assert row.truth.boxes and not row.example.question.boxes


def test_the_patches_of_a_cropped_photo_lie_where_they_were_cut(tmp_path):
    save_towers("clip", tmp_path)
    boxes = np.array(
        [each["box"] for each in chiasm.load(tmp_path).regions(Image.new("RGB", (300, 100)))[1:]]
    )
    assert 99 < boxes[:, 0].min() < 115 and 185 < boxes[:, 2].max() < 201


def test_boxes_are_of_the_upright_photo(tables, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 50)).save(tmp_path / "turned.jpg", exif=exif)
    [row] = parsed(
        "grounding", [{"image": tmp_path / "turned.jpg", "text": "it", "target_boxes": [0, 100, 25, 200]}]
    )
    assert row.example.pictures[0].in_fractions(row.truth.boxes[0]) == (0, 0.5, 0.5, 1)


def test_vqa_scores_its_predictions_as_the_evaluator_would(tuned, tables):
    run, rows = tuned("vqa"), rows_of(tables["vqa"])
    credits = [
        soft_accuracy(each["answer"], row["answers"])
        for each, row in zip(run.predict(rows), rows, strict=True)
    ]
    assert (
        run.evaluate(rows, split="all")["accuracy"] == pytest.approx(np.mean(credits)) and np.ptp(credits) > 0
    )


def test_answers_are_merged_and_their_targets_soft(tables):
    given = [["2"] * 6 + ["two"] * 3 + ["red"], ["red"] * 2 + ["Red."] + list("abcdefg"), ["blue"] * 10]
    rows = parsed("vqa", [{"text": "?", "answers": answers} for answers in given])
    task = TASKS["vqa"](Settings(), TASKS["vqa"].labels_in(rows[:2]), frozenset())
    assert task.labels.names == ["2", "red"]
    assert task.labels.targets(rows) == pytest.approx(np.array([[1 / 1.3, 0.3 / 1.3], [0, 0.9], [0, 0]]))


def test_facts_are_picked_by_the_question_and_travel_with_the_run(tables, tmp_path):
    facts = tmp_path / "facts.csv"
    facts.write_text(
        "subject,relation,object\nOslo,lies in,Norway\n北京,位于,中国\nLima,lies in,Peru\n", "utf-8"
    )
    asked = [{"text": "北京在哪里"}, {"text": "where is it?", "entities": ["Lima"], "context": "a map"}]
    rows = parsed("vqa", [row | {"answers": "x"} for row in asked], facts=facts, fact_count=1)
    assert [row.example.question.context for row in rows] == ["北京 位于 中国", "Lima lies in Peru; a map"]
    run = chiasm.finetune(
        tables["vqa"], out=tmp_path / "run", task="vqa", model="visualbert", facts=facts, **ONE_STEP
    )
    run, one = perturb(run), {"image": rows_of(tables["vqa"])[0]["image"], "text": "Oslo"}
    before = run.predict(**one)
    facts.unlink()
    assert run.predict(**one) == before != run.predict(**one, facts=tables["facts"])


def test_consistency_needs_a_whole_set_right(tables, tmp_path):
    rows = rows_of(tables["pairs"])
    data = [*rows, *(row | {"split": "val"} for row in rows[:8])]
    run = chiasm.finetune(data, out=tmp_path, task="classify", allow_overlap=True, **ONE_STEP)
    frame = pd.DataFrame(rows).assign(given=[answer["label"] for answer in run.predict(rows)])
    expected = 100 * (frame.given == frame.label).groupby(frame.set).all().mean()
    assert run.evaluate(rows, split="all")["consistency"] == pytest.approx(expected)


def test_vcrs_scores_pair_each_answer_with_its_own_rationale(tuned, tables):
    run, base = tuned("choice"), rows_of(tables["choice"])[:4]
    rows = [row | {"set": n} | extra for n, row in enumerate(base) for extra in ({}, {"context": "because"})]
    wanted = [True, True, True, False, False, True, True, False]
    rows = [
        row | {"label": answer["choice"] if right else (answer["choice"] + 1) % 4}
        for row, answer, right in zip(rows, run.predict(rows), wanted, strict=True)
    ]
    scores = run.evaluate([*rows, rows[1] | {"context": "under a wrong answer", "label": None}], split="all")
    assert [scores[name] for name in ("accuracy", "qa_r", "q_ar", "skipped_rows")] == [75, 50, 25, 0]


def test_a_model_that_scores_all_choices_alike_gets_none_right(tuned, tables):
    run = tuned("choice")
    torch.nn.init.zeros_(run.model.heads["choice"].weight)
    assert run.evaluate([row | {"label": 0} for row in rows_of(tables["choice"], "test")])["accuracy"] == 0


@pytest.mark.parametrize("model", [name for name, kind in MODELS.items() if "fusion" in kind.offers])
def test_a_mention_ties_its_words_to_its_box_past_a_long_context(model, tuned, tables):
    run, row = (
        tuned("mentions", model),
        rows_of(tables["mentions"])[0] | {"context": "what " * 300 + "colour"},
    )
    batch = lesson_of(stepper_for(run, [row])).batch
    [mention], (words, regions) = row["mentions"], batch.mentions.T
    first = np.unique(words[words < batch.words.lengths[0]])
    assert run.tokenizer.decode(batch.words.ids[first]) == row["text"][slice(*mention["span"])]
    assert "what colour what colour is" in run.tokenizer.decode(batch.words.ids)
    tied, box = 96 * batch.visuals.boxes[batch.visuals.picks[regions]], row["boxes"][mention["box"]]
    assert (tied[:, :2] < box[2:]).all() and (tied[:, 2:] > box[:2]).all()
    other = row | {"mentions": [mention | {"box": mention["box"] - 1 if mention["box"] else 1}]}
    own, moved = (each["chances"] for each in run.predict([row, other]))
    assert own != moved


def test_paths_of_photos_are_ranked_by_their_own_photos(tuned, tables):
    run, photos = tuned("choice"), list(dict.fromkeys(row["image"] for row in rows_of(tables["choice"])))
    paths = [{"image": photos[:2]}, {"image": photos[2:5]}, {"image": photos[5]}]
    forth, back = (
        run.predict(text="red", image=photos[6], choices=each)["chances"] for each in (paths, paths[::-1])
    )
    assert forth == pytest.approx(back[::-1], abs=1e-6) and len(set(forth)) == 3


def test_a_region_model_describes_the_rows_own_boxes(tuned, tables):
    row = rows_of(tables["referring"])[0]
    stepper = stepper_for(tuned("referring", "visualbert"), [row, row | {"boxes": row["boxes"][:1]}])
    for digests, boxes in zip(stepper.corpus.digests, (row["boxes"], row["boxes"][:1]), strict=True):
        assert 96 * stepper.corpus.store.photo(digests[0]).boxes[1:] == pytest.approx(
            np.array(boxes), abs=1e-3
        )
    assert len({each for row in stepper.corpus.rows for each in row.example.fingerprints}) == 1


def test_a_sentences_phrases_share_one_pass_and_a_step_takes_whole_photos(tuned, tables):
    rows = rows_of(tables["grounding"], "train")
    stepper = stepper_for(tuned("grounding"), rows, batch_size=len(rows))
    [lesson] = stepper.lessons(0)
    assert len(lesson.targets["grounding"].values) == len(rows)
    assert len(lesson.batch.words.lengths) == len({(row["image"], row["text"]) for row in rows}) < len(rows)
    drawn = [rows[stepper.order[draw]]["image"] for draw in range(len(rows))]
    assert sum(a != b for a, b in pairwise(drawn)) == len(set(drawn)) - 1 and drawn != sorted(drawn)


def test_grounding_refines_its_way_past_its_candidates(tables, tmp_path):
    """No patch overlaps a thing by half."""
    rows = rows_of(tables["grounding"], "train")[:6]
    data = rows + [row | {"split": "val"} for row in rows]
    settings = {"steps": 60, "learning_rate": 3e-3, "validations": 1, "allow_overlap": True}
    run = chiasm.finetune(data, out=tmp_path, task="grounding", **settings, **TINY)
    scores = run.evaluate(data)
    assert scores["ceiling"] == 0 and scores["r1"] > 80
    official = grounding_recall(
        [each["boxes"] for each in run.predict(rows)], [row["target_boxes"] for row in rows]
    )
    assert [official[name] for name in ("r1", "r5")] == [scores["r1"], scores["r5"]]


def test_boxes_of_one_thing_pool_their_chances():
    boxes = torch.tensor([[[0.5, 0.5, 1, 1], [0, 0, 0.4, 0.4], [0, 0, 0.44, 0.4]]])
    best, voted, chances = distinct(boxes, torch.tensor([[0.4, 0.3, 0.3]]), 3)
    assert best[0, :2].tolist() == [1, 0]
    assert_close(chances, torch.tensor([[0.6, 0.4, 0]]))
    assert_close(voted[0, 0], torch.tensor([0, 0, 0.42, 0.4]))


def test_verifying_a_triple_agrees_with_ranking_it(tuned, tables):
    run, row = tuned("relation"), rows_of(tables["relation"])[0]
    one = {"image": row["image"], "boxes": row["boxes"]}
    best = run.predict(**one)["relations"][0]
    verdict = run.predict(**one, triple=",".join(best[part] for part in ("subject", "predicate", "object")))
    # It may be more: verifying lets each thing be of any class, and ranking only of its likeliest.
    assert best["confidence"] - 1e-6 <= verdict["score"] < 1.2 * best["confidence"]
    assert best["subject_box"] in row["boxes"] and verdict["object_box"] in row["boxes"]
    with pytest.raises(chiasm.DataError, match=r"never learnt 'abovee'\. Did you mean 'above'"):
        run.predict(**one, triple="circle,abovee,square")


def test_a_walk_knows_only_its_start_and_keeps_to_the_edges(tuned, tables):
    run, rows = tuned("routes"), rows_of(tables["routes"])
    walks = run.predict(rows)
    hidden = [row | {"path": row["path"][:1]} for row in rows]
    assert walks == run.predict(hidden)
    moved = [row | {"path": walk["path"]} for row, walk in zip(rows, walks, strict=True) if walk["path"][1:]]
    assert not any(row.fault for row in parsed("navigate", moved))
    with pytest.raises(chiasm.DataError, match="only the start"):
        run.evaluate(hidden)


def test_policy_gradient_follows_imitation_and_favours_the_better_walk(tuned, tables):
    stepper = stepper_for(tuned("routes"), rows_of(tables["routes"], "train")[:12])
    [walking], weights = stepper.objectives, {}
    for share in (0.5, 0.8):
        walking.before_step(stepper.network, share)
        weights[share] = lesson_of(stepper).targets["navigate"].values
    imitated, explored = np.split(weights[0.8], [len(weights[0.5])])
    assert set(weights[0.5]) == {1} and set(imitated) == {0.5}
    assert set(explored) == set(-explored) and len(explored)


def test_no_task_trains_on_a_photo_that_another_tests_on_even_without_answers(tables):
    questions, phrases = rows_of(tables["vqa"]), rows_of(tables["grounding"])
    hidden = phrases[0]["image"]
    questions = [r | {"split": "test", "answers": None} if r["image"] == hidden else r for r in questions]
    tasks = {name: TASKS[name] for name in ("vqa", "grounding")}
    data = read_training_data([questions, phrases], tasks, Settings(), frozenset())
    assert hidden not in {str(row.example.pictures[0].source) for row in data.train}
    assert len(data.overlapping) == sum(row["image"] == hidden for row in phrases)


def test_a_mixture_follows_its_stages_resumes_and_hands_its_heads_on(tables, tmp_path, monkeypatch):
    data, real = [tables["choice"], tables["grounding"]], Stepper.__call__
    settings = ONE_STEP | {"task": "choice,grounding", "mix": "2,1", "stages": "choice,choice+grounding"}
    settings |= {"steps": 4, "validations": 2, "dropout": 0.1}
    unbroken = chiasm.finetune(data, out=tmp_path / "a", **settings)
    assert [point["values"]["grounding/grounding"] > 0 for point in unbroken.metrics["losses"]] == [
        0,
        0,
        1,
        1,
    ]

    def stopping(self, step, rate):
        assert [(part.batch_size, part.weight) for part in self.parts.values()] == [(4, 1), (2, 0.5)]
        if step == 3:
            raise KeyboardInterrupt
        return real(self, step, rate)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MixedStepper, "__call__", stopping)
        chiasm.finetune(data, out=tmp_path / "b", **settings)
    resumed = chiasm.finetune(data, out=tmp_path / "b", resume=True, **EXACT)
    assert resumed.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}
    assert (
        resumed.evaluate(data[0], task="choice", split="val")["mrr"]
        == resumed.metrics["validation"]["choice/mrr"]
    )
    with pytest.raises(chiasm.SettingsError, match="Choose one with --task: choice, grounding"):
        resumed.predict(data[0])
    alone = chiasm.finetune(data[0], out=tmp_path / "c", task="choice", model=resumed.path, steps=1, **EXACT)
    assert alone.metrics["start"]["mrr"] == resumed.metrics["validation"]["choice/mrr"]


def test_folds_average_runs_of_photos(trained, captions):
    run = perturb(trained("siglip", "retrieval"))
    photos = list(dict.fromkeys(row["image"] for row in captions))
    halves = [[row for row in captions if row["image"] in half] for half in (photos[:30], photos[30:])]
    expected = np.mean([run.evaluate(half, split="all")["t2i_r5"] for half in halves])
    assert run.evaluate(captions, split="all", folds=2)["t2i_r5"] == pytest.approx(expected)


def test_evaluate_passes_over_hidden_test_rows_and_takes_a_subset(tuned, tables):
    rows = [r | {"answers": None} if r["split"] == "test" else r for r in rows_of(tables["vqa"])]
    rows[0]["subset"] = "testA"
    assert tuned("vqa").evaluate(rows)["rows"] == sum(row["split"] == "val" for row in rows)
    assert tuned("vqa").evaluate(rows, split="testA")["rows"] == 1


@pytest.mark.parametrize("model", ["chiasm", "vilbert", "scale"])
def test_a_heat_map_is_of_its_word(model, tuned, tables):
    run, image = tuned("vqa", model), rows_of(tables["vqa"])[0]["image"]
    first, second = (
        run.draw(image, text="what colour is the circle?", word=word) for word in ("what", "circle")
    )
    assert first.tobytes() != second.tobytes()


def test_the_guide_to_several_tasks(cli, tables, tmp_path, monkeypatch):
    for source in (tables["vqa"], tables["grounding"], tables["vqa"].parent / "images"):
        (tmp_path / source.name).symlink_to(source)
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[1] / "docs/tasks.md").read_text()
    for line in re.search("```sh\n(.*?)```", page, re.DOTALL)[1].splitlines():
        arguments = shlex.split(line)[1:]
        outcome = cli(*arguments, *["--size", "tiny", "--steps", "2"] * ("--out" in arguments))
        assert outcome.code == 0, outcome.err
    assert Image.open("found.png").width >= 96


def test_predict_writes_the_file_that_score_reads(cli, tuned, tables, tmp_path):
    rows = [r | {"id": n, "benchmark": "vqa"} for n, r in enumerate(rows_of(tables["vqa"], "test"))]
    pd.DataFrame(rows).to_json(table := tmp_path / "rows.jsonl", orient="records", lines=True)
    marked = [
        {"question_id": row["id"], "answer_type": "other", "question_type": "what"}
        | {"answers": [{"answer": answer} for answer in row["answers"]]}
        for row in rows
    ]
    (references := tmp_path / "annotations.json").write_text(json.dumps({"annotations": marked}))
    run = tuned("vqa").path
    assert cli("predict", run, table, "-o", tmp_path / "results.json").code == 0
    official = json.loads(cli("score", "vqa", tmp_path / "results.json", references, "--json").out)
    assert official["accuracy"] == pytest.approx(chiasm.evaluate(run, table)["accuracy"], abs=0.01)
