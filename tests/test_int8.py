"""The int8 path, on tiny models that are let in for the test."""

import copy
import sys

import numpy as np
import pytest
import torch
from checkpoints import FAMILIES, save_towers
from conftest import EXACT, perturb
from torch.nn import functional as F

import chiasm
from chiasm.config import HardwareSettings, TableSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import read_rows
from chiasm.encoders.corpus import Corpus
from chiasm.encoders.patches import TowerExtractor
from chiasm.encoders.store import Store
from chiasm.models import network, shortcut
from chiasm.nn import hardware, trial
from chiasm.nn.attention import AttentionPlan
from chiasm.nn.blocks import ACTIVATIONS, Stack, StackShape
from chiasm.nn.hardware import choose_hardware
from chiasm.nn.linear import Linear
from chiasm.nn.quantisation import observing, quantise

CPU = torch.device("cpu")

if not choose_hardware(HardwareSettings(device="cpu")).int8:
    pytest.skip("this machine has no int8 path", allow_module_level=True)

from chiasm.nn import int8  # noqa: E402


@pytest.fixture(autouse=True)
def any_width(tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trial, "LEAST_WIDTH", 0)


@pytest.fixture
def calls(monkeypatch):
    """How often a graph was made, and how often one ran."""
    counts = {"lower": 0, "run_each": 0}
    for name in counts:

        def counting(*arguments, name=name, real=getattr(int8, name)):  # noqa: B008
            counts[name] += 1
            return real(*arguments)

        monkeypatch.setattr(int8, name, counting)
    return counts


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in FAMILIES}
    for family, folder in folders.items():
        save_towers(family, folder)
    return {family: str(folder) for family, folder in folders.items()}


@pytest.fixture
def rows(few_scenes):
    examples = [row.example for row in table_rows(few_scenes)]
    return list(
        {e.pictures[0].digest: {"image": e.pictures[0].source, "text": e.text} for e in examples}.values()
    )


def table_rows(scenes):
    return read_rows(scenes.captions, Needs(("image", "text")), TableSettings()).all


def vectors(run, rows, of="image"):
    return np.stack([row["vector"] for row in run.embed(rows, of=of)])


@pytest.mark.parametrize(("activation", "pre_norm"), [(name, "_" in name) for name in ACTIVATIONS])
@torch.no_grad()
def test_blocks_in_int8_follow_the_plain_ones(activation, pre_norm):
    torch.manual_seed(0)
    shape = StackShape(width=32, layers=3, heads=2, inner_width=64, activation=activation, pre_norm=pre_norm)
    stack, lengths = Stack(shape, 0.5).eval(), np.array([5, 20, 1, 9, 9, 14])  # One outgrows the shelf.
    for name, weight in stack.named_parameters():
        weight.normal_(mean="norm.weight" in name, std=0.2)
    tokens, plan = torch.randn(lengths.sum(), 32), AttentionPlan.prefix(lengths, lengths // 2, CPU)
    with observing(stack.blocks) as statistics:
        stack(torch.randn_like(tokens), plan)
    exact = stack(tokens, plan)
    with trial.taking(stack, int8.Int8Blocks(list(stack.blocks), 2, 16, statistics, "f32", None)):
        fast = stack(tokens, plan)
    assert 0 < (fast - exact).norm() < 0.03 * exact.norm()
    assert F.cosine_similarity(fast, exact).min() > 0.995


def test_no_two_products_overflow_sixteen_bits():
    layer = Linear(64, 200)
    layer.weight.data[0], layer.weight.data[1] = 1, 0
    weight = quantise(layer, None).weight.int().unflatten(1, (-1, 2))
    assert 255 * max(weight.clamp(min=0).sum(2).max(), -weight.clamp(max=0).sum(2).min()) < 2**15


def test_sequences_share_shelves_without_overlap():
    lengths = np.random.default_rng(0).integers(10, 120, 300)
    firsts = int8.shelve(lengths, 192)
    slots = np.concatenate([np.arange(first, first + n) for first, n in zip(firsts, lengths, strict=True)])
    assert len(set(slots)) == lengths.sum() > 0.95 * slots.max()
    assert (firsts // 192 == (firsts + lengths - 1) // 192).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_towers_agree_with_full_precision_and_alone(family, checkpoints, rows, calls):
    fast, exact = chiasm.load(checkpoints[family], device="cpu"), chiasm.load(checkpoints[family], **EXACT)
    for of in ("image", "text"):
        together = vectors(fast, rows, of)
        before = calls["run_each"]
        assert together[3] @ fast.embed(**{of: rows[3][of]}, of=of) > (0.999 if of == "text" else 0.99999)
        assert calls["run_each"] == before + 1
        expected = vectors(exact, rows, of)
        assert (together * expected).sum(1).min() > 0.99
        assert not np.array_equal(together, expected)


def test_the_verdict_and_the_program_are_kept_and_mended(checkpoints, rows, calls, messages, tmp_path):
    def embed():
        return chiasm.load(checkpoints["siglip"], device="cpu").embed(image=rows[0]["image"], of="image")

    first, made = embed(), calls["lower"]
    assert np.array_equal(embed(), first)
    assert (calls["lower"], sum("Checking" in line for line in messages)) == (made, 1)
    [program] = (tmp_path / "cache/int8").rglob("*.blob")
    program.write_bytes(program.read_bytes()[:-100] + bytes(100))
    assert np.array_equal(embed(), first)
    assert calls["lower"] == made + 1
    program.with_name("verdict.safetensors").write_bytes(b"")
    assert np.array_equal(embed(), first)


@pytest.mark.parametrize("fault", ["lossy", "refused"])
def test_a_model_that_fails_its_trial_falls_back(fault, checkpoints, rows, monkeypatch, messages):
    def run_badly(*arguments, real=int8.run_each):
        if fault == "refused":
            raise RuntimeError("no kernel for this")
        return -real(*arguments)

    monkeypatch.setattr(int8, "run_each", run_badly)
    image, source = rows[0]["image"], checkpoints["siglip"]
    plain = chiasm.load(
        source, device="cpu", precision=choose_hardware(HardwareSettings(device="cpu")).precision
    )
    for _ in range(2):
        found = chiasm.load(source, device="cpu").embed(image=image, of="image")
        assert np.array_equal(found, plain.embed(image=image, of="image"))
    assert sum(line.startswith("Keeping the image tower") for line in messages) == 1


def test_finer_features_serve_int8_and_never_the_reverse(checkpoints, rows, monkeypatch):
    extracted, real = [], TowerExtractor.extract
    monkeypatch.setattr(
        TowerExtractor, "extract", lambda self, some: extracted.extend(some) or real(self, some)
    )
    fast, exact = (
        chiasm.load(checkpoints["siglip"], device="cpu"),
        chiasm.load(checkpoints["siglip"], **EXACT),
    )
    first = vectors(exact, rows[:4])
    assert vectors(fast, rows[:6])[:4] == pytest.approx(first, abs=1e-6)
    assert len(extracted) == 6
    vectors(exact, rows[:6])
    assert len(extracted) == 8


def test_towers_cut_for_training_give_the_same_states(checkpoints, few_scenes, tmp_path, calls):
    settings = {"towers": checkpoints["siglip"], "unfreeze": 1, "steps": 1, "device": "cpu"}
    run = chiasm.pretrain(few_scenes.captions, out=tmp_path / "run", **settings)
    assert calls["run_each"]
    one = {"image": table_rows(few_scenes)[0].example.pictures[0].source, "text": "a red circle"}
    assert run.embed(**one) @ chiasm.load(run.path, **EXACT).embed(**one) > 0.99


def test_only_large_jobs_of_a_model_at_rest_are_scored_in_int8(trained, few_scenes, calls, monkeypatch):
    for module in (network, shortcut):
        monkeypatch.setattr(module, "PAIRS_WORTH_INT8", 16)
    run = perturb(trained("visualbert", hardware={"device": "cpu"}))
    store, model = Store(run.extractor), run.model
    corpus = Corpus(store.fill(table_rows(few_scenes)), run.tokenizer, store)

    def summaries(count):
        return model.read(lambda encoded: encoded.summary, corpus, corpus.own_pairs()[:count], count)

    for _ in range(2):  # Changed weights must not meet the old program.
        before = calls["run_each"]
        exact = summaries(15)
        assert calls["run_each"] == before
        fast = summaries(len(corpus))[:15]
        assert calls["run_each"] > before
        assert (fast - exact).norm() < 0.1 * (exact - exact.mean(0)).norm()
        perturb(run)
    copy.deepcopy(model)
    before = calls["run_each"]
    model.train()
    summaries(len(corpus))
    assert calls["run_each"] == before


def test_int8_works_beside_bf16(checkpoints, rows, calls, monkeypatch):
    exact = chiasm.load(checkpoints["siglip"], **EXACT).embed(**rows[0])
    monkeypatch.setattr(hardware, "has_native_bf16", lambda _: True)
    run = chiasm.load(checkpoints["siglip"], device="cpu")
    assert run.embed(**rows[0]) @ exact > 0.99
    assert (run.hardware.precision, calls["run_each"] >= 4) == ("bf16", True)  # Two trials, and two uses.


def test_narrow_models_stay_plain(checkpoints, rows, calls, monkeypatch):
    monkeypatch.setattr(trial, "LEAST_WIDTH", 64)
    run = chiasm.load(checkpoints["siglip"], device="cpu")
    run.embed(**rows[0])
    assert (calls["lower"], run.extractor.precision) == (0, run.hardware.precision)


def test_int8_is_refused_where_it_cannot_run():
    assert choose_hardware(HardwareSettings(precision="int8")).int8
    assert not choose_hardware(HardwareSettings(precision="bf16")).int8
    with pytest.raises(chiasm.SettingsError, match="needs the device cpu"):
        choose_hardware(HardwareSettings(precision="int8", device="meta"))


def test_openvino_has_no_telemetry():
    assert sys.modules["openvino.tools.ovc.telemetry_utils"].tm.__name__.endswith("telemetry_stub")
