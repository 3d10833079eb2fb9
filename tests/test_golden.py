"""A converted, saved and reopened checkpoint gives what the official code gave."""

import os
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import EXACT
from safetensors.torch import load_file
from torch.nn import functional as F

import chiasm
from chiasm.config import CLIP_ROLES, MODALITIES
from chiasm.converting import scale
from chiasm.encoders.corpus import Sample
from chiasm.encoders.extractor import Regions
from chiasm.encoders.lexicon import END, UNKNOWN, Lexicon
from chiasm.models.batch import Batch, Words, collate_visuals
from chiasm.models.soho import hidden_twins
from chiasm.nn.constraints import Demand
from chiasm.nn.continuation import Continuation
from chiasm.nn.decoding import Alphabet, Search, decode
from chiasm.nn.harmony import harmonise
from chiasm.nn.packing import positions_of
from chiasm.objectives import OBJECTIVES
from chiasm.objectives.base import Targets
from chiasm.objectives.labels import SummaryLabels
from chiasm.objectives.word_head import word_logits
from chiasm.objectives.writer import CachedPen, Tables, teacher_forced

pytestmark = pytest.mark.golden

GOLDEN = "reference/golden"
TOLERANCE = 1e-4


def folders(pattern):
    """Cases are listed before any fixture runs. Without the shared files one is left, which then skips."""
    shared = Path(os.environ.get("CHIASM_SHARED", Path(__file__).parents[2] / "shared"))
    names = sorted(path.name for path in (shared / GOLDEN).glob(pattern))
    return pytest.mark.parametrize("name", names or [pattern])


@dataclass
class Golden:
    run: chiasm.Run
    inputs: dict
    outputs: dict

    @property
    def network(self):
        return self.run.model

    def check(self, name, ours, mask=None):
        """Only the real slots of a padded output mean anything."""
        theirs = self.outputs[name] if mask is None else self.outputs[name][mask.bool()]
        same(ours, theirs, name)

    def head(self, name, encoded):
        return self.network.heads[name](encoded)


def same(ours, theirs, name):
    tolerance = TOLERANCE if theirs.is_floating_point() else 0
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0, msg=lambda fault: f"{name}: {fault}")


@pytest.fixture
def golden(shared, tmp_path, name):
    folder = shared / GOLDEN / name
    family = "vl-bert" if name.startswith("vl-bert") else name.partition("-")[0]
    chiasm.convert(family, folder, out=tmp_path / "run")
    tensors = (load_file(folder / f"{part}.safetensors") for part in ("inputs", "outputs"))
    with torch.no_grad():
        yield Golden(chiasm.load(tmp_path / "run", **EXACT), *tensors)


def photo(features, boxes):
    return Regions(features.numpy(), boxes.numpy(), np.empty((len(boxes), 0), np.float32))


def batch_of(ids, mask, shown, segments=None):
    """With every final state wanted."""
    mask = mask.bool()
    segments = torch.zeros_like(ids) if segments is None else segments
    words = Words(ids[mask].numpy(), segments[mask].numpy(), mask.sum(1).numpy())
    visuals = collate_visuals(shown, shown[0][0].features.shape[1])
    return Batch(words, visuals).reading(np.arange(len(words.ids)), np.arange(len(visuals.picks)))


def region_batch(inputs, features, boxes):
    """Where regions have types, each type is a photo."""
    real = inputs["region_mask"].bool()
    types = inputs.get("region_type_ids", torch.zeros_like(inputs["region_mask"]))
    shown = [
        tuple(photo(features[row, some], boxes[row, some]) for some in parts if some.any())
        for row in range(len(real))
        for parts in [[real[row] & (types[row] == kind) for kind in (0, 1)]]
    ]
    batch = batch_of(inputs["input_ids"], inputs["text_mask"], shown, inputs["token_type_ids"])
    return replace(batch, visuals=replace(batch.visuals, segments=types[real].numpy()))


def packed_places(mask):
    """[B, slots]: each real slot's row among the packed tokens."""
    return (mask.flatten().cumsum(0) - 1).view_as(mask)


def check_padded_stream(golden, encoded, visual_mask, name="hidden_states"):
    """Of a model whose sequence is the padded text, then the padded visual tokens."""
    text_mask = golden.inputs["text_mask"]
    golden.check(name, encoded.words, F.pad(text_mask, (0, visual_mask.shape[1])))
    golden.check(name, encoded.visuals, F.pad(visual_mask, (text_mask.shape[1], 0)))


def check_word_logits(golden, encoded, name="mlm_logits", mask=None):
    mask = golden.inputs["text_mask"] if mask is None else mask
    mask = F.pad(mask, (0, golden.outputs[name].shape[1] - mask.shape[1]))
    golden.check(name, word_logits(golden.network, encoded.words), mask)


@folders("visualbert-*")
def test_visualbert(golden, name):
    inputs, network = golden.inputs, golden.network
    features, regions = inputs["region_features"], inputs["region_mask"]
    boxes = torch.zeros(*regions.shape, 4)
    if "flickr" in name:
        features, boxes, sides = features.split([features.shape[2] - 6, 4, 2], 2)
        # These six numbers are random, so the last two are not the sides that the model works out.
        surplus = (sides - boxes[..., 2:] + boxes[..., :2])[regions.bool()]
        network.body.geometry.register_forward_hook(
            lambda layer, _, out: out + surplus @ layer.weight[:, 4:].T
        )
    batch, word_places = region_batch(inputs, features, boxes), packed_places(inputs["text_mask"])
    if "alignment" in inputs:
        sample, region, _ = named = ((inputs["alignment"] >= 0) & regions.bool()[..., None]).nonzero().T
        words = word_places[sample, inputs["alignment"][tuple(named)]]
        batch = replace(
            batch, mentions=torch.stack([words, packed_places(regions)[sample, region]], 1).numpy()
        )
    encoded = network(batch)

    check_padded_stream(golden, encoded, regions)
    golden.check("pooled", encoded.summary)
    if "pretraining" in name:
        check_word_logits(golden, encoded)
        golden.check("match_logits", golden.head("two-caption-match", encoded))
    elif "multichoice" in name:
        golden.check("logits", golden.head("choice", encoded).view_as(golden.outputs["logits"]))
    elif "flickr" in name:
        queries, keys = (golden.head(f"grounding-{side}", encoded) for side in ("words", "visuals"))
        phrases = inputs["phrase_positions"]
        queries, keys = queries[word_places.gather(1, phrases.clamp(min=0))], keys[packed_places(regions)]
        real = (phrases >= 0)[..., None] & regions.bool()[:, None]
        golden.check("logits", (queries @ keys.mT / keys.shape[2] ** 0.5)[real], real)
    else:
        golden.check("logits", golden.head("classify", encoded))


def check_packed_stream(golden, encoded, rows):
    """VL-BERT's sequence is the text, the regions and [END], with no gap."""
    slots = torch.arange(golden.outputs["hidden_states"].shape[1])
    words, visuals = (
        torch.tensor(each.lengths)[:, None] for each in (encoded.batch.words, encoded.batch.visuals)
    )
    states = golden.outputs["hidden_states"][rows]
    same(encoded.words, states[slots < words], "words")
    same(encoded.visuals, states[(slots >= words) & (slots < words + visuals)], "regions")
    if "pooled" in golden.outputs:
        same(encoded.summary, golden.outputs["pooled"][rows], "pooled")


@folders("vl-bert-*")
def test_vl_bert(golden, name):
    inputs, network = golden.inputs, golden.network
    regions = inputs["region_mask"]
    boxes = inputs["boxes"] / inputs["image_size"].repeat(1, 2)[:, None]
    batch = region_batch(inputs, inputs["region_features"], boxes)
    if "region_masked" in inputs:
        hidden = np.flatnonzero(inputs["region_masked"][regions.bool()].numpy())
        batch = replace(batch, visuals=replace(batch.visuals, hidden=hidden))
    encoded = network(batch)

    golden.check("region_vectors", network.body.embed_visuals(batch.visuals), regions)
    check_packed_stream(golden, encoded, slice(len(regions)))
    if "refcoco" in name:
        golden.check("logits", golden.head("grounding", encoded)[:, 0], regions)
    elif "vqa" in name:
        golden.check("logits", golden.head("classify", encoded))
    else:
        check_word_logits(golden, encoded)
        golden.check("region_logits", golden.head("masked-region-distribution", encoded), regions)
        golden.check("match_logits", golden.head("match", encoded))
        ids = inputs["text_only_ids"]
        words = Words(
            ids[ids > 0].numpy(), np.zeros(int((ids > 0).sum()), np.int64), (ids > 0).sum(1).numpy()
        )
        alone = Batch(words, collate_visuals([()] * len(ids), network.body.architecture.feature_width))
        encoded = network(alone.reading(np.arange(len(words.ids))))
        check_packed_stream(golden, encoded, slice(len(regions), None))
        check_word_logits(golden, encoded, "text_only_mlm_logits", (ids > 0).long())


@folders("vilbert-*")
def test_vilbert(golden):
    inputs, outputs = golden.inputs, golden.outputs
    words, regions = inputs["text_mask"], inputs["region_mask"]
    batch = region_batch(inputs, inputs["region_features"], inputs["boxes"][..., :4])
    if "task_ids" in inputs:  # Their second slot is the task token, whose state nothing reads.
        batch = replace(batch, tasks=inputs["task_ids"][:, 0].numpy())
        words = torch.cat([words[:, :1], torch.zeros_like(words[:, :1]), words[:, 1:]], 1)
    encoded = golden.network(batch)

    golden.check("text_states", encoded.words, words)
    golden.check("region_states", encoded.visuals, regions)
    same(encoded.summary, outputs["text_pooled"] * outputs["region_pooled"], "pooled")
    check_word_logits(golden, encoded, mask=words)
    golden.check("match_logits", golden.head("match", encoded).flip(1))
    heads = {
        "region_logits": ("masked-region-distribution", regions),
        "vqa_logits": ("classify", None),
        "gqa_logits": ("gqa", None),
        "entailment_logits": ("snli-ve", None),
        "nlvr_logits": ("nlvr2", None),
        "choice_logits": ("choice", None),
        "grounding_logits": ("grounding", regions),
        "token_logits": ("word-score", words),
    }
    for output in {each for each in outputs if each.endswith("_logits")} - {"mlm_logits", "match_logits"}:
        head, mask = heads[output]
        golden.check(output, golden.head(head, encoded), mask)


@folders("oscar-captioning")
def test_oscar_captioning(golden, name):
    inputs, outputs, network = golden.inputs, golden.outputs, golden.network
    settings, start, real = golden.run.config.settings, int(inputs["tag_start"]), inputs["text_mask"].bool()
    samples = [
        Sample(
            (np.empty(0, int),),
            (photo(features[present, :-6], features[present, -6:-2]),),
            tags=ids[start:][own[start:]][:-1].numpy(),
        )
        for features, present, ids, own in zip(
            inputs["region_features"], inputs["region_mask"].bool(), inputs["input_ids"], real, strict=True
        )
    ]
    memory = network(replace(network.fusion.collate_prefix(samples), is_prefix=True)).memory
    tables, lexicon = Tables(network), Lexicon(golden.run.config.labels.pieces, golden.run.tokenizer)
    theirs = tables.head.ids  # for each of our pieces
    ours = theirs.argsort()

    # As in training: each word of a caption, masked or not, sees itself and those before it.
    words, after = real[:, 1:start], Continuation(memory, theirs.device)
    counts = words.sum(1).numpy()
    after.expect(counts, np.tile(np.tri(counts.max(), dtype=bool), (len(counts), 1, 1)))
    pieces = ours[inputs["input_ids"][:, 1:start][words]].numpy()
    logits = tables.logits(pieces, 1 + positions_of(counts), after, np.arange(len(pieces)))
    same(logits[:, ours], outputs["mlm_logits"][:, 1:start][words], "mlm_logits")

    for kind, beams in ("beam", int(inputs["num_beams"])), ("greedy", 1):
        search = Search(settings.max_tokens, beams, settings.length_penalty, settings.early_stop)
        alphabet = Alphabet(END, UNKNOWN, lexicon.joins, np.arange(len(theirs)))
        found = decode(CachedPen(tables, memory, 3), alphabet, search, [Demand()] * 3)
        written = [theirs[[*each.tokens, END]].tolist() for each in found]
        assert written == [ids[ids > 0][1:].tolist() for ids in outputs[f"{kind}_ids"]]
        golden.check(f"{kind}_scores", torch.tensor([each.log_chance for each in found]))
    logits = teacher_forced(tables, memory, [[np.array([*each.tokens, END])] for each in found])
    golden.check("greedy_step_logits", logits[:, ours], outputs["greedy_ids"][:, 1:] > 0)


@folders("oscar-[pv]*")
def test_oscar(golden, name):
    inputs, network = golden.inputs, golden.network
    features = inputs["region_features"]
    encoded = network(region_batch(inputs, features[..., :-6], features[..., -6:-2]))

    check_padded_stream(golden, encoded, inputs["region_mask"])
    golden.check("pooled", encoded.summary)
    if "pretraining" in name:
        check_word_logits(golden, encoded)
        triple = {2: "polluted-triple", 3: "three-way-triple"}[golden.outputs["match_logits"].shape[1]]
        golden.check("match_logits", golden.head(triple, encoded))
    else:
        golden.check("logits", golden.head("classify", encoded))


def grid(feature_map):
    """[C, S, S] as cells of 2 x 2 places. An odd last row and column are left out, as pooling leaves them."""
    edges = list(pairwise(np.linspace(0, 1, feature_map.shape[1] // 2 + 1, dtype=np.float32)))
    boxes = torch.tensor([[x1, y1, x2, y2] for y1, y2 in edges for x1, x2 in edges])
    return photo(F.unfold(feature_map, 2, stride=2).T, boxes)


@folders("soho-*")
def test_soho(golden, name):
    inputs, network = golden.inputs, golden.network
    maps, count = inputs["feature_maps"], len(inputs["input_ids"])
    shown = [(each,) for each in map(grid, maps) for _ in range(count // len(maps))]
    batch = batch_of(inputs["input_ids"], inputs["text_mask"], shown)
    cells = torch.ones(golden.outputs["cell_features"].shape[:2], dtype=torch.int64)
    golden.check("cell_features", network.body.cells_of(batch.visuals), cells)
    encoded = network(batch)
    if "vqa" in name:
        check_padded_stream(golden, encoded, cells)
        golden.check("logits", golden.head("classify", encoded))
        return
    check_padded_stream(golden, encoded, cells, "unmasked_hidden_states")
    golden.check("cell_indices", encoded.codes, cells)

    hidden = packed_places(cells)[inputs["mask_pairs"].bool(), inputs["mask_cell"]].numpy()
    batch = replace(batch, visuals=replace(batch.visuals, hidden=hidden))
    encoded = network(batch)
    check_padded_stream(golden, encoded, cells)
    golden.check("visual_labels", encoded.codes.where(hidden_twins(batch.visuals, encoded.codes), -1), cells)
    check_word_logits(golden, encoded)
    golden.check("visual_logits", network.heads["masked-entries"](encoded.visuals, network.body), cells)
    golden.check("match_logits", golden.head("match", encoded))


@folders("soho-pretraining*")
@pytest.mark.parametrize("start", ["update", "cold_update"])
def test_sohos_dictionary_update(golden, start):
    dictionary, vectors = golden.network.body.dictionary, golden.inputs["update_features"]
    if start == "cold_update":
        dictionary.sums.zero_()
        dictionary.counts.zero_()
    numbers = dictionary.nearest(vectors)
    dictionary.update(vectors)

    golden.check(f"{start}_indices", numbers)
    golden.check(f"{start}_quantized", dictionary.entries[numbers])
    golden.check(f"{start}_embed", dictionary.entries)
    golden.check(f"{start}_embed_avg", dictionary.sums)
    golden.check(f"{start}_cluster_size", dictionary.counts)


@pytest.fixture
def short_slots(shared, name, monkeypatch):
    """The official code takes SCALE's lengths from its inputs, and these are not the published ones."""
    states = load_file(shared / GOLDEN / name / "outputs.safetensors")
    monkeypatch.setattr(scale, "SLOTS", {role: states[f"{role}_states"].shape[1] for role in MODALITIES})


def product_batch(golden):
    """With every final state wanted. The model adds the marks and works the leading means out itself."""
    inputs = golden.inputs
    samples = [
        Sample(
            (inputs["input_ids"][row, 1:-1].numpy(),),
            (photo(inputs["image_features"][row], inputs["boxes"][row, :, :4]),),
            entities=(inputs["table_ids"][row, 1:-1].numpy(),),
            clips={role: inputs[f"{role}_features"][row, 1:].numpy() for role in CLIP_ROLES},
        )
        for row in range(len(inputs["input_ids"]))
    ]
    batch = golden.network.body.collate(samples)
    return batch.reading(np.arange(len(batch.words.ids)), np.arange(len(batch.visuals.picks)))


def mean_loss(golden, objective, encoded, targets):
    config = golden.run.config
    return objective(config.settings, config.labels).loss(golden.network, encoded, targets) / len(
        targets.values
    )


def check_scales_body(golden, batch):
    body, outputs, joined = golden.network.body, golden.outputs, []
    for role, tokens in body.each_alone(batch, *body.encode(batch)).items():
        states = tokens.values.view_as(outputs[f"{role}_states"])
        golden.check(f"{role}_states", states)
        golden.check(f"{role}_pooled", body.poolers[role](states[:, 0]).relu())
    with body.joint.register_forward_pre_hook(lambda _, given: joined.extend(given[:2])):
        encoded = golden.network(batch)
    # The model asks its joint layers for the first states alone.
    golden.check("joint_states", body.joint(*joined).view_as(outputs["joint_states"]))
    golden.check("fused", encoded.summary.view_as(outputs["fused"]))
    pooled = torch.stack([outputs[f"{role}_pooled"] for role in MODALITIES], 1)
    same(encoded.modalities.vectors, F.normalize(pooled, dim=2), "vectors")
    golden.check("contrastive_weights", as_released(encoded.modalities.weights))
    distinct = np.arange(pooled.shape[:2].numel()).reshape(pooled.shape[:2])
    unlabelled = Targets(np.c_[distinct, np.full(len(distinct), -1)])
    golden.check("contrastive_loss", mean_loss(golden, OBJECTIVES["modality-contrast"], encoded, unlabelled))
    return encoded


def as_released(weights):
    order = [MODALITIES.index(role) for role in ("text", "image", "table", "video", "audio")]
    return weights[:, order][:, :, order]


def hiding(tokens, inputs, role):
    """With the true features back where the inputs have zeros, so that the model has to hide them."""
    scored = F.pad(inputs[f"{role}_labels"], (1, 0)) == 1
    hidden, truth = np.flatnonzero(scored), inputs[f"{role}_targets"][scored[:, 1:]].numpy()
    features = tokens.features.copy()
    features[hidden] = truth
    return replace(tokens, features=features, hidden=hidden), Targets(truth, hidden)


@folders("scale-pretraining*")
def test_scale_pretraining(short_slots, golden):
    inputs, outputs, network = golden.inputs, golden.outputs, golden.network
    batch, clips, targets = product_batch(golden), {}, {}
    visuals, targets["image"] = hiding(batch.visuals, inputs, "image")
    for role in CLIP_ROLES:
        clips[role], targets[role] = hiding(batch.clips[role], inputs, role)
    encoded = check_scales_body(golden, replace(batch, visuals=visuals, clips=clips))

    weights = harmonise(encoded.summary.view_as(outputs["fused"]), torch.tensor(encoded.modalities.present))
    golden.check("task_weights", as_released(weights))
    same(encoded.modalities.task_weights, weights.diagonal(0, 1, 2), "the tasks' own weights")
    in_table = batch.words.in_table
    for role, name, marks in ("text", "mlm_labels", ~in_table), ("table", "table_labels", in_table):
        labels, rows = inputs[name].flatten().numpy(), np.flatnonzero(marks)
        logits = word_logits(network, encoded.words_at(rows))
        golden.check(f"{role}_predictions", logits, torch.ones_like(inputs[name]))
        targets[role] = Targets(labels[labels >= 0], rows[labels >= 0])
    guesses = golden.head("masked-region-features", encoded)
    golden.check("image_predictions", guesses.view_as(outputs["image_predictions"]))
    for role, head in ("video", "masked-frames"), ("audio", "masked-audio"):
        guesses = network.heads[head].of(encoded.modalities.clips[role])
        golden.check(f"{role}_predictions", guesses, F.pad(inputs[f"{role}_labels"], (1, 0)) == 1)
    objectives = {
        OBJECTIVES[name].learns_from: OBJECTIVES[name] for name in golden.run.config.settings.objectives
    }
    for role in MODALITIES:
        golden.check(f"{role}_loss", mean_loss(golden, objectives[role], encoded, targets[role]))


@folders("scale-classification*")
def test_scale_classification(short_slots, golden):
    encoded = check_scales_body(golden, product_batch(golden))
    golden.check("features", golden.network.heads["classify"].dense(encoded.summary))
    golden.check("logits", golden.head("classify", encoded))
    truth = F.one_hot(golden.inputs["labels"], golden.outputs["logits"].shape[1])
    golden.check("loss", mean_loss(golden, SummaryLabels, encoded, Targets(truth.numpy())))
