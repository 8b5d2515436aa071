"""Shapley values of wrapped and linked trees, against brute force on the model's own output."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from helpers import compute_brute_force_shapley, make_encoding_pipeline, make_mixed_table
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import xaudit
from xaudit.games.input import InputGame
from xaudit.models.capabilities import find_linked_trees, find_tree_ensemble
from xaudit.models.verification import predict_samples
from xaudit.tasks.builder import build_task

TEXT_TABLE, SCORE = make_mixed_table()
TEXT_TABLE = TEXT_TABLE.drop(columns="children")
TABLES = {
    "text": TEXT_TABLE,
    "categories": TEXT_TABLE.astype({"colour": "category", "town": "category"}),
    "numbers": TEXT_TABLE[["income", "debt"]].assign(red=1.0 * (TEXT_TABLE.colour == "red")),
}
LABELS = {
    "binary": (SCORE > 0).astype(int),
    "multiclass": np.digitize(SCORE, [-0.5, 0.7]),
    "positive": np.exp(SCORE / 2),
}
LIGHTGBM = {"n_estimators": 5, "min_child_samples": 3, "num_leaves": 40, "verbose": -1, "n_jobs": 1}
XGBOOST = {"n_estimators": 5, "enable_categorical": True, "n_jobs": 1}
CATBOOST = {"iterations": 5, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
CLASSIFIER = LGBMClassifier(**LIGHTGBM)
REGRESSOR = LGBMRegressor(**LIGHTGBM)
FOREST = RandomForestClassifier(4, random_state=0)
POISSON = LGBMRegressor(objective="poisson", **LIGHTGBM)
LOGARITHM = {"func": np.log, "inverse_func": np.exp}


def calibrate(estimator, method):
    return CalibratedClassifierCV(estimator, method=method, cv=2)


def standardize_target(estimator):
    return TransformedTargetRegressor(estimator, transformer=StandardScaler())


LINKED_CASES = {
    "lightgbm poisson": (POISSON, "categories", "positive"),
    "xgboost gamma": (XGBRegressor(objective="reg:gamma", **XGBOOST), "categories", "positive"),
    "catboost tweedie": (
        CatBoostRegressor(loss_function="Tweedie:variance_power=1.5", **CATBOOST),
        *("numbers", "positive"),
    ),
    "histogram poisson": (
        HistGradientBoostingRegressor(loss="poisson", max_iter=5),
        *("categories", "positive"),
    ),
    "probability": (CLASSIFIER, "categories", "binary"),
    "softmax": (XGBClassifier(**XGBOOST), "numbers", "multiclass"),
    "threshold": (FixedThresholdClassifier(XGBClassifier(**XGBOOST)), "numbers", "binary"),
    "isotonic float32": (calibrate(XGBClassifier(**XGBOOST), "isotonic"), "numbers", "binary"),
    "sigmoid forest": (calibrate(FOREST, "sigmoid"), "numbers", "binary"),
    "temperature": (calibrate(CLASSIFIER, "temperature"), "categories", "binary"),
    **{
        f"multiclass {method}": (calibrate(CLASSIFIER, method), "numbers", "multiclass")
        for method in ("sigmoid", "isotonic", "temperature")
    },
    "pipeline in each fold": (
        TunedThresholdClassifierCV(calibrate(make_encoding_pipeline(CLASSIFIER), "sigmoid"), cv=2),
        *("text", "binary"),
    ),
    "log target": (
        make_encoding_pipeline(TransformedTargetRegressor(REGRESSOR, **LOGARITHM)),
        *("text", "positive"),
    ),
}
EXACT_CASES = {
    "threshold": (FixedThresholdClassifier(CLASSIFIER, threshold=0.2), "categories", "trees"),
    "threshold of a pipeline": (
        TunedThresholdClassifierCV(make_encoding_pipeline(LogisticRegression()), cv=2),
        *("text", "linear"),
    ),
    "scaled target": (standardize_target(make_encoding_pipeline(REGRESSOR)), "text", "trees"),
    "scaled linear target": (make_encoding_pipeline(standardize_target(Ridge())), "text", "linear"),
}


def fit_case(estimator, table_name, label_name):
    return clone(estimator).fit(TABLES[table_name], LABELS[label_name]), TABLES[table_name]


def build_linked_task(model, X):
    options = {"output": "probability", "target": 1} if is_classifier(model) else {}
    return build_task(model, X[:4], background=X[100:120], **options)


@pytest.mark.parametrize("name", LINKED_CASES)
def test_linked_trees_match_brute_force(name):
    model, X = fit_case(*LINKED_CASES[name])
    task = build_linked_task(model, X)
    assert task.build_game(task.background.inputs)._verified is not None

    def predict_target(rows):
        return model.predict_proba(rows)[:, 1] if is_classifier(model) else model.predict(rows)

    expected = compute_brute_force_shapley(predict_target, X[:1], X[100:120])
    np.testing.assert_allclose(xaudit.method("shap")(task).values[0], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["lightgbm poisson", "multiclass isotonic", "log target"])
def test_linked_removal_order_matches_model_when_steps_remove_several_features(name):
    task = build_linked_task(*fit_case(*LINKED_CASES[name]))
    ranks = np.random.default_rng(0).random((4, 20, task.feature_count)).argsort()
    black_box_task = task.select_rows(slice(None), is_black_box=True)
    assert type(black_box_task.build_game(task.inputs)) is InputGame
    for counts in (np.arange(task.feature_count + 1), np.array([2]), np.array([0, 0, 2])):
        actual, expected = (
            each.build_game(task.background.inputs).evaluate_removal_order(ranks, counts)
            for each in (task, black_box_task)
        )
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("name", EXACT_CASES)
def test_wrapper_takes_exact_route_when_output_is_affine_in_inner_model(name):
    estimator, table_name, route = EXACT_CASES[name]
    is_binary = is_classifier(estimator)
    model, X = fit_case(estimator, table_name, "binary" if is_binary else "positive")
    explanation = xaudit.explain(
        model, X[:1], background=X[100:120], target=1 if is_binary else None
    )
    predict = model.decision_function if is_binary else model.predict
    assert explanation.settings["route"] == route
    expected = compute_brute_force_shapley(predict, X[:1], X[100:120])
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "find_trees"),
    [
        (LINKED_CASES["isotonic float32"], find_linked_trees),
        (LINKED_CASES["log target"], find_linked_trees),
        ((FixedThresholdClassifier(FOREST), "numbers", "binary"), find_tree_ensemble),
    ],
)
def test_retrained_and_randomized_variants_keep_quick_route(case, find_trees):
    model, X = fit_case(*case)
    adapter = build_linked_task(model, X).model
    labels = np.random.default_rng(0).permutation(LABELS[case[2]])
    retrained = adapter.fit_clone(adapter.codec.encode(X), labels, seed=0)
    randomized = adapter.randomize_layers(adapter.get_layer_names(), seed=0, antithetic=True)
    assert find_trees(adapter.adapt_clone(retrained)) is not None
    assert find_trees(adapter.adapt_clone(randomized)) is not None


def test_linked_trees_give_way_when_only_mixtures_differ_from_model():
    X = pd.DataFrame(np.random.default_rng(0).uniform(size=(300, 3)), columns=["a", "b", "c"])
    model = clone(POISSON).fit(X, X.a + X.b)
    predict = model.predict
    model.predict = lambda rows, **options: (
        predict(rows, **options) + 5 * np.asarray((rows.a > 2) & (rows.b > 2))
    )
    inputs = X[:40].copy()
    background = X[100:140].copy()
    inputs.iloc[1::2, 0] = 3  # the probe rows have even indices
    background.iloc[1::2, 1] = 3
    task = build_task(model, inputs, background=background)
    assert find_linked_trees(task.model) is not None
    expected = compute_brute_force_shapley(model.predict, inputs[1:2], background)
    np.testing.assert_allclose(xaudit.method("shap")(task).values[1], expected, atol=1e-9)
    samples = np.random.default_rng(1).uniform(0, 3, (1000, 3))
    np.testing.assert_array_equal(
        predict_samples(task.model, task.inputs, samples), task.model.predict(samples)
    )


def test_samples_match_model_when_predicted_by_linked_trees():
    model, X = fit_case(*LINKED_CASES["temperature"])
    task = build_linked_task(model, X)
    samples = np.random.default_rng(0).permuted(np.tile(task.codec.encode(X), (3, 1)), axis=0)
    actual = predict_samples(task.model, task.inputs, samples)
    np.testing.assert_allclose(actual, task.model.predict(samples), atol=1e-10)


def test_unknown_link_is_not_read():
    model, X = fit_case(LGBMRegressor(reg_sqrt=True, **LIGHTGBM), "numbers", "positive")
    adapter = build_linked_task(model, X).model
    assert find_linked_trees(adapter) is None
    assert find_tree_ensemble(adapter) is None


def test_sampled_value_is_zero_for_unused_feature_of_float32_booster():
    X = TABLES["numbers"].assign(unused=0.0)
    model = XGBRegressor(objective="count:poisson", **XGBOOST).fit(X, LABELS["positive"])
    task = build_task(model, X[:4].assign(unused=1.0), background=X[100:120])
    ranks = np.array([[[1, 2, 3, 0]]])
    scores = task.build_game(task.background.inputs).evaluate_removal_order(ranks, np.array([1]))
    np.testing.assert_array_equal(scores[:, 0, 0], task.prediction)
