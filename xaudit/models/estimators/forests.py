"""Prediction by a scikit-learn forest without joblib, whose overhead dominates a small batch."""

from typing import Any

import numpy as np

from xaudit.models.estimators.builtin_types import FOREST_NAMES, is_row_function
from xaudit.models.estimators.libraries import get_steps

MAX_ROW_COUNT = 4096  # of a larger batch, the forest's own threads may be faster

# Whether `_average_trees` agreed with the installed scikit-learn, by forest type and method name.
_IS_VERIFIED: dict[tuple[type, str], bool] = {}


def can_average_trees(model: Any) -> bool:
    """Return whether `predict_by_trees` applies to an estimator or a pipeline."""
    forest = get_steps(model)[-1]
    return (
        type(forest).__name__ in FOREST_NAMES
        and is_row_function(model)
        and forest.n_outputs_ == 1
        and forest.is_categorical_ is None
        and hasattr(forest, "_validate_X_predict")
    )


def predict_by_trees(model: Any, method_name: str, X: Any) -> np.ndarray:
    """Return what `predict` or `predict_proba` returns, for a forest or a pipeline with one."""
    *transformers, forest = get_steps(model)
    for transformer in transformers:
        X = transformer.transform(X)
    key = type(forest), method_name
    if X.shape[0] > MAX_ROW_COUNT or not _IS_VERIFIED.get(key, True):
        return getattr(forest, method_name)(X)
    outputs = _average_trees(forest, method_name, X)
    if key in _IS_VERIFIED:
        return outputs
    expected = getattr(forest, method_name)(X)
    is_float = expected.dtype.kind == "f" and expected.shape == outputs.shape
    _IS_VERIFIED[key] = (
        np.allclose(outputs, expected, rtol=1e-12, atol=0)  # threads sum in any order
        if is_float
        else np.array_equal(outputs, expected)
    )
    return expected


def _average_trees(forest: Any, method_name: str, X: Any) -> np.ndarray:
    matrix = forest._validate_X_predict(X)
    means: Any = sum(member.tree_.predict(matrix) for member in forest.estimators_)
    means /= len(forest.estimators_)
    if method_name == "predict_proba":
        return means
    return forest.classes_[means.argmax(axis=1)] if hasattr(forest, "classes_") else means[:, 0]
