"""The name of each feature's change, and whether it is established or inconclusive."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, safe_divide
from xaudit.auditing.drift.pairing import PairedEffect
from xaudit.auditing.drift.thresholds import (
    Changes,
    compute_measured_thresholds,
    compute_net_fractions,
    infer_thresholds,
)
from xaudit.results.comparison import INCONCLUSIVE, UNCHANGED
from xaudit.results.explanation import Meaning

_MAGNITUDE_RATIO = 1.5
_CORRELATION_LIMIT = 0.5
_VANISHED_SLOPE = 0.25
_UNUSED_RATIO = 1e-6
_SUSPECTED_RATIO = 1.25  # noise may have reduced a doubling to this
_MIN_SUSPECTED_MAGNITUDE = 0.03
_ERROR_FACTOR = 3
_MIN_JOINT_SHARE = 0.5


def classify_changes(
    effects: Mapping[Any, PairedEffect],
    meaning: Meaning,
    min_change: float | None,
    noise: pd.DataFrame | None,
    alpha: float,
) -> pd.DataFrame:
    """Measure and name the change of each feature's effect.

    Args:
        effects: One method's paired values, by feature name.
        meaning: The meaning of the values.
        min_change: The threshold for all features; None to estimate one for each.
        noise: The standard deviations of a difference between two fits, indexed by feature name;
            None if neither audit measured them.
        alpha: The error rate of the test against `noise`.

    Returns:
        One record per feature, with `has_direction` and the `EFFECT_COLUMNS` that depend on it.
    """
    old = np.array([effect.old for effect in effects.values()])  # (feature_count, pair_count)
    new = np.array([effect.new for effect in effects.values()])
    has_direction = np.array([effect.has_direction for effect in effects.values()])
    is_additive = has_direction & (meaning == "contribution")
    total = np.nanmean(np.abs([old, new]), axis=2).sum() / 2 or 1
    old_magnitudes, new_magnitudes, distances = np.nanmean(np.abs([old, new, new - old]), 2) / total
    old, new = np.nan_to_num([old, new]) / total
    products = (old * new).sum(axis=1)
    old_squares, new_squares = (old**2).sum(axis=1), (new**2).sum(axis=1)
    correlations = safe_divide(products, np.sqrt(old_squares * new_squares)).clip(-1, 1)
    patterns = _name_patterns(old_magnitudes, new_magnitudes, np.nan_to_num(correlations))
    has_pattern = patterns != UNCHANGED
    signs = np.where(correlations < -_CORRELATION_LIMIT, -1, 1)
    scale_changes = np.abs(new_magnitudes - signs * old_magnitudes)
    magnitudes = np.where(patterns == "reshaped", distances, scale_changes)
    differences = np.where(is_additive[:, None], new - old, 0)
    model_fractions = np.array([effect.model_fraction for effect in effects.values()])
    net_fractions = compute_net_fractions(differences)

    thresholds = np.full(len(effects), min_change or 0.0)
    noise_source = "none"
    is_suspected = np.zeros(len(effects), dtype=bool)
    if min_change is None:
        errors = _ERROR_FACTOR * np.array([effect.error for effect in effects.values()]) / total
        smaller, larger = np.sort([old_magnitudes, new_magnitudes], axis=0)
        is_unused = smaller < _UNUSED_RATIO * larger  # by one of the models
        net_fractions[is_unused] = 1
        changes = Changes(
            patterns,
            magnitudes,
            scale_changes,
            distances,
            errors,
            np.where(has_pattern, net_fractions, 1),
            differences,
        )
        noise_source = "inferred" if noise is None else "measured"
        if noise is None:
            retained_magnitudes = np.where(correlations > _CORRELATION_LIMIT, smaller, 0)
            thresholds, margins = infer_thresholds(changes, retained_magnitudes)
        else:
            thresholds, margins = compute_measured_thresholds(
                changes, np.hstack([old, new]), noise.reindex(list(effects)) / total, alpha
            )
        is_minor = has_direction & ((magnitudes <= thresholds) | ~has_pattern)
        minor_share = (smaller + larger)[is_minor].sum() / 2
        net_new = old + model_fractions[:, None] * differences
        joint_values = np.array([old, net_new if meaning == "contribution" else new])[:, is_minor]
        if minor_share >= _MIN_JOINT_SHARE and _has_changed_jointly(joint_values, meaning):
            thresholds[is_minor] = errors[is_minor]
        thresholds = safe_divide(thresholds, model_fractions, np.inf)
        lower_limits = np.maximum(_SUSPECTED_RATIO * smaller, _MAGNITUDE_RATIO * smaller - margins)
        is_suspected = (has_pattern | (larger > lower_limits)) & (
            magnitudes > _MIN_SUSPECTED_MAGNITUDE
        )
        directions = np.where(new_magnitudes > old_magnitudes, "strengthened", "weakened")
        patterns = np.where(is_suspected & ~has_pattern, directions, patterns)
    is_changed = has_pattern & (magnitudes > thresholds)
    return pd.DataFrame(
        {
            "feature": pd.Series(list(effects), dtype=object),
            "change": np.select([is_changed, is_suspected], [patterns, INCONCLUSIVE], UNCHANGED),
            "pattern": patterns,
            "old": safe_divide(old_magnitudes, old_magnitudes.sum(), 0),
            "new": safe_divide(new_magnitudes, new_magnitudes.sum(), 0),
            "slope": np.where(has_direction, safe_divide(products, old_squares), np.nan),
            "correlation": np.where(has_direction, correlations, np.nan),
            "magnitude": magnitudes,
            "net_magnitude": magnitudes * np.minimum(net_fractions, model_fractions),
            "threshold": thresholds,
            "noise": noise_source,
            "has_direction": has_direction,
        }
    )


def _name_patterns(old: FloatArray, new: FloatArray, correlations: FloatArray) -> np.ndarray:
    """Name each feature's change from its mean magnitudes and correlation, however small it is."""
    is_weaker = old > _MAGNITUDE_RATIO * new
    is_stronger = new > _MAGNITUDE_RATIO * old
    # A flexible model fits noise to a useless feature, so only the correlated part counts.
    conditions = {
        "vanished": is_weaker & (np.abs(correlations) * new < _VANISHED_SLOPE * old),
        "appeared": is_stronger & (np.abs(correlations) * old < _VANISHED_SLOPE * new),
        "reversed": correlations < -_CORRELATION_LIMIT,
        "weakened": is_weaker,
        "strengthened": is_stronger,
        "reshaped": correlations < _CORRELATION_LIMIT,
    }
    # A reversal stays one unless the effect is negligible on one side.
    conditions["vanished"] &= ~conditions["reversed"] | (new < _VANISHED_SLOPE * old)
    conditions["appeared"] &= ~conditions["reversed"] | (old < _VANISHED_SLOPE * new)
    return np.select(list(conditions.values()), list(conditions), UNCHANGED)


def _has_changed_jointly(values: FloatArray, meaning: Meaning) -> bool:
    """Return whether old and new values, of shape (2, feature_count, pair_count), changed as one.

    In a wide table, every feature is too small to exceed the threshold, even if all are reversed.
    Contributions are summed over the features, and sensitivities concatenated.
    """
    if meaning == "importance":
        return False
    joint = values.sum(axis=1) if meaning == "contribution" else values.reshape(2, -1)
    old_magnitude, new_magnitude = np.abs(joint).mean(axis=1, keepdims=True)
    correlation = safe_divide(joint[:1] @ joint[1], np.linalg.norm(joint, axis=1).prod(), 0)
    return _name_patterns(old_magnitude, new_magnitude, correlation)[0] != UNCHANGED
