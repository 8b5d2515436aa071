"""The stratified sample of `audit(sample=)`."""

import numpy as np
import pytest

import xaudit
from xaudit.auditing.row_sampling import sample_strata


def count_sampled_rows(stratum_sizes, sample_size, seed=0):
    stratum_ids = np.repeat(np.arange(len(stratum_sizes)), stratum_sizes)
    row_indices = sample_strata(stratum_ids, sample_size, np.random.default_rng(seed))
    assert (np.diff(row_indices) > 0).all()
    return np.bincount(stratum_ids[row_indices], minlength=len(stratum_sizes))


@pytest.mark.parametrize(
    ("stratum_sizes", "sample_size", "expected"),
    [
        ([600, 400], 100, [60, 40]),
        ([970, 30], 100, [90, 10]),
        ([600, 300, 20], 100, [60, 30, 10]),
        ([996, 4], 100, [96, 4]),
        ([970, 30], 20, [15, 5]),
        ([970, 20, 10], 3, [1, 1, 1]),
        ([7, 3], 50, [7, 3]),
    ],
)
def test_sample_is_proportional_above_minimum_per_stratum(stratum_sizes, sample_size, expected):
    for seed in range(20):
        assert list(count_sampled_rows(stratum_sizes, sample_size, seed)) == expected


def test_sample_is_proportional_on_average_with_more_strata_than_rows():
    stratum_sizes = np.array([200] + [10] * 20 + [1] * 100)
    counts = np.mean([count_sampled_rows(stratum_sizes, 20, seed) for seed in range(300)], axis=0)
    totals = [counts[0], counts[1:21].sum(), counts[21:].sum()]
    np.testing.assert_allclose(totals, [8, 8, 4], atol=0.4)


def test_rows_of_one_stratum_are_equally_likely():
    stratum_ids = np.arange(40) % 2
    samples = [sample_strata(stratum_ids, 10, np.random.default_rng(seed)) for seed in range(1000)]
    np.testing.assert_allclose(np.bincount(np.concatenate(samples)) / 1000, 0.25, atol=0.05)


def test_audit_samples_rare_predicted_class_and_rare_group():
    X = np.random.default_rng(0).uniform(-1, 0, (1000, 2))
    X[:30, 0] = 1
    groups = np.where(np.arange(1000) < 980, "common", "rare")

    def predict_probabilities(inputs):
        positive = 1 / (1 + np.exp(-inputs[:, 0]))
        return np.column_stack([1 - positive, positive])

    options = {"checks": [], "rosenfeld": False, "progress": False, "target": 0}
    result = xaudit.audit(
        predict_probabilities, X, methods={"input": X}, groups=groups, sample=60, **options
    )
    assert len(result.rows) == 60
    assert (result.rows.row < 30).sum() == 10
    assert (result.rows.group == "rare").sum() == 10
    np.testing.assert_array_equal(result.explanations["input"].values, X[result.rows.row])
