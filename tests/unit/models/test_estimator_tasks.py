"""Estimators of every prediction task are explained on their own outputs and classes."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
import xgboost
from scipy.special import expit, softmax
from sklearn.cluster import Birch, KMeans
from sklearn.ensemble import BaggingClassifier, HistGradientBoostingRegressor, IsolationForest
from sklearn.linear_model import (
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    RidgeClassifier,
)
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xaudit
from xaudit.errors import InputError
from xaudit.tasks.builder import build_task

RNG = np.random.default_rng(0)
X = RNG.normal(size=(120, 3))
LABELS = (X[:, 0] + RNG.normal(size=120) > 0).astype(int)
CLASSES = X.argmax(axis=1)
COUNTS = RNG.poisson(np.exp(X[:, 0]))
GRID = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
CATBOOST_OPTIONS = {"iterations": 5, "verbose": False, "allow_writing_files": False}


def explain_complete(model, **options):
    """Explain 20 rows, and check that the values sum to the prediction."""
    explanation = xaudit.explain(model, X[:20], background=X[:8], **options)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, explanation.prediction, atol=1e-4)
    return explanation


@pytest.mark.parametrize("target", [0, 1])
@pytest.mark.parametrize("is_native", [False, True])
def test_two_label_booster_explains_the_target_label(target, is_native):
    rows = np.tile(GRID, (20, 1))
    model = xgboost.XGBClassifier(n_estimators=5).fit(rows, rows)
    user_model = model.get_booster() if is_native else model
    explanation = xaudit.explain(user_model, GRID[3:], background=GRID, target=target)
    margins = model.predict(GRID, output_margin=True)[:, target]
    expected = np.eye(2)[target] * (margins[3] - margins.mean())
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-5)
    assert (explanation.task, explanation.scale_name) == ("multilabel", "log-odds")


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(max_depth=4, random_state=0),
        MultiOutputClassifier(LogisticRegression()),
        OneVsRestClassifier(LogisticRegression()),
        ClassifierChain(LogisticRegression()),
        make_pipeline(StandardScaler(), RidgeClassifier()),
        catboost.CatBoostClassifier(loss_function="MultiLogloss", **CATBOOST_OPTIONS),
    ],
)
@pytest.mark.parametrize("label_count", [2, 3])
def test_multilabel_output_agrees_with_predict(model, label_count):
    model = model.copy() if isinstance(model, catboost.CatBoost) else model
    model.fit(X, (X[:, :label_count] > 0).astype(int))
    explanation = explain_complete(model, target=1)
    threshold = 0.5 if explanation.output == "probability" else 0
    np.testing.assert_array_equal(explanation.prediction > threshold, model.predict(X[:20])[:, 1])
    assert explanation.task == "multilabel"


def test_several_multiclass_targets_are_refused():
    model = DecisionTreeClassifier().fit(X, np.column_stack([LABELS, CLASSES]))
    with pytest.raises(InputError, match="target 1 has the classes 0, 1"):
        xaudit.explain(model, X)


@pytest.mark.parametrize("model", [LinearRegression(), DecisionTreeRegressor()])
def test_multi_output_regressor_explains_the_target_output(model):
    model.fit(GRID, GRID * [1, 10])
    explanation = xaudit.explain(model, GRID[3:], background=GRID, target=1)
    np.testing.assert_allclose(explanation.values, [[0, 5]], atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        IsolationForest(n_estimators=5, random_state=0),
        make_pipeline(StandardScaler(), OneClassSVM()),
    ],
)
def test_anomaly_detector_explains_its_decision_function(model):
    explanation = explain_complete(model.fit(X))
    np.testing.assert_allclose(explanation.prediction, model.decision_function(X[:20]))
    assert explanation.task == "anomaly"


def test_kmeans_explains_membership():
    points = np.array([[0.0, 0], [10, 0], [0, 10]])
    model = KMeans(3, random_state=0).fit(points)
    explanation = xaudit.explain(model, points[:1], background=points)
    np.testing.assert_allclose(explanation.values, [[1 / 3, 1 / 3]])
    assert "to the cluster membership" in explanation.heading


@pytest.mark.parametrize("model", [GaussianMixture(3, random_state=0), Birch(n_clusters=3)])
def test_clusterer_targets_its_predicted_cluster(model):
    explanation = explain_complete(model.fit(X))
    np.testing.assert_array_equal(explanation.target, model.predict(X[:20]))


def test_predict_method_of_a_clusterer_is_refused():
    with pytest.raises(InputError, match="Pass the estimator itself"):
        xaudit.explain(KMeans(3, random_state=0).fit(X).predict, X)


def test_bound_decision_function_is_a_binary_classifier():
    model = LogisticRegression().fit(X, np.array(["no", "yes"])[LABELS])
    explanation = explain_complete(model.decision_function)
    np.testing.assert_array_equal(explanation.target, model.predict(X[:20]))


def test_logitraw_has_probabilities_and_its_own_classes():
    model = xgboost.XGBClassifier(n_estimators=5, objective="binary:logitraw").fit(X, LABELS)
    margins = model.predict(X, output_margin=True)
    assert ((margins > 0) != model.predict(X)).any()
    task = build_task(model, X, output="probability")
    np.testing.assert_allclose(task.outputs[:, 1], expit(margins), atol=1e-6)
    np.testing.assert_array_equal(task.target_labels, model.predict(X))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_bagging_has_its_own_classes():
    rows = X * 100
    model = BaggingClassifier(LogisticRegression(), 9, max_samples=20, random_state=0)
    model.fit(rows, (X[:, :2] ** 2).argmax(axis=1) + LABELS)
    task = build_task(model, rows)
    assert (task.outputs.argmax(axis=1) != model.predict(rows)).any()
    np.testing.assert_array_equal(task.target_labels, model.predict(rows))
    class_indices = task.model.predict_class_indices(rows[::-1], task.outputs[::-1])
    np.testing.assert_array_equal(class_indices, model.predict(rows[::-1]))


def test_custom_objective_has_no_probabilities():
    def compute_gradients(y, margins):
        return expit(margins) - y, expit(margins) * expit(-margins)

    model = lightgbm.LGBMClassifier(n_estimators=10, objective=compute_gradients, verbose=-1)
    model.fit(X, LABELS)
    with pytest.warns(UserWarning), pytest.raises(InputError, match="probabilities from 0 to 1"):
        xaudit.explain(model, X, output="probability")


@pytest.mark.parametrize(
    "model",
    [
        xgboost.XGBRegressor(n_estimators=5, objective="count:poisson"),
        lightgbm.LGBMRegressor(n_estimators=5, objective="tweedie", verbose=-1),
        catboost.CatBoostRegressor(loss_function="Poisson", **CATBOOST_OPTIONS),
        HistGradientBoostingRegressor(loss="poisson", max_iter=5),
        make_pipeline(StandardScaler(), PoissonRegressor()),
    ],
)
def test_margin_precedes_the_log_link(model):
    explanation = explain_complete(model.fit(X, COUNTS), output="margin")
    np.testing.assert_allclose(explanation.prediction, np.log(model.predict(X[:20])), atol=1e-5)
    assert "margin before the link function" in explanation.heading


def test_margin_of_a_classifier_is_its_raw_output():
    explanation = explain_complete(LogisticRegression().fit(X, LABELS), output="margin")
    assert (explanation.output, explanation.scale_name) == ("raw", "log-odds")


def test_margin_is_refused_without_a_known_link():
    with pytest.raises(InputError, match="no 'margin' output"):
        xaudit.explain(DecisionTreeClassifier().fit(X, LABELS), X, output="margin")


def test_wrapped_shap_on_a_poisson_booster_is_audited_on_the_margin():
    model = xgboost.XGBRegressor(n_estimators=5, objective="count:poisson").fit(X, COUNTS)
    methods = {"tree": xaudit.wrap(shap.TreeExplainer)}
    result = xaudit.audit(model, X[:40], methods=methods, checks=["fidelity"], rosenfeld=False)
    assert result.settings["output"] == "margin"
    assert result.verdicts.verdict.item() in ("pass", "inconclusive")
    assert result.notes[0].startswith("Audited the margin before the link function")


def test_softmax_booster_has_probabilities_and_runs_wrapped_shap():
    parameters = {"objective": "multi:softmax", "num_class": 3}
    booster = xgboost.train(parameters, xgboost.DMatrix(X, CLASSES), 3)
    explanation = explain_complete(booster, method=xaudit.wrap(shap.TreeExplainer))
    np.testing.assert_array_equal(explanation.target, booster.predict(xgboost.DMatrix(X[:20])))
    expected = softmax(booster.predict(xgboost.DMatrix(X), output_margin=True), axis=1)
    np.testing.assert_allclose(build_task(booster, X, output="probability").outputs, expected)


@pytest.mark.parametrize(("loss", "labels"), [("Logloss", LABELS), ("MultiClass", CLASSES)])
def test_plain_catboost_has_classes_and_probabilities(loss, labels):
    model = catboost.CatBoost({"loss_function": loss, **CATBOOST_OPTIONS}).fit(X, labels)
    explanation = explain_complete(model, output="probability")
    probabilities = model.predict(X[:20], prediction_type="Probability")
    np.testing.assert_allclose(explanation.prediction, probabilities.max(axis=1))
    np.testing.assert_array_equal(explanation.target, probabilities.argmax(axis=1))


def test_prefit_threshold_classifier_has_its_own_classes():
    model = FixedThresholdClassifier(LogisticRegression().fit(X, LABELS), threshold=0.8)
    np.testing.assert_array_equal(explain_complete(model).target, model.predict(X[:20]))


def test_classifier_without_classes_is_refused():
    class UnlabeledClassifier(LinearRegression):
        predict_proba = LinearRegression.predict

    with pytest.raises(InputError, match="has no classes_"):
        xaudit.explain(UnlabeledClassifier().fit(X, LABELS), X)


def test_task_that_contradicts_an_estimator_is_refused():
    with pytest.raises(InputError, match="the model's own task is 'regression'"):
        xaudit.explain(LinearRegression().fit(X, LABELS), X, task="binary")


def build_category_data():
    categories = RNG.choice(list("abyz"), 200)
    effects = pd.Series(categories).map({"a": 0, "b": 1, "y": 10, "z": -5}).to_numpy()
    return {"category": categories, "number": RNG.normal(size=200)}, effects


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_xgboost_recodes_categories_by_name(library):
    columns, effects = build_category_data()

    def build_frame(categories):
        is_kept = np.isin(columns["category"], categories)
        data = {name: values[is_kept] for name, values in columns.items()}
        if library == "pandas":
            return pd.DataFrame(data).astype({"category": pd.CategoricalDtype(categories)})
        return pl.DataFrame(data).cast({"category": pl.Enum(categories)})

    model = xgboost.XGBRegressor(n_estimators=30, enable_categorical=True)
    model.fit(build_frame(list("abyz")), effects)
    rows = build_frame(list("abz"))
    explanation = xaudit.explain(model, rows)
    predictions = model.predict(rows)
    np.testing.assert_allclose(explanation.prediction, predictions, atol=1e-5)
    np.testing.assert_allclose(
        explanation.values[:, 0], predictions - predictions.mean(), atol=1e-3
    )
