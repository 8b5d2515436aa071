"""Measure the optimality gap of the built-in counterfactual search on german_credit.

Run `python -m benchmarks.optimality`. The excess distance is over the rows for which the search
finds a counterfactual and the solver proves the optimum.
"""

import argparse
from functools import partial

from sklearn.neural_network import MLPClassifier

import xaudit
from benchmarks import tables
from benchmarks.markdown import print_header, print_row

CONSTRAINTS = {"immutable": ["personal_status_sex", "foreign_worker"], "only_rise": ["age"]}
ESTIMATOR_FACTORIES = {
    "logistic regression": partial(tables.build_estimator, "linear"),
    "forest, 100 trees of depth 6": partial(tables.build_estimator, "forest", max_depth=6),
    "forest, 100 full trees": partial(tables.build_estimator, "forest"),
    "LightGBM, 100 trees": partial(tables.build_estimator, "lightgbm"),
    "ReLU network, 16 + 16": partial(
        MLPClassifier, (16, 16), alpha=0.5, max_iter=1000, random_state=0
    ),
}
COLUMN_NAMES = (
    *("Model", "Rows proven", "Search finds none"),
    *("Within 1%", "Mean excess distance", "Largest"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    X_train, y_train, X, _ = tables.load_dataset("german").split_rows(arguments.rows, 800, seed=1)
    print_header(COLUMN_NAMES)
    for name, build_estimator in ESTIMATOR_FACTORIES.items():
        model = tables.build_one_hot_pipeline(build_estimator()).fit(X_train, y_train)
        explanation = xaudit.explain(model, X, "counterfactual", background=X_train, **CONSTRAINTS)
        gaps = xaudit.metrics.optimality_gap(
            explanation, model, seconds=arguments.seconds, background=X_train
        )
        excess = 1 / (1 - gaps[gaps < 1]) - 1
        texts = [name, f"{(gaps <= 1).sum()} of {len(X)}", f"{(gaps == 1).sum()}"]
        if len(excess):
            texts += [f"{(excess < 0.01).sum()}", f"{excess.mean():.1%}", f"{excess.max():.0%}"]
        print_row(texts)


if __name__ == "__main__":
    main()
