"""RIPPER recovers planted rules, as an estimator and as a challenger."""

import re
from math import comb, log2

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xaudit
from xaudit.data.table.codec import ExpectedColumns, TableCodec
from xaudit.interpretable import RipperClassifier
from xaudit.interpretable.conditions import Condition, Rule, SplitCandidates
from xaudit.interpretable.rule_induction import RuleSetLearner
from xaudit.interpretable.training_set import TrainingSet

PLANTED_RULES = {
    frozenset({"a > 0.7", "color = red"}),
    frozenset({"b ≤ 0.3", "c > 0.5"}),
    frozenset({"d is missing"}),
    frozenset({"any row"}),
}


def make_planted_data(seed, noise_rate=0.0, row_count=1500):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(size=(row_count, 6)), columns=list("abcdef"))
    X["color"] = rng.choice(["red", "green", "blue", "gray"], row_count)
    X.loc[rng.random(row_count) < 0.1, "d"] = np.nan
    is_rare = (X.a > 0.7) & (X.color == "red")
    is_medium = ((X.b <= 0.3) & (X.c > 0.5)) | X.d.isna()
    y = np.select([is_rare, is_medium], ["rare", "medium"], "frequent")
    return X, np.where(rng.random(row_count) < noise_rate, rng.permutation(y), y)


def parse_rules(texts):
    """Return each rule as a set of conditions, with thresholds rounded to one decimal."""
    texts = [re.sub(r"0\.\d+", lambda match: f"{float(match[0]):.1f}", text) for text in texts]
    return {frozenset(text.split(" and ")) for text in texts}


def build_learner(X, y):
    codec = TableCodec({"X": X}, ExpectedColumns())
    training_set = TrainingSet(codec, X, np.eye(2)[y.astype(int)], np.arange(2), True, 0)
    row_mask = np.ones(len(X), dtype=bool)
    splits = SplitCandidates(training_set)
    return RuleSetLearner(training_set, splits, row_mask, 1, np.random.default_rng(0))


def build_threshold_rule(*column_indices):
    return Rule(tuple(Condition(index, ">", 0.5, False) for index in column_indices))


@pytest.mark.parametrize("noise_rate", [0, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_ripper_recovers_planted_rules_of_three_classes(seed, noise_rate):
    model = RipperClassifier(random_state=0).fit(*make_planted_data(seed, noise_rate))
    assert parse_rules(model.rule_table_.rule) == PLANTED_RULES
    assert model.score(*make_planted_data(99)) > 0.99


def test_ripper_keeps_only_default_rule_when_labels_are_noise():
    model = RipperClassifier(random_state=0).fit(*make_planted_data(0, noise_rate=1))
    assert model.rule_table_.rule.tolist() == ["any row"]


def test_description_length_matches_closed_form():
    X = np.arange(10.0)[:, None] / 10  # 9 thresholds, so 18 conditions
    learner = build_learner(X, np.isin(np.arange(10), [0, 1, 7, 8, 9]))
    assert learner.compute_description_length([]) == approx(log2(comb(10, 5)))
    expected = log2(comb(4, 1)) + log2(comb(6, 2)) + (1 + log2(18)) / 2
    assert learner.compute_description_length([build_threshold_rule(0)]) == approx(expected)


@pytest.mark.parametrize("column_indices", [(0,), (2, 0, 1)], ids=["general", "specific"])
def test_optimization_corrects_suboptimal_rule(column_indices):
    X = np.random.default_rng(0).integers(2, size=(300, 3)).astype(float)
    y = X[:, :2].all(axis=1)
    (rule,) = build_learner(X, y).optimize_rules([build_threshold_rule(*column_indices)])
    np.testing.assert_array_equal(rule.match_rows(X), y)


@pytest.mark.parametrize("dtype", ["str", "category", object])
def test_ripper_treats_unknown_category_as_different_from_known_ones(dtype):
    X, y = make_planted_data(0)
    model = RipperClassifier(random_state=0).fit(X.astype({"color": dtype}), y)
    rows = X.iloc[[0, 0, 0]].assign(a=0.9, b=0.9, d=0.5, color=["red", "violet", None])
    assert model.predict(rows.astype({"color": dtype})).tolist() == ["rare", "frequent", "frequent"]


def test_ripper_prediction_is_independent_of_columns_without_importance():
    X, y = make_planted_data(0)
    model = RipperClassifier(random_state=0).fit(X, y)
    is_important = model.explain_predictions(X)["values"] == 1
    perturbed = X.where(is_important, make_planted_data(1)[0])
    np.testing.assert_array_equal(model.apply(perturbed), model.apply(X))
    assert not is_important[:, 4:6].any()


def audit_with_ripper(model, X, y):
    model.fit(X[:400], y[:400])
    options = {"challengers": ["ripper"], "retrain": False}
    return xaudit.audit(
        model,
        X[400:],
        y[400:],
        train=(X[:400], y[:400]),
        methods="kernel_shap",
        checks=[],
        sample=5,
        rosenfeld=options,
    )


def test_ripper_challenger_reports_rule_and_feature_counts():
    X = np.random.default_rng(0).integers(2, size=(600, 5)).astype(float)
    y = X[:, :2].all(axis=1) | X[:, 2:4].all(axis=1)
    result = audit_with_ripper(DecisionTreeClassifier(random_state=0), X, y)
    assert result.challengers[["rules", "features", "score"]].to_numpy().tolist() == [[3, 4, 1]]
    assert len(result.challenger_rules) == 3


def test_ripper_challenger_refuses_regression():
    X = np.random.default_rng(0).normal(size=(600, 2))
    result = audit_with_ripper(DecisionTreeRegressor(max_depth=2), X, X[:, 0])
    assert "RIPPER needs class labels" in result.challengers.note[0]


def test_predict_refuses_text_in_date_column():
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=20)})
    model = RipperClassifier(random_state=0).fit(X, np.arange(20) > 12)
    with pytest.raises(xaudit.InputError, match="'day' must hold dates"):
        model.predict(X.astype(str))
