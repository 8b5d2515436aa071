"""Default audits of 50,000 rows of a booster, against explaining those rows once.

The target is at most four times the explanations' time plus 5 s, so a speed-up of a quarter meets
it.
"""

from functools import partial

import numpy as np

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison

ROW_COUNT = 50_000
TRAIN_COUNT = 2000
TARGET_SPEEDUP = 0.25
DEFAULT_METHODS = ("shap", "lime")
SETTINGS = [("adult", "lightgbm"), ("california", "xgboost"), ("taiwan", "lightgbm")]


def explain_once(model, X, background):
    for method in DEFAULT_METHODS:
        xaudit.explain(model, X, method, background=background, progress=False)


def build_comparison(name, family):
    dataset = tables.load_dataset(name).to_numeric()
    X_train, y_train, X, y = dataset.split_rows(15_000, TRAIN_COUNT, seed=0)
    rng = np.random.default_rng(0)
    row_indices = rng.integers(len(X), size=ROW_COUNT)
    X = X[row_indices] + rng.normal(0, 0.01, (ROW_COUNT, X.shape[1]))  # makes the rows distinct
    model = tables.build_estimator(family, dataset.is_regression, tree_count=50)
    model.fit(X_train, y_train)
    return Comparison(
        f"Default audit, {ROW_COUNT:,} rows",
        f"{name}, {family}",
        partial(xaudit.audit, model, X, y[row_indices], train=(X_train, y_train), progress=False),
        {"explaining once": (partial(explain_once, model, X, X_train), TARGET_SPEEDUP)},
    )


def iter_comparisons():
    for setting in SETTINGS:
        yield build_comparison(*setting)
