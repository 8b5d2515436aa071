"""The measured effects, against closed forms and brute force."""

import numpy as np
import pytest
import torch

import xaudit
from xaudit.data.reference import Reference
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.effects import get_effects
from xaudit.evaluation.regions import find_effect_regions, find_map_resolution
from xaudit.tasks.builder import build_task


def predict(rows):
    return rows[:, 0] * rows[:, 1] * rows[:, 2] + np.maximum(rows[:, 2], rows[:, 3])


@pytest.mark.parametrize("seed", range(3))
def test_central_estimate_is_unbiased_for_shapley_values(seed):
    background, X = np.random.default_rng(seed).normal(size=(2, 100, 4)) + 0.5
    exact = xaudit.explain(predict, X, "shap", background=background, exact=True).values
    context = EvaluationContext(build_task(predict, X, background=background, seed=seed))
    effects = get_effects(context, "contribution")
    errors = effects.estimates[:, 0] - exact
    assert (np.abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / 10).all()
    assert (np.abs(errors) <= effects.margins[:, 0]).mean() > 0.95


def test_effects_from_fixed_baseline_match_closed_forms():
    class Product(torch.nn.Module):
        def forward(self, rows):
            return rows[:, :1] ** 2 * rows[:, 1:]

    X = np.random.default_rng(0).uniform(1, 2, size=(20, 2))
    context = EvaluationContext(build_task(Product(), X, background=X))
    context = context.with_reference(Reference.from_scheme(context.task.background, "zeros"))
    _, alone, last, path = get_effects(context, "contribution").estimates.swapaxes(0, 1)
    outputs = X[:, :1] ** 2 * X[:, 1:]
    np.testing.assert_allclose(alone, 0, atol=1e-6)
    np.testing.assert_allclose(last, outputs * [1, 1], rtol=1e-5)
    np.testing.assert_allclose(path, outputs * [2 / 3, 1 / 3], rtol=0.1)


def test_slopes_of_linear_model_are_exact_in_standard_deviations():
    X = np.random.default_rng(0).normal(size=(50, 3)) * [1, 100, 0.01]
    weights = np.array([2, -0.03, 50])
    context = EvaluationContext(build_task(lambda rows: rows @ weights, X, background=X))
    estimates = get_effects(context, "sensitivity").estimates
    np.testing.assert_allclose(estimates, np.broadcast_to(weights * X.std(axis=0), (50, 3, 3)))


def test_regions_follow_resolution_of_map():
    rng = np.random.default_rng(0)
    images = rng.random((6, 1, 12, 12))
    context = EvaluationContext(
        build_task(lambda rows: rows.sum((1, 2, 3)), images, background=images)
    )
    fine = rng.normal(size=(6, 144))
    coarse = np.kron(rng.normal(size=(6, 4, 4)), np.ones((3, 3))).reshape(6, -1)
    assert find_map_resolution(context, fine) is None
    assert find_map_resolution(context, coarse).region_count == 16
    assert find_map_resolution(context, coarse + 0.01 * fine).region_count == 16
    tiles = find_effect_regions(context, fine)
    assert tiles.names[0] == "y0 x0 to y2 x2"
    np.testing.assert_allclose(
        tiles.aggregate(fine)[:, 0], fine.reshape(6, 12, 12)[:, :3, :3].sum((1, 2))
    )
