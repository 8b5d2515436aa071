"""Models refitted on fresh samples of one distribution, with or without a planted change."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from scipy.special import expit
from sklearn.datasets import load_breast_cancer, load_diabetes

import xaudit
from benchmarks.tables import Dataset, build_estimator, load_dataset

AUDITED_ROW_COUNT = 200
BACKGROUND_ROW_COUNT = 30  # for Shapley values, whose cost grows with it
METHOD_LABEL = "method"
METHODS = {
    "shap": "shap",
    "sampled shap": xaudit.method("shap", exact=False, samples=8),
    "lime": xaudit.method("lime", samples=500),
    "lime, 30 background rows": xaudit.method("lime", samples=500),
}
_BUNDLED_DATASETS = {
    "breast cancer": (load_breast_cancer, False),
    "diabetes": (load_diabetes, True),
}
_FAMILY_OPTIONS = {
    "linear": {},
    "lightgbm": {"tree_count": 50, "num_leaves": 15, "n_jobs": 1},
    "xgboost": {"tree_count": 50, "max_depth": 3, "n_jobs": 1},
    "forest": {"tree_count": 20, "max_depth": 6, "max_features": 0.4},
}


@dataclass(frozen=True)
class Population:
    """A dataset as a distribution, with an additive model of its labels to plant changes in.

    Attributes:
        terms: Each feature's centered term, of shape (row_count, feature_count).
    """

    dataset: Dataset
    terms: np.ndarray
    intercept: float

    def get_feature_index(self, rank):
        """Return the index of the feature whose term has this rank by magnitude, from 0."""
        return np.argsort(-np.abs(self.terms).mean(axis=0))[rank]

    def sample_rows(self, row_count, rng, factors=None):
        """Draw (X, y) with replacement. With `factors`, y follows the terms times those factors."""
        indices = rng.integers(len(self.terms), size=row_count)
        X, y = self.dataset.X[indices], self.dataset.y[indices]
        if factors is None:
            return X, y
        scores = self.intercept + self.terms[indices] @ factors
        if self.dataset.is_regression:
            residuals = self.dataset.y - self.intercept - self.terms.sum(axis=1)
            return X, scores + rng.choice(residuals, row_count)
        return X, (rng.random(row_count) < expit(scores)).astype(int)


@cache
def load_population(name):
    """Load one of the real datasets, or "synthetic": a logistic model of six normal features."""
    if name == "synthetic":
        rng = np.random.default_rng(0)
        X = rng.normal(size=(50_000, 6))
        terms = X * [1.5, -1, 0.8, 0.5, 0.2, 0]
        y = (rng.random(len(X)) < expit(terms.sum(axis=1))).astype(int)
        return Population(Dataset(X, y), terms, 0)
    if name in _BUNDLED_DATASETS:
        load_table, is_regression = _BUNDLED_DATASETS[name]
        X, y = load_table(return_X_y=True, as_frame=True)
        dataset = Dataset(X, y.to_numpy(), is_regression).to_numeric()
    else:
        dataset = load_dataset(name).to_numeric()
    stump_class = LGBMRegressor if dataset.is_regression else LGBMClassifier
    stumps = stump_class(n_estimators=200, num_leaves=2, verbose=-1, n_jobs=1)
    contributions = stumps.fit(dataset.X, dataset.y).predict(dataset.X, pred_contrib=True)
    return Population(dataset, contributions[:, :-1], contributions[0, -1])


def audit_refit(name, family, train_count, method, seed, factors=None):
    """Fit a model to a fresh sample, which is also the source of its background, and audit it.

    Returns:
        The audit of the rows that all refits share, and an explanation of fresh rows.
    """
    population = load_population(name)
    rng = np.random.default_rng(seed)
    X_train, y_train = population.sample_rows(train_count, rng, factors)
    shared_rows, _ = population.sample_rows(AUDITED_ROW_COUNT, np.random.default_rng([0, 1]))
    fresh_rows, _ = population.sample_rows(AUDITED_ROW_COUNT, rng)
    X_train, shared_rows, fresh_rows = (
        pd.DataFrame(rows).add_prefix("x") for rows in (X_train, shared_rows, fresh_rows)
    )
    model = build_estimator(family, population.dataset.is_regression, **_FAMILY_OPTIONS[family])
    model.fit(X_train, y_train)
    options = {
        "background": X_train if method == "lime" else X_train[:BACKGROUND_ROW_COUNT],
        "seed": int(rng.integers(2**31)),
        "workers": 1,
    }
    result = xaudit.audit(
        model,
        shared_rows,
        train=(X_train, y_train),
        methods={METHOD_LABEL: METHODS[method]},
        checks=["sparsity"],
        rosenfeld=True,  # for S, whose refits measure the noise
        progress=False,
        **options,
    )
    return result, xaudit.explain(model, fresh_rows, METHODS[method], **options)
