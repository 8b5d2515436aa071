"""A binary classifier's `decision_threshold`: its validation, and its value on other scales."""

from numbers import Real
from typing import Any

import numpy as np
from scipy.special import expit, logit

from xaudit.arrays import FloatArray
from xaudit.errors import InputError, NotApplicableError
from xaudit.models.output_spec import BINARY_OUTPUT_HINT, OutputSpec

DECISION_THRESHOLD_SETTING = "decision_threshold"
_MIN_UNSATURATED_PROBABILITY = 1e-4


def read_decision_threshold(threshold: Any) -> float | None:
    """Validate the `decision_threshold` argument, and return it as a float or None."""
    if threshold is None:
        return None
    if not isinstance(threshold, Real) or not 0 < float(threshold) < 1:
        raise InputError(
            f"decision_threshold must be a probability above 0 and below 1, not {threshold!r}."
        )
    return float(threshold)


def check_threshold_applies(threshold: float | None, output_spec: OutputSpec) -> None:
    """Refuse a threshold unless the model is a binary classifier with probabilities."""
    if threshold is None:
        return
    if output_spec.task != "binary":
        may_be_binary = output_spec.task == "regression" and output_spec.output_count == 1
        raise InputError(
            f"decision_threshold is {threshold:g}, which needs a binary classifier, but the "
            f"model's task is {output_spec.task!r}. Omit decision_threshold=."
            + (f" {BINARY_OUTPUT_HINT}" if may_be_binary else "")
        )
    if "probability" not in output_spec.available_scales:
        raise InputError(
            f"decision_threshold is the probability {threshold:g}, but the model returns no "
            "probabilities. Calibrate it, or pass a FixedThresholdClassifier as the model."
        )


def find_logistic_gain(differences: FloatArray, probabilities: FloatArray) -> float | None:
    """Return the gain for which `probabilities == expit(gain * differences)`, if there is one.

    Args:
        differences: The second raw output minus the first, of shape (row_count,).
        probabilities: The second class's probabilities, of the same shape.

    Returns:
        0.5 for one logit and its negative, 1 for a softmax, and otherwise None.
    """
    for gain in (0.5, 1.0):
        if np.allclose(expit(gain * differences), probabilities, 0, 1e-5):
            return gain
    return None


def convert_threshold(
    threshold: float, differences: FloatArray, probabilities: FloatArray
) -> float:
    """Return the difference of raw outputs at which the second class has probability `threshold`.

    It is exact for a logistic link, also with Platt scaling, and otherwise a least-squares fit.
    `differences` and `probabilities` are as for `find_logistic_gain`.
    """
    if (gain := find_logistic_gain(differences, probabilities)) is not None:
        return float(logit(threshold) / gain)
    is_unsaturated = np.minimum(probabilities, 1 - probabilities) > _MIN_UNSATURATED_PROBABILITY
    log_odds = logit(probabilities[is_unsaturated])
    if len(np.unique(log_odds)) < 2:
        raise NotApplicableError(
            f"decision_threshold={threshold:g} can't be converted to the model's raw scale, whose "
            "link function is unknown. Pass output='probability'."
        )
    return float(np.polyval(np.polyfit(log_odds, differences[is_unsaturated], 1), logit(threshold)))


def center_probabilities(probabilities: FloatArray, threshold: float) -> FloatArray:
    """Rescale the odds of (row_count, 2) probabilities, so that `threshold` maps to one half."""
    weighted = probabilities * (threshold, 1 - threshold)
    return weighted / weighted.sum(axis=1, keepdims=True)
