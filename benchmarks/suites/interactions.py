"""Exact interventional interaction values of trees, against shapiq, woodelf and shap.

Each side starts from the fitted model. The error is the distance of two rows' pairs from those of
all coalitions of the model, or from shapiq's if there are too many. shap computes only
path-dependent interactions, which are other values. shapiq's time is proportional to the rows, so
it explains some of them, and its time beyond the setup is scaled up.
"""

from functools import partial

import numpy as np
import pandas as pd
import shap
import shapiq
from woodelf import WoodelfExplainer

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error
from xaudit.results.interactions import get_pair_values, list_pairs

ROW_COUNT = 500
BACKGROUND_ROW_COUNT = 100
SHAPIQ_ROW_COUNT = 50
MAX_ENUMERATED_FEATURES = 12
SETTINGS = [
    ("taiwan", "lightgbm", {}),
    ("california", "xgboost", {}),
    ("wine", "forest", {"max_depth": 6}),
]


def run_xaudit(fitted, background):
    options = {"background": background, "target": fitted.target, "progress": False}
    return xaudit.explain(fitted.model, fitted.X, "shap_interactions", **options).interaction_values


def run_shapiq(model, background, X):
    options = {"mode": "interventional", "reference_dataset": background, "backend": "shapiq"}
    results = shapiq.TreeExplainer(model, index="SII", max_order=2, **options).explain_X(X)
    return np.array([result.get_n_order_values(2) / 2 for result in results])


def run_woodelf(model, background, X):
    explainer = WoodelfExplainer(model, pd.DataFrame(background))
    return explainer.shap_interaction_values(pd.DataFrame(X), verbose=False)


def run_shap(model, X):
    return shap.TreeExplainer(model).shap_interaction_values(X)


def compute_expected(fitted, background):
    X = fitted.X[:2]
    if X.shape[1] > MAX_ENUMERATED_FEATURES:
        return run_shapiq(fitted.model, background, X)
    options = {"background": background, "exact": True, "progress": False}
    return xaudit.explain(
        fitted.predict_target, X, "shap_interactions", **options
    ).interaction_values


def compute_pair_error(expected, matrices):
    pairs = list_pairs(expected.shape[1])
    return compute_relative_error(*(get_pair_values(item, pairs) for item in (matrices, expected)))


def iter_comparisons():
    for name, family, options in SETTINGS:
        fitted = tables.fit_model(name, family, ROW_COUNT, train_count=5000, **options)
        model = fitted.model
        background = fitted.X_train[:BACKGROUND_ROW_COUNT]
        build_comparison = partial(
            Comparison,
            f"Tree interactions, {len(fitted.X):,} × {len(background)} background rows",
            f"{name}, {family}",
            partial(run_xaudit, fitted, background),
            compute_error=partial(compute_pair_error, compute_expected(fitted, background)),
        )
        yield build_comparison(
            {
                "woodelf": (partial(run_woodelf, model, background, fitted.X), 2),
                "shap Tree, path-dependent": (partial(run_shap, model, fitted.X), 2),
            }
        )
        yield build_comparison(
            {"shapiq": (partial(run_shapiq, model, background, fitted.X[:SHAPIQ_ROW_COUNT]), 2)},
            peer_fraction=SHAPIQ_ROW_COUNT / len(fitted.X),
            peer_setups={"shapiq": partial(run_shapiq, model, background, fitted.X[:1])},
        )
