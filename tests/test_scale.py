"""SCALE on rows that have any of five modalities: what it reads, what it is taught, and how it is used."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from conftest import BRIEF, EXACT, TINY, gradients_however_split, lesson_of, perturb, stepper_for
from test_media import plain_wav, sound, tone, video
from torch.nn import functional as F
from torch.testing import assert_close

import chiasm
from chiasm.config import CLIP_ROLES, MODALITIES, Settings
from chiasm.data import media
from chiasm.data.columns import Needs
from chiasm.data.products import write_products
from chiasm.data.rows import read_rows
from chiasm.data.splits import assign_splits
from chiasm.encoders.sound import RATE, sound_tokens
from chiasm.encoders.store import Store
from chiasm.models.five import hide_clips
from chiasm.nn.harmony import harmonise
from chiasm.nn.packing import owners_of, positions_of, starts_of

SCALE = {"model": "scale", "frames": 4, "audio_seconds": 1, **TINY}
QUICK = {"steps": 100, "batch_size": 16, "learning_rate": 3e-3, "validations": 1}
FILES = ("image", *CLIP_ROLES)
SUBSETS = [each for size in range(1, 6) for each in combinations(MODALITIES, size)]
GUESSED_BY = {
    "text": "masked-words",
    "table": "masked-entities",
    "image": "masked-region-features",
    "video": "masked-frames",
    "audio": "masked-audio",
}


def only(row, *columns):
    return {name: row[name] for name in columns if name in row}


def has(rows):
    return np.array([[role in row for role in MODALITIES] for row in rows])


def vectors_of(run, rows, of="joint", **settings):
    return np.stack([each["vector"] for each in run.embed(rows, of=of, **settings)])


def read(data, **settings):
    return read_rows(data, Needs(optional=(*MODALITIES, "label")), Settings(**settings)).all


def batch_of(run, rows):
    corpus = stepper_for(run, rows).corpus
    return run.model.fusion.collate(corpus.samples(corpus.own_pairs()))


def lengths_of(batch):
    """[B, 5]: the tokens of each modality."""
    owners, size = owners_of(batch.words.lengths), len(batch.words.lengths)
    table = np.bincount(owners[batch.words.in_table], minlength=size)
    clips = (batch.clips[role].lengths for role in CLIP_ROLES)
    return np.stack([batch.words.lengths - table, table, batch.visuals.lengths, *clips], 1)


def owners_of_targets(lesson, role):
    batch = lesson.batch
    tokens = {"text": batch.words, "table": batch.words, "image": batch.visuals, **batch.clips}[role]
    return owners_of(tokens.lengths)[lesson.targets[GUESSED_BY[role]].rows]


@pytest.fixture(scope="session")
def catalogue(tmp_path_factory):
    return write_products(tmp_path_factory.mktemp("products"), 150)


@pytest.fixture(scope="session")
def products(catalogue):
    """Labelled by what all five modalities show."""
    rows = map(json.loads, catalogue.read_text().splitlines())
    return [
        only(row, "text", "table", "split")
        | {role: str(catalogue.parent / row[role]) for role in FILES}
        | {"label": row["colour"]}
        for row in rows
    ]


@pytest.fixture(scope="session")
def ragged(products):
    """One row for each subset of the modalities, in a random order."""
    order = np.random.default_rng(0).permutation(len(SUBSETS))
    return [only(row, *SUBSETS[at], "label") for row, at in zip(products, order, strict=False)]


@pytest.fixture(scope="session")
def runs(products, ragged, tmp_path_factory):
    """Each is trained once, and opened anew for each test."""
    paths = {}

    def run(name, hardware=EXACT):
        if name not in paths:
            out = tmp_path_factory.mktemp(name)
            if name == "aligned":
                chiasm.pretrain(products, out=out, **QUICK, **SCALE)
            elif name == "zeros":
                chiasm.pretrain(ragged, out=out, missing="zeros", **BRIEF, **SCALE)
            else:
                chiasm.finetune(
                    products[:40], task=name, model=run("aligned").path, out=out, **BRIEF, **EXACT
                )
            paths[name] = out
        return chiasm.load(paths[name], **hardware)

    return run


@pytest.fixture
def run(runs):
    return runs("aligned")


# Any subset of the modalities


@pytest.mark.parametrize("name", ["aligned", "zeros"])
def test_a_row_alone_equals_it_among_other_subsets(name, runs, ragged, device):
    run = perturb(runs(name, EXACT | {"device": str(device)}), by=0.02)
    corpus, fusion = stepper_for(run, ragged).corpus, run.model.fusion

    @torch.no_grad()
    def outputs(pairs):
        batch = fusion.collate(corpus.samples(pairs))
        clips = {
            role: hide_clips(each, np.flatnonzero(positions_of(each.lengths) == 2))
            for role, each in batch.clips.items()
        }
        batch = batch.reading(np.arange(len(batch.words.ids)), np.arange(len(batch.visuals.picks)))
        found = fusion(replace(batch, clips=clips))
        each = found.modalities
        return found.summary, found.words, found.visuals, each.vectors, each.weights, *each.clips.values()

    alone = [torch.cat(part) for part in zip(*(outputs([pair]) for pair in corpus.own_pairs()), strict=True)]
    assert_close(list(outputs(corpus.own_pairs())), alone, atol=2e-5, rtol=0)


def test_one_input_gets_the_answer_of_its_row(runs, ragged):
    run = runs("classify")
    for row, batched in zip(ragged[:12], run.predict(ragged[:12]), strict=True):
        alone = run.predict(**only(row, *MODALITIES))
        assert alone["label"] == batched["label"]
        assert alone["confidence"] == pytest.approx(batched["confidence"], abs=1e-5)


def test_a_missing_modality_has_no_tokens_and_is_no_target(run, ragged):
    lesson, given = lesson_of(stepper_for(run, ragged, mask_rate=0.999)), has(ragged)
    assert ((lengths_of(lesson.batch) > 0) == given).all()
    assert ((lesson.targets["modality-contrast"].values[:, :5] >= 0) == given).all()
    for role, column in zip(MODALITIES, given.T, strict=True):
        assert set(owners_of_targets(lesson, role)) == set(np.flatnonzero(column))
    found = run.model(lesson.batch)
    assert (found.summary.unflatten(1, (5, -1)).any(2).numpy() == given).all()
    assert (found.modalities.weights.bool().numpy() == (given[:, :, None] & given[:, None])).all()


def test_imputed_zeros_have_tokens_and_are_targets(runs, ragged):
    run, given = runs("zeros"), has(ragged)
    lesson = lesson_of(stepper_for(run, ragged, mask_rate=0.999))
    assert lengths_of(lesson.batch).all() and (lesson.targets["modality-contrast"].values[:, :5] >= 0).all()
    for role in CLIP_ROLES:
        owners, is_real = owners_of_targets(lesson, role), given[:, MODALITIES.index(role)]
        assert set(owners) == set(range(len(ragged)))
        assert (lesson.targets[GUESSED_BY[role]].values.any(1) == is_real[owners]).all()


def test_a_classifier_hides_each_modality_a_tenth_of_the_time_and_never_all(runs, ragged):
    run = runs("classify")
    shown = lengths_of(lesson_of(stepper_for(run, ragged), 40).batch) > 0
    given = np.tile(has(ragged), (40, 1))
    assert shown.any(1).all() and not (shown & ~given).any()
    several = given.sum(1) > 2
    assert shown[several].sum(0) / given[several].sum(0) == pytest.approx([0.9] * 5, abs=0.04)
    assert {f"{role}_only" for role in MODALITIES} <= run.metrics.keys()


@pytest.mark.parametrize("name", ["aligned", "zeros", "classify"])
def test_accumulated_equals_the_full_batch_of_ragged_rows(name, runs, ragged, device):
    run = perturb(runs(name, EXACT | {"device": str(device)}), by=0.02)
    found = gradients_however_split(stepper_for(run, ragged, batch_size=31, mask_rate=0.3), parts=12)
    idle = {part for part, gradient in found.items() if not gradient.any()}
    poolers = {part for part in found if part.startswith("body.poolers.")}  # Only the contrast reads them.
    assert found["losses"].all() and idle == (poolers if name == "classify" else set())


def test_a_step_with_no_video_leaves_its_layers_alone(run, ragged):
    rows = [row for row in ragged if "video" not in row]
    stepper = stepper_for(perturb(run, by=0.02), rows, batch_size=len(rows), mask_rate=0.3)
    found = gradients_however_split(stepper, parts=4)
    losses = dict(zip((each.name for each in stepper.objectives), found.pop("losses"), strict=True))
    assert [name for name, loss in losses.items() if not loss > 0] == ["masked-frames"]
    idle = {part for part, gradient in found.items() if not gradient.any()}
    assert idle == {part for part in found if ".video." in part or "masked-frames" in part}


def test_a_step_of_lone_modalities_has_nothing_to_contrast(run, products):
    rows = [only(row, role) for row, role in zip(products, MODALITIES * 2, strict=False)]
    found = gradients_however_split(stepper_for(run, rows, objectives=["modality-contrast"], batch_size=10))
    assert not any(each.any() for each in found.values())


# The contrast


def plain_contrast(vectors, present, alike=(), labels=None, weigh=lambda weight: weight):
    """As published, with what a row lacks left out. The rows in `alike` are not each other's negatives."""
    order = [MODALITIES.index(role) for role in ("text", "image", "table", "video", "audio")]
    units, losses = F.normalize(vectors.double(), dim=2), []
    for i, j in combinations(order, 2):
        stacked = [(row, side) for side in (i, j) for row in np.flatnonzero(present[:, side])]
        for row, side in stacked:
            if not (present[row, i] and present[row, j]):
                continue
            cosines = units[row, present[row]] @ units[row, i]
            scores = cosines * cosines.softmax(0)
            weight = weigh(scores[present[row, :j].sum()] / scores.norm())
            twins = {b for a, b, role in alike if a == row and MODALITIES.index(role) in (i, j)}
            others = [each for each in stacked if each != (row, side) and each[0] not in twins]
            logits = weight * (units[tuple(np.transpose(others))] @ units[row, side]) / 0.07
            right = [o == row or bool(labels and labels[row] and labels[o] == labels[row]) for o, _ in others]
            losses.append(-logits.log_softmax(0)[right].mean())
    return torch.stack(losses).mean()


@torch.no_grad()
def contrast_and_vectors(run, rows):
    stepper = stepper_for(
        run, rows, **{"objectives": ["modality-contrast"]} if run.config.task == "pretrain" else {}
    )
    lesson, [objective] = lesson_of(stepper), stepper.objectives
    encoded = run.model(lesson.batch)
    loss = objective.loss(run.model, encoded, lesson.targets[objective.name]) / len(rows)
    return pytest.approx(float(loss), rel=1e-5), encoded.modalities.vectors


@pytest.mark.parametrize("name", ["aligned", "zeros"])
def test_the_contrast_equals_a_plain_loop(name, runs, ragged):
    loss, vectors = contrast_and_vectors(perturb(runs(name), by=0.02), ragged[:16])
    assert float(plain_contrast(vectors, has(ragged[:16]) | (name == "zeros"))) == loss


@pytest.mark.parametrize("role", MODALITIES)
def test_equal_content_is_no_negative(role, run, products):
    rows = [products[0], products[1] | only(products[0], role), *products[2:4]]
    loss, vectors = contrast_and_vectors(run, rows)
    assert float(plain_contrast(vectors, has(rows), alike=[(0, 1, role), (1, 0, role)])) == loss
    assert float(plain_contrast(vectors, has(rows))) != loss


def test_rows_with_one_label_are_positives_in_retrieval(runs, ragged):
    rows = [row | {"label": ("a", "b", "")[number % 3]} for number, row in enumerate(ragged[:12])]
    loss, vectors = contrast_and_vectors(runs("retrieval"), rows)
    assert float(plain_contrast(vectors, has(rows), labels=[row["label"] for row in rows])) == loss
    assert float(plain_contrast(vectors, has(rows))) != loss


@pytest.mark.parametrize("agree", [False, True])
def test_a_pairs_weight_has_a_gradient_only_once_it_beats_chance(agree, run, products):
    stepper, present = stepper_for(run, products[:6], objectives=["modality-contrast"]), has(products[:6])
    raw = torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(0))
    # Either a row's modalities are alike, or each is like itself in every row.
    raw = (0.3 * raw + (raw[:, :1] if agree else 1 + raw[:1])).requires_grad_()
    units, targets = F.normalize(raw, dim=2), lesson_of(stepper).targets["modality-contrast"].values
    outputs = torch.cat([harmonise(units, torch.from_numpy(present)), units], 2).flatten(1)
    losses = [stepper.objectives[0].mean_loss(outputs, targets)]
    losses += [plain_contrast(raw, present), plain_contrast(raw, present, weigh=torch.detach)]
    found, flowing, held = (torch.autograd.grad(loss, raw)[0] for loss in losses)
    assert_close(found, flowing if agree else held, atol=1e-5, rtol=1e-3)
    assert not torch.allclose(flowing, held, atol=1e-4)


def test_the_masked_tasks_do_not_move_the_weights(run, products):
    stepper = stepper_for(run, products[:8], objectives=list(GUESSED_BY.values()), mask_rate=0.5)
    assert stepper.backward(0).all()
    assert all(each.grad is None or not each.grad.any() for each in run.model.body.poolers.parameters())


def test_a_short_pretraining_aligns_the_modalities(run, products):
    held_out = [row for row in products if row["split"] != "train"]
    weights = run.metrics["modality_weights"]
    assert min(weights[a][b] for a, b in combinations(MODALITIES, 2)) > 0.1
    for gallery in MODALITIES[1:]:
        scores = run.evaluate(held_out, split="all", query="text", gallery=gallery)
        assert scores["t2i_r5" if gallery == "image" else "r5"] > 60, gallery  # Chance is 17.


def test_uniform_weights_are_all_one(ragged, tmp_path):
    run = chiasm.pretrain(ragged, out=tmp_path, modality_weights="uniform", **BRIEF, **SCALE)
    loss, vectors = contrast_and_vectors(run, ragged[:12])
    assert float(plain_contrast(vectors, has(ragged[:12]), weigh=lambda weight: 1)) == loss
    assert {value for row in run.metrics["modality_weights"].values() for value in row.values()} == {1}


def test_the_report_draws_the_mean_matrix(run, products):
    units = torch.from_numpy(np.stack([vectors_of(run, products, of, split="val") for of in MODALITIES], 1))
    cosines = units @ units.mT
    expected = F.normalize(cosines * cosines.softmax(2), dim=2).mean(0).flatten().tolist()
    kept = [run.metrics["modality_weights"][a][b] for a in MODALITIES for b in MODALITIES]
    assert kept == pytest.approx(expected, abs=1e-4)
    table = re.search('<table class="matrix">(.*?)</table>', run.folder.report.read_text(), re.DOTALL)[1]
    assert re.findall(r">([\d.]+)</td>", table) == [f"{value:.2f}" for value in kept]
    assert re.findall(r"<th>(\w+)</th>", table) == list(MODALITIES) * 2


# The masked tasks


@pytest.mark.parametrize("role", ["table", *CLIP_ROLES])
def test_each_masked_task_trains_however_the_batch_is_split(role, run, products):
    stepper = stepper_for(run, products[:7], objectives=[GUESSED_BY[role]], mask_rate=0.3)
    assert gradients_however_split(stepper)["losses"] > 0
    stepper.network.zero_grad()
    before = stepper(7, 1e-5)
    assert stepper(7, 0) < before


def test_an_entity_is_hidden_whole_and_is_a_name_or_a_value(run, products):
    table = {"colour": "crimson red", "country of origin": "peru", "weight": "12 kg"}
    row, parts = products[0] | {"table": table}, [part for field in table.items() for part in field]
    pieces = run.tokenizer.encode(parts)
    sizes, mask = np.array([len(each) for each in pieces]), run.tokenizer.special.mask
    assert sizes.min() == 1 and sizes.max() > 5
    lesson = lesson_of(stepper_for(run, [row], objectives=["masked-entities"]), 600)
    words, targets = lesson.batch.words, lesson.targets["masked-entities"]
    hidden = (words.ids == mask).reshape(600, -1)
    counts = np.add.reduceat(hidden[:, -1 - sizes.sum() : -1], starts_of(sizes), 1, int)
    assert ((counts == 0) | (counts == sizes)).all() and counts.sum() == hidden.sum()
    assert not counts.reshape(600, 3, 2).all(2).any()
    assert (counts > 0).mean(0) == pytest.approx([0.075] * 6, abs=0.035)
    assert (targets.rows == np.flatnonzero(hidden)).all()
    assert (targets.values == np.concatenate([pieces[part] for part in np.nonzero(counts)[1]])).all()


def test_words_are_hidden_in_the_text_alone(run, products):
    words = lesson_of(stepper_for(run, products[:4], objectives=["masked-words"], mask_rate=0.9)).batch.words
    assert len(words.hidden) and not words.in_table[words.hidden].any()


@pytest.mark.parametrize("role", CLIP_ROLES)
@torch.no_grad()
def test_a_hidden_token_of_a_clip_does_not_leak(role, run, products):
    stepper = stepper_for(run, products[:1], objectives=[GUESSED_BY[role]], mask_rate=0.4)
    corpus, [objective], fusion = stepper.corpus, stepper.objectives, run.model.fusion
    [sample] = corpus.samples(pairs := corpus.own_pairs())

    def taught(changed):
        features = sample.clips[role].copy()
        features[changed] += 1
        batch = fusion.collate([replace(sample, clips={**sample.clips, role: features})])
        batch, targets = objective.mask(fusion, batch, pairs, corpus, [np.random.default_rng(0)])
        assert (targets.values == features[targets.rows - 1]).all()
        found = fusion(batch)
        return targets.rows - 1, (found.summary, found.modalities.vectors, found.modalities.clips[role])

    hidden, outputs = taught([])
    in_view = np.setdiff1d(np.arange(len(sample.clips[role])), hidden)
    assert len(hidden) and len(in_view) and hidden.min() >= 0
    assert_close(taught(hidden)[1], outputs, atol=0, rtol=0)
    assert not torch.allclose(taught(in_view[:1])[1][2], outputs[2], atol=1e-4)


@pytest.mark.parametrize("role", MODALITIES)
def test_a_masked_task_reads_every_other_modality(role, run, products):
    """The weights carry no gradient here, so any comes through the joint layers."""
    stepper_for(run, products[:4], objectives=[GUESSED_BY[role]], mask_rate=0.5).backward(0)
    for encoder in run.model.body.stack, *run.model.body.encoders.values():
        assert all(each.grad.any() for each in encoder.parameters() if each.ndim > 1)


# Retrieval and clusters


def plain_retrieval(run, rows, query, gallery):
    asking, answering = (
        {n: each["vector"] for n, each in enumerate(run.embed(rows, of=side)) if each["vector"] is not None}
        for side in (query, gallery)
    )
    # A row that is on neither side is skipped, and is no part of its class.
    labels, found = [row["label"] if n in asking | answering else None for n, row in enumerate(rows)], {}
    for row, vector in asking.items():
        ranked = sorted(answering, key=lambda item: -vector @ answering[item])
        for k in (1, 5, 10):
            top = [item for item in ranked if item != row][: min(k, labels.count(labels[row]))]
            hits = [rank for rank, item in enumerate(top, 1) if labels[item] == labels[row]]
            at_hits = [count / rank for count, rank in enumerate(hits, 1)]
            found.setdefault(f"map_at_{k}", []).append(np.mean(at_hits or [0]))
            found.setdefault(f"prec_at_{k}", []).append(len(hits) / len(top))
            if row in answering and query != gallery:
                found.setdefault(f"r{k}", []).append(row in ranked[:k])
    return {name: 100 * np.mean(values) for name, values in found.items()}


@pytest.mark.parametrize(
    ("model", "query", "gallery"),
    [
        ("scale", "text,table", "image"),
        ("scale", "audio", "image,video"),
        ("scale", "table,video", "table,video"),
        ("siglip", "text,table", "image"),
        ("siglip", "image", "table"),
    ],
)
def test_retrieval_equals_ranking_the_embedded_vectors(model, query, gallery, runs, trained, ragged):
    run = runs("aligned") if model == "scale" else perturb(trained(model), by=0.02)
    scores = run.evaluate(ragged, query=query, gallery=gallery)
    expected = plain_retrieval(run, ragged, query, gallery)
    assert only(scores, *expected) == pytest.approx(expected)
    if query == gallery:
        assert "r1" not in scores and run.evaluate(ragged, query=query) == scores
    else:
        back = plain_retrieval(run, ragged, gallery, query)
        assert [scores[f"back_r{k}"] for k in (1, 5)] == pytest.approx([back["r1"], back["r5"]])


@pytest.mark.parametrize("name", ["aligned", "zeros"])
def test_a_vector_is_a_sum_over_the_modalities_that_were_given(name, runs, products):
    run, rows = runs(name), products[:4]
    each = torch.from_numpy(np.stack([vectors_of(run, rows, role) for role in MODALITIES], 1))
    for roles in ("text", "audio"), MODALITIES:
        given, cut = [MODALITIES.index(role) for role in roles], [only(row, *roles) for row in rows]
        with torch.no_grad():
            encoded = run.model(batch_of(run, cut))
        agreement = (encoded.modalities.weights * (1 - torch.eye(5))).sum(1)[..., None]
        aligned = F.normalize((each * (agreement**2 + 1e-4))[:, given].sum(1))
        assert vectors_of(run, rows, roles) == pytest.approx(aligned.numpy(), abs=1e-5)
        joint = F.normalize(encoded.summary.unflatten(1, (5, -1))[:, given].sum(1))
        assert vectors_of(run, cut) == pytest.approx(joint.numpy(), abs=1e-5)


def test_a_classifier_compares_only_like_with_like(runs, products):
    run, rows = runs("classify"), products[120:]
    expected = plain_retrieval(run, rows, "text,image", "text,image")
    assert only(run.evaluate(rows, split="all", query="text,image"), *expected) == pytest.approx(expected)
    with pytest.raises(chiasm.RunError, match="did not align its modalities"):
        run.evaluate(rows, query="text", gallery="image")


def test_clusters_are_of_the_query_and_scored_against_the_labels(run, products):
    """Three texts and two photos, crossed. The labels follow the texts."""
    rows = [
        only(a, "text") | only(b, "image") | {"label": a["text"]} for a in products[:3] for b in products[3:5]
    ]
    by_text = run.evaluate(rows, task="cluster", query="text")
    assert only(by_text, "nmi", "purity", "clusters") == pytest.approx(
        {"nmi": 100, "purity": 100, "clusters": 3}
    )
    by_photo = run.evaluate(rows, query="image", clusters=2)
    assert only(by_photo, "nmi", "purity") == pytest.approx({"nmi": 0, "purity": 100 / 3})
    answers = run.predict([only(row, "image") for row in rows], clusters=2)
    assert [each["cluster"] for each in answers] in ([0, 1] * 3, [1, 0] * 3)
    assert [each["confidence"] for each in answers] == pytest.approx([1] * 6, abs=0.01)
    with pytest.raises(chiasm.DataError, match="Cannot make 7 clusters of 6 rows"):
        run.predict(rows, clusters=7)


def test_a_row_without_the_query_is_in_no_cluster(run, ragged):
    answers = run.predict(ragged, query="audio", clusters=3)
    assert ["cluster" in each for each in answers] == ["audio" in row for row in ragged]


# Inputs


def test_every_way_to_write_a_table_gives_the_same_entities(run, tmp_path):
    fields = {"colour": "dark red", "size": "7", "品牌": "a: b; c"}
    with (tmp_path / "cell.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "table"], [1, json.dumps(fields)]])
    column = pa.array([list(fields.items())], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"table": column}), tmp_path / "map.parquet")
    ways = [
        ([fields | {"empty": ""}], {"column": {"table": "colour,empty,size,品牌"}}),
        ([{"table": fields | {"size": 7, "empty": None}}], {}),
        ([{"table": repr(fields)}], {}),
        ([{"table": "#;#".join(map("#:#".join, fields.items()))}], {}),
        (tmp_path / "cell.csv", {}),
        (tmp_path / "map.parquet", {}),
    ]
    expected = run.embed(table=fields)
    for data, settings in ways:
        assert [row.example.table for row in read(data, **settings)] == [tuple(fields.items())]
        assert vectors_of(run, data, **settings)[0] == pytest.approx(expected, abs=1e-6)
    pieces = np.concatenate(run.tokenizer.encode([part for field in fields.items() for part in field]))
    assert batch_of(run, [{"table": fields}]).words.ids[1:-1].tolist() == pieces.tolist()


def test_a_videos_own_sound_is_its_rows_audio(run):
    track, other = tone(8000), plain_wav(tone(16_000), 8000)
    clips = [video(8, "matroska", **more) for more in ({"sound": track}, {}, {"sound": 0 * track})]
    rows = [{"video": clip} for clip in clips] + [{"video": clips[0], "audio": other}]
    assert (lengths_of(batch_of(run, rows))[:, 3:] > 0).tolist() == [[1, 1], [1, 0], [1, 0], [1, 1]]
    own, absent, silent, given = run.embed(rows, of="audio")
    assert own["vector"] == pytest.approx(run.embed(audio=plain_wav(track, 8000), of="audio"), abs=2e-3)
    assert given["vector"] == pytest.approx(run.embed(audio=other, of="audio"), abs=1e-5)
    assert given["vector"] != pytest.approx(own["vector"], abs=2e-2)
    assert "has no sound" in absent["error"] and "has no sound" in silent["error"]
    frames_alone = vectors_of(run, rows, "video")
    assert vectors_of(run, rows[1:3], "video,audio") == pytest.approx(frames_alone[1:3], abs=1e-5)
    assert vectors_of(run, rows, "video,audio", column="audio=") == pytest.approx(frames_alone, abs=1e-5)
    assert run.embed(video=clips[0]) != pytest.approx(frames_alone[0], abs=2e-2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (plain_wav(np.zeros(0), 8000), "empty or silent"),
        (plain_wav(np.zeros(800), 8000), "silent"),
        (b"", "empty"),
    ],
    ids=["no samples", "silence", "no bytes"],
)
def test_a_sound_with_nothing_in_it_is_a_bad_row(content, cause, runs, products, tmp_path):
    run, path = runs("classify"), tmp_path / "nothing.wav"
    path.write_bytes(content)
    bad, good = run.predict([products[0] | {"audio": path}, products[1]])
    assert re.search(rf"nothing\.wav.*{cause}", bad["error"]) and "label" in good
    with pytest.raises(chiasm.DataError, match=rf"nothing\.wav.*{cause}"):
        run.predict(text="a red lamp", audio=path)


@pytest.mark.parametrize(
    ("volume", "rate", "layout"), [(0.1, 16_000, "mono"), (1, 8000, "mono"), (1.9, 44_100, "stereo")]
)
def test_volume_and_sample_rate_hardly_change_a_sounds_tokens(volume, rate, layout):
    def tokens(volume, rate, layout, pitch=440):
        times = np.arange(rate // 2) / rate
        chirp = 0.5 * np.sin(2 * np.pi * pitch * times * (1 + 2 * times)) * np.hanning(len(times))
        return sound_tokens(media.samples(sound(volume * chirp, rate, layout), RATE, 12)).astype(float)

    usual = tokens(1, 16_000, "mono")
    assert np.abs(tokens(volume, rate, layout) - usual).max() < 0.01
    assert np.abs(tokens(1, 16_000, "mono", pitch=520) - usual).max() > 0.5


def test_a_second_run_decodes_nothing(products, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    decoded, rows = [], [only(row, *MODALITIES) for row in products[:6]]
    rows[0].pop("audio")  # That its video has no sound is kept too.
    for name in "frames", "samples":
        real = getattr(media, name)
        monkeypatch.setattr(media, name, lambda *a, real=real, **k: decoded.append(real) or real(*a, **k))
    first = chiasm.pretrain(rows, out=tmp_path / "a", **BRIEF, **SCALE)
    assert len(decoded) == 12
    second = chiasm.pretrain(rows, out=tmp_path / "b", **BRIEF, **SCALE)
    assert len(decoded) == 12 and second.metrics | {"seconds": 0} == first.metrics | {"seconds": 0}
    for change in {"frames": 2}, {"audio_seconds": 0.5}:
        before, rules = len(decoded), second.extractor.clip_rules.model_copy(update=change)
        with monkeypatch.context() as patch:
            patch.setattr(type(second.extractor), "clip_rules", rules)
            Store(second.extractor).fill(read(rows))
        assert len(decoded) == before + 6


def test_a_folder_of_sounds_is_a_table(tmp_path):
    for label, pitch in ("low", 1), ("high", 3):
        (folder := tmp_path / "sounds" / label).mkdir(parents=True)
        for n in range(8):
            (folder / f"{n}.wav").write_bytes(plain_wav(tone(8000, 0.3 + n / 50), 8000 * pitch))
    run = chiasm.finetune(
        folder.parent, task="classify", out=tmp_path / "run", **BRIEF | {"steps": 12}, **SCALE
    )
    answers = run.predict(folder.parent)
    assert [each["label"] for each in answers] == [Path(each["audio"]).parent.name for each in answers]
    assert len(answers) == 16
    with pytest.raises(chiasm.DataError, match="Only a scale model reads its audio"):
        chiasm.finetune(folder.parent, task="classify", out=tmp_path / "other", **TINY)


@pytest.mark.parametrize("role", CLIP_ROLES)
def test_rows_that_share_a_clip_stay_in_one_split(role, products):
    """By content: here each clip comes as a path twice, and once as its bytes.

    A sound may be a mere jingle, so it ties only rows that have no photo.
    """
    others = ("text", "image") if role == "video" else ("text",)
    clips = [each for row in products[:20] for each in (row[role], row[role], Path(row[role]).read_bytes())]
    rows = [only(row, *others) | {role: clip} for row, clip in zip(products, clips, strict=False)]
    splits = np.reshape([row.split for row in assign_splits(read(rows), Settings(val_fraction=0.5))], (20, 3))
    assert (splits == splits[:, :1]).all() and (splits == "val").mean() == 0.5
    marked = assign_splits(read([rows[0] | {"split": "test"}, *rows[1:]]), Settings())
    assert [row.split for row in marked[:3]] == ["test", "overlap", "overlap"]


def test_check_names_bad_clips_and_counts_the_rest(products, tmp_path, monkeypatch):
    monkeypatch.setenv("CHIASM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "broken.mp4").write_bytes(b"not a video" * 20)
    (tmp_path / "silent.wav").write_bytes(plain_wav(np.zeros(800), 8000))
    faults = [("video", "broken.mp4"), ("audio", "silent.wav"), ("audio", "absent.wav")]
    rows = products[:9] + [products[10] | {role: tmp_path / name} for role, name in faults]
    found = chiasm.check(rows, max_bad_fraction=0.5, steps=3, **SCALE)
    assert [name in line for line, (_, name) in zip(found.bad_rows, faults, strict=True)] == [True] * 3
    assert found.task == "classify" and found.splits == {"train": 8, "val": 1}
    assert set(MODALITIES) <= found.sources.keys() and found.estimate.steps == 3
    assert found.estimate.photos_to_extract == 9 and found.estimate.clips_to_extract >= 9
    assert set(CLIP_ROLES) <= set(chiasm.check(rows, estimate=False, **TINY).unread_columns)


def test_the_manuals_commands_run(cli, catalogue, tmp_path, monkeypatch):
    for folder in "images", "videos", "sounds":
        shutil.copytree(catalogue.parent / folder, tmp_path / folder)
    rows = [json.loads(line) for line in catalogue.read_text().splitlines()[:30]]
    (tmp_path / catalogue.name).write_text("\n".join(json.dumps(r | {"label": r["material"]}) for r in rows))
    manual, printed = (Path(__file__).parents[1] / "docs/scale.md").read_text(), []
    monkeypatch.chdir(tmp_path)
    for line in re.search("```sh\n(.*?)```", manual, re.DOTALL)[1].splitlines():
        _, *arguments = shlex.split(line)
        outcome = cli(*arguments, *["--size", "tiny", "--steps", "2"] * ("--out" in arguments))
        assert outcome.code == 0, outcome.err
        printed.append(outcome.out.lower())
    assert "map" in printed[1] and "nmi" in printed[2] and re.search("wood|metal", printed[-1])


# Real recordings


def test_real_clips_go_through(shared, tmp_path):
    folder = shared / "data/msvd_cn"
    names = {b: a for a, b in map(str.split, (folder / "youtube_mapping.txt").read_text().splitlines())}
    with (folder / "msvd_cn_captions_release_utf8.csv").open(encoding="utf-8-sig") as file:
        rows = [
            {"text": row["sentence"], "video": folder / f"YouTubeClips/{names[row['video_id'][:-4]]}.avi"}
            for row in csv.DictReader(file)
        ]
    run = chiasm.pretrain(rows, out=tmp_path, **BRIEF, **SCALE)
    assert {"masked-words", "masked-frames", "modality-contrast"} <= run.metrics["losses"][-1][
        "values"
    ].keys()
    scores = run.evaluate(rows, query="text", gallery="video")
    assert (scores["rows"], scores["skipped_rows"], scores["r5"]) == (
        len(rows),
        0,
        100,
    )  # There are five clips.
    assert len(np.unique(vectors_of(run, rows, "video").round(3), axis=0)) == 5


def test_spoken_digits_are_learnt(shared, tmp_path):
    paths = sorted((shared / "data/fsdd/recordings").glob("*.wav"))
    rows = [
        {"audio": path, "label": path.name[0], "split": "test" if path.stem.endswith("_0") else "train"}
        for path in paths
    ]
    run = chiasm.finetune(rows, task="classify", out=tmp_path, **QUICK | {"steps": 50}, **SCALE)
    assert run.evaluate(rows)["accuracy"] > 50  # Chance is 10.
