"""Additive models, whose true attributions are a second oracle for the calibration of verdicts."""

import numpy as np
import pandas as pd

import xaudit
from benchmarks import tables

FAMILIES = ("coefficients", "neural_additive", "ebm")
ERROR_BIN_EDGES = (-np.inf, 0.05, 0.15, 0.3, 0.6, np.inf)


def build_estimator(family, is_regression, seed):
    """Build an unfitted model of one of `FAMILIES`, with no interaction terms."""
    if family == "coefficients":
        return tables.build_estimator("linear", is_regression)
    suffix = "Regressor" if is_regression else "Classifier"
    if family == "ebm":
        from interpret import glassbox

        estimator_class = getattr(glassbox, f"ExplainableBoosting{suffix}")
        options = {"interactions": 0, "outer_bags": 1, "max_bins": 32, "max_rounds": 200}
        return estimator_class(**options, n_jobs=1, random_state=seed)
    from xaudit import interpretable

    return getattr(interpretable, f"NeuralAdditive{suffix}")(max_iter=200, random_state=seed)


def compute_true_values(task):
    """Return the exact Shapley values: each term less its mean over the background."""
    read_terms = xaudit.method("intrinsic")
    mean_terms = [
        read_terms(task.with_new_inputs(task.background.inputs, output_index)).flat.mean(axis=0)
        for output_index in range(task.output_spec.output_count)
    ]
    return read_terms(task).flat - np.array(mean_terms)[task.output_indices]


def compute_true_error(values, true_values):
    """Return the relative distance from the true values, after the best positive rescaling.

    It is 0 for any positive multiple of them, and 1 for unrelated or negated values.
    """
    factor = max(np.vdot(values, true_values), 0) / (np.vdot(values, values) or 1)
    return np.linalg.norm(factor * values - true_values) / np.linalg.norm(true_values)


def print_verdicts_by_true_error(verdicts):
    """Count the verdicts in bins of the true error, for the methods whose fidelity was checked."""
    is_unchecked = verdicts.family.isin(["blind to the model", "randomization is fooled"])
    verdicts = verdicts[~is_unchecked]
    error_bins = pd.cut(verdicts.true_error.astype(float), ERROR_BIN_EDGES)
    print(f"\nBy true error\n{pd.crosstab(error_bins, verdicts.verdict).to_string()}")
