"""Extraction through real transformers and timm code, on tiny random checkpoints."""

import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from conftest import EXACT, VISUALBERT, gradients_however_split, stepper_for
from PIL import Image

import chiasm
from chiasm.config import HardwareSettings, TableSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import read_rows
from chiasm.encoders.backbones import pool_boxes
from chiasm.encoders.regions import GRID, PIXELS, RegionExtractor, RegionsConfig
from chiasm.encoders.store import Store
from chiasm.errors import RunError
from chiasm.nn.hardware import choose_hardware

LABELS = {"id2label": {0: "ball", 1: "box", 2: "cone"}}


def save_detector(family, folder):
    torch.manual_seed(0)
    cnn = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage2", "stage3", "stage4"]
    )
    small = {
        "backbone_config": cnn,
        "d_model": 32,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "num_queries": 20,
    }
    if family == "detr":  # Softmax over the classes and "nothing".
        config, processor = transformers.DetrConfig(**small, **LABELS), transformers.DetrImageProcessor()
    elif family == "rt-detr":  # A sigmoid for each class, at one fixed size.
        config = transformers.RTDetrConfig(
            **small,
            **LABELS,
            encoder_in_channels=[8] * 3,
            encoder_hidden_dim=32,
            decoder_in_channels=[32] * 3,
        )
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
    else:
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config, processor = transformers.YolosConfig(**sizes, **LABELS), transformers.YolosImageProcessor()
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return str(folder)


def extractor_in(folder, precision="fp32", **changes):
    config = {"detector": GRID, "backbone": PIXELS, "image_size": 96, "min_regions": 2, "max_regions": 5}
    hardware = choose_hardware(HardwareSettings(device="cpu", precision=precision))
    return RegionExtractor.create(RegionsConfig(**config | changes), folder, hardware)


@pytest.mark.parametrize("family", ["detr", "rt-detr", "yolos"])
def test_any_detector_gives_regions(family, backbone, questions, tmp_path):
    extractor = extractor_in(
        tmp_path / "run", detector=save_detector(family, tmp_path / family), backbone=backbone
    )
    prepared = [extractor.prepare(Image.open(row["image"])) for row in questions[::6][:3]]
    together = extractor.extract(prepared)
    for pixels, regions in zip(prepared, together, strict=True):
        assert 2 <= len(regions.boxes) <= 6 and len(regions.features) == len(regions.boxes)
        assert (
            regions.boxes[0].tolist() == [0, 0, 1, 1] and 0 <= regions.boxes.min() <= regions.boxes.max() <= 1
        )
        assert regions.classes.sum(1) == pytest.approx([0] + [1] * (len(regions.boxes) - 1), abs=2e-3)
        assert extractor.extract([pixels])[0].features[0] == pytest.approx(regions.features[0], abs=2e-3)
    assert extractor.class_names == ["ball", "box", "cone"]


def test_a_box_pools_what_lies_in_it():
    pixels = torch.zeros(1, 3, 32, 64)
    pixels[0, 0, :16, 32:] = 1  # Red, in the top right quarter.
    boxes = torch.tensor([[0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0, 0, 1, 1]])
    assert pool_boxes(pixels, [boxes], 8).view(3, 3, -1).mean(2)[:, 0].tolist() == [1, 0, 0.25]


@pytest.mark.parametrize("size", [(1, 1), (9000, 20), (20, 900), (640, 480)])
def test_any_shape_of_photo_is_bounded(size, tmp_path):
    extractor = extractor_in(tmp_path / "run")
    pixels = extractor.prepare(Image.new("RGB", size))
    assert pixels.size <= 1.5 * 3 * 96**2 and np.isfinite(extractor.extract([pixels])[0].features).all()


def test_each_photo_is_extracted_once(questions, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    counts, real = [], RegionExtractor.extract_at
    monkeypatch.setattr(
        RegionExtractor, "extract_at", lambda self, some, at: counts.append(len(some)) or real(self, some, at)
    )
    photo = tmp_path / "renamed.png"
    shutil.copy(questions[0]["image"], photo)
    cache = Store(extractor_in(tmp_path / "run"))

    def extracted(table):
        counts.clear()
        cache.fill(read_rows(table, Needs(("image",)), TableSettings()).all)
        return sum(counts)

    assert (extracted(questions), extracted(questions), extracted([{"image": photo}])) == (60, 0, 0)
    Image.new("RGB", (9, 9)).save(photo)
    assert extracted([{"image": photo}]) == 1
    for path in cache.photos.folder.rglob("*.safetensors"):
        path.write_bytes(path.read_bytes()[:-5])
    assert extracted(questions) == 60


def test_the_cache_key_covers_all_that_shapes_the_regions(backbone, tmp_path):
    retrained = tmp_path / "retrained"
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), retrained, safe_serialization=True)
    changes = [{}, {"image_size": 64}, {"max_regions": 4}, {"precision": "bf16"}, {"backbone": backbone}]
    changes.append({"backbone": str(retrained)})
    assert len({extractor_in(tmp_path / str(n), **each).identity for n, each in enumerate(changes)}) == 6


def test_a_run_holds_its_extractor(backbone, scenes, questions, tmp_path):
    detector = save_detector("detr", tmp_path / "detector")
    parts = {"detector": detector, "backbone": backbone}
    first = chiasm.pretrain(scenes.captions, out=tmp_path / "first", steps=1, **parts, **VISUALBERT)
    shutil.rmtree(detector)
    run = chiasm.finetune(
        scenes.questions, out=tmp_path / "a", model=first.path, task="classify", steps=1, **EXACT
    )
    one = {"image": questions[0]["image"], "text": questions[0]["text"]}
    before = run.predict(**one)
    shutil.rmtree(first.path)
    moved = chiasm.load(run.path.rename(tmp_path / "b"), **EXACT)
    assert moved.predict(**one) == before and moved.config.extractor.detector == detector
    whole, found, *_ = moved.regions(one["image"])
    assert whole == {"box": [0, 0, 96, 96], "tag": None} and found["tag"] in ("ball", "box", "cone")
    (moved.folder.extractor / "backbone" / "model.safetensors").write_bytes(b"other")
    with pytest.raises(RunError, match="not the ones that the run was trained with"):
        chiasm.load(moved.path).predict(**one)


def test_a_model_of_the_wrong_kind_is_refused(backbone, scenes, tmp_path):
    with pytest.raises(RunError, match="Cannot load the detector"):
        chiasm.pretrain(scenes.captions, out=tmp_path / "run", detector=backbone, **VISUALBERT)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("model", ["vl-bert", "soho"])
def test_a_pretrained_cnn_trains_but_for_its_norms_and_first_stage(model, backbone, trained, captions):
    run = trained(model, backbone=backbone, train_backbone=True, image_size=128, frozen_share=0)
    stepper, start = stepper_for(run, captions[:20:2]), run.extractor.new_cnn().state_dict()
    gradients_however_split(stepper)
    stepper(0, 1e-3)
    moved = {name for name, now in run.model.body.cnn.cnn.state_dict().items() if not now.equal(start[name])}
    assert "layers.layer4.0.conv1.weight" in moved
    assert not [name for name in moved if ".bn" in name or name.startswith(("layers.conv1", "layers.layer1"))]
