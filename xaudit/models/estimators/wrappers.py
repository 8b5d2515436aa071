"""scikit-learn's wrappers that only postprocess the output of another estimator."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, logit, softmax

from xaudit.arrays import FloatArray, to_numpy
from xaudit.models.estimators import libraries
from xaudit.models.trees.linked import ArrayFunction

THRESHOLD_CLASS_NAMES = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
AFFINE_CLASS_NAMES = ("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler")


def is_sklearn_instance(estimator: Any, *class_names: str) -> bool:
    """Return whether the type is one of these classes, and not a subclass. It imports none."""
    estimator_class = type(estimator)
    is_sklearn = estimator_class.__module__.startswith("sklearn.")
    return is_sklearn and estimator_class.__name__ in class_names


def unwrap_thresholds(steps: list[Any]) -> list[Any]:
    """Replace a final threshold wrapper by its estimator's steps, which give the same scores."""
    *transformers, wrapper = steps
    if not is_sklearn_instance(wrapper, *THRESHOLD_CLASS_NAMES):
        return steps
    estimator = getattr(wrapper, "estimator_", wrapper.estimator)
    return unwrap_thresholds(transformers + libraries.get_steps(estimator))


def unwrap_target_transform(steps: list[Any]) -> tuple[list[Any], Any]:
    """Unwrap a final `TransformedTargetRegressor`; return the steps and its transformer or None."""
    *transformers, wrapper = steps
    if not is_sklearn_instance(wrapper, "TransformedTargetRegressor"):
        return steps, None
    return transformers + libraries.get_steps(wrapper.regressor_), wrapper.transformer_


def invert_target(transformer: Any, predictions: Any) -> FloatArray:
    """Undo a target's transformer, if there is one, giving shape (row_count, target_count)."""
    predictions = to_numpy(predictions).reshape(len(predictions), -1)
    if transformer is None:
        return predictions
    return to_numpy(transformer.inverse_transform(predictions)).reshape(len(predictions), -1)


def compute_target_scale(transformer: Any) -> float | None:
    """Return the one slope of a target's inverse transform, or None if it has none."""
    is_function = is_sklearn_instance(transformer, "FunctionTransformer")
    if transformer is None or (is_function and transformer.inverse_func is None):
        return 1
    if not is_sklearn_instance(transformer, *AFFINE_CLASS_NAMES) or transformer.n_features_in_ > 1:
        return None
    low, high = invert_target(transformer, np.array([-1e6, 1e6]))[:, 0]
    return (high - low) / 2e6


def build_calibration(fold: Any, dtype: type) -> ArrayFunction | None:
    """Build the calibration of one fold of a `CalibratedClassifierCV`.

    Args:
        fold: An item of `calibrated_classifiers_`.
        dtype: The precision of its estimator's probabilities, which sets where they are clipped.

    Returns:
        A function of those (row_count, class_count) probabilities; of the second class's column if
        there are two classes. None for an unknown method, or a fold that lacks a class.
    """
    if not np.array_equal(fold.estimator.classes_, fold.classes):
        return None
    if fold.method not in ("isotonic", "sigmoid", "temperature"):
        return None
    return partial(_calibrate, fold, float(np.finfo(dtype).eps))


def _calibrate(fold: Any, epsilon: float, probabilities: FloatArray) -> FloatArray:
    calibrators = fold.calibrators
    is_binary = probabilities.shape[1] == 1
    if fold.method == "isotonic":
        calibrated = np.column_stack(
            [
                np.interp(column, calibrator.X_thresholds_, calibrator.y_thresholds_)
                for column, calibrator in zip(probabilities.T, calibrators, strict=True)
            ]
        )
    else:
        clipped = probabilities.clip(epsilon, 1 - epsilon)
        if fold.method == "temperature":
            beta = float(calibrators[0].beta_)
            return expit(beta * logit(clipped)) if is_binary else softmax(beta * np.log(clipped), 1)
        slopes = np.array([calibrator.a_ for calibrator in calibrators], dtype=float)
        offsets = np.array([calibrator.b_ for calibrator in calibrators], dtype=float)
        calibrated = expit(-(slopes * logit(clipped) + offsets))
    if is_binary:
        return calibrated
    totals = calibrated.sum(axis=1, keepdims=True)
    uniform = np.full_like(calibrated, 1 / calibrated.shape[1])
    return np.divide(calibrated, totals, out=uniform, where=totals != 0)
