"""`measure` finds the background of an audit's explanation where X was that background."""

import numpy as np
import pytest

import xaudit

X = np.random.default_rng(0).normal(3, size=(30, 3))
OPTIONS = {"methods": "shap", "checks": "sparsity", "rosenfeld": False}


def predict_product(inputs):
    return inputs[:, 0] * inputs[:, 1] + inputs[:, 2]


@pytest.mark.parametrize("row_count", [8, 30])
def test_measure_uses_audited_rows_as_background(row_count):
    inputs = X[:row_count]
    explanation = xaudit.audit(predict_product, inputs, **OPTIONS).explanations["shap"]
    np.testing.assert_array_equal(
        xaudit.measure("deletion_gap", explanation, predict_product),
        xaudit.measure("deletion_gap", explanation, predict_product, background=inputs),
    )


@pytest.mark.parametrize("options", [{"sample": 25}, {"background": X + 1}])
def test_measure_requires_background_that_explanation_does_not_hold(options):
    explanation = xaudit.audit(predict_product, X, **OPTIONS, **options).explanations["shap"]
    with pytest.raises(xaudit.InputError, match="background is None"):
        xaudit.measure("deletion_gap", explanation, predict_product)
