"""Scores for one label in each row."""

import numpy as np


def accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    return 100 * float(np.mean(truth == predicted))


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the classes that occur on either side, as scikit-learn takes it."""
    classes, codes = np.unique(np.stack([truth, predicted]), return_inverse=True)
    hits = np.bincount(codes[0][truth == predicted], minlength=len(classes))
    return 100 * float(np.mean(2 * hits / np.bincount(codes.ravel())))
