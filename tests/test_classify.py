"""Several labels, missing inputs, rare classes, honest confidence, and labels that leak."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import EXACT, TINY

import chiasm
from chiasm.config import TableSettings
from chiasm.data.columns import Needs
from chiasm.data.rows import read_rows
from chiasm.nn.calibration import calibrate

COLOURS = ["red", "green", "蓝"]


def photo(rng, channels):
    pixels = rng.integers(60, size=(16, 16, 3), dtype=np.uint8)
    pixels[..., list(channels)] += 180
    return pixels


def train(rows, out, towers, **settings):
    return chiasm.finetune(rows, task="classify", out=out, towers=towers, **{"steps": 4} | settings, **EXACT)


@pytest.mark.parametrize(
    ("cell", "separator", "labels"),
    [
        (["b", "a", "b"], None, ("a", "b")),
        (np.array(["a", "b"]), None, ("a", "b")),
        ('["a", "\\u84dd"]', None, ("a", "蓝")),
        ("['a', \"it's\"]", None, ("a", "it's")),
        ("['a' 'b']", None, ("a", "b")),
        ("[1, 02]", None, ("02", "1")),
        ("[]", None, ()),
        ("a | b", "|", ("a", "b")),
        ("a|b", None, ("a|b",)),
        ("[new] arrivals", None, ("[new] arrivals",)),
    ],
)
def test_a_list_of_labels_as_people_write_it(cell, separator, labels):
    needs, settings = Needs(("text", "label")), TableSettings(separator=separator)
    [row] = read_rows([{"text": "x", "label": cell}], needs, settings).all
    assert (row.labels, row.fault) == (labels, "")


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (
            [(1, 0), ("TRUE", "yes"), (0, 0), ("x", ""), (-1, 1)],
            [("Cat",), ("Cat", "Dog"), (), ("Cat",), None],
        ),
        ([("a", "b"), (0, 1), (7, ""), ("", "")], [("a", "b"), ("0", "1"), ("7",), None]),
    ],
)
def test_labels_in_several_columns(cells, labels):
    rows = [{"text": "x", "Cat": cat, "Dog": dog} for cat, dog in cells]
    read = read_rows(rows, Needs(("text", "label")), TableSettings(column={"label": "Cat,Dog"})).all
    assert [None if row.fault else row.labels for row in read] == labels


def test_several_photos_in_a_csv_cell(questions, tmp_path):
    two = [questions[0]["image"], questions[-1]["image"]]
    pd.DataFrame({"image": [two, "|".join(two)]}).to_csv(tmp_path / "rows.csv")
    rows = read_rows(tmp_path / "rows.csv", Needs(("image",)), TableSettings(separator="|")).all
    assert [[str(each.source) for each in row.example.pictures] for row in rows] == [two, two]


@pytest.mark.parametrize("model", ["chiasm", "siglip", "visualbert"])
def test_several_labels_in_a_row(model, tmp_path):
    rng = np.random.default_rng(0)
    shown = [np.flatnonzero(rng.random(3) < 0.5) for _ in range(260)]
    rows = [{"image": photo(rng, each), "label": [COLOURS[n] for n in each]} for each in shown]
    settings = {"model": model, "steps": 50, "batch_size": 32, "image_size": 32, "validations": 2}
    run = chiasm.finetune(rows[:200], task="classify", out=tmp_path, **settings, **TINY)
    assert run.evaluate(rows[200:])["micro_f1"] > 97
    assert run.predict(image=photo(rng, [0, 2]))["label"] == ["red", "蓝"]
    assert run.predict(image=photo(rng, []))["label"] == []


def test_every_photo_of_a_row_counts(towers, tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"image": [photo(rng, []), photo(rng, [n % 3])], "label": COLOURS[n % 3]} for n in range(120)]
    assert train(rows[:90], tmp_path, towers).evaluate(rows[90:])["accuracy"] == 100


def test_either_input_may_be_missing(towers, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        {
            "image": photo(rng, [n % 3]),
            "text": f"{COLOURS[n % 3]} {n}",
            "table": {"n": n},
            "label": COLOURS[n % 3],
        }
        for n in range(150)
    ]
    run = train(rows[:120], tmp_path, towers)
    for missing in ({"image": None}, {"text": "", "table": None}, {"table": None}):
        assert run.evaluate([row | missing for row in rows[120:]])["accuracy"] > 90
    assert run.predict(text="green")["label"] == "green"


@pytest.mark.parametrize("leaks", [True, False])
def test_the_report_shows_a_label_that_leaks_through_the_text(leaks, towers, tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        {
            "image": photo(rng, [] if leaks else [n % 3]),
            "text": f"a {COLOURS[n % 3] * leaks} thing",
            "label": n % 3,
        }
        for n in range(300)
    ]
    run = train(rows, tmp_path, towers)
    telling, blind = ("text_only", "image_only")[:: 1 if leaks else -1]
    assert run.metrics[telling]["accuracy"] == 100 and run.metrics[blind]["accuracy"] < 60
    page = run.folder.report.read_text()
    assert all(title in page for title in ("Start", "Result", "Text only", "Image only"))
    assert ("states the label" in page) == leaks


def noisy_rows(count, chance_of, rng):
    kinds = rng.choice(list(chance_of), count)
    return [{"text": f"{kind} {n}", "label": rng.random() < chance_of[kind]} for n, kind in enumerate(kinds)]


def test_confidence_is_borne_out(towers, tmp_path):
    rows = noisy_rows(2500, {"red": 0.75, "blue": 0.25}, np.random.default_rng(0))
    run = train(rows[:1500], tmp_path, towers, val_fraction=0.3, steps=30)
    assert np.mean([answer["confidence"] for answer in run.predict(rows[1500:])]) == pytest.approx(
        0.75, abs=0.04
    )
    assert run.evaluate(rows[1500:])["calibration_error"] < 6


def test_a_rare_class_is_not_given_up(towers, tmp_path):
    """It is the less likely answer even for the rows that point to it."""
    chances = {"red": 0.42} | {f"blue {letter}": 0.0 for letter in "abcdefghi"}
    rows = noisy_rows(2500, chances, np.random.default_rng(0))
    run = train(rows[:1500], tmp_path, towers, val_fraction=0.3)
    assert run.evaluate(rows[1500:])["macro_f1"] > 70  # Never naming it gives 49.


@pytest.mark.parametrize("exclusive", [True, False])
def test_calibration_finds_the_true_scale_and_ignores_noise(exclusive):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 4)
    drawn = torch.nn.functional.one_hot(logits.softmax(1).multinomial(1)[:, 0])
    truth = drawn if exclusive else logits.sigmoid().bernoulli()
    fitted = calibrate(torch.stack([5 * logits, torch.randn(4000, 4)], 2), truth.bool(), exclusive)
    assert fitted.weights == pytest.approx([0.2, 0], abs=0.03) and fitted.shift == pytest.approx(0, abs=0.1)


def test_a_few_right_answers_do_not_make_certainty():
    truth = torch.eye(3, dtype=torch.bool).repeat(6, 1)
    [weight] = calibrate(10.0 * truth[..., None], truth, exclusive=True).weights
    assert 0.9 < (10.0 * weight * truth).softmax(1).max() < 0.97


def test_labels_that_hardly_any_row_has_can_be_checked():
    rows = [{"text": f"note {n}", "label": ["rare"] if n in (7, 8) else []} for n in range(400)]
    assert chiasm.check(rows, size="tiny", steps=3).estimate.steps == 3
