"""The default, downloaded models on real photos."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import EXACT
from PIL import Image

import chiasm
from chiasm.config import Settings
from chiasm.data.examples import Example, Row
from chiasm.encoders import hub
from chiasm.models.sizes import PRESETS, TOWERS_PRESETS
from chiasm.training.start.towers import FromTowers

pytestmark = pytest.mark.hub
SMALL, TOWERS = PRESETS["small"], TOWERS_PRESETS["small"].towers


def require(*sources):
    for source in sources:
        try:
            hub.fetch(source, "model")
        except chiasm.RunError as error:
            pytest.skip(str(error))


def predict_offline(run, row, scratch):
    nothing_cached = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(scratch / "hub"),
        "CHIASM_CACHE": str(scratch / "c"),
    }
    command = ["-m", "chiasm", "predict", run.path, "--image", row["image"], "--text", row["text"], "--json"]
    done = subprocess.run([sys.executable, *command], env=os.environ | nothing_cached, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_visualbert_sees_real_objects_and_works_offline(shared, tmp_path):
    require(SMALL.text_encoder, SMALL.detector, SMALL.backbone)
    chiasm.import_dataset("flickr8k", shared / "data/flickr8k", tmp_path / "all.jsonl")
    rows = [
        json.loads(line) | {"split": ""} for line in (tmp_path / "all.jsonl").read_text().splitlines()[:40]
    ]
    run = chiasm.pretrain(rows, out=tmp_path / "run", model="visualbert", steps=2)
    dogs = next(row for row in rows if "dog" in row["text"])
    assert run.regions(dogs["image"])[1]["tag"] == "dog"
    assert predict_offline(run, dogs, tmp_path) == run.predict(image=dogs["image"], text=dogs["text"])


def test_chinese_is_not_turned_into_unknown_tokens(tmp_path):
    require(SMALL.text_encoder, SMALL.multilingual_text_encoder)
    rows = [
        {"text": f"第{n}件{kind}，质量很好", "label": kind} for n in range(10) for kind in ("衬衫", "裙子")
    ]
    settings = {
        "task": "classify",
        "model": "visualbert",
        "steps": 1,
        "detector": "grid",
        "backbone": "pixels",
    }
    run = chiasm.finetune(rows, out=tmp_path / "run", **settings)
    assert run.tokenizer.unknown_share([row["text"] for row in rows]) == 0
    with pytest.raises(chiasm.DataError, match="cannot spell"):
        chiasm.finetune(rows, out=tmp_path / "english", text_encoder=SMALL.text_encoder, **settings)


@pytest.mark.parametrize("source", [TOWERS, "google/siglip-base-patch16-224"])
def test_real_towers_equal_transformers(source, shared):
    require(source)
    paths = sorted((shared / "data/coco_original/val2017").iterdir())[:2]
    texts = [
        "A Dog, running  on the grass!",
        "两只狗在草地上" if source == TOWERS else "it's 2 o'clock; " * 30,
    ]
    inputs = transformers.AutoProcessor.from_pretrained(source, backend="pil")(
        text=[" ".join(text.lower().split()) for text in texts],
        images=[Image.open(path).convert("RGB") for path in paths],
        padding="max_length",
        max_length=64,
        truncation=True,
        return_tensors="pt",
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(source)(**inputs)
    run, rows = (
        chiasm.load(source, **EXACT),
        [{"image": p, "text": t} for p, t in zip(paths, texts, strict=True)],
    )
    for of, embeds in ("image", expected.image_embeds), ("text", expected.text_embeds):
        assert np.stack([row["vector"] for row in run.embed(rows, of=of)]) == pytest.approx(
            embeds.numpy(), abs=1e-4
        )


def test_the_default_model_reads_chinese_and_works_offline(shared, tmp_path):
    require(TOWERS)
    folder, names = shared / "data/fashion_products", {"Watches": "手表", "Backpacks": "背包"}
    table = pd.read_csv(folder / "styles.csv").query("articleType in @names").groupby("articleType").head(8)
    rows = [
        {
            "image": folder / f"images/{row.id}.jpg",
            "text": f"第{row.id}件商品",
            "label": names[row.articleType],
        }
        for row in table.itertuples()
    ]
    run = chiasm.finetune(rows[2:], task="classify", out=tmp_path / "run", steps=2)
    assert run.metrics["start"]["accuracy"] == 100
    assert run.tokenizer.unknown_share(["饕餮纹青铜器 ｷﾞｮｳｻﾞ Größe 🐕"]) == 0
    assert predict_offline(run, rows[0], tmp_path)["label"] == rows[0]["label"]


def test_english_towers_on_chinese_are_warned_of(messages):
    require(english := "google/siglip-base-patch16-224")
    for text, warned in ("这件衬衫质量很好", True), ("a good shirt", False):
        messages.clear()
        FromTowers(Settings(towers=english), [Row("", "", Example(text=text))])
        assert any("byte by byte" in line for line in messages) == warned
