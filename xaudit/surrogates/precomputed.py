"""Estimators that return precomputed predictions to a scikit-learn scorer."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from xaudit.arrays import FloatArray


def build_precomputed_estimator(
    labels: np.ndarray, outputs: FloatArray, classes: np.ndarray | None, are_probabilities: bool
) -> BaseEstimator:
    """Build an estimator that ignores its input and returns the given predictions.

    Args:
        labels: The result of `predict`, of shape (row_count,).
        outputs: Class scores, of shape (row_count, class_count).
        classes: The class label of each output; None for a regression.
        are_probabilities: Whether `outputs` serve `predict_proba` or `decision_function`.

    Returns:
        A regressor if `classes` is None, and otherwise a classifier.
    """
    if classes is None:
        return _PrecomputedRegressor(labels)
    return _PrecomputedClassifier(labels, outputs, classes, are_probabilities)


class _PrecomputedRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, labels: FloatArray) -> None:
        self.labels = labels

    def predict(self, X: Any) -> FloatArray:
        return self.labels


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    def __init__(
        self, labels: np.ndarray, outputs: FloatArray, classes: np.ndarray, are_probabilities: bool
    ) -> None:
        self.labels = labels
        self.outputs = outputs
        self.classes = classes
        self.are_probabilities = are_probabilities
        self.classes_ = classes

    def predict(self, X: Any) -> np.ndarray:
        return self.labels

    @available_if(lambda self: self.are_probabilities)
    def predict_proba(self, X: Any) -> FloatArray:
        return self.outputs

    @available_if(lambda self: not self.are_probabilities)
    def decision_function(self, X: Any) -> FloatArray:
        outputs = self.outputs
        return outputs[:, 1] - outputs[:, 0] if outputs.shape[1] == 2 else outputs
