import json
from collections import Counter

import numpy as np
import pytest

from chiasm.metrics.clustering import cluster_scores
from chiasm.metrics.retrieval import precisions


def test_precisions_equal_the_official_scores(shared):
    oracle = shared / "reference/oracles/m5product"
    label = {id: each["label"] for id, each in json.loads((oracle / "id_label.json").read_text()).items()}
    lines = [line.split(",") for line in (oracle / "ranked_ids.txt").read_text().split()]
    lists = [[label[id] == label[query] for id in ranked if id != query] for query, *ranked in lines]
    sizes = Counter(label.values())
    scores = precisions(
        np.array([(each + [True] * 12)[:12] for each in lists]),
        np.array([sizes[label[query]] for query, *_ in lines]),
        np.array([len(each) for each in lists]),
    )
    official = json.loads((oracle / "expected.json").read_text())
    expected = {
        f"{name.lower()}_at_{k}": official[f"top{k}"][name] for name in ("mAP", "Prec") for k in (1, 5, 10)
    }
    assert scores == pytest.approx(expected, abs=1e-9)


def test_k_is_cut_to_the_class_and_the_list():
    relevant = np.array([[0, 1, 1, 0, 1, 1, 1, 1, 1, 1]], bool)
    by_class = precisions(relevant, np.array([4]))
    assert by_class["map_at_1"] == by_class["prec_at_1"] == 0
    assert by_class["map_at_10"] == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)
    assert by_class["prec_at_10"] == 50
    assert precisions(relevant, np.array([99]), np.array([4])) == by_class
    assert precisions(relevant[:, :4], np.array([99])) == by_class
    assert set(precisions(relevant[:, :0], np.array([1])).values()) == {0}


def test_cluster_scores():
    labels = np.array(["a", "a", "b", "b"])
    assert cluster_scores(labels, np.array([7, 7, 2, 2])) == pytest.approx({"nmi": 100, "purity": 100})
    assert cluster_scores(labels, np.array([0, 0, 0, 0])) == pytest.approx({"nmi": 0, "purity": 50})
    assert cluster_scores(labels, np.arange(4)) == pytest.approx({"nmi": 200 / 3, "purity": 100})
