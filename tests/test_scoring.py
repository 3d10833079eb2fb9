"""Official metrics: worked by hand, and against what the official evaluators printed."""

import json
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from chiasm.data.formats import FORMATS, import_dataset
from chiasm.errors import DataError, SettingsError
from chiasm.metrics.answers import credit, normalise, soft_accuracy, soft_accuracy_before_2021
from chiasm.metrics.boxes import grounding_recall, iou
from chiasm.metrics.navigation import Walk, navigation_scores
from chiasm.metrics.ranking import ndcg, ranks_of
from chiasm.metrics.relations import Triple, relation_recall
from chiasm.scoring import BENCHMARKS, score

LEFT, RIGHT, BOTH, FAR = [0, 0, 10, 10], [20, 0, 30, 10], [0, 0, 30, 10], [50, 50, 60, 60]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def oracles(shared):
    return shared / "reference/oracles"


def write(name, content):
    """Text as it is, a list to .jsonl as lines, and anything else as JSON."""
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content if path.suffix == ".jsonl" else [content]))
    path.write_text(content)
    return path


def read(path):
    return json.loads(path.read_text())


def has(scores, **expected):
    return {name: scores[name] for name in expected} == approx(expected)


def refusal(*arguments):
    with pytest.raises(DataError) as caught:
        score(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        (" The Two dogs.\n", "2 dogs"),
        ("t-shirt", "t shirt"),
        ("1,000 t-shirt", "1000 tshirt"),
        ("a-b - c", "ab c"),
        ("2.5.", "2.5"),
        ("couldnt've none", "couldn't've 0"),
        ("Im eleven", "im eleven"),
        ("." * 33, "."),
    ],
)
def test_answers_are_normalised(written, normal):
    assert normalise(written) == normal


def test_each_person_is_left_out_in_turn():
    assert [credit(matches, 10) for matches in (0, 1, 2, 3, 4, 10)] == [0, 0.3, 0.6, 0.9, 1, 1]
    assert [credit(0, 1), credit(1, 1), credit(1, 2), credit(4, 4)] == [0, 1, 0.5, 1]


def test_unanimous_answers_are_not_normalised():
    assert soft_accuracy("Yes", ["yes"] * 10) == 0
    assert soft_accuracy("Yes", ["yes"] * 9 + ["no"]) == soft_accuracy_before_2021("Yes", ["yes"] * 10) == 100


def vqa_files(*given):
    annotations = [
        {"question_id": id, "answer_type": kind, "answers": [{"answer": each} for each in answers]}
        for id, kind, answers in [(1, "yes/no", ["yes"] * 10), (2, "number", ["two"] * 2 + ["3"] * 8)]
    ]
    predictions = [{"question_id": id, "answer": answer} for id, answer in given]
    return write("p.json", predictions), write("r.json", {"annotations": annotations})


@pytest.mark.parametrize("benchmark", ["vqa", "okvqa"])
def test_vqa(benchmark):
    scores = score(benchmark, *vqa_files((2, "2"), (1, "yes")))
    assert has(scores, accuracy=80, accuracy_before_2021=50, accuracy_yes_no=100, accuracy_number=60)


def test_missing_repeated_and_unknown_ids_are_named():
    assert refusal("vqa", *vqa_files((1, "yes"), (1, "no"), (7, "a"), (8, "b"))) == (
        "p.json: there is no prediction for 1 id (2); and more than one prediction for 1 id (1); "
        "and nothing in the references for 2 ids (7, 8)."
    )


def test_a_bad_record_is_named():
    assert "p.json, [1].answer: " in refusal("vqa", *vqa_files((1, "yes"), (2, None)))


def test_vqa_equals_the_official_evaluator(oracles):
    folder = oracles / "vqa"
    scores = score("vqa", folder / "predictions.json", folder / "annotations.json")
    now, before = read(folder / "expected.json"), read(folder / "expected_before_2021.json")
    expected = {"accuracy": now["overall"], "accuracy_before_2021": before["overall"]}
    for prefix, kinds in ("accuracy", "perAnswerType"), ("accuracy question", "perQuestionType"):
        for kind, value in now[kinds].items():
            expected[f"{prefix} {kind}".replace(" ", "_").replace("/", "_")] = value
    assert scores == approx(expected, abs=1e-6)
    given = {each["question_id"]: each["answer"] for each in read(folder / "predictions.json")}
    for each in read(folder / "annotations.json")["annotations"]:
        id, answers = each["question_id"], [one["answer"] for one in each["answers"]]
        assert soft_accuracy(given[id], answers) == approx(now["perQuestion"][str(id)])
        assert soft_accuracy_before_2021(given[id], answers) == approx(before["perQuestion"][str(id)])
    words = {each["input"]: each["expected"] for each in read(folder / "expected_normalisation.json")}
    words |= read(folder / "expected_contractions.json")
    assert {word: normalise(word) for word in words} == words


def test_gqa_scores_balanced_questions_exactly():
    query, verify = {"structural": "query", "semantic": "rel"}, {"structural": "verify", "semantic": "rel"}
    questions = {
        "01": {"answer": "cat", "isBalanced": True, "types": query, "entailed": ["01", "02", "03"]},
        "02": {"answer": "yes", "isBalanced": True, "types": verify, "entailed": ["03"]},
        "03": {"answer": "no", "isBalanced": False, "types": verify, "entailed": []},
    }
    answers = {"01": "cat", "02": "Yes", "03": "no"}
    given = [{"questionId": id, "prediction": answer} for id, answer in answers.items()]
    scores = score("gqa", write("p.json", given), write("r.json", questions))
    assert has(scores, accuracy=50, accuracy_open=100, accuracy_binary=0, consistency=50)
    assert has(scores, accuracy_structural_verify=0, accuracy_semantic_rel=50)
    assert "consistency" not in score("gqa", write("p.json", given[:2]), "r.json")


def test_nlvr2_groups_by_identifier():
    labels = {"dev-1-0-0": "True", "dev-1-1-0": "False", "dev-1-0-1": "True", "dev-2-0-0": "True"}
    write("r.jsonl", [{"identifier": id, "label": label} for id, label in labels.items()])
    given = "".join(f"{id},true\r\n" for id in [*labels, "dev-9-0-0"])
    assert score("nlvr2", write("p.csv", given), "r.jsonl") == approx(
        {"accuracy": 75, "consistency": 200 / 3}
    )
    assert "p.csv, line 1, label: " in refusal("nlvr2", write("p.csv", "dev-1-0-0,1"), "r.jsonl")


def test_nlvr2_equals_the_official_evaluator(oracles):
    folder = oracles / "nlvr2"
    expected = {name: 100 * value for name, value in read(folder / "expected.json").items()}
    assert score("nlvr2", folder / "predictions.csv", folder / "labels.jsonl") == approx(expected, abs=1e-9)


def test_nlvr_by_scene_or_by_picture():
    ids = ["1-0", "1-1", "2-0"]
    write("r.jsonl", [{"identifier": id, "label": "true"} for id in ids])
    by_scene = score("nlvr", write("p.csv", "1-0,true\n1-1,false\n2-0,true"), "r.jsonl")
    assert has(by_scene, accuracy=200 / 3, consistency=50)
    lines = [f"dev-{id}-{order}.png,{(id, order) != ('2-0', 5)}" for id in ids for order in range(6)]
    assert has(score("nlvr", write("p.csv", "\n".join(lines)), "r.jsonl"), accuracy=1700 / 18, consistency=50)
    assert "1 id (2-0-5)" in refusal("nlvr", write("p.csv", "\n".join(lines[:-1])), "r.jsonl")


def test_snli_ve_leaves_out_pairs_with_no_majority():
    labels = {"1.jpg#0e": "entailment", "1.jpg#0n": "neutral", "1.jpg#0c": "-"}
    pairs = [{"pairID": id, "gold_label": label, "sentence2": "A dog."} for id, label in labels.items()]
    write("p.jsonl", [{"id": id, "label": "neutral"} for id in list(labels)[:2]])
    scores = score("snli-ve", "p.jsonl", write("snli_ve_dev.jsonl", pairs))
    assert scores == {"accuracy": 50, "accuracy_entailment": 0, "accuracy_neutral": 100}


def test_vcr_reads_the_rationale_under_the_true_answer():
    write("val.jsonl", [{"annot_id": f"val-{n}", "answer_label": 1, "rationale_label": 2} for n in range(4)])
    header = ["annot_id", *(f"answer_{i}" for i in range(4))]
    header += [f"rationale_conditioned_on_a{i}_{j}" for i in range(4) for j in range(4)]
    # The answer, then the rationale under each answer.
    chosen = [(1, 0, 2, 0, 0), (1, 2, 0, 2, 2), (0, 0, 2, 0, 0), (3, 0, 2, 0, 0)]
    rows = [header] + [[f"val-{n}", *map(str, np.eye(4)[[*row]].flat)] for n, row in enumerate(chosen)]
    text = "\n".join(map(",".join, rows))
    assert score("vcr", write("p.csv", text), "val.jsonl") == {"accuracy": 50, "qa_r": 75, "q_ar": 25}
    assert "line 2, answer_1: " in refusal("vcr", write("p.csv", text.replace("1.0", "nan")), "val.jsonl")
    assert "no true answers" in refusal("vcr", write("p.csv", text), write("t.jsonl", [{"annot_id": "t-0"}]))


def test_ndcg_looks_at_as_many_places_as_there_are_relevant_options():
    second = 1 / math.log2(3)
    assert ndcg([3, 2, 1], [1, 0.5, 0]) == approx(100 * 0.5 * second / (1 + 0.5 * second))
    assert ndcg([1, 2], [0, 0]) == 0
    assert ranks_of([0.1, math.nan, 0.7, 0.1]).tolist() == [2, 4, 1, 3]


def test_visdial(messages):
    rounds = [{"answer_options": [7, 8, 9], "gt_index": index} for index in (0, 2)]
    write("val.json", {"data": {"dialogs": [{"image_id": 5, "dialog": rounds}]}})
    given = [{"image_id": 5, "round_id": number, "ranks": [2, 3, 1]} for number in (1, 2)]
    expected = {"mrr": 75, "r1": 50, "r5": 100, "r10": 100, "mean_rank": 1.5}
    assert score("visdial", write("p.json", given), "val.json") == expected
    assert "val_dense_annotations.json" in messages[-1]
    write("val_dense_annotations.json", [{"image_id": 5, "round_id": 2, "gt_relevance": [0, 0, 0.4]}])
    assert score("visdial", "p.json", "val.json") == expected | {"ndcg": 100}
    given[1]["ranks"] = [1, 1, 1]
    assert "p.json, round 5-2: `ranks` must" in refusal("visdial", write("p.json", given), "val.json")


@pytest.mark.parametrize("given", ["expected_ranks.json", "scores.json"])
def test_visdial_equals_the_official_evaluator(oracles, given):
    folder = oracles / "visdial"
    official = read(folder / "expected.json")["overall"]
    expected = {"mean_rank": official.pop("mean")} | {
        k.replace("@", ""): 100 * v for k, v in official.items()
    }
    assert score("visdial", folder / given, folder / "dialogs.json") == approx(expected, rel=1e-6)


def r2r_files(**walks):
    """A corridor a-b-c with 3 m between viewpoints, and a short cut through one that is not included."""
    places = {"a": (0, "bx"), "b": (3, "ac"), "c": (6, "bx"), "x": (3, "ac")}
    viewpoints = [
        {"image_id": name, "pose": [0, 0, 0, at] + [0] * 12, "included": name != "x"}
        | {"unobstructed": [other in joined for other in places]}
        for name, (at, joined) in places.items()
    ]
    write("connectivity/s_connectivity.json", viewpoints)
    routes = [{"path_id": 1, "scan": "s", "path": list("abc"), "instructions": ["Go."] * 4}]
    given = [
        {"instr_id": f"1_{name[1]}", "trajectory": [[viewpoint, 0, 0] for viewpoint in walk]}
        for name, walk in walks.items()
    ]
    return write("p.json", given), write("tasks/R2R/data/R2R_val_seen.json", routes)


def test_r2r():
    files = r2r_files(n0="aabc", n1="ababc", n2="abcb", n0_again="a", n3="a")
    assert score("r2r", *files) == approx(
        {"success": 200 / 3, "spl": 50, "error": 1, "oracle_success": 100, "length": 9}
    )
    assert navigation_scores([Walk(["a"], "a", {"a": {"a": 0}})])["spl"] == 100


@pytest.mark.parametrize(
    ("walk", "cause"), [("bc", "starts at b"), ("ac", "jumps from a to c"), ("axc", "jumps from a to x")]
)
def test_r2r_refuses_impossible_walks(walk, cause):
    assert f"instruction 1_2: it {cause}" in refusal("r2r", *r2r_files(n0="a", n1="a", n2=walk))


def test_r2r_needs_graphs_and_goals():
    predictions, references = r2r_files(n0="a", n1="a", n2="a")
    hidden = write("R2R_test.json", [read(references)[0] | {"path": ["a"]}])
    assert "no true answers" in refusal("r2r", predictions, hidden)
    Path("connectivity/s_connectivity.json").unlink()
    assert "Cannot find connectivity/s_connectivity.json" in refusal("r2r", predictions, references)


def test_r2r_equals_the_official_evaluator(oracles):
    folder = oracles / "r2r"
    official = read(folder / "expected.json")["overall"]
    shares = {"success": "success_rate", "spl": "spl", "oracle_success": "oracle success_rate"}
    expected = {ours: 100 * official[theirs] for ours, theirs in shares.items()}
    expected |= {"error": official["nav_error"], "length": official["length"]}
    assert score("r2r", folder / "trajectories.json", folder / "episodes.json") == approx(expected, abs=1e-9)


def test_half_overlap_is_a_hit():
    assert iou([LEFT, [5, 5, 5, 5]], [[0, 0, 5, 10], [5, 5, 5, 5], FAR]).tolist() == [[0.5, 0, 0], [0, 0, 0]]
    ranked = [[[0, 0, 5, 10]], [[0, 0, 4.9, 10], LEFT], [FAR] * 10 + [LEFT], []]
    assert grounding_recall(ranked, [[LEFT]] * 4) == {"r1": 25, "r5": 50, "r10": 50, "ceiling": 75}


def boxes_file(format, source, *ranked):
    """For the first rows, whatever the importer calls them."""
    rows = FORMATS[format](Path(source).absolute(), None)
    return write(
        "p.jsonl", [{"id": row["id"], "boxes": each} for row, each in zip(rows, ranked, strict=False)]
    )


def test_refcoco_scores_whole_splits(messages):
    instances = {"images": [{"id": 1}], "annotations": [{"id": 2, "bbox": [20, 0, 10, 10]}]}
    write("refcoco/instances.json", instances)
    refs = [
        {"ref_id": n, "ann_id": 2, "image_id": 1, "split": split, "sentences": [{"sent_id": n, "sent": "it"}]}
        for n, split in enumerate(["testA", "testA", "testB", "train"])
    ]
    (source := Path("refcoco/refs(unc).p")).write_bytes(pickle.dumps(refs, 2))
    scores = score(
        "refcoco", boxes_file("refcoco", source, [RIGHT], [LEFT, RIGHT], [[20, 0, 10, 10]]), source
    )
    assert has(scores, r1=100 / 3, r5=200 / 3, r1_refcoco_testA=50, r1_refcoco_testB=0)
    assert any("not [x, y, width, height]" in line for line in messages)
    import_dataset("refcoco", source, "rows.jsonl")
    assert score("refcoco", "p.jsonl", "rows.jsonl") == scores
    assert "no prediction for 1 id" in refusal("refcoco", boxes_file("refcoco", source, [RIGHT]), source)
    Path("refcoco/instances.json").unlink()
    assert "instances.json" in refusal("refcoco", "p.jsonl", source)


def test_entities_by_any_box_and_by_merged_box():
    write("e/test.txt", "1")
    write("e/Sentences/1.txt", "[/EN#1/people Two men] in [/EN#2/clothing/other hats] at [/EN#3/scene sea]")
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{chain}</name><bndbox>{corners.format(*np.add(box, 1))}</bndbox></object>"
        for chain, box in [(1, LEFT), (1, RIGHT), (2, FAR)]
    )
    write("e/Annotations/1.xml", f"<annotation>{objects}</annotation>")
    scores = score("flickr30k-entities", boxes_file("flickr30k-entities", "e", [RIGHT, BOTH], [LEFT]), "e")
    assert has(scores, r1=50, merged_r1=0, merged_r5=50, r1_people=100, r1_clothing=0, r1_other=0)


def test_a_true_triple_is_claimed_once_and_recall_is_pooled():
    on, under = Triple(("cat", "on", "mat"), LEFT, RIGHT), Triple(("cat", "under", "mat"), LEFT, RIGHT)
    truth = [[on, on, under], [on], []]
    assert relation_recall([[on] * 3, [under] * 50 + [on], [on]], truth) == {"r50": 50, "r100": 75}
    assert relation_recall([[on], [], []], truth)["r50"] == 25


def test_a_triples_widths_count_both_ends():
    true, half = (Triple((1, 2, 3), box, RIGHT) for box in ([0, 0, 9, 9], [0, 0, 4, 9]))
    assert relation_recall([[half]], [[true]])["r50"] == 100


def test_vrd():
    write("v/objects.json", ["cat", "mat"])
    write("v/predicates.json", ["on", "under"])
    cat, mat = {"category": 0, "bbox": [1, 11, 1, 11]}, {"category": 1, "bbox": [1, 11, 21, 31]}
    on, under = ({"subject": cat, "predicate": number, "object": mat} for number in (0, 1))
    write("v/annotations_train.json", {"t.jpg": [on]})
    write("v/annotations_test.json", {"a.jpg": [on, under], "b.jpg": []})
    right = {"subject": "cat", "predicate": "on", "object": "mat", "subject_box": LEFT, "object_box": RIGHT}
    swapped = right | {"predicate": "under", "subject_box": RIGHT, "object_box": LEFT}
    relations = [right, swapped, swapped | {"predicate": "on"}]
    write("p.jsonl", [{"id": "a.jpg", "relations": relations}, {"id": "b.jpg", "relations": []}])
    scores = score("vrd", "p.jsonl", "v")
    assert has(
        scores, r50=50, phrase_r50=100, zero_shot_r50=0, zero_shot_phrase_r50=100, predicates_per_pair=2
    )
    assert "zero_shot_r50" not in score("vrd", "p.jsonl", "v/annotations_test.json")
    write("p.jsonl", [{"id": "a.jpg", "relations": [right | {"subject": 0}]}])
    assert "line 1, relations[0].subject: " in refusal("vrd", "p.jsonl", "v")


def test_m5product():
    write("r.json", {id: {"label": id[0]} for id in ("a1", "a2", "a3", "b1", "b2")})
    scores = score("m5product", write("p.txt", "a1,b1,a2,a3,b2\nb1,b2\n"), "r.json")
    assert has(scores, map_at_1=50, map_at_10=50 * ((1 / 2 + 2 / 3) / 2 + 1), prec_at_10=50 * (2 / 3 + 1))
    for given, cause in ("a1,a1", "a1 occurs twice"), ("a1,c", "product c"), ("a1\na1", "more than one"):
        assert cause in refusal("m5product", write("p.txt", given), "r.json")


def test_m5product_equals_the_official_evaluator(oracles):
    folder = oracles / "m5product"
    expected = {
        f"{name.lower()}_at_{top.removeprefix('top')}": value
        for top, values in read(folder / "expected.json").items()
        for name, value in values.items()
    }
    scores = score("m5product", folder / "ranked_ids.txt", folder / "id_label.json")
    assert scores == approx(expected, abs=1e-9)


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_files_of_the_wrong_kind_are_refused(benchmark):
    files = [
        write(f"{n}.json", text) for n, text in enumerate(["", "[]", "{}", "null", '[{"id": 1}]', "a,b"])
    ]
    Path("binary").write_bytes(bytes(range(255, -1, -1)))
    files += [Path("binary"), Path("absent"), Path()]
    for predictions in files:
        for references in files:
            refusal(benchmark, predictions, references)


def test_an_unknown_benchmark():
    with pytest.raises(SettingsError, match="Did you mean 'nlvr2'"):
        score("nlvr22", "p", "r")


def test_scoring_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import chiasm.scoring, sys; sys.exit('torch' in sys.modules)"], check=True
    )
