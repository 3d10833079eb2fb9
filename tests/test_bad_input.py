"""A mistake exits with 2 and one message that names its cause, and nothing is lost."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from conftest import TINY

import chiasm
from chiasm.data.output import write_rows
from chiasm.encoders.tokenizer import SpecialIds, frame
from chiasm.runs.folder import RunFolder
from chiasm.training.destination import claim


def assert_refused(outcome, *words):
    assert (outcome.code, outcome.out) == (2, "")
    [message] = [line for line in outcome.err.splitlines() if line.startswith("Error: ")]
    assert all(word in message for word in words), message


@pytest.fixture
def table(tmp_path):
    def write(rows, name="rows.csv"):
        write_rows(tmp_path / name, rows)
        return tmp_path / name

    return write


@pytest.fixture
def finetune(cli, tmp_path):
    """At the default size: a mistake must be caught before any model is fetched."""
    return lambda data, *flags: cli("finetune", data, "--task", "classify", "--out", tmp_path / "run", *flags)


@pytest.fixture
def broken(tmp_path):
    (tmp_path / "broken.jpg").write_text("<html>404</html>")
    return str(tmp_path / "broken.jpg")


def test_missing_column(finetune, scenes, tmp_path):
    assert_refused(finetune(scenes.captions), "captions.jsonl", "no 'label' column", "--column label=")
    assert_refused(finetune(scenes.questions, "--column", "text=txt"), "no 'txt' column", "'text'?")
    assert_refused(finetune(scenes.questions, "--group-by", "shop"), "no 'shop' column")
    assert not (tmp_path / "run").exists()


def test_empty_or_absent_file(finetune, tmp_path):
    (tmp_path / "empty.csv").touch()
    assert_refused(finetune(tmp_path / "empty.csv"), "empty.csv is empty")
    assert_refused(finetune(tmp_path / "absent.csv"), "no file or folder at", "absent.csv")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--batch-size", "0"], ["--batch-size cannot be '0'"]),
        (["--size", "huge"], ["--size", "'large'"]),
        (["--column", "text"], ["ROLE=COLUMN"]),
        (["--column", "txt=text"], ["names no role", "'text'?"]),
        (["--model", "visualbret"], ["'visualbert'?"]),
        (["--model", "some/towers", "--towers", "other/towers"], ["both name towers"]),
        (["--detector", "grid"], ["chiasm has no use for --detector", "--model visualbert"]),
        (["--model", "visualbert", "--unfreeze", "1"], ["no use for --unfreeze"]),
        (["--size", "tiny", "--unfreeze", "1"], ["pretrained --towers"]),
        (["--task", "clasify"], ["'classify'?"]),
    ],
)
def test_bad_setting(finetune, scenes, flags, words):
    assert_refused(finetune(scenes.questions, *flags), *words)


def test_unknown_setting_fails_before_the_data_is_read(finetune, tmp_path):
    (tmp_path / "recipe.toml").write_text("learning_rat = 0.1")
    outcome = finetune("absent.csv", "--config", tmp_path / "recipe.toml")
    assert_refused(outcome, "'learning_rat'", "recipe.toml", "'learning_rate'?")
    with pytest.raises(chiasm.SettingsError, match="'epochs'"):
        chiasm.pretrain("absent.csv", out=tmp_path / "run", epoch=3)
    with pytest.raises(chiasm.SettingsError, match="'masked-words'"):
        chiasm.pretrain("absent.csv", out=tmp_path / "run", objectives=["masked-word"])


def test_unreadable_photo(cli, finetune, table, classifier, questions, broken, tmp_path):
    assert_refused(
        cli("predict", classifier.path, "--image", broken, "--text", "hi"), "broken.jpg", "not an image"
    )
    assert_refused(
        cli("predict", classifier.path, "--image", "gone.jpg", "--text", "hi"), "no photo at gone.jpg"
    )
    few = table([*questions[:12], questions[0] | {"image": broken}])
    assert_refused(finetune(few, "--size", "tiny"), "rows.csv, line 14", "broken.jpg", "1 of 13")
    assert not (tmp_path / "run").exists()


def test_a_few_bad_rows_are_named_counted_and_skipped(finetune, table, questions, broken, tmp_path):
    rows = [questions[0] | {"image": broken}, questions[1] | {"image": "gone.png"}, *questions]
    outcome = finetune(table(rows), "--size", "tiny", "--steps", "1")
    assert outcome.code == 0
    assert all(
        word in outcome.err for word in ("Skipped 2 of", "line 2: ", "broken.jpg", "line 3: ", "gone.png")
    )
    run = chiasm.load(tmp_path / "run")
    assert len(run.metrics["left_out"]) == 2 and "broken.jpg" in run.folder.report.read_text()
    assert run.metrics["training_rows"] == sum(row["split"] == "train" for row in questions)


def test_evaluation_and_prediction_say_what_they_left_out(cli, table, classifier, questions, broken):
    good = [row for row in questions if row["split"] == "test"]
    rows = [good[0], good[0] | {"image": broken}, *good[1:]]
    outcome = cli("evaluate", classifier.path, table(rows), "--json", "--precision", "fp32")
    assert json.loads(outcome.out) == pytest.approx(classifier.evaluate(good) | {"skipped_rows": 1})
    assert "line 3: " in outcome.err
    answers = classifier.predict(rows)
    assert "broken.jpg" in answers.pop(1)["error"]
    assert [each["top"] for each in answers] == [each["top"] for each in classifier.predict(good)]


def test_unknown_label(cli, table, classifier, questions):
    rows = table([questions[0], questions[1] | {"label": "hexagon"}])
    assert_refused(cli("evaluate", classifier.path, rows), "line 3", "'hexagon'")
    alone = classifier.evaluate([questions[1] | {"label": "hexagon"}], score_unknown_labels=True)
    assert (alone["accuracy"], alone["rows"]) == (0, 1)


def test_head_that_was_never_trained(cli, scenes, pretrained, classifier):
    assert_refused(cli("evaluate", pretrained.path, scenes.questions, "--task", "classify"), "never trained")
    assert_refused(cli("predict", classifier.path, scenes.captions, "--task", "retrieval"), "has: classify")
    assert_refused(cli("evaluate", classifier.path, scenes.captions, "--task", "pretrain"), "never trained")


def test_an_input_that_the_run_relies_on_cannot_be_left_out(cli, classifier):
    assert_refused(cli("predict", classifier.path, "--text", "what?"), "got no image")


def test_long_text_is_cut_keeps_its_end_and_is_counted(questions, tmp_path, messages):
    special = SpecialIds(start=100, end=101, mask=102, unknown=103)
    assert frame([np.arange(50)], special, 6)[0].tolist() == [100, 0, 1, 2, 3, 101]
    ids, segments = frame([np.arange(50), np.arange(2)], special, 8)
    assert (ids.tolist(), segments.tolist()) == ([100, 0, 1, 2, 101, 0, 1, 101], [0] * 5 + [1] * 3)
    rows = [row | {"text": "what is it " * 500} for row in questions[:3]] + questions[3:]
    run = chiasm.finetune(rows, out=tmp_path, task="classify", steps=1, **TINY)
    assert run.metrics["cut_rows"] == run.evaluate(rows, split="all")["cut_rows"] == 3
    assert any("Cut the text of 3 " in line for line in messages)


def test_special_tokens_in_text_stay_text(classifier):
    [ids] = classifier.tokenizer.encode(["the [SEP] [MASK] circle"])
    assert not {classifier.tokenizer.special.end, classifier.tokenizer.special.mask} & set(ids)


def test_a_run_is_not_overwritten_unasked(finetune, scenes, classifier, tmp_path):
    out = shutil.copytree(classifier.path, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    weights = (out / "model.safetensors").read_bytes()
    assert_refused(finetune(scenes.questions), "holds a run already")
    assert_refused(finetune(scenes.questions, "--overwrite", "--model", out), "also an input")
    assert_refused(
        finetune(scenes.questions, "--overwrite", "--size", "tiny", "--towers", tmp_path), "no weights"
    )
    assert_refused(finetune(scenes.questions, "--resume", "--steps", "99"), "--steps 99", "began with 40")
    assert (out / "model.safetensors").read_bytes() == weights
    assert finetune(scenes.questions, "--overwrite", "--size", "tiny", "--steps", "1").code == 0
    assert (out / "model.safetensors").read_bytes() != weights and (out / "notes.txt").exists()


def test_a_folder_of_other_things_is_never_overwritten(finetune, scenes, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.json").write_text("{}")
    assert_refused(finetune(scenes.questions, "--overwrite"), "is not a run")


def test_predictions_do_not_replace_their_input(cli, classifier, table, questions):
    rows = table(questions)
    assert_refused(cli("predict", classifier.path, rows, "-o", rows), "would replace the input")


def test_divergence_is_named_and_cannot_resume_on_other_data(questions, tmp_path):
    settings = {"out": tmp_path, "task": "classify", "steps": 9, "learning_rate": 1e30, **TINY}
    with pytest.raises(chiasm.RunError, match=r"Training diverged: the \w+ loss is nan"):
        chiasm.finetune(questions, **settings)
    with pytest.raises(chiasm.RunError, match="not what it began with"):
        chiasm.finetune(questions[1:], resume=True, **settings)


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("config.json", lambda text: text[:50], "config.json is damaged"),
        (
            "config.json",
            lambda text: text.replace(b'"format_version": 1', b'"format_version": 9'),
            "newer Chiasm",
        ),
        ("model.safetensors", lambda content: content[:-9], "model.safetensors is damaged"),
    ],
)
def test_damaged_run(cli, classifier, scenes, tmp_path, file, damage, cause):
    path = shutil.copytree(classifier.path, tmp_path / "run") / file
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(cli("evaluate", path.parent, scenes.questions), cause)


def test_a_misnamed_input_column_is_not_passed_over(questions, tmp_path):
    run = chiasm.finetune(
        [questions[0] | {"text": ""}, *questions], out=tmp_path, task="classify", steps=1, **TINY
    )
    renamed = [{"image": row["image"], "caption": row["text"]} for row in questions[:3]]
    with pytest.raises(chiasm.DataError, match="no 'text' column"):
        run.predict(renamed)
    without_text = run.predict(renamed, column={"text": ""})[0]
    assert without_text["confidence"] == pytest.approx(run.predict(image=questions[0]["image"])["confidence"])


def test_a_bad_row_of_unknown_split_is_counted(classifier, questions):
    assert classifier.evaluate([*questions, questions[0] | {"split": "tset"}])["skipped_rows"] == 1


def test_two_trainings_cannot_share_a_folder(finetune, scenes, tmp_path):
    with claim(RunFolder(tmp_path / "run")):
        assert_refused(finetune(scenes.questions), "Another training")


def test_a_run_named_like_a_model_is_not_mistaken_for_it(finetune, pretrained, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pretrained.path, tmp_path / "visualbert").parent)
    assert_refused(finetune(scenes.questions, "--model", "visualbert"), "./visualbert")


def test_two_captions_are_needed_to_match_two(captions, tmp_path):
    one_each = list({row["image"]: row for row in captions}.values())
    with pytest.raises(chiasm.DataError, match="several captions"):
        chiasm.pretrain(one_each, out=tmp_path, objectives="two-caption-match")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_are_not_utf8(cli, finetune, questions, tmp_path):
    for number, image in enumerate(sorted({row["image"] for row in questions})):
        folder = tmp_path / "photos" / os.fsdecode("猫狗"[number % 2].encode("gbk"))
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / f"{number}.png")
    (folder / "broken.png").touch()
    assert finetune(tmp_path / "photos", "--size", "tiny", "--steps", "1").code == 0
    assert len(chiasm.load(tmp_path / "run").config.labels.names) == 2
    assert cli("predict", tmp_path / "run", tmp_path / "photos", "-o", tmp_path / "out.csv").code == 0
