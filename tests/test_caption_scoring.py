"""`chiasm score` on generated text, however the two files name their examples."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path
from shutil import which

import pytest
from pytest import approx

from chiasm.data.formats import import_dataset
from chiasm.data.output import write_rows
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.captions import caption_scores
from chiasm.scoring import score
from chiasm.scoring.submissions import write_predictions

TEXTS = {7: ["A red bus on a street.", "a bus"], 8: ["Two dogs play in the snow."], 9: ["A tuba on a chair."]}
OUTPUTS = {7: "a red bus", 8: "Two dogs, playing.", 9: ""}
EXPECTED = approx(caption_scores([*OUTPUTS.values()], [*TEXTS.values()]))
DOMAINS = {7: "in-domain", 8: "in-domain", 9: "out-domain"}
RESULTS = [{"image_id": id, "caption": text, "id": 9 - id} for id, text in OUTPUTS.items()]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        write_rows(path, content)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def photo(id):
    return f"COCO_val2014_{id:012}.jpg"


def annotations(domains=None):
    images = [{"id": id, "file_name": photo(id), "domain": domains and domains[id]} for id in TEXTS]
    captions = [{"image_id": id, "caption": text} for id, texts in TEXTS.items() for text in texts]
    return write("captions_val2014.json", {"images": images, "annotations": captions})


def imported():
    import_dataset("coco", annotations(), "rows.jsonl")
    return Path("rows.jsonl")


def karpathy():
    images = [
        {
            "filename": photo(id),
            "split": "test" if id in TEXTS else "val",
            "sentences": [{"raw": t} for t in its],
        }
        for id, its in (TEXTS | {1: ["another split"]}).items()
    ]
    return write("dataset_coco.json", {"dataset": "coco", "images": images})


def exported():
    return write(
        "coco_karpathy_test.json", [{"image": photo(id), "caption": its} for id, its in TEXTS.items()]
    )


def own_table():
    return write("own.csv", [{"Image": photo(id), "text": text} for id, its in TEXTS.items() for text in its])


@pytest.mark.parametrize("references", [annotations, imported, karpathy, exported, own_table])
def test_every_kind_of_prediction_meets_every_kind_of_reference(references):
    rows = [
        {"id": f"{id}#{n}", "benchmark": "coco", "image": f"/photos/{photo(id)}", "output": OUTPUTS[id]}
        for id, texts in TEXTS.items()
        for n in range(len(texts))
    ]
    for name in "p.json", "p.jsonl", "p.csv", "p.parquet":
        write_predictions(Path(name), rows)
        assert score("captions", name, references()) == EXPECTED
    # These ids count rows, and are other photos' numbers.
    numbered = [{"id": 16 - id, "image": photo(id), "output": text} for id, text in OUTPUTS.items()]
    for predictions in numbered, RESULTS:
        assert score("captions", write("p.json", predictions), references()) == EXPECTED


@pytest.mark.parametrize("has_ids", [True, False])
def test_each_prompt_of_a_clip_is_an_example(has_ids):
    rows = [{"video": "a.mp4", "text": f"Question {id}?"} | ({"id": id} if has_ids else {}) for id in TEXTS]
    references = [row | {"target": texts} for row, texts in zip(rows, TEXTS.values(), strict=True)]
    predictions = [row | {"output": text} for row, text in zip(rows, OUTPUTS.values(), strict=True)]
    assert score("captions", write("p.csv", predictions[::-1]), write("r.csv", references)) == EXPECTED


def test_only_cocos_evaluator_takes_a_subset(messages):
    some = write("p.json", RESULTS[:2])
    assert score("captions", some, annotations()) == caption_scores(
        [OUTPUTS[7], OUTPUTS[8]], [TEXTS[7], TEXTS[8]]
    )
    assert any("1 of the photos" in line for line in messages)
    for benchmark, references in ("nocaps", annotations()), ("captions", karpathy()):
        with pytest.raises(DataError, match=r"no prediction for 1 id \(9\)"):
            score(benchmark, some, references)


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"image_id": 5, "caption": "a"}, r"nothing in the references for 1 id \(5\)"),
        ({"image_id": 7, "caption": "a"}, r"more than one prediction for 1 id \(7\)"),
        ({"id": "7#1", "error": "no photo"}, "line 4: it has an error in place of a text: no photo"),
        ({"image_id": 7, "caption": ["a", "b"]}, "line 4: it needs one text"),
        ({"caption": "a"}, "line 4: it has none of image_id"),
    ],
)
def test_a_bad_prediction_is_named(row, told):
    with pytest.raises(DataError, match=told):
        score("captions", write("p.jsonl", [*RESULTS, row]), annotations())


def test_nocaps_scores_each_domain_by_itself(messages):
    scores = score("nocaps", write("p.json", RESULTS), annotations(DOMAINS))
    inside = caption_scores([OUTPUTS[7], OUTPUTS[8]], [TEXTS[7], TEXTS[8]])
    assert {name: scores[name] for name in inside} == EXPECTED
    assert {name: scores[f"{name}_in_domain"] for name in inside} == inside
    assert scores["rouge_l_out_domain"] == 0 and "cider_near_domain" not in scores
    assert score("nocaps", "p.json", annotations()) == EXPECTED and "No scores by domain" in messages[-1]


@pytest.mark.parametrize(("benchmark", "key"), [("captions", "CIDEr"), ("meteor", "METEOR")])
def test_the_official_files_give_the_official_score(cli, shared, benchmark, key):
    if benchmark == "meteor" and not (find_spec("pycocoevalcap") and which("java")):
        pytest.skip("needs pycocoevalcap and Java")
    folder = shared / "reference/oracles/captions"
    outcome = cli(
        "score", benchmark, folder / "predictions_awkward.json", folder / "references.json", "--json"
    )
    expected = json.loads((folder / "expected_awkward.json").read_text())["corpus"][key]
    assert json.loads(outcome.out)[key.lower()] == approx(100 * expected)


def test_spice_says_what_it_lacks_and_then_runs_the_program(tmp_path, monkeypatch):
    files = write("p.json", RESULTS), annotations()
    write("pycocoevalcap/__init__.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("shutil.which", lambda name: Path(name).exists())
    for told, lacking in [
        ("pip install pycocoevalcap", "pycocoevalcap/spice/spice-1.0.jar"),
        ("needs Java", "java"),
        ("get_stanford_models", "pycocoevalcap/spice/lib/stanford-corenlp-3.6.0-models.jar"),
    ]:
        with pytest.raises(SettingsError, match=told):
            score("spice", *files)
        write(lacking, "")

    def java(command, cwd, **_):
        items = json.loads(Path(cwd, command[command.index("-jar") + 2]).read_text())
        assert items[1] == {"image_id": 1, "test": "two dogs playing", "refs": ["two dogs play in the snow"]}
        scores = [{"scores": {"All": {"f": f}}} for f in (0.5, 0.25, 0)]
        Path(cwd, command[command.index("-out") + 1]).write_text(json.dumps(scores))
        return subprocess.CompletedProcess(command, 0, "", "")

    monkeypatch.setattr("subprocess.run", java)
    assert score("spice", *files) == {"spice": 25}
    crash = subprocess.CompletedProcess(["java"], 1, "", "Loading\njava.lang.OutOfMemoryError\n\tat a.b")
    monkeypatch.setattr("subprocess.run", lambda *_, **__: crash)
    with pytest.raises(SettingsError, match=r"failed: java\.lang\.OutOfMemoryError$"):
        score("spice", *files)


GERMAN = ["Ein Hund läuft über die Wiese.", "Zwei Kinder spielen am Strand."]


def test_multi30k_by_lines_or_by_ids():
    write("task1/image_splits/val.txt", "1.jpg\n2.jpg\n")
    write("task1/raw/val.en", "A dog.\nTwo children.\n")
    references = write("task1/raw/val.de", "\n".join(GERMAN))
    assert score("multi30k", references, references)["sacrebleu"] == approx(100)
    expected = score("multi30k", write("p.txt", f"\n{GERMAN[1]}\n"), references)
    assert 0 < expected["sacrebleu"] < 50 and expected["rouge_l"] == approx(50)
    rows = write("p.jsonl", [{"id": "val-2", "output": GERMAN[1]}, {"id": "val-1", "output": ""}])
    import_dataset("multi30k", "task1", "rows.jsonl")
    for each in references, "task1", "rows.jsonl":
        assert score("multi30k", rows, each) == score("multi30k", "p.txt", each) == expected
    with pytest.raises(DataError, match=r"p\.txt has 1 lines, but needs one for each"):
        score("multi30k", write("p.txt", GERMAN[0]), references)


def test_one_file_of_descriptions_stands_for_all():
    write("image_splits/val_images.txt", "1.jpg")
    first, second = (write(f"raw/val.{n}.de", text) for n, text in enumerate(GERMAN, 1))
    assert score("multi30k", second, first)["sacrebleu"] == approx(100)


def test_tokenised_references_need_tokenised_predictions():
    references = write("val.lc.norm.tok.de", "ein hund läuft über die wiese .\n")
    scores = score("multi30k", write("p.de", "ein hund läuft über eine wiese ."), references)
    assert scores == approx({"tokenised_bleu": 100 * (6 / 7 * 4 / 6 * 2 / 5 * 1 / 4) ** 0.25})
    with pytest.raises(DataError, match="has capitals"):
        score("multi30k", write("p.de", GERMAN[0]), references)
