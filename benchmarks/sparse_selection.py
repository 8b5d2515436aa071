"""Measure DeepPINK and the attribution prior: `python -m benchmarks.sparse_selection`."""

import argparse

import numpy as np
import torch
from scipy.linalg import toeplitz
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from benchmarks.markdown import print_header, print_row
from xaudit.interpretable import AttributionPriorClassifier, DeepPinkSelector
from xaudit.interpretable.attribution_prior import compute_gini

COLUMN_COUNT = 60
# The target without noise, from the relevant columns times random signs.
SIGNALS = {
    "linear": lambda terms: 0.2 * terms.sum(axis=1),
    "nonlinear": lambda terms: (
        0.5 * np.tanh(terms[:, 5:]).sum(axis=1) + np.abs(terms[:, :5]).sum(axis=1)
    ),
    "none": lambda terms: np.zeros(len(terms)),
}


def make_correlated_data(signal, seed, row_count=1000, relevant_count=20):
    """Return Gaussian X with correlations 0.5 ** |i - j|, y, and the relevant columns' mask."""
    rng = np.random.default_rng(seed)
    factor = np.linalg.cholesky(toeplitz(0.5 ** np.arange(COLUMN_COUNT)))
    X = rng.normal(size=(row_count, COLUMN_COUNT)) @ factor.T
    is_relevant = rng.permutation(COLUMN_COUNT) < relevant_count
    terms = X[:, is_relevant] * rng.choice([-1, 1], relevant_count)
    y = SIGNALS[signal](terms) + rng.normal(size=row_count)
    return X, y, is_relevant & (signal != "none")


def measure_selection(signal, seed, **parameters):
    """Return the false discovery proportion and the power of one selection."""
    X, y, is_relevant = make_correlated_data(signal, seed)
    is_selected = DeepPinkSelector(random_state=seed, **parameters).fit(X, y).get_support()
    false_proportion = (is_selected & ~is_relevant).sum() / max(is_selected.sum(), 1)
    return false_proportion, (is_selected & is_relevant).sum() / max(is_relevant.sum(), 1)


def make_sparse_labels(seed):
    """Return correlated X, and binary labels that depend on 5 of its columns."""
    X, _, is_relevant = make_correlated_data("linear", seed, relevant_count=5)
    first, second, *others = X[:, is_relevant].T
    return X, first * second + sum(others) > 0


def measure_sparsity(X, y, seed, **parameters):
    """Return the held-out accuracy, and the Gini coefficient of the columns' attributions."""
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, random_state=seed)
    model = AttributionPriorClassifier(random_state=seed, **parameters).fit(X_train, y_train)
    magnitudes = np.abs(model.explain_predictions(X_test[:100])["values"]).mean(axis=0)
    return model.score(X_test, y_test), compute_gini(torch.tensor(magnitudes)).item()


def format_means(samples):
    """Format the mean and standard error of each column of (seed_count, column_count) samples."""
    errors = np.std(samples, axis=0, ddof=1) / np.sqrt(len(samples))
    means = np.mean(samples, axis=0)
    return [f"{mean:.3f} ± {error:.3f}" for mean, error in zip(means, errors, strict=True)]


def report_knockoffs(seeds):
    print_header(["Signal", "False discovery rate", "Power"])
    for signal in SIGNALS:
        print_row([signal, *format_means([measure_selection(signal, seed) for seed in seeds])])


def report_prior(seeds):
    datasets = {
        "synthetic": make_sparse_labels,
        "breast cancer": lambda _: load_breast_cancer(return_X_y=True),
    }
    print_header(["Data", "Accuracy", "With prior", "Difference", "Gini", "With prior"])
    for name, load_data in datasets.items():
        samples = []
        for seed in seeds:
            X, y = load_data(seed)
            plain_accuracy, plain_gini = measure_sparsity(X, y, seed, prior_weight=0)
            accuracy, gini = measure_sparsity(X, y, seed)
            samples.append([plain_accuracy, accuracy, accuracy - plain_accuracy, plain_gini, gini])
        print_row([name, *format_means(samples)])


def main():
    reports = {"knockoffs": report_knockoffs, "prior": report_prior}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", choices=reports)
    parser.add_argument("--seeds", type=int, default=50, help="the number of seeds")
    arguments = parser.parse_args()
    reports[arguments.report](range(arguments.seeds))


if __name__ == "__main__":
    main()
