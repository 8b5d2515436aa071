"""Measure how often certified ranks are wrong, how many are certified, and the cost on a booster.

Run `python -m benchmarks.reason_codes`. Each model is a plain function, so that xaudit has to
sample it. The true ranks come from all coalitions against all background rows.
"""

import argparse
import time
from functools import partial

import numpy as np
from scipy.special import comb
from sklearn.neural_network import MLPRegressor

import xaudit
from benchmarks import tables
from benchmarks.markdown import print_header, print_row

TOP_K = 3
# The dataset, the model family, and the numbers of features and of background rows.
SCENARIOS = [
    ("german", "mlp", 12, 100),
    ("german", "lightgbm", 20, 700),
    ("adult", "mlp", 10, 500),
    ("adult", "lightgbm", 14, 2000),
    ("taiwan", "lightgbm", 23, 1000),
]


def enumerate_shapley_values(predict, X, background):
    """Return exact values of shape (row_count, feature_count), from the definition."""
    feature_count = X.shape[1]
    coalitions = (np.arange(2**feature_count)[:, None] >> np.arange(feature_count) & 1).astype(bool)
    other_counts = coalitions.sum(axis=1, keepdims=True) - coalitions
    weights = np.where(coalitions, 1, -1) / (feature_count * comb(feature_count - 1, other_counts))

    def evaluate_coalitions(row, batch):
        mixed = np.where(batch[:, None], row, background).reshape(-1, feature_count)
        return predict(mixed).reshape(len(batch), -1).mean(axis=1)

    batches = np.array_split(coalitions, 64)
    scores = [np.concatenate([evaluate_coalitions(row, batch) for batch in batches]) for row in X]
    return np.array(scores) @ weights


def build_scenario(name, family, feature_count, background_count, row_count):
    """Return a black-box function, the rows, the background and the exact values."""
    X_train, y_train, X, _ = (
        tables.load_dataset(name).to_numeric().split_rows(row_count, 5000, seed=1)
    )
    X_train = X_train[:, :feature_count]
    X = X[:, :feature_count]
    background = X_train[:background_count]
    if family == "mlp":
        model = MLPRegressor(hidden_layer_sizes=(24,), max_iter=2000, random_state=0)
        predict = model.fit(X_train, y_train).predict
        return predict, X, background, enumerate_shapley_values(predict, X, background)
    # Too many coalitions to enumerate. The tests compare the tree route with brute force.
    model = tables.build_estimator(family, True, 30).fit(X_train, y_train)
    exact_values = xaudit.explain(model, X, background=background, exact=True).values
    return model.booster_.predict, X, background, exact_values


def measure_certification(row_count):
    print_header(
        [
            *("Data", "Model", "Features", "Background rows"),
            *("Certified", "Certified and wrong", "Evaluations per row"),
        ]
    )
    for scenario in SCENARIOS:
        predict, X, background, exact_values = build_scenario(*scenario, row_count)
        batch_sizes = []

        def count_and_predict(inputs, predict=predict, batch_sizes=batch_sizes):
            batch_sizes.append(len(inputs))
            return predict(inputs)

        codes = xaudit.compute_reason_codes(
            count_and_predict, X, background=background, top_k=TOP_K, task="regression"
        )
        expected_ids = np.argsort(-exact_values, axis=1)[codes["row"], codes["rank"] - 1]
        is_right = codes["feature"] == [f"x{index}" for index in expected_ids]
        is_right &= exact_values[codes["row"], expected_ids] > 0
        certified_count = codes["certified"].sum()
        true_count = np.minimum((exact_values > 1e-12).sum(axis=1), TOP_K).sum()
        print_row(
            [
                *map(str, scenario),
                f"{certified_count} of {true_count} ({certified_count / true_count:.0%})",
                f"{(codes['certified'] & ~is_right).sum()}",
                f"{round(sum(batch_sizes) / len(X), -3):,.0f}",
            ]
        )


def measure_booster_cost(row_count):
    X_train, y_train, X, _ = tables.load_dataset("taiwan").split_rows(20_000, 10_000, seed=1)
    X = X.sample(row_count, replace=True, random_state=0)
    model = tables.build_estimator("lightgbm", n_jobs=1).fit(X_train, y_train)
    print_header(["Call", "CPU seconds"])
    for function in (xaudit.explain, xaudit.compute_reason_codes):
        call = partial(function, model, background=X_train[:100], target=1, workers=1)
        call(X[:2000])  # loads the compiled kernels
        start_time = time.process_time()
        call(X)
        print_row([function.__name__, f"{time.process_time() - start_time:.1f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50, help="for certification; 0 skips it")
    parser.add_argument("--booster-rows", type=int, default=100_000, help="0 skips the timing")
    arguments = parser.parse_args()
    if arguments.rows:
        measure_certification(arguments.rows)
    if arguments.booster_rows:
        measure_booster_cost(arguments.booster_rows)


if __name__ == "__main__":
    main()
