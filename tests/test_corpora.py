"""What a training may read besides one table of photos and text: more tables, tags, stored features."""

from collections import Counter
from dataclasses import replace

import feature_files as ff
import numpy as np
import pytest
from conftest import BRIEF, TINY, VISUALBERT, gradients_however_split, perturb, read_scene_rows, stepper_for

import chiasm
from chiasm.config import Settings
from chiasm.encoders.corpus import Corpus, Pair
from chiasm.encoders.store import Store
from chiasm.models import MODELS
from chiasm.objectives import OBJECTIVES
from chiasm.tasks.pretraining import Pretraining
from chiasm.training.data import read_training_data
from chiasm.training.order import RowOrder
from chiasm.training.step import Stepper

REGION_MODELS = [name for name, kind in MODELS.items() if "visual states" in kind.offers]


def only(rows, *columns):
    return [{name: row[name] for name in columns} for row in rows]


@pytest.fixture
def pairs(few_scenes):
    return only(read_scene_rows(few_scenes.captions), "image", "text", "split")


@pytest.fixture
def texts():
    return [
        {"text": f"a {colour} cross and a red circle, {n}"} for n, colour in enumerate(["blue", "green"] * 5)
    ]


@pytest.fixture
def images(captions):
    return only(captions[-40::5], "image")


@pytest.mark.parametrize("model", [name for name, kind in MODELS.items() if "fusion" in kind.offers])
def test_one_sided_rows_teach_only_what_they_can(model, trained, pairs, texts, images):
    run = perturb(trained(model), by=0.02)
    wanted = "contrast global-contrast hard-match masked-spans seq2seq masked-region-features masked-entries"
    names = [
        n for n in (*wanted.split(), "word-patch-alignment") if OBJECTIVES[n].needs in MODELS[model].offers
    ]
    # In so many parts, some have no photo at all and some no word.
    settings = run.config.settings.model_copy(
        update={"objectives": names, "mix": [1, 1, 1], "mask_rate": 0.4}
    )
    objectives, store = stepper_for(run, pairs[:2], **dict(settings)).objectives, Store(run.extractor)
    task, offers = type(run.config.new_task()), run.config.offers - {"tags"}
    data = read_training_data([pairs, texts, images], {"": task}, settings, offers).extracted(store, settings)
    stepper = Stepper(run.model, objectives, Corpus(data.train, run.tokenizer, store).extracted(), settings)
    assert gradients_however_split(stepper, parts=8)["losses"].isfinite().all()
    lessons = [lesson for step in range(3) for lesson in stepper.lessons(step)]

    def taught_by(name):
        batches = [lesson.batch for lesson in lessons if len(lesson.targets[name].values)]
        return {
            (any(each.words.ids[1:2] != run.tokenizer.special.end), bool(each.visuals.picks.size))
            for each in batches
        }

    assert taught_by("hard-match") == {(True, True)} and (True, False) in taught_by("masked-spans")
    assert model == "chiasm" or taught_by("masked-region-features") == {(True, True), (False, True)}


def test_three_tables_are_trained_on_in_their_shares(pairs, texts, images, tmp_path, monkeypatch, messages):
    drawn, real = [], Stepper.__call__

    def step(self, number, rate):
        drawn.append(Counter(self.corpus.rows[row].corpus for row in self._rows(number)))
        return real(self, number, rate)

    monkeypatch.setattr(Stepper, "__call__", step)
    run = chiasm.pretrain(pairs, texts, images, out=tmp_path, model="vl-bert", mix="1,2,1", **BRIEF, **TINY)
    assert drawn == [{0: 2, 1: 4, 2: 2}] * 2
    assert sum("text-only" in line or "image-only" in line for line in messages) == 2
    assert run.metrics["validation_rows"] == sum(row["split"] == "val" for row in pairs)


@pytest.mark.parametrize(("weights", "shares"), [(None, [0.1, 0.9]), ([3, 1], [0.75, 0.25])])
def test_every_row_of_a_table_is_drawn_before_any_is_drawn_again(weights, shares):
    tables = np.array([0] * 10 + [1] * 90)
    order = RowOrder(tables.tolist(), weights, [0])
    rows = np.array([order[draw] for draw in range(2500)])
    assert np.bincount(tables[rows]) / len(rows) == pytest.approx(shares, abs=0.002)
    assert sorted(rows[tables[rows] == 1][90:180]) == list(range(10, 100))
    assert RowOrder(tables.tolist(), weights, [0])[2400] == rows[2400]


@pytest.mark.parametrize("marked", [True, False])
def test_nothing_held_out_is_trained_on_through_a_one_sided_table(marked, pairs):
    pairs = pairs if marked else only(pairs, "image", "text")
    data = read_training_data(
        [pairs, only(pairs, "text"), only(pairs, "image")], {"": Pretraining}, Settings(), frozenset()
    )
    held_out = {(row.example.text, str(row.example.pictures[0].source)) for row in data.val}
    held_out |= {(row["text"], row["image"]) for row in pairs if row.get("split") == "test"}
    lone = [row.example for row in data.train if row.corpus]
    for side, found in enumerate(
        [{e.text for e in lone if e.text}, {str(p.source) for e in lone for p in e.pictures}]
    ):
        assert found == {row[("text", "image")[side]] for row in pairs} - {each[side] for each in held_out}


def test_a_held_out_group_is_kept_out_of_a_one_sided_table(pairs):
    pairs = [row | {"patient": row["split"]} for row in pairs]
    notes = [{"text": f"a note on {patient}", "patient": patient} for patient in ("train", "val", "test")]
    data = read_training_data(
        [pairs, notes, [{"text": "on nobody"}]], {"": Pretraining}, Settings(group_by="patient"), frozenset()
    )
    assert [row.example.text for row in data.train if row.corpus] == ["a note on train", "on nobody"]


def test_tables_that_cannot_be_used_are_refused(pairs, texts, images, tmp_path):
    def refused(error, message, *tables, **settings):
        with pytest.raises(error, match=message):
            chiasm.pretrain(*tables, out=tmp_path / "run", **VISUALBERT, **settings)
        assert not (tmp_path / "run").exists()

    refused(chiasm.DataError, "no 'image' column", texts, images)
    refused(chiasm.DataError, "Its columns are: words", pairs, [{"words": "a cross"}])
    refused(chiasm.SettingsError, "only its image.*masked-region-features", pairs, images)
    refused(chiasm.SettingsError, "only its text.*masked-words", pairs, texts, objectives="match")
    refused(chiasm.SettingsError, "--mix has 3 weights for 2 tables", pairs, texts, mix="1,1,1")
    refused(chiasm.SettingsError, "--mix cannot be '0'", pairs, texts, mix="1,0")


def second_segment(run, rows, pair=None):
    corpus = stepper_for(run, rows).corpus
    words = run.model.fusion.collate(corpus.samples([pair or Pair(0, 0)])).words
    return run.tokenizer.decode(words.ids[words.segments == 1][:-1])


def test_tags_come_from_the_column_or_the_detector_or_nowhere(trained, captions):
    run, rows = (
        trained("oscar"),
        [captions[0] | {"tags": ["red cross", "circle"]}, captions[9] | {"tags": []}],
    )
    detected = " ".join(dict.fromkeys(region["tag"] for region in run.regions(rows[1]["image"])[1:]))
    assert second_segment(run, rows) == second_segment(run, rows, Pair(1, 0)) == "red cross circle"
    assert (
        second_segment(run, rows, Pair(0, 1))
        == second_segment(run, only(rows[1:], "image", "text"))
        == detected
    )
    assert second_segment(run, rows, Pair(0, 0, hidden=("image",))) == ""
    without = trained("oscar", tags=False)
    assert second_segment(without, rows) == "" and "tags" not in without.config.sources
    assert without.config.settings.objectives == ["masked-words", "match"]


def test_given_tags_change_a_prediction_and_may_be_left_out(trained, captions):
    run, row = perturb(trained("oscar", "retrieval")), only(captions, "image", "text")[0]
    run.model.blend.set(fusion=1, shift=0)
    alone = [run.predict(**row, **tags)["score"] for tags in ({"tags": ["red"]}, {"tags": ["blue"]}, {})]
    table = run.predict([row | {"tags": tags} for tags in (["red"], ["blue"], [])])
    assert [answer["score"] for answer in table] == pytest.approx(alone, abs=1e-5)
    assert abs(np.diff(alone)).min() > 1e-4


def test_oscar_learns_to_match_where_nothing_gives_tags(pairs, tmp_path, messages):
    settings = {"model": "oscar", "visuals": "grid", **BRIEF, **TINY}
    run = chiasm.pretrain(pairs, out=tmp_path / "a", **settings)
    assert run.config.settings.objectives == ["masked-words", "match"]
    assert any("no tags" in line for line in messages)
    with pytest.raises(chiasm.SettingsError, match="polluted-triple needs tags"):
        chiasm.pretrain(pairs, out=tmp_path / "b", objectives="polluted-triple", **settings)


@pytest.mark.parametrize("model", REGION_MODELS)
@pytest.mark.parametrize("visuals", ["regions", "grid", "patches", "pooled"])
def test_each_model_sees_through_each_kind_of_visuals(model, visuals, trained, captions):
    settings = {"visuals": visuals}
    if visuals == "patches" and model != "visualbert":  # Fitting so wide a projection takes a second.
        settings["plain_start"] = True
    if (model, visuals) == ("soho", "pooled"):  # Its dictionary may give one entry to all of a few photos.
        settings["dictionary_size"] = 0
    is_default = visuals == MODELS[model].sight("tiny").get("visuals", "regions")
    run = trained(model) if is_default else trained(model, **settings)
    tokens = 1 if visuals == "pooled" else 9 + MODELS[model].sees_whole_image
    assert run.config.settings.visuals == visuals and len(run.regions(captions[0]["image"])) == tokens
    corpus, pairs = stepper_for(run, captions[:30:5]).corpus, [Pair(0, photo, tags="") for photo in range(6)]
    assert run.model.read(lambda encoded: encoded.summary, corpus, pairs, 6).std(0).max() > 1e-5


PHOTOS = {str(number): ff.random_photo(number, regions=2 + number % 3) for number in range(30)}
NAMED = [
    {"image": f"absent/{n}.jpg", "text": f"a thing {n} {kind}"} for n in PHOTOS for kind in ("here", "there")
]


@pytest.mark.parametrize(
    ("model", "layout", "objective"),
    [
        ("visualbert", "mmf", "match"),
        ("vl-bert", "bottom_up", "masked-region-features"),
        ("vilbert", "lxmert", "masked-region-distribution"),
        ("oscar", "oscar", "polluted-triple"),
        ("soho", "bottom_up", "masked-entries"),
    ],
)
def test_stored_features_stand_in_for_photos(model, layout, objective, tmp_path):
    stored = {"features": getattr(ff, f"write_{layout}")(tmp_path, PHOTOS), "features_from": "mine"}
    first = chiasm.pretrain(NAMED, out=tmp_path / "first", model=model, **stored, **BRIEF, **TINY)
    assert objective in first.config.settings.objectives
    assert second_segment(first, NAMED[:1]) == " ".join(PHOTOS["0"].tags) * (model == "oscar")
    run = chiasm.finetune(
        NAMED, out=tmp_path / "run", task="retrieval", model=first.path, **stored, **BRIEF, **TINY
    )
    scores = run.evaluate(NAMED, split="val", **stored)
    assert (scores["t2i_r1"], scores["rows_seen_in_training"]) == (run.metrics["validation"]["t2i_r1"], 0)
    assert run.predict(**NAMED[3], **stored)["score"] == pytest.approx(
        run.predict(NAMED[:9], **stored)[3]["score"], abs=1e-5
    )


def test_a_missing_key_and_a_damaged_record_cost_only_their_rows(tmp_path):
    stored = {"features": ff.write_mmf(tmp_path, {key: photo for key, photo in PHOTOS.items() if key != "4"})}
    stored["features_from"] = "detectron"
    (damaged := stored["features"] / "7.npy").write_bytes(damaged.read_bytes()[:-9])
    findings = chiasm.check(NAMED, max_bad_fraction=0.1, steps=2, **stored, **VISUALBERT)
    assert len(findings.bad_rows) == 4 and (findings.photos, findings.estimate.cache_bytes) == (28, 0)
    assert "no features for '4'" in findings.bad_rows[0] and "features of '7'" in findings.bad_rows[2]
    with pytest.raises(chiasm.DataError, match="4 of 60 rows cannot be used"):
        chiasm.pretrain(NAMED, out=tmp_path / "run", **stored, **VISUALBERT)
    run = chiasm.pretrain(NAMED, out=tmp_path / "run", max_bad_fraction=0.1, **stored, **BRIEF, **VISUALBERT)
    assert run.evaluate(NAMED, **stored)["skipped_rows"] == 4
    answers = run.predict(NAMED, **stored)
    assert [answer["error"] for answer in answers if "error" in answer] == findings.bad_rows
    with pytest.raises(chiasm.DataError, match="features of '7'"):
        run.predict(**NAMED[14], **stored)


def test_a_model_takes_only_the_features_that_it_knows(trained, pairs, tmp_path):
    own, others = ff.write_bottom_up(tmp_path, PHOTOS), ff.write_mmf(tmp_path, PHOTOS)
    run = chiasm.pretrain(NAMED, out=tmp_path / "run", features=own, **BRIEF, **VISUALBERT)
    with pytest.raises(chiasm.SettingsError, match="not raw photos"):
        run.predict(pairs)
    with pytest.raises(chiasm.SettingsError, match="say so with --features-from"):
        run.predict(NAMED, features=others)
    told = run.predict(NAMED, features=others, features_from="bottom-up")
    assert told == run.predict(NAMED, features=own)
    with pytest.raises(chiasm.SettingsError, match="Say which with --features-from"):
        chiasm.pretrain(NAMED, out=tmp_path / "unsure", features=others, **VISUALBERT)
    assert run.embed(text="a red circle", of="text").any()
    with pytest.raises(chiasm.SettingsError, match="reads raw photos"):
        trained("visualbert").predict(NAMED, features=own)
    with pytest.raises(chiasm.SettingsError, match="chiasm has no use for --features"):
        chiasm.pretrain(NAMED, out=tmp_path / "other", features=own, **TINY)
    adapted = chiasm.finetune(
        pairs, out=tmp_path / "raw", task="retrieval", model=run.path, adapt=True, **BRIEF, **TINY
    )
    assert len(adapted.regions(pairs[0]["image"])) == 10


def test_a_mixed_training_on_features_resumes_without_being_told_again(texts, tmp_path, monkeypatch):
    tables = NAMED, texts, only(NAMED, "image")
    settings = {"model": "vilbert", "features": ff.write_lxmert(tmp_path, PHOTOS), "mix": "2,1,1", **TINY}
    settings |= BRIEF | {"steps": 4, "validations": 2}
    unbroken, real = chiasm.pretrain(*tables, out=tmp_path / "a", **settings), Stepper.__call__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "__call__", lambda self, step, rate: real(self, step, rate / (step != 3)))
        chiasm.pretrain(*tables, out=tmp_path / "b", **settings)
    resumed = chiasm.pretrain(*tables, out=tmp_path / "b", resume=True, device="cpu")
    assert resumed.metrics | {"seconds": 0} == unbroken.metrics | {"seconds": 0}


def test_a_photo_stored_without_classes_is_not_asked_for_them(tmp_path):
    bare = {key: replace(photo, classes=np.empty((len(photo.boxes), 0))) for key, photo in PHOTOS.items()}
    features = ff.write_mmf(tmp_path, PHOTOS | {"0": bare["0"]})
    rows = [row | {"split": "val" if n < 8 else "train"} for n, row in enumerate(NAMED)]
    run = chiasm.pretrain(
        rows,
        out=tmp_path / "run",
        model="vl-bert",
        features=features,
        features_from="detectron",
        mask_rate=0.9,
        **BRIEF,
        **TINY,
    )
    assert run.metrics["validation"]["masked_region_distribution_loss"] == pytest.approx(
        np.log(1601), abs=0.3
    )


def test_a_model_that_trained_on_stored_tags_takes_a_column_and_misses_them_aloud(tmp_path, messages):
    tagged = {"features": ff.write_oscar(tmp_path, PHOTOS), "features_from": "bottom-up"}
    run = chiasm.finetune(
        NAMED, out=tmp_path / "run", task="retrieval", model="oscar", **tagged, **BRIEF, **TINY
    )
    bare, rows = ff.write_bottom_up(tmp_path, PHOTOS), NAMED[:1]
    given = run.embed([rows[0] | {"tags": list(PHOTOS["0"].tags)}], features=bare)
    assert given[0]["vector"] == pytest.approx(run.embed(rows, **tagged)[0]["vector"], abs=1e-5)
    assert not any("have none" in line for line in messages)
    run.predict(rows, features=bare)
    assert "these photos have none" in messages[-1]


def test_the_default_objectives_do_without_regions(trained):
    assert trained("vilbert", max_regions=0).config.settings.objectives == ["masked-words", "match"]
