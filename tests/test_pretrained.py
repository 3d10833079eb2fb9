"""The default, downloaded models on real photos."""

import json
import os
import subprocess
import sys

import pytest

import chiasm
from chiasm.encoders import hub
from chiasm.models.sizes import PRESETS

pytestmark = pytest.mark.hub
SMALL = PRESETS["small"]


def require(*sources):
    for source in sources:
        try:
            hub.fetch(source, "model")
        except chiasm.RunError as error:
            pytest.skip(str(error))


def test_the_default_model_sees_real_objects_and_works_offline(shared, tmp_path):
    require(SMALL.text_encoder, SMALL.detector, SMALL.backbone)
    chiasm.import_dataset("flickr8k", shared / "data/flickr8k", tmp_path / "all.jsonl")
    rows = [
        json.loads(line) | {"split": ""} for line in (tmp_path / "all.jsonl").read_text().splitlines()[:40]
    ]
    run = chiasm.pretrain(rows, out=tmp_path / "run", steps=2)
    dogs = next(row for row in rows if "dog" in row["text"])
    assert run.regions(dogs["image"])[1]["tag"] == "dog"
    nothing_cached = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "CHIASM_CACHE": str(tmp_path / "c"),
    }
    command = [
        "-m",
        "chiasm",
        "predict",
        run.path,
        "--image",
        dogs["image"],
        "--text",
        dogs["text"],
        "--json",
    ]
    done = subprocess.run([sys.executable, *command], env=os.environ | nothing_cached, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == run.predict(image=dogs["image"], text=dogs["text"])


def test_chinese_is_not_turned_into_unknown_tokens(tmp_path):
    require(SMALL.text_encoder, SMALL.multilingual_text_encoder)
    rows = [
        {"text": f"第{n}件{kind}，质量很好", "label": kind} for n in range(10) for kind in ("衬衫", "裙子")
    ]
    settings = {"task": "classify", "steps": 1, "detector": "grid", "backbone": "pixels"}
    run = chiasm.finetune(rows, out=tmp_path / "run", **settings)
    assert run.tokenizer.unknown_share(run.tokenizer.encode([row["text"] for row in rows])) == 0
    with pytest.raises(chiasm.DataError, match="cannot spell"):
        chiasm.finetune(rows, out=tmp_path / "english", text_encoder=SMALL.text_encoder, **settings)
