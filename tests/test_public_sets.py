"""A benchmark as it is shipped, with noise for its photos: import, train, predict, and score the file."""

import base64
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from conftest import EXACT, TINY
from PIL import Image

import chiasm


def imported(name, source, tmp_path):
    """The rows that have answers, as test rows. It writes the photos that they name."""
    table = tmp_path / "rows.jsonl"
    chiasm.import_dataset(name, source, table)
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    for photo in {each for row in rows for each in np.atleast_1d(row.get("image", []))}:
        noise = np.random.default_rng(zlib.crc32(photo.encode())).integers(
            256, size=(4, 4, 3), dtype=np.uint8
        )
        (tmp_path / photo).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise).resize((1920, 1280) if name in ("vcr", "vrd") else (32, 32)).save(
            tmp_path / photo, "JPEG"
        )
    chiasm.import_dataset(name, source, table)  # Boxes follow the photos' sizes.
    return [json.loads(line) | {"split": "test"} for line in table.read_text().splitlines()]


def view_features(graph: Path, path: Path) -> Path:
    scan, rng = graph.name.partition("_")[0], np.random.default_rng(0)
    lines = (
        [
            scan,
            node["image_id"],
            "640",
            "480",
            "60",
            base64.b64encode(rng.random((36, 8), np.float32)).decode(),
        ]
        for node in json.loads(graph.read_text())
    )
    path.write_text("".join("\t".join(line) + "\n" for line in lines))
    return path


@pytest.mark.parametrize(
    ("name", "file", "task", "output", "keys"),
    [
        ("vcr", "val.jsonl", "choice", "answers.csv", ["accuracy", "qa_r", "q_ar"]),
        ("visdial", "visdial_1.0_val.json", "choice", "ranks.json", ["mrr", "ndcg", "r10"]),
        ("nlvr2", "dev.json", "classify", "labels.csv", ["accuracy", "consistency"]),
        ("vrd", "annotations_test.json", "relation", "triples.jsonl", ["r50", "r100"]),
        ("r2r", "R2R_val_unseen.json", "navigate", "walks.json", ["success", "spl", "error", "length"]),
    ],
)
def test_evaluate_equals_the_score_of_the_submission(name, file, task, output, keys, shared, cli, tmp_path):
    folder = shutil.copytree(
        shared / "reference/samples" / name, tmp_path / name, copy_function=shutil.copyfile
    )
    rows, table, features = imported(name, folder / file, tmp_path), tmp_path / "rows.jsonl", {}
    if name == "r2r":
        features = {"features": view_features(tmp_path / rows[0]["graph"], tmp_path / "views.tsv")}
    marked = [*(row | {"split": "train"} for row in rows), *(row | {"split": "val"} for row in rows[:1])]
    table.write_text("\n".join(map(json.dumps, marked)))
    settings = {
        "model": "visualbert",
        "max_text_tokens": 48,
        "steps": 1,
        "batch_size": 2,
        "allow_overlap": True,
    }
    run = chiasm.finetune(table, out=tmp_path / "run", task=task, **settings, **features, **TINY)
    table.write_text("\n".join(map(json.dumps, rows)))
    flags = [part for key, value in (features | EXACT).items() for part in (f"--{key}", value)]
    outcome = cli("predict", run.path, table, "-o", tmp_path / output, *flags)
    assert outcome.code == 0, outcome.err
    ours, official = run.evaluate(table, **features), chiasm.score(name, tmp_path / output, folder / file)
    assert ours["skipped_rows"] == 0
    assert [ours[key] for key in keys] == pytest.approx([official[key] for key in keys], abs=0.01)
