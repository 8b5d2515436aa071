"""Knockoffs are exchangeable with their columns, and DeepPINK controls false discoveries."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import zscore
from sklearn.preprocessing import quantile_transform

pytest.importorskip("torch")

from benchmarks.sparse_selection import make_correlated_data, measure_selection
from xaudit.errors import InputError
from xaudit.interpretable import DeepPinkSelector
from xaudit.interpretable.knockoffs import check_gaussian, compute_threshold, sample_knockoffs


def make_gaussian_inputs(seed=0, row_count=1000):
    return zscore(make_correlated_data("none", seed, row_count)[0][:, :12])


def test_swapping_columns_with_knockoffs_preserves_sample_moments():
    inputs = make_gaussian_inputs(row_count=25)
    paired = np.hstack([inputs, sample_knockoffs(inputs, np.random.default_rng(0))])
    swapped = paired.copy()
    swapped[:, [0, 5, 12, 17]] = paired[:, [12, 17, 0, 5]]
    assert paired.mean(axis=0) == approx(0, abs=1e-9)
    assert swapped.T @ swapped == approx(paired.T @ paired, abs=1e-9)


def test_collinear_pair_leaves_other_knockoffs_uncorrelated():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 5))
    inputs[:, 1] = inputs[:, 0] + 0.01 * inputs[:, 1]
    inputs = zscore(inputs)
    correlations = (inputs * sample_knockoffs(inputs, rng)).mean(axis=0)
    assert correlations == approx([1, 1, 0, 0, 0], abs=0.02)


@pytest.mark.parametrize(("rate", "expected"), [(0.1, np.inf), (0.25, 5), (0.35, 2), (0.5, 1)])
def test_threshold_is_smallest_with_estimated_rate_within_bound(rate, expected):
    statistics = np.array([8, 7, 6, 5, -4, 3, 2, -1, 0], dtype=float)
    assert compute_threshold(statistics, rate) == expected


def test_statistic_changes_sign_when_column_is_swapped_with_knockoff():
    inputs = make_gaussian_inputs(row_count=200)
    targets = inputs[:, :1] + np.abs(inputs[:, 1:2])
    swapped = inputs.copy()
    swapped[:, [0, 6]] = inputs[:, [6, 0]]
    selector = DeepPinkSelector(max_iter=20, random_state=0)
    original_statistics = selector._compute_statistics(inputs, targets)
    expected = original_statistics * [-1, 1, 1, 1, 1, 1]
    assert selector._compute_statistics(swapped, targets) == approx(expected, rel=1e-3)


def test_selector_has_power_with_few_false_discoveries():
    """`python -m benchmarks.sparse_selection knockoffs` measures the rate over 50 seeds."""
    samples = [
        measure_selection(signal, seed) for signal in ("linear", "nonlinear") for seed in (0, 1)
    ]
    false_discovery_rate, power = np.mean(samples, axis=0)
    assert false_discovery_rate < 0.2  # the bound, plus two standard errors of four selections
    assert power > 0.8


@pytest.mark.parametrize("row_count", [30, 300, 3000])
def test_check_gaussian_accepts_gaussian_rows(row_count):
    for seed in range(10):
        check_gaussian(make_gaussian_inputs(seed, row_count), list("abcdefghijkl"))


@pytest.mark.parametrize(
    ("derive_column", "message"),
    [
        (lambda X: X[:, 0] > 0, "Gaussian columns, but .*x0"),
        (lambda X: np.exp(X[:, 0]), "Gaussian columns, but .*x0"),
        (lambda X: X[:, 0] + np.abs(X[:, 8]), "depends nonlinearly"),
        (
            lambda X: quantile_transform(X[:, [4]] * X[:, [8]], output_distribution="normal")[:, 0],
            "depends nonlinearly",
        ),
        (lambda X: X[:, 1] - X[:, 2], "linearly independent"),
        (lambda X: 1, "linearly independent"),
    ],
    ids=["binary", "skewed", "nonlinear", "product", "collinear", "constant"],
)
def test_selector_refuses_non_gaussian_columns(derive_column, message):
    X = make_gaussian_inputs()
    X[:, 0] = derive_column(X)
    with pytest.raises(InputError, match=message):
        DeepPinkSelector().fit(X, X[:, 1])


def test_selector_refuses_too_few_rows():
    X = make_gaussian_inputs(row_count=24)
    with pytest.raises(InputError, match="need more than 24"):
        DeepPinkSelector().fit(X, X[:, 1])


def test_selector_warns_when_too_few_columns_allow_no_selection():
    X = make_gaussian_inputs()[:, :9]
    with pytest.warns(UserWarning, match="at least 10 columns"):
        selector = DeepPinkSelector(max_iter=10).fit(X, X.sum(axis=1))
    assert not selector.get_support().any()
