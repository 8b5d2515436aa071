"""Discretized LIME. The reference is the lime package at 20 times its default sample count."""

from functools import partial

import numpy as np
from lime.lime_tabular import LimeTabularExplainer

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error, format_row_count

MAX_PEER_ROWS = 40


def run_lime_package(predict, background, X, is_regression, sample_count=5000, seed=0, **options):
    """Run lime without feature selection, its fastest setting that keeps every feature."""
    mode = "regression" if is_regression else "classification"
    explainer = LimeTabularExplainer(
        background, mode=mode, feature_selection="none", random_state=seed, **options
    )
    values = np.zeros(X.shape)
    for row_index, row in enumerate(X):
        explanation = explainer.explain_instance(row, predict, num_samples=sample_count)
        for feature_index, weight in explanation.local_exp[1]:
            values[row_index, feature_index] = weight
    return values


def run_xaudit(fitted, X):
    return xaudit.explain(
        fitted.model, X, "lime", background=fitted.X_train, **fitted.output_options
    ).values


def iter_comparisons():
    for name, family in [
        ("california", "xgboost"),
        ("taiwan", "mlp"),
        ("wine", "forest"),
        ("ames", "linear"),
    ]:
        fitted = tables.fit_model(name, family, test_count=1000, train_count=2000)
        run_peer = partial(
            run_lime_package, fitted.predict, fitted.X_train, is_regression=fitted.is_regression
        )
        expected = run_peer(fitted.X[:4], sample_count=100_000, seed=1)
        for row_count, target_speedup in [(1000, 50), (1, 1.5)]:
            peer_row_count = min(row_count, MAX_PEER_ROWS)
            yield Comparison(
                f"LIME, {format_row_count(row_count)}",
                f"{name}, {family}",
                partial(run_xaudit, fitted, fitted.X[:row_count]),
                {"lime": (partial(run_peer, fitted.X[:peer_row_count]), target_speedup)},
                partial(compute_relative_error, expected=expected),
                fitted.row_counter,
                peer_row_count / row_count,
            )
