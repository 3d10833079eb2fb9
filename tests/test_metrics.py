import numpy as np
import pytest

from chiasm.metrics.classification import accuracy, calibration_error, macro_f1, micro_f1
from chiasm.metrics.retrieval import first_hit_ranks, recalls


def test_classification_scores():
    truth, predicted = (
        np.array(list(row))[:, None] == np.array(list("abcde")) for row in ("aaabbc", "aabbbd")
    )
    assert accuracy(truth, predicted) == pytest.approx(100 * 4 / 6)
    assert macro_f1(truth, predicted) == pytest.approx(100 * (0.8 + 0.8 + 0 + 0) / 4)


def test_scores_of_several_labels():
    truth, predicted = np.array([[[1, 1, 0], [0, 0, 0], [1, 0, 0]], [[1, 0, 0], [0, 0, 0], [1, 0, 1]]], bool)
    assert accuracy(truth, predicted) == pytest.approx(100 / 3)
    assert macro_f1(truth, predicted) == pytest.approx(100 / 3)
    assert micro_f1(truth, predicted) == pytest.approx(100 * 4 / 6)


def test_calibration_error_is_taken_band_by_band():
    confidence, right = np.array([1, 1, 0.55, 0.55]), np.array([1, 0, 1, 1], bool)
    assert calibration_error(confidence, right) == pytest.approx(100 * (0.5 + 0.45) / 2)


def test_any_right_item_is_a_hit():
    scores = np.array([[0.1, 0.9, 0.5, 0.2], [0.8, 0.1, 0.5, 0.6]])
    relevant = np.array([[1, 1, 0, 0], [0, 1, 1, 0]], bool)
    ranks = first_hit_ranks(scores, relevant)
    assert ranks.tolist() == [0, 2]
    assert recalls(ranks, "t2i_") == {"t2i_r1": 50, "t2i_r5": 100, "t2i_r10": 100}


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_model_that_cannot_tell_scores_nothing(value):
    assert recalls(first_hit_ranks(np.full((20, 20), value), np.eye(20, dtype=bool)), "t_")["t_r10"] == 0
