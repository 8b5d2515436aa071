"""The magnitude of a change that refit noise rarely exceeds.

Two fits of one distribution differ by more than a test over rows allows, since more rows only
measure that difference better. The noise is measured on bootstrap refits if an audit has them, and
otherwise inferred from the features whose effects didn't change. `benchmarks/drift.py` names the
cases that the constants were set on.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from xaudit.arrays import BoolArray, FloatArray, safe_divide
from xaudit.results.comparison import UNCHANGED

MIN_MAGNITUDE = 0.02  # of a change, as a fraction of the total magnitude

_OWN_VARIANCE_WEIGHT = 0.25  # five refits are too few for one feature, so the rest is pooled
_DEGREES_OF_FREEDOM = 20  # of that moderated variance
_SHAPE_WEIGHT = 0.3  # a flexible model's noise also adds to the magnitude of a weak effect
_MIN_MAGNITUDE_PER_DEVIATION = 0.8  # as for normal values; heavier tails are underestimated
_SCALE_NOISE_FACTOR = 1.25  # the refits explain few rows
_CANCELED_NOISE_FACTOR = 2  # the refits' noisy inputs are less collinear than the real ones

_PROPORTIONAL_NOISE = 0.25  # of an effect's magnitude: large effects vary more between refits
_NOISE_FACTOR = 1.3
_MAX_NOISE_ALLOWANCE = 0.02  # added for an underestimate, unless the noise is close to zero
_ALLOWANCE_FACTOR = 5


@dataclass(frozen=True)
class Changes:
    """Each feature's change, in arrays of shape (feature_count,) relative to the total magnitude.

    Attributes:
        patterns: The gate condition that it meets, whatever its magnitude.
        magnitudes: The magnitude of that change.
        scale_changes: The change of the signed mean magnitude.
        distances: The mean distance between old and new values, which includes changes of shape.
        errors: The margin for sampling error.
        net_fractions: The part of the change that other features' changes don't cancel.
        differences: New minus old contributions, of shape (feature_count, pair_count). They are
            zero for values that don't add up, since those can't cancel each other.
    """

    patterns: np.ndarray
    magnitudes: FloatArray
    scale_changes: FloatArray
    distances: FloatArray
    errors: FloatArray
    net_fractions: FloatArray
    differences: FloatArray


def compute_measured_thresholds(
    changes: Changes, values: FloatArray, noise: pd.DataFrame, alpha: float
) -> tuple[FloatArray, FloatArray]:
    """Test each change against the noise of bootstrap refits.

    Args:
        changes: The changes to test.
        values: Old and new values, of shape (feature_count, 2 * pair_count).
        noise: Standard deviations of a difference between two fits, in the unit of `values`, with
            one record per feature and the numeric columns of `AuditResult.refit_noise`.
        alpha: The error rate of all features together.

    Returns:
        The thresholds, and the margins of a change that nothing cancels; each (feature_count,).
    """
    mean_magnitudes = np.abs(values).mean(axis=1)
    conversions = safe_divide(mean_magnitudes, np.sqrt((values**2).mean(axis=1)), 0)
    quantile = stdtrit(_DEGREES_OF_FREEDOM, 1 - alpha / (2 * len(values)))
    factors = quantile * conversions.clip(min=_MIN_MAGNITUDE_PER_DEVIATION)
    scale, shape, output = noise[["scale", "shape", "output"]].to_numpy(float).T
    shape = _SHAPE_WEIGHT * np.nan_to_num(shape)
    scale = np.fmax(scale, _moderate_deviations(scale, mean_magnitudes))
    thresholds = margins = _SCALE_NOISE_FACTOR * factors * np.hypot(scale, shape)
    if not np.isnan(output).all():
        margins = factors * np.hypot(_moderate_deviations(output, mean_magnitudes), shape)
        net_thresholds = safe_divide(margins, changes.net_fractions, np.inf)
        thresholds = np.minimum(net_thresholds, _CANCELED_NOISE_FACTOR * thresholds)
    # A change of shape is a distance, which all of the noise adds to.
    thresholds = np.where(
        changes.patterns == "reshaped",
        np.hypot(thresholds, quantile * shape / _SHAPE_WEIGHT),
        thresholds,
    )
    return np.hypot(thresholds, changes.errors).clip(min=MIN_MAGNITUDE), margins


def infer_thresholds(
    changes: Changes, retained_magnitudes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Test each change against those of the other features.

    Args:
        changes: The changes to test.
        retained_magnitudes: The smaller magnitude of each effect that keeps its direction, else 0.

    Returns:
        As `compute_measured_thresholds`.
    """
    allowances = _PROPORTIONAL_NOISE * retained_magnitudes
    net_changes = (changes.magnitudes - allowances) * changes.net_fractions
    margins = _search_noise_margins(changes, net_changes)
    return allowances + safe_divide(MIN_MAGNITUDE + margins, changes.net_fractions, np.inf), margins


def _moderate_deviations(deviations: FloatArray, weights: FloatArray) -> FloatArray:
    """Shrink each variance toward the weighted mean of all, which also replaces a NaN."""
    variances = np.ma.masked_invalid(deviations**2)
    pooled = np.ma.average(variances, weights=weights + np.finfo(float).tiny)
    return np.sqrt(pooled + _OWN_VARIANCE_WEIGHT * (variances.filled(pooled) - pooled))


def _search_noise_margins(changes: Changes, net_changes: FloatArray) -> FloatArray:
    """Return the margins that the unchanged features imply, which a forward search selects.

    Features join them in increasing order of `net_changes`, until one exceeds its margin.
    """
    is_noise = (changes.patterns == UNCHANGED) | (net_changes <= MIN_MAGNITUDE)
    candidates = np.flatnonzero(~is_noise)
    candidates = candidates[np.argsort(net_changes[candidates])]
    margins = _estimate_margins(changes, is_noise)
    for index in candidates[:-1]:
        if net_changes[index] > MIN_MAGNITUDE + margins[index]:
            break
        is_noise[index] = True
        margins = _estimate_margins(changes, is_noise)
    return margins


def _estimate_margins(changes: Changes, is_noise: BoolArray) -> FloatArray:
    """Return the net change that noise rarely exceeds, given the features that only have noise."""
    is_sampled = is_noise & (changes.distances > 0)
    net_fractions = compute_net_fractions(changes.differences[is_sampled])
    scale_changes = changes.scale_changes[is_sampled] * net_fractions
    scale_variance = (scale_changes**2).sum() / max(is_sampled.sum(), 1)
    output_variance = changes.distances[is_sampled] ** 2 @ net_fractions
    # Scale changes alone are too few for a stable estimate, so this is a geometric mean of both.
    noise = (scale_variance * output_variance) ** 0.25
    allowance = min(_ALLOWANCE_FACTOR * noise, _MAX_NOISE_ALLOWANCE)
    return np.hypot(_NOISE_FACTOR * noise + allowance, changes.errors)


def compute_net_fractions(differences: FloatArray) -> FloatArray:
    """Return the fraction of each feature's change that other features' changes don't cancel.

    Correlated features exchange large contributions between refits, with no effect on the output.

    Args:
        differences: New minus old values, of shape (feature_count, pair_count).
    """
    projections = differences @ differences.sum(axis=0)
    return safe_divide(projections, (differences**2).sum(axis=1), 1).clip(0, 1)
