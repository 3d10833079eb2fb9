"""Our towers against transformers' SigLIP, SigLIP 2 and CLIP, from raw photos and text to losses."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from checkpoints import FAMILIES, save_towers
from conftest import EXACT
from PIL import Image
from torch.testing import assert_close

import chiasm
from chiasm.config import TrainingSettings
from chiasm.data.labels import LabelSet
from chiasm.encoders.patches import TowerExtractor
from chiasm.models.space import Vectors
from chiasm.nn.gradient_cache import backward_in_parts
from chiasm.objectives.contrast import Contrast

TEXTS = ["A Red circle", "两只狗", "blue " * 40, "the square is left of a green triangle"]
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def photos():
    rng = np.random.default_rng(0)
    coarse = (Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)) for _ in range(4))
    sizes = [(50, 50), (97, 41), (30, 71), (64, 48)]
    return [image.resize(size) for image, size in zip(coarse, sizes, strict=True)]


def theirs_on(family, folder, photos, texts=TEXTS, **options):
    model, processor, tokenizer = save_towers(family, folder)
    words = tokenizer(
        [text.lower().strip() for text in texts], padding="max_length", max_length=24, truncation=True
    )
    with torch.no_grad():
        return model(torch.tensor(words.input_ids), **processor(photos, return_tensors="pt"), **options)


def vectors(run, rows, of):
    return torch.from_numpy(np.stack([row["vector"] for row in run.embed(rows, of=of)]))


def rows_of(photos):
    return [{"image": photo, "text": text} for photo, text in zip(photos, TEXTS, strict=True)]


@every_family
def test_vectors_and_scores_equal_transformers(family, photos, tmp_path, device):
    expected, rows = theirs_on(family, tmp_path, photos), rows_of(photos)
    run = chiasm.load(tmp_path, precision="fp32", device=str(device))
    assert_close(vectors(run, rows, "text"), expected.text_embeds, atol=1e-5, rtol=0)
    assert_close(vectors(run, rows, "image"), expected.image_embeds, atol=1e-5, rtol=0)
    if family != "clip":  # CLIP's scores are not chances.
        scores = [answer["score"] for answer in run.predict(rows)]
        assert scores == pytest.approx(expected.logits_per_text.diagonal().sigmoid().tolist(), abs=1e-4)


@every_family
def test_bf16_stays_close(family, photos, tmp_path, device):
    expected, run = (
        theirs_on(family, tmp_path, photos),
        chiasm.load(tmp_path, precision="bf16", device=str(device)),
    )
    for of, embeds in ("text", expected.text_embeds), ("image", expected.image_embeds):
        assert torch.cosine_similarity(vectors(run, rows_of(photos), of), embeds).min() > 0.999


@every_family
@pytest.mark.parametrize("unfreeze", [0, 1, 3])
def test_towers_cut_anywhere_start_as_they_were(family, unfreeze, photos, captions, tmp_path):
    expected = theirs_on(family, tmp_path / "towers", photos)
    settings = {"towers": tmp_path / "towers", "unfreeze": unfreeze, "steps": 1, "learning_rate": 1e-12}
    run = chiasm.finetune(captions, task="retrieval", out=tmp_path / "run", **settings, **EXACT)
    shutil.rmtree(tmp_path / "towers")
    run.model.body.space.share.fill_(1)  # Through the trainable layers, not the stored vectors.
    # States are stored in float16.
    assert_close(vectors(run, rows_of(photos), "text"), expected.text_embeds, atol=2e-3, rtol=0)
    assert_close(vectors(run, rows_of(photos), "image"), expected.image_embeds, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("family", "loss"), [("siglip", "sigmoid"), ("clip", "infonce")])
def test_losses_equal_transformers(family, loss, photos, tmp_path):
    expected = theirs_on(family, tmp_path, photos, return_loss=True)
    contrast = Contrast(TrainingSettings(contrast_loss=loss), LabelSet())
    both = Vectors(expected.text_embeds, expected.image_embeds, [])
    assert_close(contrast.loss(chiasm.load(tmp_path, **EXACT).model, both, torch.eye(4)), expected.loss)


def test_gradient_caching_equals_one_pass_with_dropout():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.Dropout(0.3)), torch.randn(3, 4, 6)

    def loss_of(outputs):
        return (torch.cat(outputs) @ torch.cat(outputs).T).logsumexp(1).mean()

    parts = [lambda part=part: layer(part) for part in inputs]
    _, outputs = backward_in_parts(parts, loss_of, torch.Tensor.backward)
    cached, layer[0].weight.grad = layer[0].weight.grad, None
    loss_of([layer[0](part) * (out != 0) / 0.7 for part, out in zip(inputs, outputs, strict=True)]).backward()
    assert_close(cached, layer[0].weight.grad)


def test_zero_shot_classes_are_their_names(cli, photos, tmp_path):
    names = ["red circle", "blue", "green square"]
    prompts = [prompt.format(name) for name in names for prompt in ("{}", "this is a photo of {}.")]
    expected = theirs_on("siglip", tmp_path / "towers", photos, prompts)
    classes = torch.nn.functional.normalize(expected.text_embeds.view(3, 2, -1).sum(1))
    chances = (np.exp(2.5) * expected.image_embeds @ classes.T).softmax(1)
    rows = []
    for number, photo in enumerate(photos):
        photo.save(path := tmp_path / f"{number}.png")
        rows.append({"image": path, "label": names[chances[number].argmax()]})
    flags = ["--labels", ",".join(names), "--precision", "fp32", "--json"]
    answer = json.loads(cli("predict", tmp_path / "towers", "--image", rows[1]["image"], *flags).out)
    assert (answer["label"], answer["confidence"]) == (
        rows[1]["label"],
        pytest.approx(float(chances[1].max()), abs=1e-4),
    )
    every_name = [{"image": rows[0]["image"], "label": name, "split": "train"} for name in names]
    table = every_name + [row | {"split": "test"} for row in rows]
    assert chiasm.evaluate(tmp_path / "towers", table, **EXACT)["accuracy"] == 100


def test_zero_shot_mistakes(cli, towers, scenes, questions, tmp_path, monkeypatch):
    one = ["--image", questions[0]["image"]]
    assert "--labels cat,dog" in cli("predict", towers, *one).err
    assert "never trained" in cli("evaluate", towers, scenes.captions, "--task", "pretrain").err
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "no such folder" in cli("predict", "runs/mistyped", *one).err  # The hub is not asked.
    other = shutil.copytree(towers, tmp_path / "other")
    (other / "config.json").write_text('{"model_type": "bert"}')
    assert "is a bert model" in cli("predict", other, *one).err
    with pytest.raises(chiasm.SettingsError, match="at most 3"):
        chiasm.pretrain(scenes.captions, out=tmp_path / "run", towers=towers, unfreeze=4)


def test_a_checkpoint_in_place_of_a_run_trains_as_two_towers(towers, scenes, tmp_path):
    run = chiasm.finetune(scenes.captions, task="retrieval", model=towers, out=tmp_path, steps=1)
    assert (run.config.model, run.config.extractor.source) == ("siglip", towers)


def test_a_second_run_extracts_nothing(towers, captions, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    counts = {"extract": 0, "extract_texts": 0}
    for name in counts:

        def counting(self, some, name=name, real=getattr(TowerExtractor, name)):  # noqa: B008
            counts[name] += len(some)
            return real(self, some)

        monkeypatch.setattr(TowerExtractor, name, counting)
    chiasm.evaluate(towers, captions, split="all", **EXACT)
    once = {"extract": 60, "extract_texts": len({row["text"] for row in captions})}
    assert counts == once
    run = chiasm.finetune(captions, task="retrieval", out=tmp_path / "run", towers=towers, steps=2, **EXACT)
    run.evaluate(captions)
    assert counts == once


def test_of_a_large_collection_only_the_vectors_are_cached(towers, captions, tmp_path, monkeypatch):
    expected = vectors(chiasm.load(towers, **EXACT), captions, "image")
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path))
    monkeypatch.setattr("chiasm.runs.zero_shot.MOST_PHOTOS_KEPT_WHOLE", 10)
    chiasm.embed(towers, captions[:1], **EXACT)
    assert_close(vectors(chiasm.load(towers, **EXACT), captions, "image"), expected)
    assert [len(list((tmp_path / kind).rglob("*.safetensors"))) for kind in ("photos", "vectors")] == [1, 59]


def test_embed_writes_ids_and_unit_vectors(cli, towers, captions, tmp_path):
    rows = [captions[0], captions[1] | {"image": "gone.png"}, captions[2] | {"text": ""}]
    pd.DataFrame(rows).assign(id=["007", "b", "c"]).to_csv(table := tmp_path / "rows.csv", index=False)
    found = {}
    for of in ("image", "text", "joint"):
        assert cli("embed", towers, table, "--of", of, "-o", tmp_path / "out.parquet").code == 0
        found[of] = pd.read_parquet(tmp_path / "out.parquet").set_index("id")
    image, text, joint = (found[of].vector["007"] for of in found)
    assert joint == pytest.approx((image + text) / np.linalg.norm(image + text), abs=1e-6)
    assert found["joint"].vector["c"] == pytest.approx(found["image"].vector["c"], abs=1e-6)
    assert "gone.png" in found["joint"].error["b"] and found["text"].vector["b"] is not None
    alone = json.loads(cli("embed", towers, "--text", captions[0]["text"]).out)["vector"]
    assert np.dot(alone, text) > 0.999
    assert "-o vectors.parquet" in cli("embed", towers, table).err


def test_a_model_without_towers_embeds_what_it_can(pretrained, classifier, questions):
    one = {"image": questions[0]["image"], "text": questions[0]["text"]}
    assert np.linalg.norm(classifier.embed(**one)) == pytest.approx(1)
    assert (
        pretrained.embed(image=one["image"], of="image").shape
        == pretrained.embed(text="red", of="text").shape
    )
    with pytest.raises(chiasm.RunError, match="did not align its modalities"):
        classifier.embed(image=one["image"], of="image")


@pytest.mark.parametrize("loss", ["sigmoid", "infonce"])
def test_towers_learn_from_scratch(loss, tmp_path):
    colours = {"red": (255, 0, 0), "green": (0, 255, 0), "蓝色": (0, 0, 255), "yellow": (255, 255, 0)}
    rng, rows = np.random.default_rng(0), []
    for number in range(160):
        name = list(colours)[number % 4]
        pixels = (0.5 * np.array(colours[name]) + rng.integers(128, size=(32, 32, 3))).astype(np.uint8)
        rows.append({"image": pixels, "text": f"a {name} thing"})
    settings = {"model": "siglip", "size": "tiny", "image_size": 32, "batch_size": 32, "accumulate": 2}
    run = chiasm.pretrain(rows[:120], out=tmp_path, contrast_loss=loss, steps=40, **settings, **EXACT)
    assert run.metrics["start"]["t2i_r1"] < 80
    assert run.evaluate(rows[120:], task="retrieval")["i2t_r1"] == 100
