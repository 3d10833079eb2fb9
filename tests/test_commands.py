"""Each command, as a user calls it."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import chiasm
from chiasm.config import Settings, read_settings
from chiasm.data.output import write_rows

ROOT = Path(__file__).parents[1]


def test_the_demo_learns_from_the_pictures(cli, tmp_path):
    outcome = cli("demo", "--out", tmp_path, "--json")
    result = json.loads(outcome.out)
    assert result["accuracy"] > 85 and result["shuffled_accuracy"] < 35 and result["image_gain"] > 1.15
    assert Path(result["report"]).is_file()
    captions, pretrained = tmp_path / "scenes" / "captions.jsonl", tmp_path / "pretrained"
    run = chiasm.finetune(captions, out=tmp_path / "retrieval", model=pretrained, task="retrieval", steps=300)
    # Chance is 10: only a caption's own scene counts, though most captions are true of several.
    assert run.evaluate(captions, max_photos=100)["t2i_r10"] > 45


def test_a_table_with_its_own_names_from_training_to_prediction(cli, questions, tmp_path):
    rows = [{"file": row["image"], "question": row["text"], "answer": row["label"]} for row in questions]
    write_rows(table := tmp_path / "mine.csv", rows)
    (tmp_path / "recipe.toml").write_text(
        'task = "classify"\nsize = "tiny"\nsteps = 99\nbatch-size = 8\n'
        '[column]\nimage = "file"\ntext = "question"\nlabel = "answer"'
    )
    run = tmp_path / "run"
    trained = cli(
        "finetune", table, "--config", tmp_path / "recipe.toml", "--steps", "4", "--out", run, "--json"
    )
    settings = chiasm.load(run).config.settings
    assert (settings.steps, settings.batch_size) == (4, 8)
    scores = json.loads(
        cli("evaluate", run, table, "--split", "val", "--json").out
    )  # It recalls the columns.
    assert scores["accuracy"] == json.loads(trained.out)["accuracy"]
    expected = pd.DataFrame(json.loads(cli("predict", run, table, "--json").out)["predictions"])
    assert expected["id"].tolist() == [str(number) for number in range(1, len(rows) + 1)]
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet, "jsonl": lambda p: pd.read_json(p, lines=True)}
    for suffix, read in readers.items():
        assert cli("predict", run, table, "-o", tmp_path / f"out.{suffix}").code == 0
        assert read(tmp_path / f"out.{suffix}")["label"].tolist() == expected["label"].tolist()
    one = cli("predict", run, "--image", rows[0]["file"], "--text", rows[0]["question"], "--json")
    assert json.loads(one.out)["confidence"] == pytest.approx(expected["confidence"][0], abs=5e-3)


def test_pretraining_takes_several_tables(cli, captions, tmp_path):
    write_rows(tmp_path / "a.tsv", captions[:100])
    write_rows(tmp_path / "b.parquet", captions[100:])
    flags = [
        "--model",
        "visualbert",
        "--size",
        "tiny",
        "--steps",
        "2",
        "--objectives",
        "masked-words,two-caption-match",
        "--json",
    ]
    outcome = cli("pretrain", tmp_path / "a.tsv", tmp_path / "b.parquet", "--out", tmp_path / "run", *flags)
    assert {"image_gain", "match_accuracy"} < set(json.loads(outcome.out))
    assert chiasm.load(tmp_path / "run").metrics["training_rows"] == sum(
        r["split"] == "train" for r in captions
    )


def test_check_lists_every_bad_row_and_the_cost(cli, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "short.png").write_bytes(Path(questions[0]["image"]).read_bytes()[:200])
    bad = [questions[0] | {"image": "short.png"}, questions[0] | {"label": ""}]
    write_rows(table := tmp_path / "rows.csv", bad + questions)
    found = json.loads(cli("check", table, "--size", "tiny", "--steps", "7", "--json").out)
    assert (found["task"], found["rows"], found["photos"]) == ("classify", len(questions) + 2, 60)
    assert [line.split(", ")[1][:6] for line in found["bad_rows"]] == ["line 2", "line 3"]
    assert (found["estimate"]["photos_to_extract"], found["estimate"]["steps"]) == (54, 7)
    chiasm.finetune(table, out=tmp_path / "run", task="classify", size="tiny", steps=1)
    used = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.safetensors"))
    assert found["estimate"]["cache_bytes"] == pytest.approx(used, rel=0.1)
    assert "0 new photos" in cli("check", table, "--size", "tiny").out
    write_rows(table, bad + questions[:9])
    outcome = cli("check", table)
    assert outcome.code == 2 and "short.png" in outcome.out and "2 of 11 rows" in outcome.err


def test_import_flickr8k_as_it_is_shipped(cli, tmp_path):
    (tmp_path / "Flicker8k_Dataset").mkdir()
    (text := tmp_path / "Flickr8k_text").mkdir()
    for name, split in zip("abcd", ["train", "dev", "test", "no"], strict=True):
        Image.new("RGB", (4, 4)).save(tmp_path / "Flicker8k_Dataset" / f"{name}.jpg")
        (text / f"Flickr_8k.{split}Images.txt").write_text(f"{name}.jpg\r\n")
    (text / "Flickr8k.token.txt").write_text("".join(f'{name}.jpg#0\t"A" dog .\n' for name in "abcd"))
    outcome = cli("import", "flickr8k", tmp_path, "-o", tmp_path / "rows.jsonl")
    assert "d.jpg" in outcome.err
    assert [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()] == [
        {"id": f"{name}.jpg#0", "image": f"Flicker8k_Dataset/{name}.jpg", "text": '"A" dog .', "split": split}
        for name, split in zip("abc", ["train", "val", "test"], strict=True)
    ]


def test_import_the_real_flickr8k_in_both_languages(shared, tmp_path):
    english, chinese = shared / "data/flickr8k", shared / "data/flickr8k_cn/flickr8kzhc.caption.txt"
    for source, images in (english, None), (chinese, english / "images"):
        chiasm.import_dataset("flickr8k", source, tmp_path / "rows.jsonl", images)
        rows = pd.read_json(tmp_path / "rows.jsonl", lines=True)
        assert rows["split"].value_counts()[["train", "val"]].tolist() == [30_000, 5000]


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "chiasm", "finetune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "minutes" in done.stdout and " typer" in done.stderr and " torch" not in done.stderr


@pytest.mark.parametrize("recipe", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.stem)
def test_recipes_hold_valid_settings(recipe):
    assert read_settings(Settings, {}, recipe).model_fields_set


def test_the_benchmark_runs():
    flags = ["--size", "tiny", "--batches", "1", "--batch-size", "4", "--json"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/train_step.py", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert {"ratio_adaptive", "ratio_fixed", "ratio_grouped", "ceiling_share_fixed"} < set(
        json.loads(done.stdout)
    )
