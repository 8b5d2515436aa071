"""Functions and modules of every prediction task are explained on the right output."""

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import InputXGradient
from scipy.special import expit
from torch import nn

import xaudit
from xaudit.errors import InputError
from xaudit.models.retraining import compute_losses
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

X = np.random.default_rng(0).normal(size=(80, 3))
WEIGHTS = np.array([2.0, -1.0, 0.5])
LOGITS = X @ WEIGHTS
LABELS = (LOGITS > 0).astype(int)
SIGNS = 2 * LABELS - 1
WORDS = np.array(["no", "yes"])[LABELS]
GRID = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])


def build_linear(weights, *later_layers):
    weights = torch.tensor(np.atleast_2d(weights), dtype=torch.float32)
    layer = nn.Linear(*weights.shape[::-1], bias=False)
    layer.weight.data = weights
    return nn.Sequential(layer, *later_layers).eval()


@pytest.mark.parametrize("model", [lambda X: expit(X[:, 0]), build_linear([1], nn.Sigmoid())])
@pytest.mark.parametrize(("target", "sign"), [(0, 1), (1, -1)])
def test_one_sigmoid_explains_the_target_class(model, target, sign):
    explanation = xaudit.explain(model, [[-3.0]], background=[[0.0]], target=target)
    assert explanation.values[0, 0] == pytest.approx(sign * (expit(3) - 0.5), abs=1e-6)
    assert (explanation.task, explanation.output) == ("binary", "probability")


@pytest.mark.parametrize("method", ["shap", "integrated_gradients", "deeplift", "gradient", "mace"])
def test_one_logit_equals_two_negated_columns(method):
    one_column = xaudit.explain(build_linear(WEIGHTS), X[:4], method, background=X, task="binary")
    two_columns = xaudit.explain(build_linear([-WEIGHTS, WEIGHTS]), X[:4], method, background=X)
    np.testing.assert_allclose(one_column.values, two_columns.values, atol=1e-5)
    np.testing.assert_array_equal(one_column.target, two_columns.target)


def test_one_logit_gradcam_equals_two_negated_columns():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)
    net = nn.Sequential(*layers).eval()
    net[-1].weight.data = -net[-1].weight.data.abs()
    net[-1].bias.data.zero_()
    images = torch.randn(3, 1, 8, 8)
    actual = xaudit.explain(net, images, "gradcam", task="binary")
    expected = xaudit.explain(nn.Sequential(net, build_linear([[-1], [1]])), images, "gradcam")
    assert actual.target.tolist() == [0, 0, 0]
    assert actual.values.any()
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)


@pytest.mark.parametrize("model", [lambda X: X @ WEIGHTS, build_linear(WEIGHTS)])
def test_one_logit_probability_is_its_sigmoid(model):
    explanation = xaudit.explain(model, X, task="binary", output="probability")
    np.testing.assert_allclose(explanation.prediction, expit(np.abs(LOGITS)), atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "expected_targets"),
    [(LABELS, LABELS), (SIGNS, SIGNS), (LABELS == 1, LABELS), (WORDS, WORDS), (LOGITS, None)],
)
def test_labels_decide_the_task_of_one_column(labels, expected_targets):
    task = build_task(lambda X: X @ WEIGHTS, X, labels)
    np.testing.assert_array_equal(task.target_labels, expected_targets)


def test_task_argument_overrides_the_labels():
    task = build_task(build_linear(WEIGHTS, nn.Sigmoid()), X, LABELS, task="regression")
    assert task.output_spec.is_regression


def test_linear_output_between_zero_and_one_is_a_logit():
    explanation = xaudit.explain(build_linear([1]), [[0.2]], background=[[0.1]], task="binary")
    assert (explanation.target[0], explanation.scale_name) == (1, "log-odds")


def test_function_read_as_probability_is_refused_outside_the_unit_interval():
    rows = np.array([[0.9, -0.5]])
    with pytest.raises(InputError, match="read as probabilities"):
        xaudit.explain(lambda X: X.sum(axis=1), rows, background=rows[:, ::-1], task="binary")


def test_external_methods_on_one_logit_are_negated_for_class_zero():
    net = build_linear(WEIGHTS)

    def multiply_by_weights(model, X, target):
        assert not target.any()
        return X * WEIGHTS

    methods = {
        "function": multiply_by_weights,
        "captum": xaudit.wrap(InputXGradient),
        "regression": xaudit.explain(net, X, "gradient_x_input"),
    }
    result = xaudit.audit(net, X, LABELS, methods=methods, checks=["sparsity"], rosenfeld=False)
    for explanation in result.explanations.values():
        np.testing.assert_allclose(explanation.values, SIGNS[:, None] * X * WEIGHTS, atol=1e-5)
        np.testing.assert_array_equal(explanation.target, LABELS)


@pytest.mark.parametrize("model", [lambda X: X, build_linear(np.eye(2))])
def test_multilabel_probability_is_a_sigmoid(model):
    explanation = xaudit.explain(
        model, [[9.0, 18.0]], background=GRID, task="multilabel", output="probability", target=0
    )
    assert explanation.prediction[0] == pytest.approx(expit(9))
    assert "label 0 = 0.9999" in repr(explanation)


@pytest.mark.parametrize("model", [lambda X: X * [1, 10], build_linear(np.diag([1, 10]))])
def test_multi_output_regression_explains_the_target_output(model):
    explanation = xaudit.explain(model, GRID[3:], background=GRID, task="regression", target=1)
    np.testing.assert_allclose(explanation.values, [[0, 5]], atol=1e-6)
    assert "output 1 = 10" in repr(explanation)


@pytest.mark.parametrize(
    ("labels", "expected_task"),
    [(X, "regression"), (X > 0, "multilabel"), (np.eye(3)[X.argmax(axis=1)], "multiclass")],
)
def test_label_matrix_decides_the_task(labels, expected_task):
    assert build_task(lambda X: X, X, labels).output_spec.task == expected_task


def test_label_columns_name_the_targets():
    labels = pd.DataFrame(X > 0, columns=["cat", "dog", "owl"])
    assert set(build_task(lambda X: X, X, labels, target="dog").output_indices) == {1}


@pytest.mark.parametrize(
    ("model", "labels", "max_loss"),
    [
        (build_linear(WEIGHTS), LABELS, 0.15),
        (build_linear(WEIGHTS, nn.Sigmoid()), LABELS, 0.15),
        (build_linear(np.eye(3)), X > 0, 0.2),
        (build_linear(np.eye(3), nn.Sigmoid()), X > 0, 0.2),
        (build_linear(np.eye(3)), X / 4, 0.05),
    ],
)
def test_retraining_learns_the_labels(model, labels, max_loss):
    adapter = build_task(model, X, train=(X, labels)).model
    retrainer = build_retrainer(adapter, (X, labels), None)
    [clone] = retrainer.fit_models([retrainer.training_set], 0, None)
    assert compute_losses(clone, X, retrainer.labels).mean() < max_loss


def test_retraining_one_logit_converges_to_the_log_odds():
    inputs = np.full((100, 1), 4.0)
    labels = (np.arange(100) < 20).astype(int)
    adapter = build_task(build_linear([1]), inputs, train=(inputs, labels)).model
    clone = adapter.adapt_clone(adapter.fit_clone(inputs, labels, seed=0))
    assert clone.predict(inputs[:1])[0, 1] == pytest.approx(np.log(0.2 / 0.8), abs=0.4)


@pytest.mark.parametrize(
    "labels",
    [pd.DataFrame(X > 0, columns=list("abc")), np.eye(3)[X.argmax(axis=1)], torch.tensor(X)],
)
def test_fit_receives_label_matrices_in_the_users_form(labels):
    received = []

    def fit(X, y, seed):
        received.append(y)
        return lambda X: -X

    adapter = build_task(lambda X: X, X, train=(X, labels)).model
    retrainer = build_retrainer(adapter, (X, labels), fit)
    retrainer.fit_models([retrainer.training_set], 0, None)
    assert type(received[0]) is type(labels)
    np.testing.assert_array_equal(received[0], labels)


def test_multilabel_counterfactual_turns_the_target_label_on():
    rows = X[X[:, 1] < 0][:3]
    options = {"background": X, "task": "multilabel"}
    explanation = xaudit.explain(lambda X: X, rows, "counterfactual", target=1, **options)
    assert all((np.asarray(found)[:, 1] > 0).all() for found in explanation.counterfactuals)
    assert not explanation.values[:, [0, 2]].any()
    with pytest.raises(InputError, match="label that a counterfactual should turn on"):
        xaudit.explain(lambda X: X, rows, "counterfactual", **options)


@pytest.mark.parametrize("method", ["counterfactual", "wachter"])
def test_multi_output_counterfactual_moves_the_target_output(method):
    options = {"background": X, "task": "regression", "target": 2, "between": (1, None)}
    explanation = xaudit.explain(build_linear(np.eye(3)), X[:3], method, **options)
    assert explanation.found.all()
    assert all((np.asarray(found)[:, 2] >= 1).all() for found in explanation.counterfactuals)


def test_metric_takes_the_task_from_the_explanation():
    options = {"background": X, "task": "multilabel", "output": "probability", "target": 1}
    explanation = xaudit.explain(lambda X: X, X[:5], **options)
    is_complete = xaudit.measure("completeness", explanation, lambda X: X, background=X)
    assert is_complete.all()


@pytest.mark.parametrize(
    ("task", "message"), [("binary", "at most 2 output columns"), ("ranking", "Unknown task")]
)
def test_invalid_task_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        xaudit.explain(lambda X: X, X, task=task)


def test_object_with_probabilities_has_its_own_classes():
    class ThresholdModel:
        def predict_proba(self, X):
            return expit(np.outer(X @ WEIGHTS, [-1, 1]))

        def predict(self, X):
            return (X @ WEIGHTS > 1).astype(int)

    np.testing.assert_array_equal(build_task(ThresholdModel(), X).target_labels, LOGITS > 1)
