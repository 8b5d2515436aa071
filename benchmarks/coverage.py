"""Measure the coverage of the 95% confidence intervals: `python -m benchmarks.coverage`.

Each repeat draws new rows and a new seed. The mean over all repeats serves as the true value.
"""

import argparse

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import xaudit
from benchmarks import tables
from xaudit.auditing.checks import CHECKS
from xaudit.metrics import METRICS

ROW_COUNT = 100
SETTINGS = [("california", "lightgbm"), ("adult", "linear")]
DEFAULT_METRICS = [
    name for name, metric in METRICS.items() if metric.is_default and metric.family in CHECKS
]
# With few samples, the sampling error that is common to all rows is large.
METHODS = {
    "exact shap": "shap",
    "sampled shap": xaudit.method("shap", exact=False, samples=8),
    "lime": xaudit.method("lime", samples=300),
}
# Unlike signed values, an importance doesn't cancel over an antithetic pair of randomized models.
UNSIGNED_METHODS = {
    "importance": xaudit.method(lambda model, X, target: abs(X * model.coef_), meaning="importance")
}


def fit_model(name, family):
    """Return a fitted model, its training set, and the population to draw audited rows from."""
    dataset = tables.load_dataset(name).to_numeric()
    X_train, y_train, population, _ = dataset.split_rows(10_000, 500, seed=0)
    model = tables.build_estimator(family, dataset.is_regression, tree_count=15, n_jobs=1)
    return model.fit(X_train, y_train), (X_train, y_train), population


def collect_scores(name, family, methods, options, seeds):
    """Run one audit per seed with `options`, and concatenate their `scores` tables."""
    model, train, population = fit_model(name, family)
    score_tables = []
    for seed in seeds:
        X = population[np.random.default_rng(seed).integers(len(population), size=ROW_COUNT)]
        result = xaudit.audit(
            model,
            X,
            train=train,
            methods=methods,
            perturbations=2,
            seed=seed,
            workers=1,
            progress=False,
            rosenfeld=False,
            **options,
        )
        score_tables.append(result.scores.assign(data=name))
    return pd.concat(score_tables)


def print_coverage(scores):
    """Print the fraction of intervals that contain the true value, by metric and method."""
    # An exact method's `seed_change` is constant, as is a signed method's `model_randomization`.
    scores = scores[scores.high > scores.low]
    true_values = scores.groupby(["data", "method", "metric"])["mean"].transform("mean")
    scores = scores.assign(is_covered=true_values.between(scores.low, scores.high))
    coverage = scores.pivot_table("is_covered", "metric", "method", margins=True)
    print(coverage.to_string(float_format="{:.1%}".format, na_rep=""))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=150)
    parser.add_argument("--early-stopping", action="store_true", help="score the checks' looks")
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    options = {"checks": [], "metrics": DEFAULT_METRICS}
    if arguments.early_stopping:
        options = {"checks": ["stability", "model_randomization", "data_randomization"]}
    experiments = [(*setting, METHODS, options) for setting in SETTINGS]
    if not arguments.early_stopping:
        options = {"checks": [], "metrics": ["model_randomization"]}
        experiments.append(("adult", "linear", UNSIGNED_METHODS, options))
    jobs = [
        delayed(collect_scores)(*experiment, seeds.tolist())
        for experiment in experiments
        for seeds in np.array_split(np.arange(arguments.repeats), 4)
    ]
    print_coverage(pd.concat(Parallel(arguments.jobs)(jobs), ignore_index=True))


if __name__ == "__main__":
    main()
