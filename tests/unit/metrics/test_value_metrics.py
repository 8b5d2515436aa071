"""Sparsity and agreement metrics, which need no model."""

import numpy as np
import pytest
from helpers import compute_relative_error
from metric_helpers import BACKGROUND, predict_linear
from pytest import approx
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import metrics


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("gini", [-1, -2, -3, -4], 0.25),
        ("gini", [5, 5, 5, 5], 0),
        ("gini", [1e-4, 0, 0, 0], 0.75),
        ("entropy", [1, -1, 2, 0], 1.5 * np.log(2)),
        ("features_needed", [6, -3, 0.5, 0.5], 2),
        ("features_needed", [0, 0, 0, 0], 0),
        ("effective_complexity", [100, -2, 0.5, 0], 2),
    ],
)
def test_sparsity_metric_matches_closed_form_regardless_of_other_rows(name, values, expected):
    assert xaudit.measure(name, values)[0] == approx(expected)
    assert xaudit.measure(name, [values, [1000, 1, 1, 1]])[0] == approx(expected)


def test_nan_error_reports_row_index():
    with pytest.raises(xaudit.InputError, match="row 1"):
        metrics.gini([[1, 2, 3, 4], [1, np.nan, 2, 3]])


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("feature_agreement", {"k": 4}, 3 / 4),
        ("rank_agreement", {"k": 4}, 1 / 4),
        ("sign_agreement", {"k": 4}, 2 / 4),
        ("signed_rank_agreement", {"k": 4}, 0),
        ("rank_correlation", {}, 1 - 6 * 4 / 120),
        ("pairwise_rank_agreement", {}, 8 / 10),
    ],
)
def test_agreement_metric_matches_closed_form(name, options, expected):
    assert xaudit.measure(name, [5, 4, 3, 2, 1], [-5, 3, 4, 1, 2], **options) == approx(expected)


def test_agreement_rejects_explanations_with_different_output_target_or_features():
    model = LogisticRegression().fit(BACKGROUND, predict_linear(BACKGROUND) > 0)
    explanation = xaudit.explain(model, BACKGROUND)
    for options, message in [
        ({"output": "probability"}, "can't be compared"),
        ({"target": True}, "target classes"),
        ({"features": {"pair": [0, 1]}}, "other features"),
    ]:
        with pytest.raises(xaudit.InputError, match=message):
            metrics.rank_correlation(explanation, xaudit.explain(model, BACKGROUND, **options))


def test_gradient_and_lime_rankings_agree_with_logistic_coefficients():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    X = rng.random((500, 20))
    weights = rng.normal(size=20)
    layer = torch.nn.Linear(20, 2)
    layer.weight.data = torch.tensor(np.outer([0, 1], weights))
    layer.bias.data = torch.zeros(2).double()
    options = {"background": X, "output": "probability", "target": 1}
    gradient = xaudit.explain(layer, X[:50], "gradient", **options)
    lime = xaudit.explain(layer, X[:50], "lime", binned=False, **options)
    assert metrics.rank_correlation(gradient, weights) == approx(1)
    assert metrics.rank_correlation(lime, weights).mean() >= 0.98
    assert compute_relative_error(lime.values, gradient.values) < 0.5


@pytest.mark.parametrize("seed", range(5))
def test_value_metrics_are_bounded_and_invariant_to_scale_and_column_order(seed):
    rng = np.random.default_rng(seed)
    values, other_values = rng.standard_cauchy((2, 30, 7))
    order = rng.permutation(7)
    for metric in metrics.METRICS.values():
        if metric.cost == "values only" and metric.kinds is None:
            references = [other_values] if "other" in metric.option_names else []
            scores = metric(values, *references)
            assert scores.min() >= metric.bounds[0]
            assert scores.max() <= metric.bounds[1]
            permuted_references = [reference[:, order] for reference in references]
            assert metric(1e-9 * values[:, order], *permuted_references) == approx(scores)


@pytest.mark.parametrize("name", ["feature", "rank", "sign", "signed_rank"])
def test_agreement_is_invariant_to_column_order_with_ties(name):
    rng = np.random.default_rng(0)
    metric = getattr(metrics, f"{name}_agreement")
    values, other_values = rng.integers(-2, 3, (2, 50, 6))
    order = rng.permutation(6)
    expected = metric(values, other_values, k=3)
    np.testing.assert_allclose(metric(values[:, order], other_values[:, order], k=3), expected)
    np.testing.assert_allclose(metric(values, values, k=3), 1)
