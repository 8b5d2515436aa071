"""The least core against the full linear program and closed forms."""

from itertools import product

import numpy as np
import pytest
from helpers import compute_relative_error
from scipy.optimize import linprog

import xaudit


def enumerate_coalitions(player_count):
    return np.array(list(product([0, 1], repeat=player_count)))


def explain_game(coalition_values):
    """Explain a game, tabulated in binary order, as an input of ones with a baseline of zeros."""
    player_count = int(np.log2(len(coalition_values)))

    def predict(X):
        return coalition_values[(X @ 2 ** np.arange(player_count)[::-1]).astype(int)]

    inputs = np.ones((1, player_count))
    return xaudit.explain(predict, inputs, "least_core", background=np.zeros_like(inputs))


@pytest.mark.parametrize(("player_count", "seed"), list(product([2, 3, 5, 8], range(5))))
def test_least_core_matches_full_linear_program(player_count, seed):
    coalitions = enumerate_coalitions(player_count)
    noise = np.random.default_rng(seed).normal(size=len(coalitions))
    decimals = 9 if seed % 2 else 0  # Integer values produce ties.
    coalition_values = (noise + seed * coalitions.sum(axis=1) ** 2 / 4).round(decimals)
    explanation = explain_game(coalition_values)
    gains = coalition_values - coalition_values[0]
    # The variables are one payoff per player, then the deficit.
    constraints = {
        "A_ub": -np.column_stack([coalitions, np.ones(len(coalitions))])[1:-1],
        "b_ub": -gains[1:-1],
        "A_eq": [[1] * player_count + [0]],
        "b_eq": gains[-1:],
    }
    deficit = linprog(np.eye(player_count + 1)[-1], **constraints, bounds=(None, None)).fun
    payoffs = explanation.values[0]
    assert explanation.deficits[0] == pytest.approx(deficit, abs=1e-6)
    assert (gains - coalitions @ payoffs)[1:-1].max() == pytest.approx(deficit, abs=1e-6)
    assert payoffs.sum() == pytest.approx(gains[-1], abs=1e-6)
    # x is the minimum-norm point of a convex set if and only if x minimizes y @ x over the set.
    bounds = [(None, None)] * player_count + [(deficit, deficit)]
    min_inner_product = linprog([*payoffs, 0], **constraints, bounds=bounds).fun
    assert min_inner_product == pytest.approx(payoffs @ payoffs, rel=1e-5, abs=1e-6)


def test_least_core_pays_only_veto_player_in_glove_game():
    coalition_values = np.array([a * max(b, c) for a, b, c in product([0.0, 1], repeat=3)])
    np.testing.assert_allclose(explain_game(coalition_values).values, [[1, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("feature_count", [1, 4, 30])
def test_least_core_equals_shapley_values_for_additive_model(feature_count):
    X = np.random.default_rng(0).normal(size=(150, feature_count))
    weights = np.arange(feature_count) - 1.0
    explanation = xaudit.explain(lambda x: x @ weights * 1e-6, X[:3], "least_core", background=X)
    expected = (X[:3] - X.mean(axis=0)) * weights
    np.testing.assert_allclose(explanation.values * 1e6, expected, atol=1e-5)
    assert (explanation.error is None) == (feature_count == 30)


def test_sampled_least_core_violates_few_coalition_constraints():
    coalitions = enumerate_coalitions(13)
    coalition_values = np.tanh(coalitions @ np.random.default_rng(0).normal(size=13))
    explanation = explain_game(coalition_values)
    excesses = coalition_values - coalitions @ explanation.values[0]
    assert np.mean(excesses > explanation.deficits[0] + 1e-6) < 0.03


def test_least_core_rejects_too_many_coalitions():
    X = np.eye(40)
    with pytest.raises(xaudit.InputError, match="limited to"):
        xaudit.explain(lambda x: x[:, 0], X, "least_core", background=X, samples=2**40)


def test_least_core_accounts_for_outliers_when_subsampling_background():
    background = np.random.default_rng(0).normal(size=(3000, 12))
    background[:3, 0] = 1000

    def explain(model, **options):
        return xaudit.explain(
            model, np.ones((1, 12)), "least_core", background=background, **options
        )

    additive = explain(lambda x: x.sum(axis=1))
    np.testing.assert_allclose(additive.values[0], 1 - background.mean(axis=0), atol=1e-6)

    def predict_nonlinear(x):
        return x.sum(axis=1) + np.maximum(x[:, 1], x[:, 2]) * x[:, 3]

    subsampled = explain(predict_nonlinear)
    exact = explain(predict_nonlinear, draws=3000)
    assert 0 < compute_relative_error(subsampled.values, exact.values) < 0.1
