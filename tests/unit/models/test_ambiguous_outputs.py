"""Outputs that resemble those of another task are read by their evidence, or refused."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.cluster import KMeans
from sklearn.ensemble import BaggingRegressor, IsolationForest
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.mixture import GaussianMixture
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor

import xaudit
from xaudit.tasks.builder import build_task

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
WEIGHTS = np.array([[2.0, -1, 0.5], [0, 1, -2], [1, 1, 1]])
LOGITS = X @ WEIGHTS.T
LABELS = (LOGITS + RNG.logistic(size=LOGITS.shape) > 0).astype(int)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("background", [None, X[:30]])
def test_least_squares_fit_to_two_labels_is_a_regression(offset, background):
    labels = LABELS[:, 0] + offset
    model = LinearRegression().fit(X, labels)
    task = build_task(lambda x: model.predict(x), X[:5], train=(X, labels), background=background)
    assert task.output_spec.task == "regression"
    np.testing.assert_allclose(task.prediction, model.predict(X[:5]))


@pytest.mark.parametrize("scale", [0.1, 0.25, 1, 10])
@pytest.mark.parametrize("intercept", [-2, 0, 2])
def test_logit_of_any_strength_is_binary(scale, intercept):
    def predict_logit(inputs):
        return scale * inputs @ WEIGHTS[0] + intercept

    labels = np.random.default_rng(1).random(len(X)) < expit(predict_logit(X))
    assert build_task(predict_logit, X, labels.astype(int)).output_spec.task == "binary"


def test_probability_with_any_two_integer_labels_is_binary():
    task = build_task(lambda x: expit(x @ WEIGHTS[0]), X, 2 + 2 * LABELS[:, 0])
    np.testing.assert_array_equal(task.target_labels, np.where(LOGITS[:, 0] > 0, 4, 2))


@pytest.mark.parametrize("labels", [expit(LOGITS[:, 0]), 5 * LABELS[:, 0]])
def test_fractions_with_labels_that_they_could_estimate_are_a_regression(labels):
    assert build_task(lambda x: expit(x @ WEIGHTS[0]), X, labels).output_spec.task == "regression"


def test_independent_probabilities_never_get_a_softmax_by_default():
    def predict(inputs):
        return expit(inputs @ WEIGHTS.T)

    with pytest.raises(xaudit.InputError, match="task='multilabel'"):
        build_task(predict, X, output="probability")
    task = build_task(predict, X, output="probability", task="multilabel")
    np.testing.assert_allclose(task.outputs, predict(X))


@pytest.mark.parametrize("method_name", ["predict_proba", "decision_function"])
@pytest.mark.parametrize("label_count", [2, 3])
def test_bound_method_of_a_multilabel_estimator_has_its_probabilities(method_name, label_count):
    model = OneVsRestClassifier(LogisticRegression()).fit(X, LABELS[:, :label_count])
    task = build_task(getattr(model, method_name), X, output="probability")
    assert task.output_spec.task == "multilabel"
    np.testing.assert_allclose(task.outputs, model.predict_proba(X))


@pytest.mark.parametrize("model", [IsolationForest(n_estimators=2), KMeans(2)])
def test_predict_method_of_an_unsupervised_model_with_two_labels_is_refused(model):
    with pytest.raises(xaudit.InputError, match="Pass the estimator itself"):
        build_task(model.fit(X).predict, X)


def test_cluster_distances_and_memberships_are_not_class_scores():
    assert build_task(KMeans(2).fit(X).transform, X).output_spec.task == "regression"
    assert build_task(GaussianMixture(2).fit(X).predict_proba, X).output_spec.task == "clustering"


@pytest.mark.parametrize(
    ("model", "columns"),
    [(BaggingRegressor(PoissonRegressor(), 2), 0), (MultiOutputRegressor(PoissonRegressor()), ...)],
)
def test_margin_is_refused_if_wrapped_regressors_have_a_link(model, columns):
    with pytest.raises(xaudit.InputError, match="no 'margin' output"):
        build_task(model.fit(X, np.exp(LOGITS / 4)[:, columns]), X, output="margin")


class PlainPredictor:
    def __init__(self, predict):
        self.predict = predict


def test_object_with_only_predict_takes_its_task_from_outputs_and_labels():
    model = PlainPredictor(lambda x: softmax(x @ WEIGHTS.T, axis=1))
    np.testing.assert_array_equal(build_task(model, X).target_labels, LOGITS.argmax(axis=1))
    model = PlainPredictor(lambda x: expit(x @ WEIGHTS[0]))
    for arguments in ({"task": "binary"}, {"y": LABELS[:, 0]}):
        task = build_task(model, X, **arguments)
        np.testing.assert_array_equal(task.target_labels, LOGITS[:, 0] > 0)
    assert build_task(model, X).output_spec.task == "regression"
