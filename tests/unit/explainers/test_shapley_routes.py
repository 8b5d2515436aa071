"""Shapley values by each route (linear, trees, enumeration, sampling) against exact values."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from helpers import (
    compute_brute_force_shapley,
    compute_relative_error,
    make_encoding_pipeline,
    make_mixed_table,
)
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import xaudit
from xaudit.explainers.shapley import values

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ENSEMBLE_OPTIONS = {"n_estimators": 12, "random_state": 0}
XGBOOST_OPTIONS = {**ENSEMBLE_OPTIONS, "enable_categorical": True}
LIGHTGBM_OPTIONS = {
    **ENSEMBLE_OPTIONS,
    "verbose": -1,
    "min_child_samples": 5,
    "min_data_per_group": 5,
}
CATBOOST_OPTIONS = {**ENSEMBLE_OPTIONS, "depth": 4, "verbose": False, "allow_writing_files": False}
MARGIN_OPTIONS = {
    XGBClassifier: {"output_margin": True},
    LGBMClassifier: {"raw_score": True},
    CatBoostClassifier: {"prediction_type": "RawFormulaVal"},
}
X, SCORE = make_mixed_table()
LABELS = {
    "regression": SCORE,
    "binary": np.where(SCORE > 0, "yes", "no"),
    "multiclass": np.digitize(SCORE, [-0.5, 0.7]),
}
X_NUMERIC = X[["income", "children", "debt"]]
X_CATEGORICAL = X.astype({"colour": "category", "town": "category"})
X_STRINGS = X.fillna({"town": "none"})


def make_pipeline_case(estimator, task, route, **encoder_options):
    """Return an entry of `CASES` with `estimator` after an encoder of X."""
    return make_encoding_pipeline(estimator, **encoder_options), X, task, route


CASES = [
    make_pipeline_case(LinearRegression(), "regression", "linear"),
    make_pipeline_case(LogisticRegression(), "binary", "linear"),
    make_pipeline_case(LogisticRegression(), "multiclass", "linear", sparse_threshold=1),
    make_pipeline_case(DecisionTreeRegressor(random_state=0), "regression", "trees"),
    make_pipeline_case(ensemble.RandomForestClassifier(**ENSEMBLE_OPTIONS), "binary", "trees"),
    make_pipeline_case(ensemble.ExtraTreesClassifier(**ENSEMBLE_OPTIONS), "multiclass", "trees"),
    make_pipeline_case(
        ensemble.GradientBoostingClassifier(**ENSEMBLE_OPTIONS), "multiclass", "trees"
    ),
    make_pipeline_case(
        XGBClassifier(**ENSEMBLE_OPTIONS), "multiclass", "trees", sparse_threshold=1
    ),
    make_pipeline_case(CatBoostRegressor(**CATBOOST_OPTIONS), "regression", "trees"),
    make_pipeline_case(CatBoostClassifier(**CATBOOST_OPTIONS), "multiclass", "trees"),
    make_pipeline_case(SVC(), "multiclass", "all coalitions"),
    make_pipeline_case(
        MLPClassifier((8,), max_iter=30, random_state=0), "binary", "all coalitions"
    ),
    make_pipeline_case(make_pipeline(PCA(3), LogisticRegression()), "binary", "all coalitions"),
    make_pipeline_case(
        make_pipeline(Normalizer(), LinearRegression()), "regression", "all coalitions"
    ),
    (
        GridSearchCV(
            make_encoding_pipeline(LogisticRegression()), {"logisticregression__alpha": [1]}
        ),
        X,
        "binary",
        "linear",
    ),
    (ensemble.RandomForestRegressor(**ENSEMBLE_OPTIONS), X_NUMERIC, "regression", "trees"),
    (CatBoostClassifier(**CATBOOST_OPTIONS), X_NUMERIC, "binary", "trees"),
    (ensemble.HistGradientBoostingClassifier(max_iter=12), X_CATEGORICAL, "multiclass", "trees"),
    (ensemble.HistGradientBoostingRegressor(max_iter=12), X_CATEGORICAL, "regression", "trees"),
    (XGBRegressor(**XGBOOST_OPTIONS), X_CATEGORICAL, "regression", "trees"),
    (XGBClassifier(**XGBOOST_OPTIONS, max_cat_to_onehot=1), X_CATEGORICAL, "multiclass", "trees"),
    (LGBMRegressor(**LIGHTGBM_OPTIONS), X_CATEGORICAL, "regression", "trees"),
    (LGBMClassifier(**LIGHTGBM_OPTIONS), X_CATEGORICAL, "binary", "trees"),
    (LGBMClassifier(**LIGHTGBM_OPTIONS, max_cat_to_onehot=1), X_CATEGORICAL, "multiclass", "trees"),
    (
        CatBoostClassifier(**CATBOOST_OPTIONS, cat_features=["colour", "town"]),
        X_STRINGS,
        "binary",
        "all coalitions",
    ),
]
TREE_CASES = [(model, table, task) for model, table, task, route in CASES if route == "trees"]


def predict_outputs(model, inputs, scale):
    """Return the outputs on `scale` from the model's library, shape (row_count, output_count)."""
    if not hasattr(model, "classes_") or not len(model.classes_):
        return model.predict(inputs)[:, None]
    if scale == "probability":
        return model.predict_proba(inputs)
    final_estimator = model[-1] if hasattr(model, "steps") else model
    options = MARGIN_OPTIONS.get(type(final_estimator))
    margins = model.predict(inputs, **options) if options else model.decision_function(inputs)
    return np.c_[-margins, margins] if margins.ndim == 1 else margins


@pytest.fixture
def force_tree_sampling(monkeypatch):
    monkeypatch.setattr(values, "_MAX_TREE_WORK", 1)
    monkeypatch.setattr(values, "_MAX_ENSEMBLE_WORK", 1)


@pytest.mark.parametrize(("model", "table", "task", "route"), CASES)
def test_shap_matches_brute_force_for_every_model_type(model, table, task, route):
    model.fit(table, LABELS[task])
    inputs = table.iloc[100:200]
    background = table.iloc[:70]
    explanation = xaudit.explain(model, inputs, "shap", background=background)
    assert explanation.settings["route"] == route
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, explanation.prediction, atol=1e-5)
    for row_index in (0, int(inputs.isna().any(axis=1).argmax())):
        output_index = 0
        if explanation.target is not None:
            output_index = list(model.classes_).index(explanation.target[row_index])

        def predict_target(batch, output_index=output_index):
            return predict_outputs(model, batch, explanation.output)[:, output_index]

        row = inputs.iloc[[row_index]]
        expected = compute_brute_force_shapley(predict_target, row, background)
        np.testing.assert_allclose(explanation.values[row_index], expected, atol=1e-5)
        single_row = xaudit.explain(model, row, "shap", background=background)
        np.testing.assert_allclose(single_row.values[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "estimator", [ensemble.RandomForestRegressor(**ENSEMBLE_OPTIONS), LinearRegression()]
)
def test_shap_matches_brute_force_with_grouped_columns(estimator):
    model = make_encoding_pipeline(estimator).fit(X, SCORE)
    groups = {"money": ["income", "debt"], "home": ["children", "town"]}
    explanation = xaudit.explain(model, X[:9], "shap", background=X[50:80], features=groups)
    assert explanation.feature_names == ("money", "colour", "home")
    players = [groups["money"], ["colour"], groups["home"]]
    expected = compute_brute_force_shapley(model.predict, X[:1], X[50:80], players)
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_batch_and_single_row_tree_kernels_agree_on_deep_trees(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(3000, 30))
    model = ensemble.ExtraTreesRegressor(3, random_state=seed).fit(inputs, rng.normal(size=3000))
    batched = xaudit.explain(model, inputs[:300], background=inputs[-130:])
    single_row = xaudit.explain(model, inputs[:1], background=inputs[-130:])
    np.testing.assert_allclose(single_row.values[0], batched.values[0], atol=1e-12)
    totals = batched.values.sum(axis=1) + batched.base_values
    np.testing.assert_allclose(totals, model.predict(inputs[:300]), atol=1e-10)


def test_shap_of_native_booster_matches_sklearn_wrapper():
    for wrapper in (XGBClassifier(**ENSEMBLE_OPTIONS), LGBMClassifier(**LIGHTGBM_OPTIONS)):
        wrapper.fit(X_NUMERIC, SCORE > 0)
        booster = wrapper.get_booster() if hasattr(wrapper, "get_booster") else wrapper.booster_
        actual = xaudit.explain(booster, X_NUMERIC[:9], background=X_NUMERIC)
        expected = xaudit.explain(wrapper, X_NUMERIC[:9], background=X_NUMERIC)
        np.testing.assert_allclose(actual.values, expected.values)


def test_shap_enumerates_coalitions_when_fast_path_disagrees_with_predict():
    class SquaredForest(ensemble.RandomForestRegressor):
        def predict(self, X):
            return super().predict(X) ** 2

    table = X[["children", "debt"]]
    for model in (SquaredForest(**ENSEMBLE_OPTIONS), PoissonRegressor()):
        model.fit(table, np.exp(SCORE))
        explanation = xaudit.explain(model, table[:1], background=table[:20])
        assert explanation.settings["route"] == "all coalitions"
        expected = compute_brute_force_shapley(model.predict, table[:1], table[:20])
        np.testing.assert_allclose(explanation.values[0], expected)


def test_shap_matches_brute_force_when_transformer_mixes_columns_in_rare_rows():
    def mix_rare_rows(inputs):
        return np.c_[inputs.a * np.where(inputs.b > 90, 2, 1), inputs.b]

    table = pd.DataFrame({"a": np.arange(100.0) % 7, "b": np.arange(100.0)})
    model = make_pipeline(FunctionTransformer(mix_rare_rows), LinearRegression())
    explanation = xaudit.explain(model.fit(table, table.a), table[95:96], background=table)
    expected = compute_brute_force_shapley(model.predict, table[95:96], table)
    np.testing.assert_allclose(explanation.values[0], expected)


@pytest.mark.parametrize("background_row_count", [5, 100, 2000])
def test_sampled_shap_standard_error_covers_exact_values(background_row_count):
    inputs = np.random.default_rng(0).normal(size=(2100, 14))
    y = inputs[:, 0] * inputs[:, 1] + np.abs(inputs[:, 2]) * inputs[:, 3:8].sum(axis=1)
    model = XGBRegressor(n_estimators=30, max_depth=5).fit(inputs, y)

    def explain_last_rows(**options):
        background = inputs[:background_row_count]
        return xaudit.explain(model, inputs[-20:], background=background, **options)

    expected = explain_last_rows().values
    runs = [explain_last_rows(exact=False, seed=seed) for seed in range(4)]
    assert np.mean([np.abs(run.values - expected) <= 2 * run.error for run in runs]) > 0.93
    relative_errors = [compute_relative_error(run.values, expected) for run in runs]
    assert np.mean(relative_errors) < 0.06
    refined = explain_last_rows(exact=False, tolerance=0.02, samples=4096)
    assert compute_relative_error(refined.values, expected) < min(0.03, relative_errors[0])


@pytest.mark.usefixtures("force_tree_sampling")
@pytest.mark.parametrize("background_row_count", [20, 300])
@pytest.mark.parametrize(("model", "table", "task"), TREE_CASES)
def test_sampled_trees_standard_error_covers_exact_values(model, table, task, background_row_count):
    model.fit(table, LABELS[task])
    background = table[:background_row_count]
    exact = xaudit.explain(model, table[-30:], background=background, exact=True)
    sampled = xaudit.explain(model, table[-30:], background=background)
    assert exact.settings["route"] == "trees"
    assert sampled.settings["route"] == "sampled trees"
    np.testing.assert_allclose(sampled.values.sum(axis=1), exact.values.sum(axis=1), atol=1e-5)
    assert np.mean(np.abs(sampled.values - exact.values) <= 2 * sampled.error) > 0.9
    assert compute_relative_error(sampled.values, exact.values) < 0.06


@pytest.mark.usefixtures("force_tree_sampling")
def test_sampled_trees_converge_and_are_independent_of_batch():
    inputs = np.random.default_rng(0).normal(size=(1000, 12))
    model = ensemble.ExtraTreesRegressor(37, random_state=0)
    model.fit(inputs, inputs[:, :3].prod(axis=1) + inputs[:, 3])
    batched = xaudit.explain(model, inputs[:20], background=inputs)
    single_row = xaudit.explain(model, inputs[17:18], background=inputs)
    np.testing.assert_allclose(single_row.values[0], batched.values[17], atol=1e-12)
    expected = xaudit.explain(model, inputs[:4], background=inputs, exact=True).values
    refined = xaudit.explain(model, inputs[:4], background=inputs, tolerance=0.01, samples=8192)
    assert compute_relative_error(refined.values, expected) < 0.02
