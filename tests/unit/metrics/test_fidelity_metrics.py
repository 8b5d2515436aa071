"""Fidelity and axiom metrics against closed forms."""

import numpy as np
import pandas as pd
import pytest
from metric_helpers import BACKGROUND, ONES, WEIGHTS, ZEROS, predict_linear
from pytest import approx
from sklearn.linear_model import LinearRegression

import xaudit
from xaudit import metrics


# With weights (3, 2, 1), the outputs are 6, 3, 1, 0 for removal in descending order of weight,
# and 6, 5, 3, 0 in ascending order.
@pytest.mark.parametrize(
    ("name", "values", "options", "expected"),
    [
        ("deletion_curve", [3, 2, 1], {}, [6, 3, 1, 0]),
        ("insertion_curve", [3, 2, 1], {}, [0, 3, 5, 6]),
        ("deletion_area", [3, 2, 1], {}, 7 / 3),
        ("insertion_area", [3, 2, 1], {}, 11 / 3),
        ("deletion_gap", [3, 2, 1], {}, 4 / 3),
        ("deletion_gap", [1, 2, 3], {}, -4 / 3),
        ("deletion_gap", [-3, 2, 1], {"meaning": "importance"}, 4 / 3),
        ("deletion_share", [3, 1, 2], {}, 1 / 2),
        ("comprehensiveness", [3, 2, 1], {"k": 2}, 5),
        ("sufficiency", [3, 2, 1], {"k": 2}, 1),
        ("prediction_gap_important", [1, -9, 2], {"k": 1, "scheme": "background"}, 2),
        ("prediction_gap_unimportant", [1, -9, 2], {"k": 1, "scheme": "background"}, 4),
        ("faithfulness_estimate", [3, 1, 2], {}, 0.5),
        ("faithfulness_correlation", [1, 2, 3], {"k": 2}, -1),
        ("sensitivity_n", [1, 2, 3], {}, -1),
        ("monotonicity", [30, 1, -2], {}, 0.5),
        ("infidelity", [1.5, 1, 0.5], {}, 0.25),
        ("completeness", [4, 1, 1], {}, 1),
        ("completeness", [4, 1, 0], {}, 0),
    ],
)
def test_fidelity_metric_matches_closed_form(name, values, options, expected):
    scores = xaudit.measure(name, [values], predict_linear, X=ONES, background=ZEROS, **options)
    assert scores[0] == approx(expected)


def test_exact_explanations_get_optimal_fidelity_scores():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 10)) * np.geomspace(1, 1e4, 10) + 50
    model = LinearRegression().fit(X, X @ (rng.normal(size=10) / X.std(axis=0)))
    shapley = xaudit.explain(model, X[:30], background=X)
    gradients = xaudit.explain(model, X[:30], np.tile(model.coef_, (30, 1)), meaning="sensitivity")
    names = ("sensitivity_n", "faithfulness_correlation", "faithfulness_estimate", "monotonicity")
    for name in names:
        for explanation in (shapley, gradients):
            assert xaudit.measure(name, explanation, model, background=X) == approx(1)
    assert metrics.completeness(shapley, model, background=X).all()
    assert metrics.infidelity(gradients, model, background=X) == approx(0, abs=1e-12)
    assert metrics.deletion_share(gradients, model, background=X).mean() == approx(1)


@pytest.mark.parametrize("permutation", [[0, 1, 2, 3, 4], [1, 0, 2, 4, 3]])
def test_deletion_share_of_row_is_independent_of_other_rows(permutation):
    X = np.random.default_rng(0).normal(size=(200, 5))
    weights = np.array([3, 2, 1, 0.5, 0.2])
    effects = (X[:60] - X.mean(axis=0)) * weights
    values = effects[:, permutation]

    def compute_shares(rows):
        return metrics.deletion_share(values[rows], lambda x: x @ weights, X=X[rows], background=X)

    # For a linear model, the gap is the sum of the effects weighted by their centered ranks.
    gaps, best_gaps = (
        (effects * (order.argsort().argsort() - 2)).sum(axis=1) for order in (values, effects)
    )
    assert compute_shares(np.arange(60)) == approx(gaps / best_gaps, abs=0.01)
    for index in (best_gaps.argmin(), best_gaps.argmax()):
        assert compute_shares([index]) == approx([gaps[index] / best_gaps[index]], abs=0.01)


def test_random_explanations_score_at_chance_level():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 10))
    weights = rng.normal(size=10)
    for metric in (metrics.monotonicity, metrics.deletion_share, metrics.faithfulness_estimate):
        scores = metric(rng.normal(size=X.shape), lambda x: x @ weights, X=X, background=X[:20])
        assert abs(scores.mean()) < 0.06


@pytest.mark.parametrize("scheme", ["background", "typical"])
def test_removed_feature_takes_baseline_from_same_column(scheme):
    output_drop = metrics.comprehensiveness(
        [[1, 0, 0, 0]],
        lambda x: x[:, 0],
        X=[[30, 50_000, 1, 2]],
        background=[[41, 60_000, 0, 5], [41, 70_000, 3, 4]],
        k=1,
        scheme=scheme,
    )
    assert output_drop == approx(30 - 41)


def test_local_fit_matches_closed_form_for_halved_weights():
    values = [WEIGHTS / 2]
    options = {"X": ONES, "background": BACKGROUND, "meaning": "sensitivity"}
    assert metrics.local_fit(values, predict_linear, **options) == approx(0.75)
    binary = np.random.default_rng(0).integers(2, size=(200, 3))
    assert metrics.local_fit(values, predict_linear, X=ONES, background=binary) == approx(0.75)


def test_remove_and_retrain_matches_closed_form_with_one_informative_feature():
    """The loss is 1 without the informative feature, and 3/4 without a random one of the two."""
    X = np.random.default_rng(0).normal(size=(8000, 2))
    model = LinearRegression().fit(X, X[:, 0])
    explanation = xaudit.explain(model, X[:4000], background=X)
    options = {"train": (X[4000:], X[4000:, 0]), "y": X[:4000, 0], "k": 1}
    excess_loss = xaudit.measure("remove_and_retrain", explanation, model, **options)
    assert excess_loss.mean() == approx(0.25, abs=0.04)


def test_remove_and_retrain_raises_input_error_with_pretrained_models():
    X = np.random.default_rng(0).normal(size=(40, 2))
    model = LinearRegression().fit(X, X[:, 0])
    permuted_label_model = LinearRegression().fit(X, X[::-1, 0])
    explanation = xaudit.explain(model, X, background=X)
    options = {"background": X, "y": X[:, 0], "fit": [permuted_label_model]}
    with pytest.raises(xaudit.InputError, match="got a list of 1"):
        xaudit.measure("remove_and_retrain", explanation, model, **options)


def test_axiom_metrics_match_closed_forms():
    detected_share = metrics.unused_feature_share(
        [[2, -1, 1]], lambda x: x[:, 0] * x[:, 2], X=ONES, background=BACKGROUND
    )
    assert detected_share == approx(0.25)
    values = pd.DataFrame({"a": [3], "b": [1]})
    assert metrics.unused_feature_share(values, unused=["a"]) == approx(0.75)
    explanation = xaudit.explain(predict_linear, BACKGROUND[:5], background=BACKGROUND)
    change = xaudit.measure("shift_change", explanation, predict_linear, background=BACKGROUND)
    assert change == approx(0, abs=1e-9)
    # The shift is 1 for a constant background, so the input changes from ones to twos.
    identity = xaudit.method(lambda model, x, target: x)
    change = metrics.shift_change(ONES, predict_linear, X=ONES, background=ZEROS, explain=identity)
    assert change == approx(1 / np.sqrt(5))


def test_standalone_metric_uses_inputs_and_groups_of_explanation_and_rejects_mismatches():
    inputs, background = np.random.default_rng(0).normal(size=(2, 25, 3))

    def predict(x):
        return x @ [1, 2, 3]

    explanation = xaudit.explain(predict, inputs, background=background, features={"pair": [0, 1]})
    infidelity = metrics.infidelity(explanation, predict, background=background)
    np.testing.assert_allclose(infidelity, 0, atol=1e-20)
    with pytest.raises(xaudit.InputError, match="background="):
        metrics.infidelity(explanation, predict)
    with pytest.raises(xaudit.InputError, match="other rows"):
        metrics.infidelity(explanation, predict, X=background, background=background)
    with pytest.raises(xaudit.InputError, match="different rows"):
        metrics.rank_correlation(explanation, explanation[::-1])
