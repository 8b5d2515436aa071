"""Randomization changes a model of every tree layout, or its check isn't run."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn import ensemble
from sklearn.linear_model import LinearRegression
from xgboost import XGBClassifier, XGBRegressor

import xaudit
from xaudit.tasks.builder import build_task

# scikit-learn's forests warn so about their own encoded categories.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 3)), columns=["a", "b", "c"])
Y = X.a + X.b * X.c
CLASSES = np.digitize(Y, [-0.5, 0.5])
X_CATEGORICAL = X.assign(c=pd.Categorical(np.where(X.c > 0, "p", "q")))
CATBOOST_OPTIONS = {"iterations": 20, "depth": 3, "verbose": False, "allow_writing_files": False}
CASES = {
    "isolation forest": (ensemble.IsolationForest(n_estimators=20, random_state=0), X, None),
    "categorical forest": (
        ensemble.ExtraTreesRegressor(20, categorical_features=["c"], random_state=0),
        X_CATEGORICAL,
        Y,
    ),
    "lightgbm": (LGBMRegressor(n_estimators=20, verbose=-1, n_jobs=1), X_CATEGORICAL, Y),
    "lightgbm linear": (
        LGBMRegressor(n_estimators=20, linear_tree=True, verbose=-1, n_jobs=1),
        X,
        Y,
    ),
    "xgboost categorical": (
        XGBRegressor(n_estimators=20, enable_categorical=True),
        X_CATEGORICAL,
        Y,
    ),
    "xgboost dropout": (XGBRegressor(n_estimators=20, rate_drop=0.2), X, Y),
    "xgboost vector leaves": (
        XGBClassifier(n_estimators=20, multi_strategy="multi_output_tree"),
        X,
        CLASSES,
    ),
    "catboost categorical": (
        CatBoostRegressor(**CATBOOST_OPTIONS, cat_features=["c"], one_hot_max_size=1),
        X_CATEGORICAL,
        Y,
    ),
    "catboost depthwise": (CatBoostRegressor(**CATBOOST_OPTIONS, grow_policy="Depthwise"), X, Y),
    "catboost lossguide": (
        CatBoostClassifier(**CATBOOST_OPTIONS, grow_policy="Lossguide"),
        X,
        CLASSES,
    ),
}


def predict_first_output(model, table):
    if hasattr(model, "decision_function"):
        return model.decision_function(table)
    if hasattr(model, "predict_proba"):
        return model.predict_proba(table)[:, 0]
    return model.predict(table)


@pytest.mark.parametrize("name", CASES)
def test_randomization_decorrelates_outputs_and_keeps_original(name):
    model, table, y = CASES[name]
    outputs = predict_first_output(model.fit(table, y), table)
    adapter = build_task(model, table).model
    draws = [
        predict_first_output(
            adapter.randomize_layers(adapter.get_layer_names(), 0, antithetic), table
        )
        for antithetic in (False, True)
    ]
    correlations = np.corrcoef([outputs, *draws])
    assert np.abs(correlations[0, 1:]).max() < 0.7
    assert correlations[1, 2] < -0.8
    np.testing.assert_array_equal(predict_first_output(model, table), outputs)


class FrozenWeightsRegression(LinearRegression):
    """Predicts from a copy of its weights, which randomization doesn't reach."""

    def fit(self, X, y):
        self.weights_ = super().fit(X, y).coef_.copy()
        return self

    def predict(self, X):
        return np.asarray(X) @ self.weights_


def test_model_randomization_is_not_run_when_model_is_unchanged():
    model = FrozenWeightsRegression().fit(X, Y)
    result = xaudit.audit(model, X[:30], methods=["shap"], checks=["model_randomization"])
    assert result.verdicts.verdict.tolist() == ["not_run"]
    assert "unchanged" in result.verdicts.reason.item()
