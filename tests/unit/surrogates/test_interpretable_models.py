"""Interpretable models recover known structure, and their rule tables reproduce their outputs."""

import re
import sys
from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import make_mixed_table
from pytest import approx
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

from xaudit.data.table.codec import ExpectedColumns, TableCodec
from xaudit.errors import InputError, NotApplicableError
from xaudit.interpretable.conditions import round_between
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates.families import FAMILIES
from xaudit.surrogates.score_card import optimize_points

pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning")

BUILT_IN_FAMILIES = [name for name in FAMILIES if name != "ebm"]
NETWORK_FAMILIES = ["neural_additive", "sparse_input_network", "varying_coefficient"]
X = np.random.default_rng(0).uniform(-1, 1, (1200, 6))


def build_training_set(table, y, groups=None):
    """Build a regression set if `y` holds floats, and otherwise a classification set."""
    codec = TableCodec({"X": table}, ExpectedColumns(), groups)
    inputs = codec.encode(table)
    y = np.asarray(y)
    if y.dtype.kind == "f":
        return TrainingSet(codec, inputs, y[:, None], None, is_classification=False, seed=0)
    classes = np.unique(y)
    one_hot = (y[:, None] == classes).astype(float)
    return TrainingSet(codec, inputs, one_hot, classes, is_classification=True, seed=0)


def fit_model(family_name, training_set, model_size=None):
    family = FAMILIES[family_name]
    return family.fit(training_set, model_size or family.default_size)


def evaluate_rule_text(text, table):
    """Parse a rule's text independently of xaudit, and return the mask of matching rows."""
    matches = np.ones(len(table), dtype=bool)
    for condition in [] if text == "any row" else text.split(" and "):
        name, operator, value = condition.removeprefix("(").removesuffix(" or missing)").split()
        column = table[name]
        if operator == "is":
            is_satisfied = column.isna() == (value == "missing")
        elif operator in "=≠":
            is_satisfied = column.isin([value]) == (operator == "=")
        else:
            is_satisfied = column <= float(value) if operator == "≤" else column > float(value)
        matches &= (is_satisfied | (column.isna() & ("or missing" in condition))).to_numpy()
    return matches


@pytest.mark.parametrize("family_name", ["tree", "rule_list", "falling_rule_list"])
@pytest.mark.parametrize("seed", range(3))
def test_rule_list_predicts_value_of_first_matching_rule(family_name, seed):
    table, y = make_mixed_table(400, seed)
    training_set = build_training_set(table, y)
    model = fit_model(family_name, training_set, 12)
    rule_table = model.build_rule_table(None)
    rule_indices = np.argmax([evaluate_rule_text(text, table) for text in rule_table.rule], axis=0)
    outputs = model.predict(training_set.inputs)[:, 0]
    assert rule_table.value.to_numpy()[rule_indices] == approx(outputs)
    assert model.rule_count == len(rule_table)
    assert 2 < model.rule_count <= 12


def evaluate_factor_text(text, table, numeric):
    """Evaluate the text after a line's multiplication sign as a Python expression."""
    expression = re.sub(r"\[(.*?)\]", r"match_rows('\1')", text).replace("·", "*")
    names = {"max": np.maximum, "match_rows": lambda rule: evaluate_rule_text(rule, table)}
    return np.asarray(eval(expression or "1", names, dict(numeric.items())))


@pytest.mark.parametrize(
    "family_name",
    ["sparse_linear", "rulefit", "sparse_additive", "additive_pairs", *NETWORK_FAMILIES],
)
def test_additive_model_predicts_sum_of_rule_table_terms(family_name):
    table, y = make_mixed_table(900)
    training_set = build_training_set(table, y)
    model = fit_model(family_name, training_set)
    numeric = table[["income", "children", "debt"]]
    numeric = numeric.fillna(numeric.quantile(0.5, interpolation="lower"))
    totals = 0
    knots_by_term = {}
    for text, value in model.build_rule_table(None).itertuples(index=False):
        condition, _, factor = text.partition("× ")
        condition = condition.removesuffix(": ") or "any row"
        if knot := re.fullmatch(r"(\w+) at (.*)", condition):
            knots_by_term.setdefault((knot[1], factor), []).append((float(knot[2]), value))
        else:
            matches = evaluate_rule_text(condition, table)
            totals += value * matches * evaluate_factor_text(factor, table, numeric)
    for (name, factor), knots in knots_by_term.items():
        coefficients = np.interp(numeric[name], *np.transpose(knots))
        totals += coefficients * evaluate_factor_text(factor, table, numeric)
    assert totals == approx(model.predict(training_set.inputs)[:, 0])


@pytest.mark.parametrize(
    ("family_name", "y", "expected_columns"),
    [
        ("sparse_input_network", np.abs(X[:, 0] - X[:, 1]), {0, 1}),
        ("varying_coefficient", X[:, 0] * np.cos(3 * X[:, 1]), set(range(6))),
    ],
)
def test_network_family_fits_interaction_of_its_own_class(family_name, y, expected_columns):
    model = fit_model(family_name, build_training_set(X[:600], y[:600]))
    assert np.mean((model.predict(X[600:])[:, 0] - y[600:]) ** 2) < 0.03 * y.var()
    assert model.column_indices == expected_columns


@pytest.mark.parametrize("family_name", ["sparse_linear", "rulefit", "varying_coefficient"])
def test_family_fit_does_not_depend_on_unit_of_positive_column(family_name):
    table = 1000 * (X[:300, :2] + 1)
    labels = table[:, 0] > table[:, 1]
    expected, actual = (
        fit_model(family_name, build_training_set(inputs, labels)).predict(inputs)
        for inputs in (table, table * [1e-7, 1])
    )
    assert actual == approx(expected, abs=1e-3)


@pytest.mark.parametrize("family_name", NETWORK_FAMILIES)
def test_network_family_names_extra_without_torch(family_name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r'pip install "\.\[torch\]"'):
        fit_model(family_name, build_training_set(X, X[:, 0]))


def test_tree_matches_sklearn_on_numeric_columns():
    y = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2]
    expected = DecisionTreeRegressor(max_leaf_nodes=8, min_samples_leaf=10).fit(X, y).predict(X)
    assert fit_model("tree", build_training_set(X, y), 8).predict(X)[:, 0] == approx(expected)


def test_sparse_linear_selects_true_columns_in_wide_table():
    rng = np.random.default_rng(1)
    table = rng.normal(size=(500, 120)) * 10.0 ** rng.integers(-4, 5, 120)
    informative = (table / table.std(axis=0))[:, [7, 60, 119]]
    y = informative @ [3, -2, 2] + rng.normal(0, 0.05, 500)
    model = fit_model("sparse_linear", build_training_set(table, y), 8)
    expected_intercept = LinearRegression().fit(informative, y).intercept_
    assert model.column_indices == {7, 60, 119}
    assert model.rule_count == 3
    assert model.build_rule_table(None).value[0] == approx(expected_intercept)


@pytest.mark.parametrize(
    ("family_name", "y", "expected_columns"),
    [
        ("sparse_additive", np.abs(X[:, 0]) + X[:, 3] ** 2, {0, 3}),
        ("additive_pairs", ((X[:, 1] > 0) ^ (X[:, 4] > 0)).astype(float), {1, 4}),
        ("rulefit", X[:, 0] + 2.0 * ((X[:, 1] > 0.2) & (X[:, 2] < 0.3)), {0, 1, 2}),
        ("formula", X[:, 0] * X[:, 5] + np.sin(3 * X[:, 2]), {0, 2, 5}),
    ],
)
def test_family_recovers_function_in_its_hypothesis_class(family_name, y, expected_columns):
    model = fit_model(family_name, build_training_set(X, y))
    assert model.column_indices == expected_columns
    assert np.mean((model.predict(X)[:, 0] - y) ** 2) < 0.2 * y.var()


@pytest.mark.parametrize("seed", range(5))
def test_falling_rule_list_has_nonincreasing_probabilities(seed):
    table, y = make_mixed_table(500, seed)
    model = fit_model("falling_rule_list", build_training_set(table, y > 0), 8)
    probabilities = model.build_rule_table([0, 1])["class 1"]
    assert len(probabilities) > 2
    assert probabilities.is_monotonic_decreasing


@pytest.mark.parametrize("seed", range(5))
def test_optimize_points_matches_brute_force_errors_and_sparsity(seed):
    rng = np.random.default_rng(seed)
    matches = rng.integers(2, size=(200, 3)).astype(float)
    labels = (matches @ rng.normal(size=3) + rng.normal(0, 0.5, 200) > 0).astype(int)
    cards = np.array(list(product(*[range(-5, 6)] * 3, range(-10, 11))))
    cards = cards[(cards[:, :3] != 0).sum(axis=1) <= 2]
    error_counts = ((matches @ cards[:, :3].T + cards[:, 3] > 0) != labels[:, None]).sum(axis=0)
    points = optimize_points(matches, labels, 2)
    assert ((matches @ points[:3] + points[3] > 0) != labels).sum() == error_counts.min()
    min_condition_count = (cards[error_counts == error_counts.min(), :3] != 0).sum(axis=1).min()
    assert np.count_nonzero(points[:3]) == min_condition_count


def test_score_card_recovers_true_points_on_binary_columns():
    table = (X > 0).astype(int)
    y = table[:, :3] @ [2, 1, 1] >= 2
    model = fit_model("score_card", build_training_set(table, y), 5)
    rule_texts = sorted(model.build_rule_table([0, 1]).rule[:3])
    assert rule_texts == ["+1 if x1 > 0", "+1 if x2 > 0", "+2 if x0 > 0"]
    assert (model.predict(table).argmax(axis=1) == y).all()


def test_score_card_rejects_size_above_limit():
    with pytest.raises(NotApplicableError, match=r"size is 9, but .* at most 8 conditions"):
        fit_model("score_card", build_training_set(X, X[:, 0] > 0), 9)


@pytest.mark.parametrize("family_name", BUILT_IN_FAMILIES)
@pytest.mark.parametrize("output_count", [1, 2, 3])
def test_family_fits_table_with_dates_and_degenerate_columns(family_name, output_count):
    table, scores = make_mixed_table(150)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(scores.argsort().argsort(), unit="D")
    table = table.assign(
        day=days, constant=1.0, empty=np.nan, flag=scores > 0, id=list(map(str, scores))
    )
    table.loc[0, "debt"] = np.inf
    y = scores if output_count == 1 else pd.qcut(scores, output_count, labels=False)
    training_set = build_training_set(table, y)
    unsupported_cases = [("score_card", 1), ("score_card", 3), ("falling_rule_list", 3)]
    if (family_name, output_count) in unsupported_cases:
        with pytest.raises(NotApplicableError, match="two classes"):
            fit_model(family_name, training_set)
        return
    if (family_name, output_count) == ("ripper", 1):
        with pytest.raises(NotApplicableError, match="needs class labels"):
            fit_model(family_name, training_set)
        return
    model = fit_model(family_name, training_set)
    mean_squared_error = np.mean((model.predict(training_set.inputs) - training_set.targets) ** 2)
    assert mean_squared_error < 0.3 * training_set.targets.var(axis=0).mean()
    assert len(model.build_rule_table(training_set.classes)) > 1


@pytest.mark.parametrize("family_name", BUILT_IN_FAMILIES)
def test_family_predicts_constant_when_training_rows_have_one_class(family_name):
    training_set = build_training_set(X[:60], np.arange(60) < 50).select_rows(np.arange(50))
    model = fit_model(family_name, training_set)
    assert (model.predict(X)[:, 1] > 0.99).all()


def test_count_features_counts_grouped_columns_once():
    training_set = build_training_set(X, X[:, :3].sum(axis=1), groups={"pair": ["x0", "x1"]})
    model = fit_model("sparse_linear", training_set)
    assert model.rule_count == 3
    assert model.count_features(training_set.codec) == 2


def test_round_between_returns_few_digits_within_interval():
    intervals = [(0, 1), (0.4871, 0.5123), (3, 4)]
    assert [round_between(low, high) for low, high in intervals] == [0, 0.5, 3]
    rng = np.random.default_rng(0)
    for low in rng.normal(size=300) * 10.0 ** rng.integers(-30, 30, 300):
        for high in (np.nextafter(low, np.inf), low + abs(low) * rng.exponential()):
            assert low <= round_between(low, high) < high
