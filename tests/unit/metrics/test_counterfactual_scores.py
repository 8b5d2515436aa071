"""The metrics of counterfactuals and rules, on cases with known scores."""

import numpy as np
import pandas as pd
import pytest
from counterfactual_check_helpers import GRID, build_counterfactuals, build_rules, predict_threshold
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import metrics


def test_counterfactual_metrics_match_known_scores():
    inputs = pd.DataFrame({"a": [26.0, 0, 80], "b": 0.0, "c": "y"})
    candidates = pd.DataFrame({"a": [51.0, 76, 50, 60], "b": [0.0, 0, 0, 9], "c": list("yxyy")})
    explanation = build_counterfactuals(inputs, [candidates, [], inputs[2:]], immutable=["b"])
    assert explanation.problems[0] == ("", "", "misses the goal", "breaks the constraint on 'b'")
    assert explanation.changes[0][1] == "a 26 → 76; c y → x"
    assert "[invalid: misses the goal]" in repr(explanation)
    positives = GRID[GRID.a > 50]
    nearest_distances = [
        (((positives.a - row.a).abs() + positives.b) / 25 + (positives.c != row.c)).min()
        for row in candidates.itertuples()
    ]
    expected_scores = {
        "validity": [0.75, np.nan],
        "constraint_violations": [0.25, np.nan],
        "coverage": [1, 0],
        "proximity": [2, np.nan],
        "closeness": [0.5, 0],
        "diversity": [2, np.nan],
        "features_changed": [1.5, np.nan],
        "implausibility": [np.mean(nearest_distances[:2]), np.nan],
    }
    for name, expected in expected_scores.items():
        scores = xaudit.measure(name, explanation, predict_threshold, background=GRID)
        np.testing.assert_allclose(scores, [*expected, np.nan], err_msg=name)


def test_validity_uses_model_passed_to_metric():
    def predict_shifted(X):
        return predict_threshold(X.assign(a=X.a - 5))

    explanation = xaudit.explain(predict_threshold, GRID[:5], "counterfactual", background=GRID)
    assert not metrics.validity(explanation, predict_shifted, background=GRID).any()


def test_probability_margin_keeps_validity_under_errors_and_retraining():
    X, scores = make_mixed_table()
    train = (X, scores > 0)
    model = make_encoding_pipeline(LogisticRegression()).fit(*train)
    without_margin, with_margin = (
        xaudit.explain(model, X[:30], "counterfactual", background=X, probability=probability)
        for probability in (None, 0.9)
    )
    for metric in (metrics.validity_with_errors, metrics.validity_after_retraining):
        assert 0.3 < metric(without_margin, model, train=train).mean() < 0.8
        assert metric(with_margin, model, train=train).mean() > 0.98


def test_necessity_and_sufficiency_identify_deciding_feature():
    for row_values, expected in [([1, 0, 0], 1), ([0, 1, 0], 0)]:
        values = np.tile(row_values, (10, 1))
        for metric in (metrics.top_necessity, metrics.top_sufficiency):
            scores = metric(values, predict_threshold, X=GRID[:10], background=GRID, k=1)
            assert (scores == expected).all()


def test_rule_metrics_match_known_scores():
    explanation = build_rules(GRID[60:61], ("a", 25.0, 75.0), ("c", None, None))
    assert explanation.rules == ("25 < a ≤ 75 and c = y",)
    assert explanation.values.tolist() == [[1, 0, 1]]
    assert metrics.rule_length(explanation) == 2
    assert metrics.rule_coverage(explanation, predict_threshold, background=GRID) == 25 / 101
    precision = metrics.rule_precision(
        explanation, predict_threshold, background=GRID, samples=5000
    )
    assert precision == pytest.approx(0.5, abs=0.03)
