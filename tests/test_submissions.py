"""From an importer's rows, through predictions and the written file, to the benchmark's score."""

import json
import math

import pyarrow.parquet
import pytest
from pytest import approx

from chiasm.data.formats import FORMATS
from chiasm.errors import DataError
from chiasm.scoring import score
from chiasm.scoring.submissions import write_predictions

FAR = [9000, 9000, 9001, 9001]
VCR_PARTS = ["answer", *(f"rationale/{n}" for n in range(4))]


def answered(row, right):
    answer = max(row["answers"], key=row["answers"].count) if right else "错"
    return {"answer": answer, "top": [{"answer": answer, "confidence": 0.5}]}


def labelled(row, right):
    wrong = {"true": "False", "false": "True", "neutral": "entailment"}.get(row["label"].lower(), "neutral")
    return {"label": row["label"] if right else wrong, "top": []}


def chosen(row, right):
    count = len(row["choices"])
    choice = ((row["label"] or 0) + (not right)) % count
    chances = [0.5 if n == choice else 0.5 / (count - 1) for n in range(count)]
    return {"choice": choice, "answer": row["choices"][choice], "chances": chances}


def walked(row, right):
    path = row["path"] if right else row["path"][:1]
    return {"path": path, "trajectory": [[viewpoint, row["heading"], 0.0] for viewpoint in path]}


def grounded(row, right):
    box = list(row["target_boxes"][0]) if right else FAR
    return {"box": box, "boxes": [box, FAR], "confidences": [0.5, 0.1]}


def related(row, right):
    return {"relations": [each | {"confidence": 0.5} for each in row["relations"] if right]}


def rows_of(benchmark, *ids, **answer):
    return [{"id": id, "benchmark": benchmark, "confidence": 0.5} | answer for id in ids]


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("benchmark", "source", "references", "name", "answer", "key"),
    [
        ("vqa", "vqa_v2", "vqa_v2/v2_mscoco_train2014_annotations.json", "p.json", answered, "accuracy"),
        ("gqa", "gqa/testdev_balanced_questions.json", None, "p.json", answered, "accuracy"),
        ("nlvr2", "nlvr2/dev.json", None, "p.csv", labelled, "consistency"),
        ("vcr", "vcr/val.jsonl", None, "p.csv", chosen, "q_ar"),
        ("visdial", "visdial/visdial_1.0_val.json", None, "p.json", chosen, "r1"),
        ("r2r", "r2r/R2R_val_unseen.json", None, "p.json", walked, "success"),
        ("snli-ve", "snli_ve/snli_1.0_dev.jsonl", None, "p.jsonl", labelled, "accuracy"),
        ("refcoco", "refcoco/refcoco/refs(unc).p", None, "p.jsonl", grounded, "r1"),
        ("flickr30k-entities", "flickr30k_entities", None, "p.jsonl", grounded, "r1"),
        ("vrd", "vrd", None, "p.jsonl", related, "r100"),
    ],
)
def test_round_trip(shared, tmp_path, benchmark, source, references, name, answer, key):
    samples = shared / "reference/samples"
    rows = list(FORMATS[benchmark](samples / source, None))

    def scored(is_right):
        predictions = [
            {"id": row["id"], "benchmark": benchmark, "image": "a.jpg", "text": "?", "confidence": 0.5}
            | answer(row, is_right(number))
            for number, row in enumerate(rows)
        ]
        official = write_predictions(tmp_path / name, predictions)
        assert official == (None if name == "p.jsonl" else benchmark)
        return score(benchmark, tmp_path / name, samples / (references or source))[key]

    best = scored(lambda _: True)
    assert best > 90 if benchmark == "vqa" else best == approx(100)  # People disagree on some questions.
    assert scored(lambda _: False) == 0
    assert scored(lambda number: number % 2) < best


def test_nlvr_round_trip(tmp_path):
    scenes = [{"identifier": f"{n}-0", "sentence": "?", "directory": "0", "label": "true"} for n in (1, 2)]
    (source := tmp_path / "dev.json").write_text("\n".join(map(json.dumps, scenes)))
    rows = rows_of("nlvr", *(row["id"] for row in FORMATS["nlvr"](source, None)), label="true")
    rows[0]["label"] = "false"
    assert write_predictions(tmp_path / "p.csv", rows) == "nlvr"
    assert score("nlvr", tmp_path / "p.csv", source) == approx({"accuracy": 1100 / 12, "consistency": 50})


@pytest.mark.parametrize(
    ("rows", "name", "content"),
    [
        (rows_of("vqa", "7", answer="é"), "p.json", rb'[{"question_id": 7, "answer": "\u00e9"}]'),
        (rows_of("okvqa", "7", answer="2"), "P.JSON", b'[{"question_id": 7, "answer": "2"}]'),
        (rows_of("gqa", "007", answer="no"), "p.json", b'[{"questionId": "007", "prediction": "no"}]'),
        (rows_of("vqa", "7", output="a cat"), "p.json", b'[{"question_id": 7, "answer": "a cat"}]'),
        (rows_of("coco", "7#0", "7#1", output="A cat."), "p.json", b'[{"image_id": 7, "caption": "A cat."}]'),
        (rows_of("nocaps", "0#0", output=""), "p.json", b'[{"image_id": 0, "caption": ""}]'),
        (rows_of("karpathy", "1_2#0", output="a"), "p.json", b'[{"image_id": "1_2", "caption": "a"}]'),
        (rows_of("nlvr", "dev-1-0-3.png", label="True"), "p.csv", b"dev-1-0-3.png,true"),
        (rows_of("nlvr2", "dev-1-0-0", label="false"), "p.csv", b"dev-1-0-0,False"),
        (
            rows_of("visdial", "5-10", chances=[0.2, 0.1, 0.5, 0.2]),
            "p.json",
            b'[{"image_id": 5, "round_id": 10, "ranks": [2, 4, 1, 3]}]',
        ),
        (
            rows_of("r2r", "4_0", trajectory=[["a", 1.5, 0.0]]),
            "p.json",
            b'[{"instr_id": "4_0", "trajectory": [["a", 1.5, 0.0]]}]',
        ),
    ],
)
def test_the_exact_bytes(tmp_path, rows, name, content):
    assert write_predictions(tmp_path / name, rows) == rows[0]["benchmark"]
    assert (tmp_path / name).read_bytes() == content + b"\n"


def test_vcr_gathers_rows_in_any_order(tmp_path):
    rows = [
        {"id": f"val-{question}/{part}", "benchmark": "vcr", "chances": [4 * at + n for n in range(4)]}
        for at, part in reversed([*enumerate(VCR_PARTS)])
        for question in (1, 0)
    ]
    write_predictions(tmp_path / "p.csv", rows)
    header, *lines = (line.split(",") for line in (tmp_path / "p.csv").read_text().splitlines())
    assert header[:2] == ["annot_id", "answer_0"] and header[11] == "rationale_conditioned_on_a1_2"
    assert lines == [[id, *(f"{n}.0" for n in range(20))] for id in ("val-1", "val-0")]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (rows_of("nlvr2", "dev-1-0-0", label="True"), "ends in .csv"),
        (rows_of("nlvr2", "dev-1-0-0", label="cat"), "kind of answer"),
        (rows_of("vqa", "1", label="yes"), "kind of answer"),
        (rows_of("vqa", "1", answer="a") + rows_of("gqa", "2", answer="b"), None),
        ([*rows_of("vqa", "1", answer="a"), {"id": "2", "answer": "b"}], None),
        (rows_of("coco", "1#0", similarity=0.5), None),
        (rows_of("kvqa", "1", error="no photo"), None),
        ([], None),
    ],
)
def test_anything_else_is_written_plainly(tmp_path, messages, rows, told):
    assert write_predictions(tmp_path / "p.json", rows) is None
    assert json.loads((tmp_path / "p.json").read_text()) == rows
    assert [told in line for line in messages] == ([True] if told else [])


def test_trajectories_fit_in_parquet(tmp_path):
    write_predictions(tmp_path / "p.parquet", rows_of("r2r", "4_0", trajectory=[["a", 1.5, 0.0]]))
    [row] = pyarrow.parquet.read_table(tmp_path / "p.parquet").to_pylist()
    assert row["trajectory"] == [{"viewpoint": "a", "heading": 1.5, "elevation": 0.0}]


@pytest.mark.parametrize(
    ("rows", "name", "told"),
    [
        (rows_of("vqa", "1", answer="a") + rows_of("vqa", "2", "3", error="no photo"), "p.json", "'2': no"),
        ([*rows_of("vqa", "1", answer="a"), {"error": "not JSON"}], "p.json", "Row 2: not JSON"),
        (rows_of("r2r", "1_0", error="no graph"), "p.json", "'1_0': no graph"),
        (rows_of("vqa", "1", "q2", answer="a"), "p.json", "'q2': it does not have an id"),
        (rows_of("coco", "1#0", output="a") + rows_of("coco", "1#1", output="b"), "p.json", "'1#1': another"),
        (rows_of("gqa", "1", "1", answer="a"), "p.json", "'1': another row"),
        (rows_of("nlvr2", "=A1-1-0-0", label="True"), "p.csv", "'=A1-1-0-0'"),
        (rows_of("nlvr", "a,=1-1-0-0.png", label="true"), "p.csv", "'a,=1-1-0-0.png'"),
        (rows_of("vcr", *(f"-A1/{part}" for part in VCR_PARTS), chances=[1] * 4), "p.csv", "'-A1/answer'"),
        (rows_of("vcr", "t-0/answer", "t-0/rationale/0", chances=[1] * 4), "p.csv", "'t-0/rationale/1'"),
        (rows_of("vcr", "t-0/answer", chances=[1] * 3), "p.csv", "3 choices"),
        (rows_of("visdial", "1-1", chances=[math.inf, 0]), "p.json", "not all numbers"),
    ],
)
def test_a_bad_row_stops_the_submission_and_loses_nothing(tmp_path, rows, name, told):
    earlier = [tmp_path / name, tmp_path / "p.jsonl"]
    for path in earlier:
        path.write_text("earlier")
    with pytest.raises(DataError) as caught:
        write_predictions(tmp_path / name, rows)
    assert told in str(caught.value) and str(kept := tmp_path / "p-2.jsonl") in str(caught.value)
    assert read_lines(kept) == rows
    assert [path.read_text() for path in earlier] == ["earlier"] * 2
    assert len([*tmp_path.iterdir()]) == 3
