"""Each self-explaining network recovers the structure planted in data of its own class."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from xaudit import InputError, interpretable

pytest.importorskip("torch")

X = np.random.default_rng(0).normal(size=(1500, 5))
X -= X.mean(axis=0)
NOISE = np.random.default_rng(1).normal(0, 0.1, len(X))
PARAMETERS = {"max_iter": 200, "learning_rate": 0.03, "random_state": 0}
CONTRIBUTION_MODELS = [
    "NeuralAdditive",
    "VaryingCoefficient",
    "ContextualExplanation",
    "SelfExplaining",
]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_neural_additive_recovers_shape_functions():
    expected = np.zeros_like(X)
    expected[:, :3] = np.column_stack([np.sin(2 * X[:, 0]), np.abs(X[:, 1]), X[:, 2]])
    expected -= expected.mean(axis=0)
    y = 50 + expected.sum(axis=1) + NOISE
    model = interpretable.NeuralAdditiveRegressor(**PARAMETERS).fit(X, y)
    explanation = model.explain_predictions(X)
    assert compute_relative_error(explanation["values"], expected) < 0.2
    assert explanation["base_values"] == approx(np.full(len(X), 50), abs=0.05)


def test_sparse_input_network_gives_exactly_zero_weights_to_irrelevant_columns():
    table = np.hstack([X, np.random.default_rng(2).normal(size=(len(X), 25))])
    y = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + NOISE
    model = interpretable.SparseInputRegressor(**PARAMETERS | {"learning_rate": 0.1}).fit(table, y)
    assert np.flatnonzero(model.support_).tolist() == [0, 1, 2]
    assert model.score(table, y) > 0.9
    changed_table = np.where(model.support_, table, 1e6)
    assert (model.predict(changed_table) == model.predict(table)).all()
    assert not model.explain_predictions(table[:3])["values"][:, 3:].any()


def test_varying_coefficient_selects_effect_modifiers_and_recovers_coefficients():
    expected = np.zeros_like(X)
    expected[:, :3] = np.column_stack([np.cos(X[:, 3]), np.tanh(2 * X[:, 4]), np.ones(len(X))])
    y = (expected * X).sum(axis=1) + NOISE
    model = interpretable.VaryingCoefficientRegressor(**PARAMETERS).fit(10 * X, y)
    assert model.modifier_indices_[:3].tolist() == [3, 4, 2]
    coefficients = 10 * model.compute_coefficients(10 * X)
    assert compute_relative_error(coefficients[:, [0, 2]], expected[:, [0, 2]]) < 0.15


def test_varying_coefficient_recovers_coefficients_of_named_effect_modifier():
    table = pd.DataFrame(X, columns=["a", "b", "c", "d", "time"])
    expected = np.zeros_like(X)
    expected[:, :2] = np.column_stack([np.cos(X[:, 4]), np.tanh(2 * X[:, 4])])
    model = interpretable.VaryingCoefficientRegressor(effect_modifiers="time", **PARAMETERS)
    model.fit(table, (expected * X).sum(axis=1) + NOISE)
    assert compute_relative_error(model.compute_coefficients(table), expected) < 0.15


def test_varying_coefficient_selects_no_interaction_for_logistic_labels():
    labels = np.random.default_rng(2).logistic(size=len(X)) < X @ [3, 2, 1, 0, 0]
    indicators = np.random.default_rng(3).random((len(X), 25)) < 0.3
    model = interpretable.VaryingCoefficientClassifier(max_iter=1)
    assert model.fit(np.hstack([X, indicators]), labels).modifier_indices_.tolist() == [*range(30)]


def test_contextual_explanation_recovers_linear_model_of_each_context():
    is_second_context = X[:, 4] > 0
    expected = np.where(is_second_context[:, None], [2, 0, -1, 0, 0], [-1, 1, 0, 0, 0])
    model = interpretable.ContextualExplanationRegressor(
        context_columns=[4], component_count=2, **PARAMETERS
    ).fit(X, (expected * X).sum(axis=1) + NOISE)
    coefficients = model.compute_coefficients(X)
    assert compute_relative_error(coefficients, expected) < 0.15
    assert not coefficients[:, 4].any()
    component_indices = model.compute_mixture_weights(X).argmax(axis=1)
    assert abs(np.corrcoef(component_indices, is_second_context)[0, 1]) > 0.95


def test_self_explaining_recovers_contributions_and_gradient_with_robustness_loss():
    is_first_larger = X[:, 1] > X[:, 2]
    expected = np.zeros_like(X)
    expected[:, :3] = X[:, :3] * np.c_[np.sign(X[:, 0]), is_first_larger, ~is_first_larger]
    y = np.abs(X[:, 0]) + X[:, 1:3].max(axis=1) + NOISE
    gradient_errors = []
    for weight in (0, 0.1):
        model = interpretable.SelfExplainingRegressor(robustness_weight=weight, **PARAMETERS)
        model.set_params(learning_rate=0.1).fit(X, y)
        differences = [model.predict(X + step) - model.predict(X) for step in 1e-6 * np.eye(5)]
        gradients = np.column_stack(differences) / 1e-6
        gradient_errors.append(compute_relative_error(model.compute_coefficients(X), gradients))
    assert compute_relative_error(model.explain_predictions(X)["values"], expected) < 0.25
    assert gradient_errors[1] < 0.75 * gradient_errors[0]


def test_attentive_mixture_attends_to_causal_columns_with_granger_loss():
    y = 2 * X[:, 0] + np.abs(X[:, 1]) + NOISE
    attention_shares = []
    for weight in (0, 0.1):
        model = interpretable.AttentiveMixtureRegressor(granger_weight=weight, **PARAMETERS)
        attention = model.fit(X, y).explain_predictions(X)["values"]
        assert attention.sum(axis=1) == approx(1)
        attention_shares.append(attention.mean(axis=0))
    unconstrained, constrained = attention_shares
    assert model.score(X, y) > 0.95
    assert constrained[0] > constrained[1] > 2 * constrained[2:].sum()
    assert np.abs(constrained - unconstrained).max() > 0.1


@pytest.mark.parametrize("model_name", CONTRIBUTION_MODELS)
@pytest.mark.parametrize(
    ("task", "y", "output_shape"),
    [
        ("Classifier", X[:, 0] > 1, ()),
        ("Classifier", X[:, :3].argmax(axis=1), (3,)),
        ("Regressor", 100 + 7 * X[:, 0], ()),
        ("Regressor", [100, -5] + [7, 0.1] * X[:, :2], (2,)),
    ],
)
def test_contributions_add_up_to_outputs(model_name, task, y, output_shape):
    table = 5 + 3 * X
    model = getattr(interpretable, model_name + task)(max_iter=2, random_state=0).fit(table, y)
    explanation = model.explain_predictions(table)
    outputs = model.decision_function(table) if task == "Classifier" else model.predict(table)
    assert explanation["values"].shape == (*X.shape, *output_shape)
    totals = explanation["base_values"] + explanation["values"].sum(axis=1)
    np.testing.assert_allclose(totals, outputs, atol=1e-10)
    assert explanation["scale"] == ("logit" if task == "Classifier" else "raw")


def test_early_stopping_ends_training_on_pure_noise():
    model = interpretable.SelfExplainingRegressor(n_iter_no_change=20, random_state=0)
    assert model.fit(X[:200], NOISE[:200]).n_iter_ < 100


@pytest.mark.parametrize(
    ("model_name", "parameters", "message"),
    [
        ("NeuralAdditive", {"max_iter": 0}, "max_iter must be an integer of at least 1, not 0"),
        ("NeuralAdditive", {"hidden_layer_sizes": 8}, "must be a non-empty tuple"),
        ("NeuralAdditive", {"validation_fraction": 1}, r"in \[0, 1\), not 1"),
        ("NeuralAdditive", {"learning_rate": 1e30, "max_iter": 10}, "diverged"),
        ("SparseInput", {"alpha": -1}, "alpha must be a number"),
        ("VaryingCoefficient", {"effect_modifiers": [0, 1]}, "has 2 items, but X has 5 columns"),
        ("VaryingCoefficient", {"effect_modifiers": 5}, "Unknown column in effect_modifiers"),
        ("ContextualExplanation", {"context_columns": "age"}, "Unknown column in context_columns"),
        ("VaryingCoefficient", {"effect_modifiers": {0: 1}}, "effect_modifiers is a dict"),
        ("ContextualExplanation", {"context_columns": 1.5}, "Unknown column in context_columns"),
        ("ContextualExplanation", {"context_columns": []}, "context_columns is empty"),
    ],
)
def test_fit_rejects_invalid_parameter(model_name, parameters, message):
    with pytest.raises(InputError, match=message):
        getattr(interpretable, f"{model_name}Regressor")(**parameters).fit(X, NOISE)


@pytest.mark.parametrize("model_name", CONTRIBUTION_MODELS)
def test_constant_training_column_and_target_have_no_effect(model_name):
    model = getattr(interpretable, f"{model_name}Regressor")(max_iter=2, random_state=0)
    model.fit(X * [1, 1, 1, 1, 0], np.c_[X[:, 0], np.full(len(X), 1e-6)])
    predictions = model.predict(X[:5])
    assert predictions == approx(model.predict(X[:5] * [1, 1, 1, 1, 0]))
    assert predictions[:, 1] == approx(1e-6)
