"""SHAP on tree ensembles. The error of an exact algorithm is its maximum additivity error."""

from functools import partial

import numpy as np
import shap

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error

# (workload, dataset, family, row_count, background_count, peer_row_count, target_speedup)
EXACT_WORKLOADS = [
    ("Exact SHAP, 2,000 rows", "california", "xgboost", 2000, 100, 500, 3),
    ("Exact SHAP, 2,000 rows", "taiwan", "lightgbm", 2000, 100, 500, 3),
    ("The same, 10,000 background rows", "california", "xgboost", 2000, 10_000, 20, 100),
    ("The same, 10,000 background rows", "taiwan", "lightgbm", 2000, 10_000, 20, 100),
    ("Deep forest, 100 rows", "california", "forest", 100, 100, 100, 1),
    ("Deep forest, 100 rows", "ames", "forest", 100, 100, 100, 1),
    ("Deep forest, 1 row", "adult", "forest", 1, 100, 1, 1),
]


def build_tree_explainer(model, background):
    masker = shap.maskers.Independent(background, max_samples=len(background))
    return shap.TreeExplainer(model, masker, feature_perturbation="interventional")


def compute_xaudit_totals(fitted, background, X):
    """Return each row's base value plus the sum of xaudit's values."""
    explanation = xaudit.explain(fitted.model, X, background=background, target=fitted.target)
    return explanation.values.sum(axis=1) + explanation.base_values


def compute_shap_totals(fitted, background, X):
    """Return each row's base value plus the sum of the shap package's values."""
    explainer = build_tree_explainer(fitted.model, background)
    values = explainer.shap_values(X, check_additivity=False)
    totals = values.sum(axis=1) + explainer.expected_value
    return totals if totals.ndim == 1 else totals[:, 1]


def build_exact_comparison(
    workload, name, family, row_count, background_count, peer_row_count, target_speedup
):
    fitted = tables.fit_model(name, family, row_count)
    background = fitted.X_train[:background_count]
    predictions = xaudit.explain(
        fitted.model, fitted.X, background=background[:1], target=fitted.target
    ).prediction
    run_peer = partial(compute_shap_totals, fitted, background, fitted.X[:peer_row_count])
    return Comparison(
        workload,
        f"{name}, {family}",
        partial(compute_xaudit_totals, fitted, background, fitted.X),
        {"shap Tree": (run_peer, target_speedup)},
        lambda totals: np.abs(totals - predictions[: len(totals)]).max(),
        peer_fraction=peer_row_count / row_count,
    )


def build_sampled_comparison():
    """Compare approximations. shap's time is linear in the background, so it uses 500 rows."""
    fitted = tables.fit_model("california", "forest", 100, train_count=16_000)
    explain = partial(xaudit.explain, fitted.model, fitted.X, background=fitted.X_train)

    def run_peer():
        explainer = build_tree_explainer(fitted.model, fitted.X_train[:500])
        return explainer.shap_values(fitted.X, check_additivity=False)

    return Comparison(
        "Deep forest, 100 rows, 16,000 background rows",
        "california, forest",
        lambda: explain().values,
        {"shap Tree": (run_peer, 1)},
        partial(compute_relative_error, expected=explain(exact=True).values),
    )


def iter_comparisons():
    for workload in EXACT_WORKLOADS:
        yield build_exact_comparison(*workload)
    yield build_sampled_comparison()
