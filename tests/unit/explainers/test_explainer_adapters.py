"""Users' functions as methods, and the arguments of `wrap`."""

import numpy as np
import pytest
import shap
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import xaudit

X, Y = load_iris(return_X_y=True, as_frame=True)
INPUTS = X[3::15]


def test_user_function_receives_original_model_frame_and_labels():
    def multiply_by_weights(model, inputs, target):
        assert isinstance(model, LogisticRegression)
        assert list(inputs.columns) == list(X.columns)
        return inputs * model.coef_[np.searchsorted(model.classes_, target)]

    model = LogisticRegression(max_iter=500).fit(X, np.array(["c", "a", "b"])[Y])
    explanation = xaudit.explain(model, INPUTS, multiply_by_weights)
    expected = xaudit.explain(model, INPUTS, background=X[:1] * 0)
    np.testing.assert_allclose(explanation.values, expected.values)
    assert explanation.method == "multiply_by_weights"
    assert explanation.meaning == "contribution"
    overridden = xaudit.explain(model, INPUTS, multiply_by_weights, meaning="sensitivity")
    assert overridden.meaning == "sensitivity"


def test_wrap_rejects_explainer_instance():
    forest = RandomForestClassifier(10, random_state=0).fit(X, Y)
    with pytest.raises(xaudit.InputError, match="lambda model"):
        xaudit.wrap(shap.TreeExplainer(forest))


def test_method_function_accepts_annotations_undefined_at_run_time():
    def return_inputs(model: Undefined, X: Undefined, target) -> Undefined:  # noqa: F821
        return X

    inputs = np.arange(6.0).reshape(3, 2)
    explanation = xaudit.explain(lambda batch: batch.sum(axis=1), inputs, return_inputs)
    np.testing.assert_array_equal(explanation.values, inputs)
