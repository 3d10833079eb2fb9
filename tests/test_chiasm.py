"""The default model on pretrained towers: its start, its two branches, and retrieval's two stages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import EXACT, perturb, stepper_for
from torch.testing import assert_close

import chiasm
from chiasm.encoders.corpus import Pair
from chiasm.models import MODELS
from chiasm.models.known_words import KnownWords
from chiasm.objectives.masked_words import hide_words
from chiasm.objectives.popularity import popularity_of
from chiasm.training.step import Stepper


@pytest.fixture(scope="module")
def run(towers, scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("chiasm")
    return chiasm.pretrain(scenes.captions, out=out, towers=towers, steps=6, batch_size=32, **EXACT)


@pytest.mark.parametrize("model", ["chiasm", "siglip"])
@pytest.mark.parametrize("task", ["retrieval", "classify"])
@pytest.mark.parametrize("unfreeze", [0, 1])
def test_a_run_is_never_worse_than_its_zero_shot_start(model, task, unfreeze, towers, scenes, tmp_path):
    data, guarded = (scenes.captions, "t2i_r1") if task == "retrieval" else (scenes.questions, "accuracy")
    wild = {"learning_rate": 3, "steps": 4, "validations": 2, "batch_size": 16, "unfreeze": unfreeze}
    run = chiasm.finetune(data, task=task, out=tmp_path, model=model, towers=towers, **wild, **EXACT)
    zero_shot = chiasm.evaluate(towers, data, split="val", labels=run.config.labels.names, **EXACT)
    assert run.metrics["start"][guarded] == zero_shot[guarded]
    assert (
        run.evaluate(data, split="val")[guarded] == run.metrics["validation"][guarded] >= zero_shot[guarded]
    )


def test_resumed_equals_unbroken_on_pretrained_towers(towers, scenes, tmp_path, monkeypatch):
    settings = {
        "towers": towers,
        "unfreeze": 1,
        "steps": 6,
        "validations": 2,
        "batch_size": 16,
        "accumulate": 2,
    }
    unbroken, real_step = chiasm.pretrain(scenes.captions, out=tmp_path / "a", **settings), Stepper.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "__call__", lambda self, step, rate: real_step(self, step, rate / (step != 4)))
        chiasm.pretrain(scenes.captions, out=tmp_path / "b", **settings)
    resumed = chiasm.pretrain(scenes.captions, out=tmp_path / "b", resume=True)
    assert resumed.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)


def test_a_later_stage_starts_where_the_first_ended(run, scenes, tmp_path):
    later = chiasm.finetune(scenes.captions, task="retrieval", model=run.path, out=tmp_path, steps=1, **EXACT)
    assert later.metrics["start"].items() <= run.metrics["validation"].items()


def test_hidden_words_do_not_leak_through_the_text_tower(run, captions):
    corpus, fusion = stepper_for(run, captions).corpus, run.model.fusion
    batch = hide_words(
        fusion.collate(corpus.samples([Pair(0, 0)])), np.array([2]), run.tokenizer.special.mask
    ).reading(np.array([2]))
    told, misled = fusion(batch), fusion(replace(batch, text_summaries=-batch.text_summaries))
    assert len(told.words) == 1
    assert_close(told.words, misled.words, atol=0, rtol=0)
    assert not torch.allclose(told.summary, misled.summary)


def test_samples_that_share_photos_equal_those_alone(run, captions):
    rows = [*captions[:12], captions[0] | {"image": [captions[0]["image"], captions[11]["image"]]}]
    corpus, fusion = stepper_for(run, rows).corpus, run.model.fusion
    pairs = [
        Pair(0, 11),
        Pair(5, 0),
        Pair(3, 12),
        Pair(7, 7, hidden=("image",)),
        Pair(9, 11, hidden=("text", "table")),
    ]

    def read(some):
        batch = fusion.collate(corpus.samples(some))
        encoded = fusion(batch.reading(np.arange(len(batch.words.ids))))
        return encoded.summary, encoded.words

    alone = [torch.cat(part) for part in zip(*(read([pair]) for pair in pairs), strict=True)]
    assert_close(list(read(pairs)), alone, atol=1e-5, rtol=0)


def test_a_photos_captions_are_positives_and_rivals_are_hard(run, captions):
    stepper = stepper_for(run, captions[:40])
    corpus, rows = stepper.corpus, list(range(40))
    true_pairs = {(row["text"], row["image"]) for row in captions[:40]}
    expected = np.array(
        [[(a["text"], b["image"]) in true_pairs for b in captions[:40]] for a in captions[:40]]
    )
    assert (stepper.on_vectors[0].pair(corpus.own_pairs(), corpus, [])[1].values == expected).all()
    logits, rng = 1e4 * np.random.default_rng(0).random((40, 40)) + 1e5 * expected, np.random.default_rng(0)
    hard, wrong = corpus.with_rivals(rows, logits), np.where(expected, 0, logits)
    assert [hard.wrong_photo(row, rng, hard=True) for row in rows] == wrong.argmax(1).tolist()
    assert [hard.wrong_text(row, rng, hard=True) for row in rows] == wrong.argmax(0).tolist()


@pytest.mark.parametrize(
    ("model", "k"),
    # A model with five modalities retrieves by vectors alone.
    [
        (name, 2)
        for name, kind in MODELS.items()
        if "fusion" in kind.offers and "modalities" not in kind.offers
    ]
    + [("chiasm", 1000), ("visualbert", 1000)],
)
def test_two_stages_rerank_the_best_by_vector_and_encode_each_photo_once(
    model, k, trained, captions, monkeypatch
):
    run = perturb(trained(model, "retrieval", **{"tags": False} if model == "oscar" else {}))
    run.model.blend.set(towers=0.1, fusion=1, shift=0)
    rows = list({row["text"]: row for row in captions[:60]}.values())
    images = list(dict.fromkeys(row["image"] for row in rows))
    grid = run.predict([{"image": image, "text": row["text"]} for row in rows for image in images])
    scores = np.reshape([answer["score"] for answer in grid], (len(rows), len(images)))
    texts = np.stack([each["vector"] for each in run.embed(rows, of="text")])
    cosines = texts @ np.stack([run.embed(image=image, of="image") for image in images]).T
    right = np.array([[row["image"] == image for image in images] for row in rows])
    seen, real = [], MODELS[model].collate

    def collate(self, samples):
        batch = real(self, samples)
        seen.append(len(batch.visuals.features))
        return batch

    monkeypatch.setattr(MODELS[model], "collate", collate)
    found = run.evaluate(rows, split="all", candidates=k)
    assert sum(seen) == len(images) * len(run.regions(images[0]))
    for name, first, second, hits in ("t2i", cosines, scores, right), ("i2t", cosines.T, scores.T, right.T):
        shortlisted = (-first).argsort().argsort() < k
        order = np.lexsort((np.where(shortlisted, -second, -first), ~shortlisted))
        for at in (1, 5):
            expected = np.take_along_axis(hits, order[:, :at], 1).any(1).mean()
            assert found[f"{name}_r{at}"] == pytest.approx(100 * expected)


def test_known_words_keep_their_slots_until_commoner_ones_need_them():
    known = KnownWords(vocabulary=10, most=3)
    known.learn([np.array([4, 5]), np.array([4])])
    first = known.slots.clone()
    assert known.learn([np.array([7])]).tolist() == [3] and (known.slots[[4, 5]] == first[[4, 5]]).all()
    assert known.learn([np.array([4, 7, 8])]).tolist() == [first[5]] and known.slots[5] == 0
    assert known.bags([np.array([4, 4, 9]), np.array([], int)]).dense(4).sum(1).tolist() == pytest.approx(
        [0.5**0.5, 0]
    )


def test_an_objective_that_does_not_fit_is_refused(scenes, tmp_path):
    with pytest.raises(chiasm.SettingsError, match="siglip can train on: contrast"):
        chiasm.pretrain(scenes.captions, out=tmp_path, model="siglip", objectives="match")


def test_pretraining_on_match_alone_is_used_for_retrieval(scenes, tmp_path):
    run = chiasm.pretrain(scenes.captions, out=tmp_path, size="tiny", objectives="match", steps=2, **EXACT)
    assert (
        run.metrics["validation"]["t2i_r1"]
        == run.evaluate(scenes.captions, task="retrieval", split="val")["t2i_r1"]
    )


def test_a_few_rows_do_not_replace_an_earlier_shortlist(pretrained, captions, tmp_path):
    few = [row | {"split": ""} for row in captions[:30]]
    run = chiasm.finetune(few, task="retrieval", model=pretrained.path, out=tmp_path, steps=1, **EXACT)
    assert_close(run.model.body.space.state_dict(), pretrained.model.body.space.state_dict())


def test_a_photo_that_resembles_training_texts_is_handicapped(run, captions):
    loaded, rows = chiasm.load(run.path, **EXACT), captions[:10]
    network, popularity, logits = loaded.model, popularity_of(loaded.model), []
    popularity.remember(network, stepper_for(loaded, captions).corpus)
    network.blend.set(towers=1, fusion=0, shift=0)
    network.body.space.logit_bias.data.zero_()
    for weight in (0, 0.5):
        popularity.weight.fill_(weight)
        logits.append(torch.tensor([answer["score"] for answer in loaded.predict(rows)]).logit())
    photos = torch.from_numpy(np.stack([each["vector"] for each in loaded.embed(rows, of="image")]))
    nearest = (photos @ popularity.texts[: len(captions)].float().T).amax(1)
    assert_close(logits[0] - logits[1], 0.5 * np.exp(2.5) * nearest, atol=0.01, rtol=0)
