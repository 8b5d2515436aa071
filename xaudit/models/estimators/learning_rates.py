"""The learning rate of each round of a LightGBM model, which a callback may have scheduled."""

import re
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import NotApplicableError

LIGHTGBM_RATE_NAMES = {"learning_rate", "shrinkage_rate", "eta"}
_RENEWED_OBJECTIVES = ("regression_l1", "quantile", "mape")  # their leaves aren't Newton steps
_DROP_NAMES = ("drop_rate", "max_drop", "skip_drop", "drop_seed")
_DROP_FLAG_NAMES = ("uniform_drop", "xgboost_dart_mode")
_RELATIVE_TOLERANCE = 1e-5  # a model's text has six digits of each rate


def read_rate_schedule(fitted: Any) -> list[float] | None:
    """Read the rate of each round from a fitted LightGBM estimator's trees.

    Args:
        fitted: The estimator. Its `learning_rate` doesn't show a `reset_parameter` callback.

    Returns:
        One rate per round up to the best iteration, or None if the estimator's own rate applies
        to all. Also None for a random forest, which has no rate.

    Raises:
        NotApplicableError: If a DART model has a schedule. Later rounds rescale its trees.
    """
    booster = fitted.booster_
    text = booster.model_to_string()
    boosting_type = _read_parameter(text, "boosting")
    if boosting_type == "dart" and _has_dart_schedule(fitted, text):
        raise NotApplicableError(
            f"Retraining can't reproduce the model: its DART trees don't match learning_rate="
            f"{fitted.learning_rate}, as after a reset_parameter schedule. Pass "
            "fit=lambda X, y, seed: model."
        )
    if boosting_type not in ("gbdt", "goss"):
        return None
    rates = _read_shrinkages(text)
    parameters = fitted.get_params()
    own_rate = parameters["learning_rate"]
    is_own_rate = (rates == 0) | np.isclose(rates, own_rate, rtol=_RELATIVE_TOLERANCE, atol=0)
    if is_own_rate[1:].all() and booster.params.get("learning_rate", own_rate) == own_rate:
        return None
    rates[is_own_rate] = own_rate
    if rates[0] == 1:  # adding the initial score to the first trees overwrote their shrinkage
        second_rate = rates[1] if len(rates) > 1 else own_rate
        rates[0] = _estimate_first_rate(text, parameters) or second_rate
    return rates.tolist()


def _has_dart_schedule(fitted: Any, text: str) -> bool:
    """Compare a DART model's shrinkages with those of stumps that are trained at its own rate.

    They depend on the rates and on which trees were dropped, but not on the training data.
    """
    import lightgbm

    parameters = {
        name: value for name, value in fitted.get_params().items() if name in LIGHTGBM_RATE_NAMES
    }
    parameters |= {name: _read_parameter(text, name) for name in _DROP_NAMES}
    parameters |= {name: _read_parameter(text, name) == "1" for name in _DROP_FLAG_NAMES}
    parameters |= {"boosting": "dart", "objective": "huber", "num_threads": 1, "verbose": -1}
    actual = _read_shrinkages(text)
    if len(actual) != int(_read_parameter(text, "num_iterations")):
        # Rounds without a split, or of an initial model, shift the drops. The last rate is known.
        own_rate = parameters["learning_rate"]
        return bool(fitted.booster_.params.get("learning_rate", own_rate) != own_rate)
    labels = np.repeat([-1e9, 1e9], 32)  # Huber's steps never reach them, so every stump splits
    stumps = lightgbm.train(parameters, lightgbm.Dataset(labels[:, None], labels), len(actual))
    expected = _read_shrinkages(stumps.model_to_string())
    # Adding the initial score to the first trees overwrote their shrinkage.
    return not np.allclose(actual[1:], expected[1:], rtol=_RELATIVE_TOLERANCE, atol=0)


def _read_shrinkages(text: str) -> FloatArray:
    """Return the factor on each round's trees, or 0 if they have no split and so no factor."""
    tree_count = int(_read_tree_field(text, "num_tree_per_iteration")[0])
    leaf_counts, shrinkages = (
        np.array(_read_tree_field(text, name), float).reshape(-1, tree_count)
        for name in ("num_leaves", "shrinkage")
    )
    return np.where(leaf_counts > 1, shrinkages, 0).max(axis=1)


def _read_parameter(text: str, name: str) -> str:
    return re.findall(rf"^\[{name}: (.*)\]$", text, re.MULTILINE)[0]


def _read_tree_field(text: str, name: str) -> list[str]:
    return re.findall(rf"^{name}=(.*)$", text, re.MULTILINE)


def _estimate_first_rate(text: str, parameters: dict[str, Any]) -> float | None:
    """Solve the first tree's total gain for the rate, which scales its leaves but not its gains.

    The gain is the sum of w² (h + l2_penalty) over leaves of unscaled weight w and Hessian sum h.
    """
    if re.search(rf"^objective=({'|'.join(_RENEWED_OBJECTIVES)})\b", text, re.MULTILINE):
        return None
    gains, values, hessians = (
        np.array(_read_tree_field(text, name)[0].split(), dtype=float)
        for name in ("split_gain", "leaf_value", "leaf_weight")
    )
    if not len(gains):
        return None
    weights = hessians + (parameters.get("lambda_l2") or parameters["reg_lambda"])
    deviations = values - np.average(values, weights=weights)
    return float(np.sqrt(weights @ deviations**2 / gains.sum()))
