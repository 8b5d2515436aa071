"""Audits of estimators that are difficult to clone or retrain, and of degenerate requests."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table, train_mlp
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    BaggingClassifier,
    RandomForestClassifier,
    StackingClassifier,
    VotingClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import xaudit
from xaudit.models.estimators.refitting import clone_unfitted

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0).astype(int)
STRING_LABELS = np.array(["bad", "good"])[Y]
CATBOOST_OPTIONS = {"verbose": False, "allow_writing_files": False}
FOREST = RandomForestClassifier(5, random_state=0)


def run_audit(model, inputs, **options):
    return xaudit.audit(model, inputs, rosenfeld=False, progress=False, **options)


def compute_retrained_accuracy(model, inputs, labels, method="lime"):
    """Return the mean training accuracy of the data randomization check's retrained models."""
    result = run_audit(
        model,
        inputs[:6],
        train=(inputs, labels),
        methods=method,
        checks="data_randomization",
        permutations=2,
    )
    assert result.verdicts.verdict[0] != "not_run", result.verdicts.reason[0]
    return result.retraining.fit.mean()


@pytest.mark.parametrize("wrap_model", [lambda model: model, make_pipeline])
def test_audit_retrains_catboost_with_categorical_features(wrap_model):
    catboost = pytest.importorskip("catboost")
    frame = pd.DataFrame({"amount": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")})
    model = catboost.CatBoostClassifier(
        5, cat_features=["kind"], thread_count=1, **CATBOOST_OPTIONS
    )
    assert compute_retrained_accuracy(wrap_model(model).fit(frame, Y), frame, Y) > 0.5


def test_audit_retrains_torch_module_with_string_labels():
    module = train_mlp(X, Y, 2, steps=5)
    assert compute_retrained_accuracy(module, X, STRING_LABELS, "gradient") > 0.6


@pytest.mark.parametrize(
    "build_model",
    [
        lambda: FixedThresholdClassifier(FrozenEstimator(LogisticRegression().fit(X, Y))),
        lambda: CalibratedClassifierCV(FrozenEstimator(LogisticRegression().fit(X, Y))),
        lambda: VotingClassifier([("a", LogisticRegression()), ("b", FOREST)], voting="soft"),
        lambda: StackingClassifier([("a", LogisticRegression()), ("b", FOREST)], cv=2),
        lambda: StackingClassifier([("a", LogisticRegression().fit(X, Y))], cv="prefit"),
        lambda: TransformedTargetRegressor(LinearRegression()),
    ],
)
def test_audit_retrains_and_randomizes_inner_models_of_meta_estimator(build_model):
    model = build_model().fit(X, Y)
    initial_predictions = model.predict(X)
    methods = {
        "shap": "shap",
        "model_independent": lambda model, inputs, target: inputs * [1, 0.1, 0.01],
    }
    checks = ["data_randomization", "model_randomization"]
    result = run_audit(model, X[:30], train=(X, Y), methods=methods, checks=checks)
    verdicts = result.verdicts.set_index("method").verdict
    assert set(verdicts["shap"]) <= {"pass", "inconclusive"}
    assert set(verdicts["model_independent"]) == {"fail"}
    np.testing.assert_array_equal(model.predict(X), initial_predictions)


@pytest.mark.parametrize("sparse_threshold", [0, 1])
def test_audit_randomizes_copy_of_svm(sparse_threshold):
    table, score = make_mixed_table()
    fixed_values = np.random.default_rng(0).normal(size=(len(table), 4)) + score[:, None]
    model = make_encoding_pipeline(SVC(), sparse_threshold=sparse_threshold).fit(table, score > 0)
    initial_margins = model.decision_function(table)

    def get_fixed_values(model, inputs, target):
        return fixed_values[: len(inputs), [0, 1, 2, 3, 0]]

    result = xaudit.audit(
        model,
        table[:60],
        background=table[-20:],
        methods={"shap": "shap", "model_independent": get_fixed_values},
        checks=["model_randomization"],
        progress=False,
    )
    verdicts = result.verdicts.set_index("method").verdict.to_dict()
    assert verdicts == {"shap": "pass", "model_independent": "fail"}
    np.testing.assert_array_equal(model.decision_function(table), initial_margins)


def test_data_randomization_is_not_run_if_fit_returns_unchanged_model():
    model = LogisticRegression().fit(X, Y)
    options = {"fit": lambda *args: deepcopy(model), "checks": "data_randomization"}
    record = run_audit(model, X, train=(X, Y), methods="shap", **options).verdicts.iloc[0]
    assert record.verdict == "not_run"
    assert "as it was" in record.reason


def test_audit_retrains_early_stopped_booster_with_best_iteration_count():
    catboost, lightgbm, xgboost = map(pytest.importorskip, ["catboost", "lightgbm", "xgboost"])
    for model, parameter_name in [
        (xgboost.XGBClassifier(n_estimators=99, early_stopping_rounds=2), "n_estimators"),
        (lightgbm.LGBMClassifier(early_stopping_round=2, verbose=-1), "n_estimators"),
        (catboost.CatBoostClassifier(30, use_best_model=True, **CATBOOST_OPTIONS), "iterations"),
    ]:
        if isinstance(model, lightgbm.LGBMClassifier):
            model.fit(X, Y, eval_X=X, eval_y=1 - Y)
        else:
            model.fit(X, Y, eval_set=[(X, 1 - Y)])
        assert clone_unfitted(model, 0).get_params()[parameter_name] == 1
        assert compute_retrained_accuracy(model, X, Y) > 0.4


def test_audit_retrains_booster_nested_in_search_or_ensemble():
    booster = pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=3, verbose=-1)
    search = make_pipeline(StandardScaler(), GridSearchCV(booster, {"max_depth": [1, 2]}, cv=2))
    for model in (search.fit(X, Y), BaggingClassifier(booster, 2, random_state=0).fit(X, Y)):
        assert xaudit.explain(model, X).target.tolist() == model.predict(X).tolist()
        assert compute_retrained_accuracy(model, X, Y) > 0.4


def test_fidelity_detects_precomputed_values_for_fixed_class():
    model = LogisticRegression().fit(X, STRING_LABELS)
    values = (X - X.mean(axis=0)) * model.coef_
    result = run_audit(model, X, methods={"precomputed": values}, checks="fidelity")
    assert "for class 'good' in every row" in result.verdicts.reason[0]


def test_limit_on_inapplicable_metric_is_reported_as_not_run():
    options = {"methods": "shap", "checks": "fidelity", "limits": {"validity": 0.9}}
    record = run_audit(lambda inputs: inputs.sum(axis=1), X, **options).verdicts.iloc[0]
    assert record.verdict == "not_run"
    assert "validity" in record.reason


def test_black_box_verdict_is_inconclusive_if_few_test_rows_all_tie():
    inputs = np.sign(X) + X / 10
    train = inputs[8:], Y[8:]
    model = LogisticRegression().fit(*train)
    options = {"methods": "shap", "checks": [], "rosenfeld": {"scorer": "f1"}}
    comparison = xaudit.audit(model, inputs[:8], Y[:8], train=train, **options).black_box.iloc[0]
    assert comparison.D == 0
    assert comparison.verdict == "inconclusive"
