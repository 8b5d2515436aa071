"""`shap.kmeans` summaries and XGBoost's `DMatrix`, with their weights."""

import numpy as np
import pandas as pd
import pytest
import shap
from sklearn.linear_model import LinearRegression

import xaudit

X = np.random.default_rng(0).exponential(size=(150, 4))
FRAME = pd.DataFrame(X, columns=list("abcd"))


def predict_interaction(inputs):
    inputs = np.asarray(inputs)
    return inputs[:, 0] * inputs[:, 1] + np.sin(inputs[:, 2]) * inputs[:, 3]


@pytest.mark.parametrize("method", ["shap", "kernel_shap"])
@pytest.mark.parametrize("data", [X, FRAME], ids=["array", "frame"])
def test_kmeans_background_matches_kernel_explainer(data, method):
    summary = shap.kmeans(data, 5)
    weights = summary.weights.copy()
    explainer = shap.KernelExplainer(predict_interaction, summary)
    expected = explainer.shap_values(X[:3], l1_reg=False, silent=True)
    explanation = xaudit.explain(predict_interaction, data[:3], method, background=summary)
    assert np.ptp(weights) > 0.1
    np.testing.assert_allclose(explanation.values, expected, atol=1e-9)
    np.testing.assert_allclose(explanation.base_values, explainer.expected_value)
    np.testing.assert_array_equal(summary.weights, weights)


@pytest.mark.parametrize("method", ["shap", "kernel_shap"])
def test_kmeans_background_is_exact_at_the_cost_of_its_distinct_rows(method):
    data = np.random.default_rng(0).exponential(size=(2000, 8))
    summary = shap.kmeans(data, 4)
    batch_sizes = []

    def predict(inputs):
        batch_sizes.append(len(inputs))
        return predict_interaction(inputs)

    explanation = xaudit.explain(predict, data[:1], method, background=summary)
    assert sum(batch_sizes) < 2 * len(data)
    expected = shap.KernelExplainer(predict, summary).shap_values(data[0], l1_reg=False)
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-9)


def test_kmeans_background_is_matched_by_column_name():
    model = LinearRegression().fit(FRAME, X @ [1, 2, 3, 4])
    summary = shap.kmeans(FRAME[list("dcba")], 4, round_values=False)
    explanation = xaudit.explain(model, FRAME[:2], background=summary)
    np.testing.assert_allclose(explanation.values, (X[:2] - X.mean(axis=0)) * [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("weights", "tolerance"),
    [
        (None, 1e-6),
        (np.arange(150) % 4, 1e-6),
        (np.where(X[:, 0] > 1, 0.7, 0.3), 1e-6),
        (X[:, 0], 2e-3),
    ],
    ids=["none", "integers", "fractions", "rounded"],
)
def test_dmatrix_background_applies_weights(weights, tolerance):
    xgboost = pytest.importorskip("xgboost")
    background = xgboost.DMatrix(X, weight=weights)
    explanation = xaudit.explain(lambda x: x.sum(axis=1), X[:2], background=background, exact=True)
    expected = X[:2] - np.average(X, axis=0, weights=weights)
    np.testing.assert_allclose(explanation.values, expected, atol=tolerance)


@pytest.mark.parametrize("data", [X, FRAME], ids=["array", "frame"])
def test_dmatrix_equals_its_table_with_zeros_and_missing_values(data):
    xgboost = pytest.importorskip("xgboost")
    data = (data * np.where(X < 0.2, np.nan, X > 0.5)).astype("float32")
    y = predict_interaction(X)
    matrix = xgboost.DMatrix(data, y)
    booster = xgboost.train({"max_depth": 2, "nthread": 1}, matrix, 3)
    expected = xaudit.explain(booster, data, "lime")
    actual = xaudit.explain(booster, matrix, "lime", background=matrix)
    assert actual.feature_names == expected.feature_names
    np.testing.assert_array_equal(actual.values, expected.values)
    options = {"methods": "lime", "checks": [], "sample": 5, "rosenfeld": False}
    result = xaudit.audit(booster, matrix, y, train=(matrix, y), **options)
    assert len(result.explanations["lime"]) == 5


def test_dmatrix_without_original_values_is_rejected():
    xgboost = pytest.importorskip("xgboost")
    categorical = xgboost.DMatrix(FRAME.round().astype(int).astype("category"))
    for matrix, message in [(xgboost.QuantileDMatrix(X), "bins"), (categorical, "categorical")]:
        with pytest.raises(xaudit.InputError, match=message):
            xaudit.explain(predict_interaction, X[:2], background=matrix)


def test_only_outliers_are_far_from_weighted_background():
    inputs = np.vstack([np.full(4, 50.0), X[:30]])
    options = {"methods": "shap", "checks": "sparsity", "rosenfeld": False}
    result = xaudit.audit(predict_interaction, inputs, background=shap.kmeans(X, 10), **options)
    assert result.rows.row[result.rows.far].tolist() == [0]


@pytest.mark.parametrize("data", [X, FRAME], ids=["array", "frame"])
def test_independent_masker_equals_its_rows(data):
    actual, expected = (
        xaudit.explain(predict_interaction, data[:3], background=background).values
        for background in (shap.maskers.Independent(data[:40]), data[:40])
    )
    np.testing.assert_allclose(actual, expected)
