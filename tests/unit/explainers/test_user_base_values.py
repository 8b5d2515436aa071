"""The pair `(values, base_values)` from a user's function or as a precomputed result."""

import numpy as np
import pandas as pd
import pytest
import shap
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import xaudit

X, Y = load_iris(return_X_y=True)
X = X[:, 2:]  # two features, so that the shapes of two rows are easy to confuse
MODEL = LogisticRegression(max_iter=500).fit(X, Y)
AUDIT_OPTIONS = {"checks": [], "rosenfeld": False, "progress": False}


def explain_constant(result, row_count=2, **options):
    return xaudit.explain(MODEL, X[:row_count], lambda *_: result, background=X, **options)


def explain_target_class(model, inputs, target):
    return inputs * model.coef_[target], model.intercept_[target]


def explain_all_classes(model, inputs, target):
    return inputs[:, :, None] * model.coef_.T, model.intercept_


def explain_all_classes_per_row(model, inputs, target):
    return inputs[:, :, None] * model.coef_.T, np.tile(model.intercept_, (len(inputs), 1))


@pytest.mark.parametrize("row_count", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "function", [explain_target_class, explain_all_classes, explain_all_classes_per_row]
)
def test_base_values_and_contributions_sum_to_prediction(function, row_count):
    explanation = xaudit.explain(MODEL, X[[140, 0, 60, 1][:row_count]], function, background=X)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, explanation.prediction)


@pytest.mark.parametrize("base_value", [1.5, np.float32(1.5), np.array(1.5), [1.5, 1.5]])
def test_single_base_value_applies_to_all_rows(base_value):
    assert list(explain_constant((X[:2], base_value)).base_values) == [1.5, 1.5]


@pytest.mark.parametrize("result", [(X[0], X[1]), (list(X[0]), tuple(X[1])), (X[:2], None)])
def test_tuple_without_base_values_is_read_as_values(result):
    explanation = explain_constant(result)
    np.testing.assert_array_equal(explanation.values, X[:2])
    assert explanation.base_values is None


def test_texts_of_different_lengths_take_base_values():
    def count_words(texts):
        return np.array([float(len(text.split())) for text in texts])

    def explain_words(model, texts, target):
        return [np.ones(len(text.split())) for text in texts], np.zeros(len(texts))

    texts = ["a good film", "bad"]
    explanation = xaudit.explain(count_words, texts, explain_words, background=texts)
    np.testing.assert_array_equal(explanation.base_values + explanation.flat.sum(axis=1), [3, 1])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((X[:5], np.zeros(3)), r"shape \(3,\), but a number or \(5,\)"),
        ((np.ones((5, 2, 3)), np.zeros(5)), r"shape \(5,\), but \(3,\), one for each class"),
        ((X[:5], np.nan), "NaN or infinite"),
        ((X[:5], {"mean": 0}), "must be numbers, not a dict"),
        ((X[:5], np.zeros((5, 1))), r"base_values of shape \(row_count,\)"),
        ((X[:5], -X[:5]), r"values of shape \(2, 5, 2\)"),
        ((shap.Explanation(X[:5]), 0), "has its own"),
    ],
)
def test_invalid_pair_is_rejected(result, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain_constant(result, row_count=5)


def test_base_values_are_rejected_for_sensitivities():
    with pytest.raises(xaudit.InputError, match="meaning is 'sensitivity'"):
        explain_constant((X[:2], 0), meaning="sensitivity")


def test_audit_selects_sampled_rows_of_precomputed_pair():
    values, base_values = explain_target_class(MODEL, X, MODEL.predict(X))
    methods = {"saved": (values, base_values)}
    result = xaudit.audit(MODEL, X, methods=methods, sample=12, **AUDIT_OPTIONS)
    actual = result.explanations["saved"].base_values
    np.testing.assert_array_equal(actual, base_values[result.rows.row])


def test_audit_rejects_precomputed_pair_in_other_row_order():
    frame = pd.DataFrame(X)
    methods = {"saved": (frame[::-1], 0)}
    with pytest.raises(xaudit.InputError, match="another order"):
        xaudit.audit(MODEL, frame, methods=methods, **AUDIT_OPTIONS)
