"""`convert` on checkpoints in the official layouts, and what their runs can then do."""

import json
import os
import re
import string

import numpy as np
import pytest
import torch
from conftest import EXACT, TINY
from feature_files import random_photo, write_bottom_up, write_mmf, write_oscar
from torch.nn import functional as F

import chiasm
from chiasm import DataError, RunError, SettingsError
from chiasm.config import MODALITIES
from chiasm.data.products import write_products
from chiasm.models.scale import Scale
from chiasm.training.start.run import FromRun

WIDTH, INNER, FEATURES, ANSWERS = 16, 24, 16, ["yes", "no", "maybe"]
CLIP_WIDTHS = {"video": 10, "audio": 7}
PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "?", "dog"),
    *(mark + letter for mark in ("", "##") for letter in string.ascii_lowercase + string.digits),
]
SIZES = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1}


def layer(name, *shape):
    return {
        f"{name}.weight": torch.randn(shape) / shape[-1] ** 0.5,
        f"{name}.bias": torch.randn(shape[0]) / 9,
    }


def bert(prefix):
    torch.manual_seed(0)
    tables = {"word": len(PIECES), "position": 64, "token_type": 2}
    state = {
        f"embeddings.{name}_embeddings.weight": torch.randn(rows, WIDTH) for name, rows in tables.items()
    }
    block = "encoder.layer.0."
    for name in "self.query", "self.key", "self.value", "output.dense":
        state |= layer(f"{block}attention.{name}", WIDTH, WIDTH)
    state |= layer(f"{block}intermediate.dense", INNER, WIDTH) | layer(f"{block}output.dense", WIDTH, INNER)
    for name in "embeddings.", f"{block}attention.output.", f"{block}output.":
        state |= layer(f"{name}LayerNorm", WIDTH)
    return {prefix + name: tensor for name, tensor in state.items()}


def oscar(classes=3):
    state = bert("bert.") | layer("bert.pooler.dense", WIDTH, WIDTH)
    return state | layer("bert.img_embedding", WIDTH, FEATURES + 6) | layer("classifier", classes, WIDTH)


def visualbert(classes=3):
    state = bert("bert.bert.") | layer("bert.bert.pooler.dense", WIDTH, WIDTH)
    for name in "position", "token_type":
        state[f"bert.bert.embeddings.{name}_embeddings_visual.weight"] = torch.randn(2, WIDTH)
    state |= layer("bert.bert.embeddings.projection", WIDTH, FEATURES)
    return state | layer("bert.classifier", classes, WIDTH)


def scale(classes=0, joint_positions=512):
    state = bert("bert.")
    for name in "v_layer", "audio_layer":
        copied = {
            key.replace(".layer.", f".{name}."): each for key, each in state.items() if ".layer." in key
        }
        state |= {key: each.flip(0) for key, each in copied.items()}
    state |= layer("bert.v_embeddings.image_location_embeddings", WIDTH, 5)
    modules = {"image": "v_embeddings", "video": "video_embeddings", "audio": "audio_embedding"}
    for role, width in {"image": FEATURES, **CLIP_WIDTHS}.items():
        module, head = f"bert.{modules[role]}", f"cls.{role}Predictions"
        state |= layer(f"{module}.{role}_embeddings", WIDTH, width) | layer(f"{module}.LayerNorm", WIDTH)
        state |= layer(f"{head}.decoder", width, WIDTH)
        if role in CLIP_WIDTHS:
            state[f"{module}.position_embeddings.weight"] = torch.randn(100, WIDTH)
    for head in "predictions", *(f"{role}Predictions" for role in modules):
        state |= layer(f"cls.{head}.transform.dense", WIDTH, WIDTH)
        state |= layer(f"cls.{head}.transform.LayerNorm", WIDTH)
    state["cls.predictions.bias"] = torch.zeros(len(PIECES))
    for name in "t", "pv", "v", "video", "audio":
        state |= layer(f"bert.encoder.{name}_pooler.dense", INNER, WIDTH)
    state["bert.cross_encoder.embeddings.position_embeddings.weight"] = torch.randn(joint_positions, WIDTH)
    block = layer("ln_1", WIDTH) | layer("ln_2", WIDTH) | layer("attn.out_proj", WIDTH, WIDTH)
    block |= layer("mlp.c_fc", INNER, WIDTH) | layer("mlp.c_proj", WIDTH, INNER)
    block |= {f"attn.in_proj_{key[1:]}": each for key, each in layer("", 3 * WIDTH, WIDTH).items()}
    state |= {f"bert.cross_encoder.transformer.resblocks.0.{key}": each for key, each in block.items()}
    return state | (layer("dense1", INNER, 5 * WIDTH) | layer("dense2", classes, INNER) if classes else {})


@pytest.fixture
def save(tmp_path):
    def write(content, config=SIZES):
        (folder := tmp_path / "checkpoint").mkdir(exist_ok=True)
        torch.save(content, folder / "pytorch_model.bin")
        (folder / "vocab.txt").write_text("\n".join(PIECES) + "\n")
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def golden(shared):
    return shared / "reference/golden"


PHOTOS = {name: random_photo(seed, width=FEATURES) for seed, name in enumerate("abc")}
ROWS = [{"image": f"{name}.jpg", "text": f"Dog {name}?", "label": "yes"} for name in PHOTOS]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(surplus=torch.zeros(1)), "no place for surplus"),
        (lambda state: state.pop("bert.encoder.layer.0.attention.self.key.bias"), r"lacks .*self\.key\.bias"),
        (lambda state: state.pop("classifier.bias"), "lacks classifier.bias"),
        (lambda state: state.update(layer("bert.pooler.dense", 3, WIDTH)), r"pooler\.weight is \(3, 16\)"),
        (lambda state: state["classifier.bias"].fill_(torch.nan), "holds NaN"),
        (lambda state: state.update(epoch=3), "'epoch' is not a tensor"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(save, out, change, message):
    change(state := oscar())
    with pytest.raises(RunError, match=message):
        chiasm.convert("oscar", save(state), out=out)
    assert not out.exists()


def test_a_wrong_family_config_vocabulary_or_task_is_refused(save, out):
    with pytest.raises(SettingsError, match="Did you mean 'vilbert'"):
        chiasm.convert("vilbret", save(oscar()), out=out)
    with pytest.raises(RunError, match="as soho: it lacks language"):
        chiasm.convert("soho", save(oscar()), out=out)
    with pytest.raises(RunError, match="--config with num_attention_heads"):
        chiasm.convert("oscar", save(oscar(), {}), out=out)
    with pytest.raises(RunError, match="hidden_size 768"):
        chiasm.convert("oscar", save(oscar(), SIZES | {"hidden_size": 768}), out=out)
    with pytest.raises(SettingsError, match="no head for --task retrieval"):
        chiasm.convert("oscar", folder := save(oscar()), out=out, task="retrieval")
    with pytest.raises(DataError, match="3 classes, but there are 2 labels"):
        chiasm.convert("oscar", folder, out=out, labels=ANSWERS[:2])
    (folder / "vocab.txt").unlink()
    with pytest.raises(RunError, match=r"Put its vocab\.txt beside it"):
        chiasm.convert("oscar", folder, out=out)


def test_pickled_code_is_not_run(save, out, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(RunError, match=r"calls for .*mkdir.* runs no code"):
        chiasm.convert("oscar", save(oscar() | {"extra": Payload()}), out=out)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_is_refused(save, out):
    path = save(oscar()) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(RunError, match="may be cut short"):
        chiasm.convert("oscar", path, out=out)


def test_old_spellings_give_the_same_run(save, out, tmp_path):
    state = {name: tensor.half() for name, tensor in oscar().items()}
    plain = chiasm.convert("oscar", save(state), out=out).model.state_dict()
    old = {
        "module." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in state.items()
    }
    config = tmp_path / "experiment.json"
    config.write_text('{\n"url": "a//b", // a note\n"model": {"num_attention_heads": 2,}\n}')
    folder = save({"state_dict": old, "optimizer": {}}, {})
    with pytest.raises(RunError, match="holds a run already"):
        chiasm.convert("oscar", folder, out=out, config=config)
    again = chiasm.convert("oscar", folder / "pytorch_model.bin", out=out, config=config, overwrite=True)
    torch.testing.assert_close(again.model.state_dict(), plain, atol=0, rtol=0)
    assert plain["body.words.weight"].dtype == torch.float32


def test_a_run_answers_only_from_its_own_extractors_features(save, out, tmp_path, scenes):
    run = chiasm.convert("vinvl", save(oscar()), out=out, labels=ANSWERS, **EXACT)
    own = {"features": write_oscar(tmp_path, PHOTOS), "features_from": "vinvl"}
    assert all(answer["answer"] in ANSWERS for answer in run.predict(ROWS, **own))
    assert run.evaluate(ROWS, column={"answers": "label"}, **own)["rows"] == len(ROWS)
    with pytest.raises(SettingsError, match=r"not raw photos.*--adapt"):
        run.predict(scenes.questions)
    with pytest.raises(SettingsError, match=r"reads features from vinvl.*These are from bottom-up"):
        run.predict(ROWS, features=write_bottom_up(tmp_path, PHOTOS))


def test_oscars_captioning_checkpoint_writes_prose_and_trains_on(save, out, tmp_path):
    state = {name: each for name, each in oscar().items() if not name.startswith("classifier")}
    state |= layer("cls.predictions.transform.dense", WIDTH, WIDTH)
    state |= layer("cls.predictions.transform.LayerNorm", WIDTH)
    state["cls.predictions.decoder.weight"] = torch.randn(len(PIECES), WIDTH)
    state["cls.predictions.bias"] = torch.zeros(len(PIECES)).index_fill(0, torch.tensor([0, 2, 4]), -99)
    run, own = chiasm.convert("vinvl", save(state), out=out, **EXACT), {"features_from": "vinvl"}
    own["features"] = write_oscar(tmp_path, PHOTOS)
    assert (run.config.task, run.config.settings.max_tokens) == ("generate", 18)
    for answer in run.predict(ROWS[:3], require="Dog", **own):
        assert re.fullmatch(r"[a-z0-9? ]*\bDog\b[a-z0-9? ]*", answer["output"])
    rows = [{"image": row["image"], "target": "A dog"} for row in ROWS]
    settings = {"task": "generate", "model": out, "steps": 1, "validations": 1, **own, **EXACT}
    tuned = chiasm.finetune(rows, out=tmp_path / "tuned", **settings)
    assert tuned.config.labels.pieces == [*run.config.labels.pieces, (" A", PIECES.index("a"))]


def test_oscars_retrieval_head_ranks_every_pair(save, out, tmp_path):
    run = chiasm.convert("oscar", save(oscar(classes=2)), out=out, **EXACT)
    features = write_bottom_up(tmp_path, PHOTOS)
    assert (run.config.task, run.config.heads) == ("retrieval", ["match"])
    assert run.evaluate(ROWS, features=features)["t2i_r5"] == 100
    assert 0 < run.predict(image="a.jpg", text="dog", features=features)["score"] < 1


def test_an_unconverted_cnn_calls_for_adapting(save, out, tmp_path, messages):
    run = chiasm.convert("visualbert", save(visualbert() | layer("detector.backbone.0", 2, 2)), out=out)
    assert any("is not converted" in line for line in messages)
    with pytest.raises(SettingsError, match=r"was not converted.*--adapt"):
        run.predict(ROWS, features=write_mmf(tmp_path, PHOTOS))


@pytest.mark.parametrize("task", ["classify", "vqa"])
def test_fine_tuning_keeps_a_classifier_whose_labels_are_in_another_order(
    task, save, out, tmp_path, monkeypatch
):
    """A list of answers is kept even where the rows use only some of it."""
    state, started, real = visualbert(), {}, FromRun.start_heads
    chiasm.convert("visualbert", save(state), out=out, labels=ANSWERS)

    def note_head(self, network, *others):
        real(self, network, *others)
        started.update(bias=network.heads["classify"].bias.detach().clone())

    monkeypatch.setattr(FromRun, "start_heads", note_head)
    splits = zip(PHOTOS, ("train", "train", "val"), strict=True)
    rows = [{"image": n, "text": label, "label": label, "split": s} for n, s in splits for label in ANSWERS]
    rows = [row | {"answers": row["label"] if row["label"] in ANSWERS[:2] else ANSWERS[0]} for row in rows]
    features = {"features": write_mmf(tmp_path, PHOTOS), "features_from": "detectron"}
    run = chiasm.finetune(rows, out=tmp_path / "next", model=out, task=task, steps=1, **features, **EXACT)
    order = [ANSWERS.index(label) for label in run.config.labels.names]
    assert order != sorted(order)
    assert started["bias"].equal(state["bert.classifier.bias"][order])


def test_converting_and_adapting_on_the_command_line(cli, save, out, tmp_path, scenes):
    (labels := tmp_path / "answers.txt").write_text("\n".join(ANSWERS) + "\n")
    outcome = cli("convert", "oscar", save(oscar()), "--out", out, "--labels", labels, "--json")
    assert json.loads(outcome.out)["heads"] == ["classify"], outcome.err
    one = ("--image", "a.jpg", "--text", "dog?", "--features", write_bottom_up(tmp_path, PHOTOS))
    assert json.loads(cli("predict", out, *one, "--json").out)["answer"] in ANSWERS

    tuning = ("finetune", scenes.questions, "--model", out, "--task", "classify", "--out", tmp_path / "next")
    refusal = cli(*tuning)
    assert refusal.code == 2 and "--adapt" in refusal.err
    outcome = cli(*tuning, "--adapt", "--size", "tiny", "--steps", 2)
    assert outcome.code == 0, outcome.err
    photo = next(scenes.questions.parent.glob("images/*"))
    assert cli("predict", tmp_path / "next", "--image", photo, "--text", "what colour?").code == 0


def test_soho_with_its_resnet_answers_from_a_raw_photo(save, out, scenes):
    from torchvision.models import resnet18

    state = bert("language.bert.") | layer("neck.ln", WIDTH) | layer("neck.conv.bn", WIDTH)
    state |= {
        "neck.conv.conv.weight": torch.randn(WIDTH, 512, 1, 1),
        "neck.conv.bn.running_mean": torch.zeros(WIDTH),
        "neck.conv.bn.running_var": torch.ones(WIDTH),
    }
    state |= layer("head.vqa.0", INNER, WIDTH) | layer("head.vqa.3", 3, INNER)
    resnet = resnet18().eval()
    state |= {f"backbone.{k}": v for k, v in resnet.state_dict().items() if not k.startswith("fc.")}
    meta = {"config": "raise SystemExit\nmodel = dict(language=dict(num_attention_heads=2))"}
    run = chiasm.convert(
        "soho", save({"meta": meta, "state_dict": state}, {}), out=out, labels=ANSWERS, **EXACT
    )
    photo = next(scenes.questions.parent.glob("images/*"))
    assert run.predict(image=photo, text="dog?")["answer"] in ANSWERS

    pixels = np.random.default_rng(0).integers(0, 256, (128, 832, 3), np.uint8)
    [cells] = run.extractor.extract([pixels])
    normed = (torch.tensor(pixels) - torch.tensor([123.675, 116.28, 103.53])) / torch.tensor(
        [58.395, 57.12, 57.375]
    )
    with torch.no_grad():
        theirs = torch.nn.Sequential(*list(resnet.children())[:-2])(normed.permute(2, 0, 1)[None])
    ours = torch.from_numpy(cells.features).float()
    torch.testing.assert_close(ours, F.unfold(theirs, 2, stride=2)[0].T, atol=1e-2, rtol=1e-2)


@pytest.fixture
def convert_scale(save, out):
    def convert(state, **options):
        folder = save(state, SIZES | {"v_num_attention_heads": 4})
        (folder / "pytorch_model.bin").replace(folder / "pytorch_model_9.bin")
        return chiasm.convert("scale", folder, out=out, overwrite=True, **options, **EXACT)

    return convert


@pytest.fixture
def products(tmp_path):
    """Rows of unequal lengths, some past the release's, and their --features. Five lack a modality."""
    rng, rows = np.random.default_rng(0), []
    for number in range(12):
        row = {"text": "dog " * 4 * number + str(number), "table": {"a": "b c " * 3 * number + "d"}}
        row |= {"image": f"p{number}.jpg", "label": ANSWERS[number % 3]}
        for role, width in CLIP_WIDTHS.items():
            row[role] = str(tmp_path / f"{role}{number}.npy")
            np.save(row[role], rng.normal(size=(1 + 8 * number, width)))
        rows.append(row | {"split": "train" if number % 2 else "val"})
    for row, role in zip(rows[1:], MODALITIES, strict=False):
        del row[role]
    photos = {f"p{number}": random_photo(number, 1 + 4 * number, FEATURES) for number in range(12)}
    return rows, {"features": write_bottom_up(tmp_path, photos)}


def test_scale_pretrained_scores_embeds_and_trains_on(convert_scale, products, out, tmp_path):
    run, (rows, features) = convert_scale(scale()), products
    assert set(run.config.settings.objectives) == set(Scale.default_objectives)
    assert list(run.model.body.options.slots.values()) == [36, 64, 37, 13, 81]
    scores = run.evaluate(rows, split="all", **features)
    assert scores["rows"] == len(rows) and np.isfinite([scores["perplexity"], scores["t2i_r1"]]).all()
    assert "map_at_10" in run.evaluate(rows, split="all", query="video", gallery="text,table", **features)
    assert 0 < run.predict(rows[:1], **features)[0]["score"] < 1

    together = [each["vector"] for each in run.embed(rows, **features)]
    alone = [run.embed([row], **features)[0]["vector"] for row in rows]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    again = chiasm.pretrain(rows, out=tmp_path / "next", model=out, steps=1, **features, **EXACT)
    assert set(again.config.heads) == set(run.config.heads)


def test_scales_classifier_answers_and_trains_on(convert_scale, products, out, tmp_path):
    run, (rows, features) = convert_scale(scale(classes=3), labels=ANSWERS), products
    assert (run.config.task, run.config.heads) == ("classify", ["classify"])
    assert all(answer["label"] in ANSWERS for answer in run.predict(rows, **features))
    assert run.evaluate(rows, split="all", **features)["rows"] == len(rows)
    assert run.predict(text="dog")["label"] in ANSWERS
    tuned = chiasm.finetune(
        rows, out=tmp_path / "next", model=out, task="classify", steps=1, **features, **EXACT
    )
    assert tuned.config.head_shapes == run.config.head_shapes


def test_scales_lengths_shrink_to_fit_its_positions(convert_scale, products, messages):
    run, (rows, features) = convert_scale(scale(joint_positions=48)), products
    assert any("too short for the published lengths" in line for line in messages)
    assert np.isfinite([each["vector"] for each in run.embed(rows, **features)]).all()
    with pytest.raises(RunError, match="too short for five modalities"):
        convert_scale(scale(joint_positions=12))


def test_scales_joint_heads_come_from_their_own_config(convert_scale, tmp_path):
    assert convert_scale(scale()).model.body.options.joint.heads == 8
    (config := tmp_path / "checkpoint/cross_config.json").write_text('{"num_attention_heads": 1}')
    body = convert_scale(scale()).model.body
    assert [each.heads for each in (body.architecture.stack, body.options.joint)] == [2, 1]
    config.write_text('{"num_attention_heads": 3}')
    with pytest.raises(RunError, match="cannot have 3 heads"):
        convert_scale(scale())


def test_scale_reads_recordings_only_once_adapted(convert_scale, out, tmp_path):
    run, table = convert_scale(scale(classes=3)), write_products(tmp_path / "products", 20)
    raw = {"video": table.parent / "videos/00000.mp4", "audio": table.parent / "sounds/00000.wav"}
    for role, path in raw.items():
        good, answer = run.predict([{"text": "dog"}, {"text": "dog", role: str(path)}])
        assert good["label"] in run.config.labels.names
        assert f"reads {role} as stored features" in answer["error"] and "--adapt" in answer["error"]
    tuned = chiasm.finetune(
        table, out=tmp_path / "next", model=out, task="classify", adapt=True, steps=1, **TINY
    )
    answer = tuned.predict(image=table.parent / "images/00000.png", **raw)
    assert answer["label"] in tuned.config.labels.names


@pytest.mark.golden
def test_the_task_picks_one_of_twelve_in_ones_heads(golden, tmp_path):
    def convert(task):
        return chiasm.convert("vilbert", golden / "vilbert-multitask", out=tmp_path / task, task=task)

    entailment, retrieval = convert("snli-ve"), convert("retrieval")
    assert len(entailment.config.labels.names) == 3 and {"vqa", "gqa"} < set(entailment.config.heads)
    assert [run.config.architecture.options["task"] for run in (entailment, retrieval)] == [13, 7]
    assert retrieval.config.extractor.made_by == "resnext-152"
    summary = torch.randn(2, retrieval.model.body.summary_width)
    scores = retrieval.model.heads["match"].of(summary).diff()
    torch.testing.assert_close(scores, entailment.model.heads["choice"].of(summary))


@pytest.mark.golden
@pytest.mark.parametrize("family", ["visualbert", "vl-bert", "vilbert", "oscar", "soho"])
def test_a_pretrained_checkpoint_adapts_to_raw_photos(golden, family, out, tmp_path, questions):
    folder = golden / f"{family}-pretraining"
    run = chiasm.convert(family, folder, out=out)
    assert run.config.task == "pretrain" and set(run.config.settings.objectives) == set(run.config.heads)
    word = (folder / "vocab.txt").read_text().split()[-1].removeprefix("##")
    rows = [row | {"text": word} for row in questions[:60]]
    tuned = chiasm.finetune(
        rows, out=tmp_path / "next", model=out, task="classify", adapt=True, steps=1, **TINY
    )
    assert tuned.predict(image=rows[0]["image"], text=word)["label"] in tuned.config.labels.names


@pytest.mark.golden
def test_features_without_classes_are_scored_on_the_other_objectives(golden, out, tmp_path, messages):
    run = chiasm.convert("vilbert", golden / "vilbert-pretraining", out=out, **EXACT)
    photos = {name: random_photo(seed, width=run.config.extractor.width) for seed, name in enumerate(PHOTOS)}
    assert "perplexity" in run.evaluate(ROWS, features=write_bottom_up(tmp_path, photos))
    assert any("masked-region-distribution is not scored" in line for line in messages)
