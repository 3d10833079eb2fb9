"""Each objective with each model that can take it, and what each one promises."""

import copy
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
from conftest import BRIEF, EXACT, gradients_however_split, lesson_of, perturb, stepper_for, train
from torch.testing import assert_close

import chiasm
from chiasm.encoders.corpus import Pair
from chiasm.encoders.tokenizer import Tokenizer
from chiasm.models import MODELS
from chiasm.nn.dictionary import Dictionary
from chiasm.nn.packing import owners_of, positions_of, starts_of
from chiasm.objectives import OBJECTIVES
from chiasm.objectives.aligned_masks import aligned_pairs
from chiasm.objectives.masked_regions import hide_regions
from chiasm.objectives.word_patch import transport_plan
from chiasm.training import schedule
from chiasm.training.step import Stepper

FUSION_MODELS = [name for name, kind in MODELS.items() if "fusion" in kind.offers]
REGION_MODELS = [name for name, kind in MODELS.items() if "visual states" in kind.offers]
LAYERED = {"text_layers": 1, "visual_layers": 1}


def reading_all(batch):
    return batch.reading(np.arange(len(batch.words.ids)), np.arange(len(batch.visuals.picks)))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (model, name)
        for model, kind in MODELS.items()
        for name, objective in OBJECTIVES.items()
        # SOHO's grid has no detector to give classes.
        if objective.needs in kind.offers
        and not (model == "soho" and getattr(objective, "needs_classes", False))
        # Scenes have none of these. `test_scale` trains them on products.
        and objective.learns_from not in ("table", "video", "audio")
    ],
)
def test_each_objective_trains_however_the_batch_is_split(model, name, trained, captions):
    names = ["match", name] if name == "word-patch-alignment" else [name]
    run = perturb(trained(model), by=0.02)
    stepper = stepper_for(run, captions[:30:3], objectives=names, batch_size=7, mask_rate=0.3)
    found = gradients_however_split(stepper)
    assert found["losses"].isfinite().all() and found["losses"].all()
    assert any(gradient.any() for part, gradient in found.items() if part.startswith("body."))
    stepper.network.zero_grad()
    before = stepper(7, 1e-5).sum()
    if model != "soho":  # Its step also moves the dictionary, and so the inputs.
        assert stepper(7, 0).sum() < before


@pytest.mark.parametrize(
    ("model", "objectives", "scores"),
    [
        ("chiasm", "hard-match,masked-spans,seq2seq", "match_accuracy image_gain seq2seq_loss t2i_r1"),
        (
            "visualbert",
            "two-caption-match,seq2seq,masked-region-class",
            "image_gain masked_region_class_loss",
        ),
        ("vilbert", "hard-match,aligned-masks,word-patch-alignment", "match_accuracy aligned_regions_loss"),
        ("oscar", "three-way-triple,global-contrast", "match_accuracy global_contrast_loss"),
        ("soho", "masked-entries,masked-region-features", "masked_entries_loss masked_region_features_loss"),
    ],
)
def test_a_run_is_scored_on_what_it_trains_on(model, objectives, scores, trained, few_scenes):
    run = trained(model, objectives=objectives)
    kept, again = run.metrics["validation"], run.evaluate(few_scenes.captions, split="val")
    assert set(scores.split()) <= kept.keys() & again.keys() and np.isfinite(list(kept.values())).all()
    assert set(objectives.split(",")) <= run.metrics["losses"][-1]["values"].keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objectives": "masked-word"}, "Unknown objective.*masked-words"),
        ({"objectives": "match,hard-match"}, "at most one kind of match"),
        ({"objectives": "masked-words,masked-spans"}, "one way to mask words"),
        ({"objectives": "word-patch-alignment"}, "needs the wrong pairs of match"),
        ({"objectives": "polluted-triple"}, "needs a model with tags. visualbert can train on"),
        ({"objectives": "masked-entries"}, "needs a model with a dictionary"),
        ({"objectives": "masked-region-class", "model": "chiasm"}, "needs a model with visual states"),
        ({"objectives": "masked-region-class", "visuals": "grid"}, "classes.*Use masked-region-features"),
        ({"objectives": "masked-region-features", "visuals": "pooled"}, "more than one visual token"),
        ({"objectives": "masked-region-features", "max_regions": 0}, "more than one visual token"),
        ({"objectives": "polluted-triple", "model": "oscar", "tags": False}, "needs tags"),
        ({"objectives": "masked-entries", "model": "soho", "dictionary_size": 0}, "--dictionary-size is 0"),
        ({"frozen_share": 0.5}, "Add --train-backbone"),
        ({"tags": True}, "visualbert has no use for --tags. --model oscar has"),
        ({"model": "chiasm", "visuals": "grid"}, "chiasm has no use for --visuals"),
        ({"visuals": "patches", "train_backbone": True}, "--visuals patches has no use for --train-backbone"),
        ({"visuals": "grid", "max_regions": 0}, "--visuals grid has no use for --max-regions"),
        ({"model": "vilbert", "co_attention": "1,0"}, "--co-attention takes rising text layers from 0 to 1"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, few_scenes, tmp_path):
    with pytest.raises(chiasm.SettingsError, match=message):
        train("pretrain", few_scenes, tmp_path / "run", **{"model": "visualbert"} | BRIEF | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("unseen words, a cat", ["unseen", "words", ",", "a", "cat"]),
        ("两只狗 run2", ["两", "只", "狗", "run2"]),
        ("강아지가 달린다", ["강아지가", "달린다"]),
        ("कुत्ता दौड़ता", ["कुत्ता", "दौड़ता"]),
    ],
)
def test_pieces_are_grouped_into_words(text, words):
    tokenizer = Tokenizer.learn(["a cat", " ".join(text)])  # It knows the other words only by their letters.
    [ids] = tokenizer.encode([text])
    assert [
        tokenizer.decode(w) for w in np.split(ids, np.flatnonzero(tokenizer.word_starts(ids))[1:])
    ] == words


@pytest.mark.parametrize("name", ["masked-whole-words", "masked-spans"])
def test_words_are_hidden_whole(name, trained, captions):
    run, written = (
        trained("visualbert"),
        ("crimson circle beside a huge square near one teal cross " * 2).split(),
    )
    stepper = stepper_for(run, [captions[0] | {"text": " ".join(written)}], objectives=[name])
    sizes = [len(ids) for ids in run.tokenizer.encode(written)]
    assert min(sizes) == 1 and max(sizes) > 5
    words = lesson_of(stepper, 400).batch.words
    chosen, masked = np.isin(np.arange(len(words.ids)), words.hidden), words.ids == run.tokenizer.special.mask
    for marks, stray in (chosen, 0), (masked, 1):  # A piece that is swapped at random may become a [MASK].
        counts = np.add.reduceat(marks.reshape(400, -1)[:, 1:-1], starts_of(np.array(sizes)), 1, int)
        assert ((counts <= stray) | (counts == sizes)).all() and not marks.reshape(400, -1)[:, [0, -1]].any()
    by_word = chosen.reshape(400, -1)[:, 1 + starts_of(np.array(sizes))]
    assert by_word.mean() == pytest.approx(0.15, abs=0.015)
    runs = [len(list(run)) for text in by_word for is_hidden, run in groupby(text) if is_hidden]
    assert (np.mean(runs) > 2) if name == "masked-spans" else (np.mean(runs) < 1.3)


@pytest.mark.parametrize(
    ("model", "layers"),
    [(model, {}) for model in FUSION_MODELS] + [(model, LAYERED) for model in REGION_MODELS],
)
@torch.no_grad()
def test_seq2seq_sees_no_later_word(model, layers, trained, captions):
    run = perturb(trained(model, **layers))
    texts = ["a red circle and a blue square", "a red circle in the top row", "a red circle"]
    stepper = stepper_for(run, [captions[0] | {"text": text} for text in texts], objectives=["seq2seq"])
    lesson = lesson_of(stepper, 30)
    assert lesson.batch.causal and run.tokenizer.special.end in lesson.targets["seq2seq"].values
    batch = run.model.fusion.collate(stepper.corpus.samples(stepper.corpus.own_pairs()))
    batch = batch.reading(np.flatnonzero(positions_of(batch.words.lengths) < 4))
    first, other_end, no_end = run.model(replace(batch, causal=True)).words.chunk(3)
    assert_close(other_end, first, atol=1e-5, rtol=0)
    assert_close(no_end, first, atol=1e-5, rtol=0)  # Nor how long the text will be.
    assert not torch.allclose(*run.model(batch).words.chunk(3)[:2], atol=1e-3)
    elsewhere = run.model.fusion.collate(stepper_for(run, captions[9:10]).corpus.samples([Pair(0, 0)] * 3))
    assert not torch.allclose(
        run.model(replace(batch, visuals=elsewhere.visuals, causal=True)).words[:4], first
    )


@pytest.mark.parametrize(
    ("model", "settings"),
    [(model, LAYERED) for model in REGION_MODELS] + [("vl-bert", {"train_backbone": True})],
)
@torch.no_grad()
def test_a_hidden_region_does_not_leak(model, settings, trained, captions):
    run = perturb(trained(model, **settings))
    [sample] = stepper_for(run, captions[:1]).corpus.samples([Pair(0, 0)])
    [photo], region = sample.photos, 5
    features, pixels = photo.features.copy(), photo.pixels.copy()
    features[region] += 3
    features[0] += photo.leads_with_whole  # The whole image shows the region too.
    if pixels.size:
        x1, y1, x2, y2 = np.rint(photo.boxes[region] * 96).astype(int)
        pixels[y1:y2, x1:x2] = 255 - pixels[y1:y2, x1:x2]
        features += 1  # A CNN sees far beyond a box.

    def outputs(shown, hidden):
        batch = run.model.fusion.collate([replace(sample, photos=(shown,))])
        encoded = run.model(
            reading_all(replace(batch, visuals=hide_regions(batch.visuals, np.array([hidden]))))
        )
        return encoded.summary, encoded.words, encoded.visuals

    changed = replace(photo, features=features, pixels=pixels)
    assert_close(outputs(changed, region), outputs(photo, region), atol=0, rtol=0)
    assert not torch.allclose(outputs(changed, 2)[1], outputs(photo, 2)[1])


def test_regions_are_guessed_as_they_were_and_never_the_whole_image(trained, captions):
    names = ["masked-region-distribution", "masked-region-features"]
    stepper = stepper_for(trained("vilbert"), captions[:40], objectives=names)
    lesson, corpus = lesson_of(stepper, 10), stepper.corpus
    photos = [corpus.store.photo(digest) for [digest] in corpus.digests] * 10
    visuals, (classes, features) = lesson.batch.visuals, (lesson.targets[name] for name in names)
    assert (features.values == np.concatenate([photo.features for photo in photos])[features.rows]).all()
    assert (classes.values == np.concatenate([photo.classes for photo in photos])[features.rows]).all()
    assert set(positions_of(visuals.lengths)[features.rows]) == set(range(1, 10))
    assert len(features.rows) / (9 * len(photos)) == pytest.approx(0.15, abs=0.02)
    assert set(visuals.hidden) < set(features.rows)
    assert len(visuals.hidden) / len(features.rows) == pytest.approx(0.9, abs=0.04)


def test_aligned_masks_leave_one_of_a_word_and_its_region_in_view(trained, captions):
    run = trained("visualbert")
    stepper = stepper_for(run, captions[:60], objectives=["aligned-masks"])
    lesson, corpus = lesson_of(stepper), stepper.corpus
    clean = run.model.fusion.collate(corpus.samples(corpus.own_pairs()))
    word, region = aligned_pairs(run.model.fusion, clean, corpus).T
    assert (owners_of(clean.words.lengths)[word] == owners_of(clean.visuals.lengths)[region]).all()
    assert len(set(word)) == len(set(region)) == len(word) > 60
    assert positions_of(clean.visuals.lengths)[region].all()
    word_asked = np.isin(word, lesson.targets["aligned-masks"].rows)
    assert (word_asked != np.isin(region, lesson.targets["aligned-regions"].rows)).all()
    assert not (np.isin(word, lesson.batch.words.hidden) & np.isin(region, lesson.batch.visuals.hidden)).any()
    assert word_asked.mean() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    ("name", "shares"), [("polluted-triple", [0.5, 0.5]), ("three-way-triple", [0.5, 0.25, 0.25])]
)
def test_a_triples_class_is_true(name, shares, trained, captions):
    stepper = stepper_for(trained("oscar"), rows := captions[:150], objectives=[name])
    corpus, true_pairs = stepper.corpus, {(row["text"], row["image"]) for row in rows}
    own = corpus.own_pairs() * 10
    pairs, targets = stepper.objectives[0].pair(own, corpus, np.random.default_rng(0).spawn(len(own)))
    for pair, found in zip(pairs, targets.values, strict=True):
        wrong_text = (rows[pair.text]["text"], rows[pair.photo]["image"]) not in true_pairs
        wrong_tags = corpus.tags_of(pair) != " ".join(rows[pair.photo]["tags"])
        assert found == wrong_tags + 2 * wrong_text
    assert np.bincount(targets.values) / len(own) == pytest.approx(shares, abs=0.04)


def test_the_same_tags_in_another_order_are_no_pollution(trained, captions):
    rows = [captions[0] | {"tags": ["dog", "ball"]}, captions[9] | {"tags": ["ball", "dog"]}]
    stepper = stepper_for(trained("oscar"), rows, objectives=["three-way-triple"])
    assert set(lesson_of(stepper, 20).targets["three-way-triple"].values) == {0, 2}


@pytest.mark.parametrize("model", ["chiasm", "visualbert"])
def test_hard_match_draws_texts_that_suit_the_photo(model, trained, captions, monkeypatch):
    run, ranks = trained(model), {}
    monkeypatch.setattr(type(run.model.body.space), "logits", lambda self, cosines: 1e4 * cosines)
    for name in "match", "hard-match":
        stepper = stepper_for(run, captions[:60], objectives=[name], batch_size=60)
        corpus, objective, drawn = stepper.corpus, stepper.objectives[0], []
        real = objective.corrupt
        objective.corrupt = lambda *given, real=real, drawn=drawn: drawn.append(real(*given)) or drawn[-1]
        stepper.backward(0)
        vectors, rows = run.model.vectors(corpus), np.arange(60)
        likeness = np.where(
            corpus.relevance(rows[:, None], rows), -1, (vectors.texts @ vectors.photos.T).numpy()
        )
        ranks[name] = [
            (likeness[:, p.photo] > likeness[p.text, p.photo]).sum() for p, true in drawn if not true
        ]
    assert len(ranks["hard-match"]) > 15 and np.mean(ranks["hard-match"]) < 2 and np.mean(ranks["match"]) > 15


def test_a_transport_plan_moves_even_masses_at_the_least_cost():
    costs = torch.rand(2, 4, 6, generator=torch.Generator().manual_seed(0)) + 1
    costs[0, [0, 1, 2], [2, 0, 1]], costs[0, 3], costs[0, :, 3:] = (
        0,
        0,
        0,
    )  # The padding is free, to tempt it.
    has_row, has_column = (
        torch.arange(4) < torch.tensor([[3], [4]]),
        torch.arange(6) < torch.tensor([[3], [6]]),
    )
    plan = transport_plan(costs, has_row, has_column)
    assert_close(plan.sum(1), has_column / has_column.sum(1, keepdim=True), atol=1e-5, rtol=0)
    assert_close(plan.sum(2), has_row / has_row.sum(1, keepdim=True), atol=5e-3, rtol=0)
    assert_close(plan[0, :3, :3], torch.eye(3)[[2, 0, 1]] / 3, atol=1e-4, rtol=0)


def test_alignment_pulls_true_pairs_together_and_wrong_ones_apart(trained, captions):
    stepper = stepper_for(trained("visualbert"), captions[:20], objectives=["match", "word-patch-alignment"])
    targets = lesson_of(stepper).targets
    assert (targets["word-patch-alignment"].values == 2 * targets["match"].values - 1).all()
    assert set(targets["match"].values) == {0, 1}


@torch.no_grad()
def test_soho_hides_every_cell_with_the_chosen_entry(trained, captions):
    run = trained("soho", dictionary_size=8)
    batch = reading_all(lesson_of(stepper_for(run, captions[:40:4], objectives=["masked-entries"])).batch)
    model, visuals = run.model.body, batch.visuals
    codes, owners = model(batch).codes.numpy(), owners_of(visuals.lengths)
    assert (owners[visuals.hidden] == np.arange(10)).all()
    before = model.embed_visuals(visuals)
    model.hidden_cell += 1
    hidden = (model.embed_visuals(visuals) != before).any(1).numpy()
    assert (hidden == (codes == codes[visuals.hidden][owners])).all() and 10 < hidden.sum() < len(hidden)


def dictionary_of(*entries):
    dictionary = Dictionary(len(entries), 2, "paper", momentum=0.8)
    dictionary.entries.copy_(torch.tensor(entries))
    dictionary.missed.zero_()
    return dictionary


def test_the_gradient_passes_straight_through_the_dictionary():
    vectors = torch.tensor([[1.0, 1], [9, 0]], requires_grad=True)
    entries, numbers = dictionary_of([10, 0], [0, 0])(vectors)
    entries.backward(upstream := torch.tensor([[1.0, 2], [3, 4]]))
    assert (numbers.tolist(), entries.tolist()) == ([1, 0], [[0, 0], [10, 0]])
    assert_close(vectors.grad, upstream)


def test_only_used_entries_move_until_an_idle_one_is_revived():
    dictionary, vectors = dictionary_of([0, 0], [10, 0], [50, 50]), torch.tensor([[1.0, 0], [3, 0], [10, 9]])
    dictionary.update(vectors)
    assert_close(dictionary.entries, torch.tensor([[0.4, 0], [10, 1.8], [50, 50]]))
    for _ in range(18):
        dictionary.update(vectors)
    assert dictionary.entries[2].tolist() == [50, 50]
    dictionary.update(vectors)
    assert dictionary.entries[2].tolist() == [3, 0]  # the worst served


def test_sohos_cnn_is_still_for_the_frozen_share_and_its_dictionary_is_not(few_scenes, tmp_path, monkeypatch):
    real, moved = Stepper.__call__, []

    def step(self, *given):
        parts = self.network.body.cnn.cnn.layers[0].weight, self.network.body.dictionary.entries
        before, losses = [part.clone() for part in parts], real(self, *given)
        moved.append([not part.equal(old) for part, old in zip(parts, before, strict=True)])
        return losses

    monkeypatch.setattr(Stepper, "__call__", step)
    train("pretrain", few_scenes, tmp_path, model="soho", frozen_share=0.5, **BRIEF | {"steps": 4})
    assert moved == [[False, True]] * 2 + [[True, True]] * 2


def test_timing_steps_leave_no_trace_on_soho(trained, captions):
    stepper = stepper_for(trained("soho"), captions[:8])
    stepper.network.body.cnn.changed.fill_(False)
    untimed = stepper_for(trained("soho"), captions[:8])
    before = copy.deepcopy(stepper.network.state_dict())
    schedule.seconds_per_step(stepper, 0)
    assert_close(stepper.network.state_dict(), before, atol=0, rtol=0)
    stepper(0, 1e-3), untimed(0, 1e-3)
    assert_close(stepper.network.state_dict(), untimed.network.state_dict(), atol=0, rtol=0)


def test_soho_shows_its_dictionary_and_fine_tunes_without_it(trained, few_scenes, tmp_path):
    first = trained("soho")
    page = first.folder.report.read_text()
    assert "Visual dictionary" in page and page.count('<div class="crops"><img src="data:image/jpeg') > 1
    assert 1 < first.metrics["validation"]["effective_entries"] <= first.metrics["validation"]["entries_used"]
    run = train("classify", few_scenes, tmp_path, model=first.path, learning_rate=1e-9, **BRIEF)
    assert run.model.body.dictionary is None and "Visual dictionary" not in run.folder.report.read_text()
    assert_close(
        run.model.body.cnn.cnn.state_dict(), first.model.body.cnn.cnn.state_dict(), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("model", REGION_MODELS)
def test_the_objectives_agree_in_bf16(model, trained, captions):
    wanted = "global-contrast match aligned-masks seq2seq masked-entries word-patch-alignment"
    names = [name for name in wanted.split() if OBJECTIVES[name].needs in MODELS[model].offers]
    exact, rounded = (
        stepper_for(
            trained(model, hardware=EXACT | {"precision": precision}), captions[:30:3], objectives=names
        ).backward(0)
        for precision in ("fp32", "bf16")
    )
    assert_close(rounded, exact, atol=0.1, rtol=0.1)
