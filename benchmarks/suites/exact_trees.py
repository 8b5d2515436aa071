"""Exact tree SHAP from 1 to 100,000 rows and background rows, against shap, shapiq and woodelf.

Each side starts from the fitted model. shap and shapiq take time in proportion to rows times
background rows, so above `MAX_PAIRS` they explain some of the rows. Their time beyond reading the
model is then scaled up.
"""

from functools import partial

import numpy as np
import pandas as pd
import shapiq
from woodelf import WoodelfExplainer

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison
from benchmarks.suites.trees import build_tree_explainer

MAX_PAIRS = 10_000
SIZES = [(1, 1), (1, 100), (100, 1), (100, 100), (1, 100_000), (100_000, 1), (100_000, 100_000)]
SETTINGS = [
    ("taiwan", "lightgbm", {}),
    ("california", "xgboost", {}),
    ("wine", "forest", {"max_depth": 6}),
]


def resample_rows(X, row_count, seed):
    """Draw rows, each with half of its values from another row, so that few are duplicates."""
    rng = np.random.default_rng(seed)
    first, second = X[rng.integers(len(X), size=(2, row_count))]
    return np.where(rng.random(first.shape) < 0.5, first, second)


def run_shap(model, background, X):
    return build_tree_explainer(model, background).shap_values(X, check_additivity=False)


def run_shapiq(model, background, X):
    options = {"mode": "interventional", "reference_dataset": background, "backend": "shapiq"}
    explainer = shapiq.TreeExplainer(model, **options)
    return [explainer.explain(row) for row in X]


def run_woodelf(model, background, X):
    explainer = WoodelfExplainer(model, pd.DataFrame(background))
    return explainer.shap_values(pd.DataFrame(X), verbose=False)


def iter_comparisons():
    for name, family, options in SETTINGS:
        fitted = tables.fit_model(name, family, 1, train_count=5000, **options)
        for row_count, background_count in SIZES:
            X = resample_rows(fitted.X_train, row_count, seed=0)
            background = resample_rows(fitted.X_train, background_count, seed=1)
            yield from iter_size_comparisons(f"{name}, {family}", fitted.model, X, background)


def iter_size_comparisons(setting, model, X, background):
    target_speedup = 2 if len(X) >= 100 else 1
    build_comparison = partial(
        Comparison,
        f"Exact SHAP, {len(X):,} × {len(background):,} background rows",
        setting,
        partial(xaudit.explain, model, X, background=background, exact=True, progress=False),
    )
    yield build_comparison(
        {"woodelf": (partial(run_woodelf, model, background, X), target_speedup)}
    )
    peer_background = background[:MAX_PAIRS]
    X_peer = X[: MAX_PAIRS // len(peer_background)]
    runners = {"shap Tree": run_shap, "shapiq": run_shapiq}
    yield build_comparison(
        {
            name: (partial(run_peer, model, peer_background, X_peer), target_speedup)
            for name, run_peer in runners.items()
        },
        peer_fraction=len(X_peer) * len(peer_background) / (len(X) * len(background)),
        peer_setups={
            name: partial(run_peer, model, background[:1], X[:1])
            for name, run_peer in runners.items()
        },
    )
