"""SAGE values. The package has its defaults, and the reference is a far longer run of xaudit."""

from functools import partial

import sage

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error

BACKGROUND_ROW_COUNT = 128
LABELED_ROW_COUNT = 500
TRAINING_ROW_COUNT = 2000
REFERENCE_OPTIONS = {"tolerance": 0.008, "samples": 2**18, "seed": 1}


def run_sage_package(estimator_class, fitted, y):
    imputer = sage.MarginalImputer(fitted.predict, fitted.X_train[:BACKGROUND_ROW_COUNT])
    loss = "mse" if fitted.is_regression else "cross entropy"
    return estimator_class(imputer, loss, random_state=0)(fitted.X, y, bar=False).values


def run_xaudit(fitted, y, **options):
    options |= {"background": fitted.X_train[:BACKGROUND_ROW_COUNT], "labelled": (fitted.X, y)}
    return xaudit.explain(fitted.model, fitted.X[:1], "sage", progress=False, **options).values[0]


def iter_comparisons():
    # Each tolerance makes xaudit at least as accurate as the package. The default is 0.03.
    for name, family, tolerance in [
        ("california", "xgboost", 0.03),
        ("wine", "linear", 0.03),
        ("penguins", "forest", 0.005),
    ]:
        test_count = min(LABELED_ROW_COUNT, len(tables.load_dataset(name).y) // 2)
        fitted = tables.fit_model(name, family, test_count, TRAINING_ROW_COUNT, tree_count=30)
        *_, y = tables.load_dataset(name).split_rows(test_count, TRAINING_ROW_COUNT, seed=1)
        yield Comparison(
            f"SAGE, {test_count} labeled rows",
            f"{name}, {family}",
            partial(run_xaudit, fitted, y, tolerance=tolerance),
            {
                f"sage {estimator.__name__}": (partial(run_sage_package, estimator, fitted, y), 3)
                for estimator in (sage.PermutationEstimator, sage.KernelEstimator)
            },
            partial(compute_relative_error, expected=run_xaudit(fitted, y, **REFERENCE_OPTIONS)),
            fitted.row_counter,
        )
