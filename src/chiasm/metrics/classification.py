"""Scores for labels. Truth and prediction are [rows, classes] of bool, so a row may have any number."""

import numpy as np

_CALIBRATION_BINS = 10


def accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The share of rows that are wholly right."""
    return 100 * float(np.mean((truth == predicted).reshape(len(truth), -1).all(1)))


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes that occur on either side, as scikit-learn takes it."""
    hits, claims = (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0)
    return 100 * float(np.mean(2 * hits[claims > 0] / claims[claims > 0])) if claims.any() else 100.0


def micro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    return macro_f1(truth.reshape(-1, 1), predicted.reshape(-1, 1))


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """[N] twice -> the gap between confidence and accuracy within ten equal bands, over all answers."""
    bands = np.minimum(np.nan_to_num(confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    return 100 * float(np.abs(np.bincount(bands, confidence - right)).sum() / len(right))
