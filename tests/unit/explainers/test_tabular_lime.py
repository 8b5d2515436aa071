"""LIME on tables: closed forms, discretization, and the reported standard error."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import compute_relative_error, make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import xaudit

UNIFORM_BACKGROUND = np.random.default_rng(0).random((2000, 2))


def explain_with_lime(model, inputs, background=UNIFORM_BACKGROUND, **options):
    return xaudit.explain(model, inputs, "lime", background=background, **options)


def test_lime_explains_predicted_class_by_default():
    def predict_probabilities(inputs):
        shift = 0.04 * (inputs[:, :1] - 0.9)
        return np.array([0.05, 0.13, 0.82]) + shift * [0, -1, 1]

    explanation = explain_with_lime(predict_probabilities, [[0.9, 0.5]])
    assert explanation.target[0] == 2
    assert explanation.values[0, 0] == pytest.approx(0.02, abs=1e-3)


def test_lime_returns_contributions_if_binned_and_sensitivities_otherwise():
    binned = explain_with_lime(lambda x: 3 * x[:, 0], [[0.1, 0.5]])
    unbinned = explain_with_lime(lambda x: 3 * x[:, 0], [[0.1, 0.5]], binned=False)
    assert binned.meaning == "contribution"
    assert unbinned.meaning == "sensitivity"
    np.testing.assert_allclose(binned.values, [[-1.5, 0]], atol=0.06)
    np.testing.assert_allclose(unbinned.values, [[3, 0]], atol=0.02)


def test_unbinned_lime_centers_samples_on_input():
    background = np.random.default_rng(0).normal(size=(1000, 1))
    explanation = explain_with_lime(lambda x: np.abs(x - 2.5), [[3.0]], background, binned=False)
    assert explanation.values[0, 0] > 0.3


@pytest.mark.parametrize("missing_count", [0, 1])
def test_lime_assigns_missing_values_a_separate_bin(missing_count):
    background = UNIFORM_BACKGROUND.copy()
    background[:missing_count, 0] = np.nan
    row = [[np.nan, 0.9]]
    explanation = explain_with_lime(lambda x: np.nan_to_num(x) @ [3, 1], row, background)
    np.testing.assert_allclose(explanation.values, [[-1.5, 0.5]], atol=0.12)


def test_lime_supports_category_absent_from_background():
    background = pd.DataFrame({"kind": ["a", "b"] * 50, "amount": np.arange(100.0)})
    row = pd.DataFrame({"kind": ["c"], "amount": [3.0]})
    explanation = explain_with_lime(lambda x: 2.0 * (x.kind == "c"), row, background)
    np.testing.assert_allclose(explanation.values, [[2, 0]], atol=0.05)


def test_lime_assigns_minority_value_of_binary_column_a_separate_bin():
    background = np.c_[np.arange(100) > 10, np.arange(100)]
    explanation = explain_with_lime(lambda x: x[:, 0], [[0, 5]], background)
    assert explanation.values[0, 0] == pytest.approx(-1, abs=0.01)


def test_lime_returns_equal_values_for_duplicate_rows():
    explanation = explain_with_lime(lambda x: x.prod(axis=1), [[0.3, 0.8]] * 3)
    assert (explanation.values == explanation.values[0]).all()


def test_lime_returns_zeros_for_constant_model():
    inputs = np.random.default_rng(0).normal(size=(60, 3))
    assert not xaudit.explain(lambda x: np.full(len(x), 0.1), inputs, "lime").values.any()


@pytest.mark.parametrize("binned", [True, False])
def test_lime_samples_only_observed_category_codes(binned):
    codes = np.random.default_rng(0).choice([10, 20, 50, 90, 400, 410], size=(300, 2))
    model = make_pipeline(OneHotEncoder(), LinearRegression()).fit(codes, codes[:, 0])
    magnitudes = np.abs(explain_with_lime(model, codes[:3], codes, binned=binned).values)
    assert (magnitudes[:, 0] > 10 * magnitudes[:, 1]).all()


def test_lime_treats_one_hot_group_as_categorical_feature():
    levels = np.arange(300) % 3
    table = np.c_[np.eye(3)[levels], np.arange(300.0)]
    explanation = explain_with_lime(
        lambda x: x[:, :3] @ [6, 1, 3], table[:1], table, features={"g": [0, 1, 2]}
    )
    np.testing.assert_allclose(explanation.values, [[6 - 2, 0]], atol=0.1)


@pytest.mark.parametrize("binned", [True, False])
def test_lime_standard_error_covers_converged_values(binned):
    X, y = make_mixed_table()
    model = make_encoding_pipeline(GradientBoostingRegressor(n_estimators=20, random_state=0))
    explain_rows = partial(explain_with_lime, model.fit(X, y), X[:8], X, binned=binned)
    expected = explain_rows(samples=100_000, seed=99).values
    runs = [explain_rows(samples=2000, seed=seed) for seed in range(6)]
    assert np.mean([np.abs(run.values - expected) <= 2 * run.error for run in runs]) > 0.9


@pytest.mark.parametrize("binned", [True, False])
def test_lime_samples_until_tolerance_is_reached(binned):
    explain_rows = partial(
        explain_with_lime,
        lambda x: np.sin(6 * x.prod(axis=1)),
        UNIFORM_BACKGROUND[:5],
        binned=binned,
    )
    expected = explain_rows(samples=400_000, seed=9).values
    unrefined_error = compute_relative_error(explain_rows(samples=500).values, expected)
    refined = explain_rows(samples=500, tolerance=0.04)
    assert compute_relative_error(refined.values, expected) < min(0.06, unrefined_error)
    assert np.linalg.norm(refined.error) <= 0.04 * np.linalg.norm(refined.values)


def test_lime_is_accurate_and_calibrated_with_300_features():
    rng = np.random.default_rng(0)
    table = rng.integers(2, size=(400, 300))
    weights = rng.normal(size=300)

    def predict_scores(inputs):
        return inputs @ weights + 8 * (inputs[:, 0] - 0.5) * (inputs[:, 1] - 0.5)

    explanation = explain_with_lime(predict_scores, table[:3], table)
    errors = np.abs(explanation.values - weights * (2 * table[:3] - 1))[:, 2:]
    assert errors.mean() < 0.1
    assert 0.9 < np.mean(errors <= 2 * explanation.error[:, 2:]) < 0.995


@pytest.mark.parametrize(("sign", "offset"), [(1, 0), (-1, 0), (1, 7)])
def test_lime_splits_remaining_values_of_mostly_constant_column(sign, offset):
    amounts = np.r_[np.zeros(1800), np.linspace(1, 10_000, 200)]
    background = np.c_[sign * amounts + offset, UNIFORM_BACKGROUND[:, 0]]
    rows = np.c_[sign * np.array([100, 9000, 0]) + offset, np.full(3, 0.5)]
    explanation = explain_with_lime(
        lambda x: 1.0 * (sign * (x[:, 0] - offset) > 5000), rows, background
    )
    expected = [-0.05 / 0.975, 1 - 0.025 / 0.975, -0.5]
    np.testing.assert_allclose(explanation.values[:, 0], expected, atol=0.01)


def test_lime_separates_zero_from_rare_negative_and_positive_values():
    background = np.r_[np.zeros(900), np.linspace(-1, 1, 100)][:, None]
    explanation = explain_with_lime(lambda x: 1.0 * (x[:, 0] < 0), [[-0.9], [0]], background)
    np.testing.assert_allclose(explanation.values[:, 0], [1 - 0.025 / 0.975, -0.5], atol=0.01)


@pytest.mark.parametrize("vocabulary_size", [20, 1000])
@pytest.mark.parametrize("model_type", ["function", "module"])
@pytest.mark.parametrize("binned", [True, False])
def test_lime_contrasts_each_token_index_with_the_others(binned, model_type, vocabulary_size):
    def count_odd_tokens(tokens):
        return (tokens % 2).sum(axis=1)

    model = count_odd_tokens
    if model_type == "module":
        torch = pytest.importorskip("torch")
        weights = torch.arange(vocabulary_size)[:, None] % 2.0
        model = torch.nn.EmbeddingBag.from_pretrained(weights, mode="sum")
    background = np.random.default_rng(0).integers(vocabulary_size, size=(2000, 3))
    explanation = explain_with_lime(model, [[11, 10, 11]], background, binned=binned)
    np.testing.assert_allclose(explanation.values, [[0.5, -0.5, 0.5]], atol=0.06)


def test_lime_bins_codes_by_value_and_ordered_integers_by_quartile():
    background = np.c_[np.arange(1200) % 12, np.arange(1200) // 12]
    effects = np.random.default_rng(0).normal(size=12)
    explanation = explain_with_lime(
        lambda x: effects[x[:, 0]] + 0.1 * x[:, 1], [[4, 0]], background
    )
    expected = [effects[4] - np.delete(effects, 4).mean(), 0.1 * (12 - 62)]
    np.testing.assert_allclose(explanation.values[0], expected, atol=0.1)


def test_unbinned_lime_gives_effect_of_code_and_slope_of_ordered_integer():
    background = np.c_[np.arange(1200) % 12, np.arange(1200) // 12]
    effects = np.random.default_rng(0).normal(size=12)
    explanation = explain_with_lime(
        lambda x: effects[x[:, 0]] + 0.1 * x[:, 1], [[4, 50]], background, binned=False
    )
    expected = [effects[4] - np.delete(effects, 4).mean(), 0.1]
    np.testing.assert_allclose(explanation.values[0], expected, rtol=0.1)
