"""Exported files, used as the manual says and with none of Chiasm, answer as their run does."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import save_towers
from conftest import EXACT, perturb, read_scene_rows
from PIL import Image

import chiasm
from chiasm.encoders.corpus import Sample
from chiasm.encoders.tokenizer import SpecialIds
from chiasm.exporting.framing import frame_for_fusion
from chiasm.exporting.padding import Padded
from chiasm.models.batch import collate_words

MANUAL = (Path(__file__).parents[1] / "docs/export.md").read_text()
HELPERS, VECTORS, ANSWERS, REGIONS = re.findall("```python\n(.*?)```", MANUAL, re.DOTALL)


def saved(run, folder, **blend):
    """A copy of a brief run, in which no layer or branch is silent."""
    run = perturb(chiasm.load(shutil.copytree(run.path, folder), **EXACT))
    run.model.blend.set(**blend)
    run.model.body.space.share.fill_(0.4)
    run.folder.write_weights(run.model)
    return run


def as_in_manual(snippet, folder, scenes, monkeypatch):
    monkeypatch.chdir(folder)
    photos = dict.fromkeys(row["image"] for row in read_scene_rows(scenes.captions))
    for name, photo, size in zip(("first", "second"), photos, [(90, 70), (64, 100)], strict=False):
        Image.open(photo).resize(size).save(f"{name}.jpg")
    exec(HELPERS + snippet, names := {})
    return names


@pytest.fixture(scope="module")
def default(trained, tmp_path_factory):
    """The default model as a classifier, and its export. Each layer takes a second to trace."""
    save_towers("siglip", towers := tmp_path_factory.mktemp("shallow"), layers=1)
    folder, run = tmp_path_factory.mktemp("default"), trained("chiasm", "classify", towers=str(towers))
    run = saved(run, folder / "run", towers=0.7, fusion=0.6, shift=0.2, balance=0.5)
    return run, chiasm.export(run, folder / "out/model.onnx")


@pytest.fixture
def traced_already(default, monkeypatch):
    """Tracing takes seconds, so later exports are handed the first one's files."""
    files = default[1].files
    monkeypatch.setattr(
        "chiasm.exporting.writing.write", lambda _, to: [shutil.copy(path, to.model.parent) for path in files]
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_towers_give_embeds_vectors_each_on_its_own(default, few_scenes, monkeypatch):
    run, exported = default
    found = as_in_manual(VECTORS, exported.output.parent, few_scenes, monkeypatch)
    assert found["image_vectors"][1] == pytest.approx(run.embed(image="second.jpg"), abs=1e-4)
    assert found["text_vectors"][0] == pytest.approx(run.embed(text="a red circle"), abs=1e-5)
    for part, inputs in ("image", ["pixels"]), ("text", ["text_ids", "text_mask"]):
        session = found["onnxruntime"].InferenceSession(f"model.{part}.onnx")
        assert [each.name for each in session.get_inputs()] == inputs


def test_the_classifier_gives_predicts_chances(default, few_scenes, monkeypatch):
    run, exported = default
    found = as_in_manual(ANSWERS, exported.output.parent, few_scenes, monkeypatch)
    expected = run.predict(image="second.jpg", text="what is left of the triangle?")
    chances = dict(zip(found["about"]["labels"], found["chances"][2], strict=True))
    assert found["answers"][2] == expected["label"]
    for each in expected["top"]:
        assert chances[each["label"]] == pytest.approx(each["confidence"], abs=1e-4)
    assert b"chiasm/nn" not in exported.output.read_bytes()  # no path of this machine


def test_a_region_model_matches_from_raw_photos(trained, few_scenes, cli, tmp_path, monkeypatch):
    run = saved(trained("oscar", "retrieval"), tmp_path / "run", fusion=1.5, shift=-0.3)
    outcome = cli("export", run.path, "-o", tmp_path / "model.onnx", "--json")
    assert [Path(path).name for path in json.loads(outcome.out)["files"]] == [
        f"model.{suffix}" for suffix in ("onnx", "onnx.data", "tokenizer.json", "regions.onnx")
    ]
    found = as_in_manual(REGIONS, tmp_path, few_scenes, monkeypatch)
    expected = [
        run.predict(image="first.jpg", text=text)["score"] for text in ("a red circle", "a blue square")
    ]
    assert "tag_ids" in found["inputs"]
    assert found["chances"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("limit", [5, 8, 13, 40])
def test_framing_in_the_graph_equals_collating(limit):
    rng, special = np.random.default_rng(limit), SpecialIds(100, 101, 102, 103)
    parts = [
        Padded(torch.tensor(rng.integers(100, size=(200, 9))), torch.arange(9) < torch.tensor(lengths))
        for lengths in rng.integers(10, size=(4, 200, 1))
    ]
    text, *others, tags = parts
    sentences = [(text, text.lengths >= 0), *((each, each.filled) for each in others)]
    framed = frame_for_fusion(sentences, special, limit, tags)
    rows = [[part.values[row][part.mask[row]].numpy() for part in parts] for row in range(200)]
    samples = [Sample((first, *filter(len, rest)), (), tags=last) for first, *rest, last in rows]
    words = collate_words(samples, special, limit)
    assert framed.lengths.flatten().tolist() == words.lengths.tolist()
    assert framed.ids[framed.mask].tolist() == words.ids.tolist()
    assert framed.segments[framed.mask].tolist() == words.segments.tolist()


def test_files_that_answer_otherwise_are_not_kept(default, traced_already, tmp_path):
    other = saved(default[0], tmp_path / "run")
    (out := tmp_path / "out").mkdir()
    (out / "model.onnx").write_bytes(b"mine")
    with pytest.raises(chiasm.RunError, match="chances differ from PyTorch's"):
        chiasm.export(other, out / "model.onnx")
    assert contents(out) == {"model.onnx": b"mine"}


def test_an_export_replaces_its_own_files_and_no_others(default, traced_already, cli, tmp_path):
    run, exported = default
    for path in exported.files:
        shutil.copy(path, tmp_path)
    outcome = cli("export", run.path, "-o", tmp_path / "model.onnx")
    assert outcome.code == 0
    assert outcome.out.count("Wrote") == len(contents(tmp_path)) == 5

    (tmp_path / "model.image.onnx").write_bytes(b"quantised since")
    before = contents(tmp_path)
    outcome = cli("export", run.path, "-o", tmp_path / "model.onnx")
    assert outcome.code == 2
    assert "would replace model.image.onnx beside it" in outcome.err
    assert contents(tmp_path) == before


def test_a_model_that_does_not_trace_is_refused(trained, tmp_path, monkeypatch):
    run = trained("oscar", "retrieval")
    monkeypatch.setattr(type(run.model.body), "embed_visuals", lambda _, visuals: visuals.picks.numpy())
    monkeypatch.setattr("torch.onnx.export", lambda graph, inputs, **_: torch.export.export(graph, inputs))
    with pytest.raises(chiasm.RunError, match="its layers do not trace"):
        chiasm.export(run, tmp_path / "model.onnx")
    assert not contents(tmp_path)


def test_refusals_come_first_and_name_their_cause(default, cli, tmp_path, monkeypatch):
    save_towers("siglip2", flexible := tmp_path / "flexible")
    run, out = default[0].path, tmp_path / "out/model.onnx"
    for arguments, cause in [
        ((run, "-o", out.with_suffix(".pt")), "ends in .onnx"),
        ((run, "-o", out, "--task", "retrieval"), "never trained a head"),
        ((run, "-o", out, "--task", "cluster"), "only classify, vqa and retrieval"),
        ((run, "-o", out, "--labels", "cat,dog"), "zero-shot"),
        ((flexible, "-o", out), "NaFlex"),
    ]:
        outcome = cli("export", *arguments)
        assert outcome.code == 2
        assert cause in outcome.err
    monkeypatch.setattr("chiasm.exporting.verbs.find_spec", lambda name: None)
    assert "`export` extra" in cli("export", run, "-o", out).err
    assert not out.parent.exists()
