"""Sampled Shapley values with 100 background rows, on tree models, whose exact values are known.

Peers run at their default budgets. xaudit uses the fewest samples that are at least as accurate.
"""

from bisect import bisect_left
from functools import partial

import numpy as np
import shap
import shapiq

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, RowCounter, compute_relative_error

ROW_COUNT = 8
# In increasing order of cost. As with the peers, every row gets the whole budget.
BUDGETS = [
    {"samples": samples, "tolerance": 1e-6}
    for samples in [116, *range(200, 500, 25), *range(500, 1700, 100)]
]
SETTINGS = [("german", "forest"), ("taiwan", "xgboost"), ("ames", "lightgbm"), ("adult", "xgboost")]


def run_kernel_shap(predict, background, X):
    np.random.seed(0)  # noqa: NPY002
    return shap.KernelExplainer(predict, background).shap_values(X, l1_reg=False, silent=True)


def run_permutation_shap(predict, background, X):
    return shap.PermutationExplainer(predict, background, seed=0)(X, silent=True).values


def run_shapiq(predict, background, X):
    feature_count = X.shape[1]
    imputer = shapiq.MarginalImputer(
        predict, background, sample_size=len(background), random_state=0
    )
    approximator = shapiq.KernelSHAP(feature_count, pairing_trick=True, random_state=0)
    results = [approximator.approximate(2 * feature_count + 2048, imputer.fit(row)) for row in X]
    return np.array([result.get_n_order_values(1) for result in results])


# name: (function, target speed-up)
PEERS = {
    "shap Kernel": (run_kernel_shap, 10),
    "shapiq": (run_shapiq, 10),
    "shap Permutation": (run_permutation_shap, 5),
}


def run_xaudit(model, X, **options):
    return xaudit.explain(model, X, **options).values


def predict_margin(model, X):
    return model.predict(X, output_margin=True)


def match_peer_error(explain, run_peer, expected):
    """Bind `explain` to the cheapest of `BUDGETS` whose error is at most that of `run_peer`."""
    peer_error = compute_relative_error(run_peer(), expected)
    index = bisect_left(
        BUDGETS,
        True,
        hi=len(BUDGETS) - 1,
        key=lambda budget: compute_relative_error(explain(**budget), expected) <= peer_error,
    )
    return partial(explain, **BUDGETS[index])


def iter_comparisons():
    for name, family in SETTINGS:
        fitted = tables.fit_model(name, family, ROW_COUNT)
        background = fitted.X_train[:100]
        if family == "xgboost":  # its exact values explain the margin
            predict = partial(predict_margin, fitted.model)
            row_counter = RowCounter(fitted.model, "predict")
        else:
            predict = fitted.predict_target
            row_counter = fitted.row_counter
        explain = partial(
            run_xaudit, fitted.model, fitted.X, background=background, target=fitted.target
        )
        expected = explain(exact=True)
        for peer_name, (function, target_speedup) in PEERS.items():
            run_peer = partial(function, predict, background, fitted.X)
            yield Comparison(
                "Black-box Shapley",
                f"{name}, {family}",
                match_peer_error(partial(explain, exact=False), run_peer, expected),
                {peer_name: (run_peer, target_speedup)},
                partial(compute_relative_error, expected=expected),
                row_counter,
            )
