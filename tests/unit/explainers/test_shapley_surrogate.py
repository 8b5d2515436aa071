"""The estimators for small backgrounds, against enumeration and closed forms."""

from functools import partial
from itertools import permutations

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit.explainers.shapley import design_sampling, model_sampling, surrogate_sampling
from xaudit.explainers.shapley.coalition_design import build_design
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights, enumerate_coalitions
from xaudit.explainers.shapley.surrogate import compute_product_values

FEATURE_COUNT = 13
RNG = np.random.default_rng(0)
X = RNG.normal(size=(220, FEATURE_COUNT))
HIDDEN_WEIGHTS = RNG.normal(size=(FEATURE_COUNT, 6)) * np.geomspace(1, 0.1, FEATURE_COUNT)[:, None]


def predict_network(inputs):
    return np.tanh(inputs @ HIDDEN_WEIGHTS + 0.5) @ np.linspace(-1, 2, 6)


def predict_steps(inputs):
    is_positive = inputs > 0
    return sum(is_positive[:, start : start + 4].all(axis=1) * (start + 1.0) for start in range(9))


def explain_rows(predict=predict_network, inputs=X[:8], background=X[-1:], exact=False, **options):
    return xaudit.explain(predict, inputs, "shap", background=background, exact=exact, **options)


def count_model_rows(function):
    row_counts = []

    def predict(inputs):
        row_counts.append(len(inputs))
        return predict_network(inputs)

    function(predict)
    return sum(row_counts)


def compute_relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("is_complex", [False, True])
def test_product_values_match_enumeration(is_complex):
    rng = np.random.default_rng(1)
    offsets = rng.uniform(1, 2, (3, 7))
    slopes = rng.uniform(-1, 1, (3, 7)) * (1j if is_complex else 1)
    coalitions = enumerate_coalitions(7)
    scores = (offsets[:, None] + slopes[:, None] * np.where(coalitions, 1, -1)).prod(axis=2)
    expected = scores @ compute_shapley_weights(coalitions)
    np.testing.assert_allclose(compute_product_values(offsets, slopes), expected, atol=1e-12)


@pytest.mark.parametrize("player_count", [2, 5, 8])
def test_full_design_has_every_pair_once_and_extends_shorter_designs(player_count):
    design = build_design(player_count, 2 ** (player_count - 1))
    assert len(np.unique(np.concatenate([design, -design]), axis=0)) == 2**player_count
    np.testing.assert_array_equal(build_design(player_count, player_count), design[:player_count])


@pytest.mark.parametrize(("player_count", "pair_count"), [(5, 9), (6, 11), (6, 21)])
def test_linear_estimator_is_unbiased_over_player_permutations(player_count, pair_count):
    scores = np.random.default_rng(2).normal(size=2**player_count)
    expected = scores @ compute_shapley_weights(enumerate_coalitions(player_count))
    is_present = build_design(player_count, pair_count) > 0
    weights = design_sampling.build_linear_estimator(player_count, pair_count).value_weights
    orders = np.array(list(permutations(range(player_count))))
    odd_scores = (scores - scores[::-1])[2**orders @ is_present.T] / 2
    estimates = np.take_along_axis(odd_scores @ weights, orders.argsort(axis=1), axis=1)
    np.testing.assert_allclose(estimates.mean(axis=0), expected, atol=1e-4)


@pytest.mark.parametrize("predict", [predict_network, predict_steps])
@pytest.mark.parametrize("baseline_count", [1, 2, 6])
def test_errors_cover_exact_values_and_values_sum_to_output_change(predict, baseline_count):
    options = {"inputs": X[:24], "background": X[-baseline_count:]}
    expected = explain_rows(predict, exact=True, **options).values
    explanation = explain_rows(predict, **options)
    assert np.mean(np.abs(explanation.values - expected) <= 2 * explanation.error + 1e-9) > 0.92
    assert compute_relative_error(explanation.values, expected) < 0.05
    np.testing.assert_allclose(explanation.values.sum(axis=1), expected.sum(axis=1), atol=1e-10)


@pytest.mark.parametrize("baseline_count", [1, 10])
def test_error_is_half_that_of_permutations_at_equal_calls(monkeypatch, baseline_count):
    background = X[-baseline_count:]
    expected = explain_rows(background=background, exact=True).values
    options = {"background": background, "samples": 16 * baseline_count, "tolerance": 1e-9}
    surrogate_error = compute_relative_error(explain_rows(**options).values, expected)
    monkeypatch.setattr(surrogate_sampling, "_MAX_BASELINE_COUNT", 0)
    monkeypatch.setattr(design_sampling, "_MAX_BASELINE_COUNT", 0)
    assert surrogate_error < compute_relative_error(explain_rows(**options).values, expected) / 2


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize(("baseline_count", "samples"), [(1, 2), (1, 1024), (5, 10)])
def test_pairwise_interactions_are_exact_at_any_scale(scale, baseline_count, samples):
    def predict(inputs):
        return scale * (inputs @ np.arange(FEATURE_COUNT) + inputs[:, 0] * inputs[:, 1])

    background = X[-baseline_count:]
    expected = explain_rows(predict, background=background, exact=True).values
    actual = explain_rows(predict, background=background, samples=samples).values
    np.testing.assert_allclose(actual / scale, expected / scale, atol=1e-9)


@pytest.mark.parametrize("baseline_count", [1, 2, 20, 100, 200])
@pytest.mark.parametrize("samples", [2, 8, 40])
def test_samples_limits_model_calls(baseline_count, samples):
    options = {"inputs": X[:1], "background": X[-baseline_count:]}
    row_count = count_model_rows(
        lambda predict: explain_rows(predict, samples=samples, tolerance=1e-9, **options)
    )
    probe_row_count = count_model_rows(
        lambda predict: explain_rows(predict, samples=2, tolerance=1e-9, **options)
    )
    calls_per_sample = 2 * (FEATURE_COUNT - 1)
    assert row_count - probe_row_count <= (samples - 2) * calls_per_sample
    check_row_count = 32 + 200  # the adapter's first call, and the row-interaction probe
    assert probe_row_count <= 2 * calls_per_sample + baseline_count + check_row_count


@pytest.mark.parametrize("baseline_count", [1, 10])
def test_row_is_independent_of_batch(baseline_count):
    inputs = X[:20].copy()
    inputs[::3, 4:] = X[-1, 4:]
    options = {"background": X[-baseline_count:], "tolerance": 0.02}
    batched = explain_rows(inputs=inputs, **options)
    for row_index in (3, 17):
        single_row = explain_rows(inputs=inputs[[row_index]], **options)
        np.testing.assert_allclose(single_row.values[0], batched.values[row_index], atol=1e-8)
        np.testing.assert_allclose(single_row.error[0], batched.error[row_index], atol=1e-8)


@pytest.mark.parametrize("baseline_count", [1, 6])
def test_features_equal_to_baseline_get_zero_and_few_others_are_enumerated(baseline_count):
    varying_counts = np.array([0, 1, 2, 3, 11])
    is_varying = np.arange(FEATURE_COUNT) < varying_counts[:, None]
    inputs = np.where(is_varying, X[:5], X[-1])
    explanation = explain_rows(inputs=inputs, background=X[[-1] * baseline_count])
    assert not explanation.values[~is_varying].any()
    assert not explanation.error[:4].any()
    expected = explain_rows(inputs=inputs[:4], exact=True).values
    np.testing.assert_allclose(explanation.values[:4], expected, atol=1e-12)


def test_constant_model_gets_zero_values_and_errors():
    explanation = explain_rows(lambda inputs: np.full(len(inputs), 2.5))
    assert not explanation.values.any()
    assert not explanation.error.any()


def test_permutations_refine_rows_beyond_surrogate_limit(monkeypatch):
    monkeypatch.setattr(surrogate_sampling, "_MAX_PAIR_COUNT", 40)
    expected = explain_rows(exact=True).values
    explanation = explain_rows(tolerance=0.005, samples=4096)
    assert compute_relative_error(explanation.values, expected) < 0.008
    assert np.mean(np.abs(explanation.values - expected) <= 2 * explanation.error) > 0.9
    np.testing.assert_allclose(explanation.values.sum(axis=1), expected.sum(axis=1))


@pytest.mark.parametrize(
    ("options", "expects_surrogate"),
    [({}, False), ({"samples": 8}, True), ({"tolerance": 0.02}, True)],
)
def test_cheap_model_takes_surrogate_only_with_few_samples_or_low_tolerance(
    options, expects_surrogate, monkeypatch
):
    inputs = np.random.default_rng(0).normal(size=(50, 10))
    model = LogisticRegression().fit(inputs, inputs.sum(axis=1) > 0)
    explain = partial(xaudit.explain, model, inputs[:2], background=inputs[2:3])
    expected = explain(output="probability", exact=True)
    actual = explain(output="probability", exact=False, **options)
    monkeypatch.setattr(model_sampling, "_MAX_CHEAP_MULTIPLICATIONS", 0)
    by_surrogate = explain(output="probability", exact=False, **options)
    assert np.array_equal(actual.values, by_surrogate.values) == expects_surrogate
    assert np.linalg.norm(actual.values - expected.values) < 0.15 * np.linalg.norm(expected.values)
