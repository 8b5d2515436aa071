"""Stability, resampling and randomization metrics against closed forms."""

import numpy as np
import pandas as pd
import pytest
from metric_helpers import BACKGROUND, ONES, predict_linear
from pytest import approx
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import metrics
from xaudit.evaluation.similarity import compute_mean_tanimoto
from xaudit.metrics.resampling import compute_nogueira_index


def build_metric_arguments(function, inputs=BACKGROUND[:20], model=predict_linear):
    """Return the keyword arguments of a metric that calls the explainer `function` again."""
    method = xaudit.method(function)
    explanation = xaudit.explain(model, inputs, method, background=BACKGROUND)
    return {"explanation": explanation, "model": model, "background": BACKGROUND, "explain": method}


def test_stability_metrics_match_closed_forms_for_smooth_explainers():
    def explain_linearly(model, x, target):
        return 2 * (x - BACKGROUND.mean(axis=0)) / BACKGROUND.std(axis=0)

    arguments = build_metric_arguments(explain_linearly)
    assert metrics.seed_change(**arguments) == approx(0)
    assert metrics.local_lipschitz(**arguments) == approx(2)
    assert metrics.relative_input_stability(**arguments) == approx(1)
    # To first order, the relative change of y**3 is three times that of y.
    arguments = build_metric_arguments(
        lambda model, x, target: np.outer(model(x) ** 3, [1, 1, 0]), BACKGROUND[:20] + 1000
    )
    assert metrics.relative_output_stability(**arguments) == approx(3, rel=1e-3)


def test_sensitivity_metrics_match_closed_forms_for_discontinuous_explainer():
    def explain_discontinuously(model, x, target):
        is_unperturbed = np.isin(x[:, :1], BACKGROUND)
        return np.where(is_unperturbed, [3.0, 0, 0], [3.0, 4, 0])

    arguments = build_metric_arguments(explain_discontinuously)
    assert metrics.max_sensitivity(**arguments) == approx(4 / 3)
    assert metrics.average_sensitivity(**arguments) == approx(4 / 3)
    assert metrics.nearby_change(**arguments) == approx(4 / np.hypot(3, 5))


def test_seed_change_is_sqrt_two_for_negated_values():
    signs = iter([1, -1])
    arguments = build_metric_arguments(lambda model, x, target: next(signs) * x)
    assert metrics.seed_change(**arguments) == approx(2**0.5)


def test_relative_representation_stability_is_one_for_scaled_activations():
    torch = pytest.importorskip("torch")
    network = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(3, 1)).double()
    arguments = build_metric_arguments(lambda model, x, target: 5 * np.tanh(x), model=network)
    assert metrics.relative_representation_stability(**arguments) == approx(1)
    assert metrics.relative_representation_stability(**arguments, layer="0") == approx(1)


def test_perturbations_respect_column_dtypes_and_scales():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "small": rng.normal(0, 1e-3, 400),
            "large": rng.normal(0, 1e6, 400),
            "discrete": rng.choice([1, 2, 4], 400),
            "category": rng.choice(["a", "b"], 400),
        }
    )
    batches = []

    def record_inputs(model, x, target):
        batches.append(x)
        return np.ones(x.shape)

    method = xaudit.method(record_inputs)
    metrics.nearby_change(np.ones(table.shape), lambda x: x.small, X=table, explain=method)
    neighbors = pd.concat(batches)
    originals = pd.concat([table] * 10)
    assert neighbors.dtypes.equals(table.dtypes)
    assert set(neighbors.discrete) == {1, 2, 4}
    continuous = ["small", "large"]
    offsets = neighbors[continuous] - originals[continuous]
    assert (offsets.std() / table[continuous].std()).tolist() == approx([0.05] * 2, rel=0.05)
    assert 0.01 < (neighbors.category != originals.category).mean() < 0.05


def test_consistency_matches_closed_form_for_top_k_and_nearest_neighbors():
    values = [[1, 0], [2, 0], [4, 0], [0, 9]]
    X = [[1, 0], [1, 0], [0, 1], [0, 1]]
    scores = metrics.consistency(values, lambda x: 2.0 * x, X=X, k=1)
    assert scores == approx([0.5, 0.5, 0, np.nan], nan_ok=True)
    assert metrics.consistency(values, lambda x: 2.0 * x, X=X, nearest=1) == approx([1, 1, 0, 0])


def test_resampling_metrics_match_closed_forms_for_alternating_values():
    value_sequence = iter([[3.0, 2, 0], [3.0, 0, 2]] * 4)

    def explain_alternately(model, x, target, background):
        return [next(value_sequence)]

    arguments = build_metric_arguments(explain_alternately, ONES)
    assert metrics.resample_change(**arguments) == approx(np.sqrt(8 / 26))
    assert metrics.top_k_jaccard(**arguments, k=2, resamples=2) == approx(1 / 3)
    assert metrics.tanimoto(**arguments, resamples=2) == approx(9 / 17)
    assert metrics.nogueira(**arguments, k=2, resamples=2) == approx(1 - (1 / 3) / (2 / 9))
    identical_selections = np.array([[True, False]] * 3)
    assert compute_nogueira_index(identical_selections) == 1
    assert compute_mean_tanimoto(identical_selections.astype(float)) == 1


def test_randomization_metrics_distinguish_exact_from_model_independent_explainer():
    y = predict_linear(BACKGROUND) > 0
    training_set = BACKGROUND, y
    classifier = LogisticRegression().fit(*training_set)

    def explain_exactly(model, x, target):
        return x * model.coef_ * np.where(target, 1, -1)[:, None]

    def fit_inverted(X, labels, seed):
        return LogisticRegression().fit(BACKGROUND, y if np.array_equal(labels, y) else ~y)

    independent = build_metric_arguments(lambda model, x, target: x, model=classifier)
    exact = build_metric_arguments(explain_exactly, model=classifier)
    similarities = metrics.data_randomization(**independent, train=training_set)
    assert similarities == approx(np.ones((20, 10)))
    assert metrics.randomization_curve(**independent, cascade=False) == approx(np.ones((20, 1)))
    assert metrics.model_randomization(**exact) == approx(0)
    assert metrics.random_target(**exact) == approx(-1)
    assert metrics.data_randomization(**exact, train=training_set, fit=fit_inverted) == approx(-1)
    # Two equal values for the original model, and three for a randomized one.
    uniform = build_metric_arguments(
        lambda model, x, target: np.zeros_like(x) + np.array([1, 1, model is not classifier]),
        model=classifier,
    )
    assert metrics.entropy_rise(**uniform) == approx(np.log(3) / np.log(2) - 1)
