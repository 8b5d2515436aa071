"""Shapley values of a support vector machine's decision function, with 100 background rows."""

from functools import partial

from sklearn.svm import SVC, SVR

from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error
from benchmarks.suites.black_box import (
    ROW_COUNT,
    match_peer_error,
    run_permutation_shap,
    run_xaudit,
)


def iter_comparisons():
    for name in ("german", "ames"):
        dataset = tables.load_dataset(name).to_numeric()
        X_train, y_train, X, _ = dataset.split_rows(ROW_COUNT, 2000, seed=1)
        model = (SVR() if dataset.is_regression else SVC()).fit(X_train, y_train)
        background = X_train[:100]
        target = None if dataset.is_regression else 1
        explain = partial(run_xaudit, model, X, background=background, target=target)
        predict = model.predict if dataset.is_regression else model.decision_function
        run_peer = partial(run_permutation_shap, predict, background, X)
        expected = explain(tolerance=0.001, samples=20_000, seed=1)
        yield Comparison(
            f"SHAP of an SVM, {ROW_COUNT} rows",
            name,
            match_peer_error(explain, run_peer, expected),
            {"shap Permutation": (run_peer, 5)},
            partial(compute_relative_error, expected=expected),
        )
