"""The attribution prior concentrates expected gradients on the relevant columns."""

import numpy as np
import pytest
from pytest import approx

pytest.importorskip("torch")

import torch

from benchmarks.sparse_selection import make_sparse_labels, measure_sparsity
from xaudit.interpretable import AttributionPriorRegressor
from xaudit.interpretable.attribution_prior import compute_gini


def test_gini_matches_mean_absolute_difference():
    values = np.random.default_rng(0).exponential(size=9)
    expected = np.abs(values[:, None] - values).mean() / (2 * values.mean())
    assert compute_gini(torch.tensor(values)).item() == approx(expected)


def test_prior_raises_sparsity_without_lowering_accuracy():
    X, y = make_sparse_labels(0)
    parameters = {"max_iter": 150, "learning_rate": 0.03}
    plain_accuracy, plain_gini = measure_sparsity(X, y, 0, **parameters, prior_weight=0)
    accuracy, gini = measure_sparsity(X, y, 0, **parameters)
    assert gini > plain_gini + 0.15
    assert accuracy >= plain_accuracy > 0.75


def test_expected_gradients_recover_planted_terms():
    X = np.random.default_rng(0).normal(5, 2, (500, 6))
    terms = np.column_stack([2 * X[:, 0], (X[:, 1] - 5) ** 2 / 2, np.zeros((500, 4))])
    model = AttributionPriorRegressor(max_iter=200, learning_rate=0.03, random_state=0)
    explanation = model.fit(X, terms.sum(axis=1)).explain_predictions(X[:50])
    values = explanation["values"]
    assert values.sum(axis=1) + explanation["base_values"] == approx(model.predict(X[:50]))
    assert (values - terms[:50]).std(axis=0) == approx(0, abs=0.4)
    assert np.abs(values[:, 2:]).mean() < 0.02
