"""Concentration of an explanation on few features. Each row is normalized separately."""

from functools import partial
from math import inf

import numpy as np
from scipy.special import entr

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.errors import InputError
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.registry import metric

sparsity_metric = partial(metric, "sparsity", bounds=(0, inf), cost="values only")


@sparsity_metric("higher", name="gini", bounds=(0, 1), is_default=True)
def gini(case: EvaluationCase) -> FloatArray:
    """The Gini index of the magnitudes of the values; 0 if all are equal."""
    weights = case.lengths[:, None] - 1 - 2 * np.arange(case.values.shape[1])
    return ((_compute_sorted_fractions(case) * weights).sum(axis=1) / case.lengths).clip(min=0)


@sparsity_metric("lower", name="entropy")
def entropy(case: EvaluationCase) -> FloatArray:
    """The Shannon entropy of the normalized magnitudes of the values, in nats."""
    return entr(_compute_sorted_fractions(case)).sum(axis=1)


@sparsity_metric("lower", name="features_needed", is_default=True)
def features_needed(case: EvaluationCase, share: float = 0.9) -> IntArray:
    """The smallest number of features that account for most (by default 90%) of total magnitude.

    Args:
        share: The fraction of the total magnitude to account for, in (0, 1].
    """
    if not 0 < share <= 1:
        raise InputError(f"share must be above 0 and at most 1, not {share!r}.")
    fractions = _compute_sorted_fractions(case)
    preceding_totals = fractions.cumsum(axis=1) - fractions
    return ((preceding_totals < share - 1e-12) & (fractions > 0)).sum(axis=1)


@sparsity_metric("lower", name="effective_complexity")
def effective_complexity(case: EvaluationCase, threshold: float = 0.01) -> IntArray:
    """The number of features whose magnitude exceeds a fraction (by default 1%) of the largest.

    Args:
        threshold: That fraction of the row's largest magnitude.
    """
    fractions = _compute_sorted_fractions(case)
    return (fractions > threshold * fractions[:, :1]).sum(axis=1)


def _compute_sorted_fractions(case: EvaluationCase) -> FloatArray:
    """Return each row's magnitudes over their sum, in descending order; zeros if the sum is 0."""
    magnitudes = -np.sort(-np.abs(case.normalize_units(case.values)), axis=1)
    return safe_divide(magnitudes, magnitudes.sum(axis=1, keepdims=True), 0)
