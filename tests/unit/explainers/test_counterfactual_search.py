"""The built-in counterfactual methods against closed forms, brute force and edge cases."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from counterfactual_helpers import stack_counterfactuals
from helpers import make_encoding_pipeline, make_mixed_table, train_mlp
from scipy.sparse import csr_matrix
from scipy.stats import median_abs_deviation
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier

import xaudit


def make_classifier(predicate):
    return lambda X: np.eye(2)[np.asarray(predicate(X), dtype=int)]


def find_counterfactuals(model, X, background, method="counterfactual", **options):
    return xaudit.explain(model, X, method, background=background, **options)


@pytest.fixture(scope="module")
def unit_square():
    return pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["a", "b"])


@pytest.fixture(scope="module")
def forest_and_table():
    X, score = make_mixed_table()
    y = np.where(score > 0, "yes", "no")
    return make_encoding_pipeline(RandomForestClassifier(15, random_state=0)).fit(X, y), X


def compute_optimal_distance(weights, output_gap, row, background):
    """Move features to their bounds in order of output change per unit of distance."""
    scales = median_abs_deviation(background)
    max_steps = np.where(weights > 0, background.max(axis=0) - row, row - background.min(axis=0))
    distance = 0
    for index in np.argsort(-np.abs(weights) * scales):
        step = min(max_steps[index], output_gap / abs(weights[index]))
        distance += step / scales[index]
        output_gap -= step * abs(weights[index])
    return distance


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("variant", ["estimator", "probabilities", "wachter"])
def test_distance_matches_closed_form_for_linear_model(variant, seed):
    rng = np.random.default_rng(seed)
    scales = 10.0 ** rng.integers(-2, 3, 6)
    X = rng.normal(size=(300, 6)) * scales
    weights = rng.normal(size=6) / scales
    model = LogisticRegression().fit(X / scales, X @ weights > 0)
    model.coef_ = weights[None]
    model.intercept_ = np.zeros(1)
    method = "counterfactual"
    if variant == "wachter":
        torch = pytest.importorskip("torch")
        model = torch.nn.Linear(6, 2, bias=False).double()
        model.weight.data = torch.tensor(np.array([0 * weights, weights]))
        method = "wachter"
    elif variant == "probabilities":
        model = model.predict_proba
    explanation = find_counterfactuals(model, X[:30], X, method)
    for index, row in enumerate(X[:30]):
        margin = row @ weights
        optimum = compute_optimal_distance(-np.sign(margin) * weights, abs(margin), row, X)
        assert optimum <= explanation.distances[index][0] <= 1.02 * optimum
        assert (np.sign(explanation.counterfactuals[index] @ weights) != np.sign(margin)).all()


@pytest.mark.parametrize("seed", range(3))
def test_change_count_matches_brute_force_for_categorical_features(seed):
    grid = pd.DataFrame(product("abc", repeat=5), columns=list("vwxyz"))
    effects = dict(zip(grid, np.random.default_rng(seed).normal(size=(5, 3)), strict=True))

    def predict(X):
        score = sum(X[name].map(dict(zip("abc", effects[name], strict=True))) for name in X)
        return np.column_stack([0 * score, score - sum(map(np.mean, effects.values())) - 1.5])

    positives = grid[predict(grid)[:, 1] > 0].to_numpy()
    explanation = find_counterfactuals(predict, grid[::5], grid, target=1)
    expected = [(positives != row).sum(axis=1).min() for row in grid[::5].to_numpy()]
    assert [distances[0] for distances in explanation.distances] == expected


def test_counterfactual_is_valid_as_printed_and_preserves_immutable_values(unit_square):
    inputs = pd.DataFrame({"a": [0.1], "b": [0.234]})
    model = make_classifier(lambda X: X.a > 0.51)
    for background in (unit_square, unit_square.round(1)):
        explanation = find_counterfactuals(model, inputs, background, immutable=["b"])
        (counterfactual,) = explanation.counterfactuals[0].itertuples()
        assert 0.51 < counterfactual.a <= 0.6
        assert counterfactual.b == 0.234
        assert explanation.changes[0] == (f"a 0.1 → {counterfactual.a}",)
        assert explanation.changes[0][0] in repr(explanation)
        assert explanation.values.tolist() == [[1, 0]]
        assert explanation.target.tolist() == [1]


def test_search_terminates_without_result_when_goal_is_infeasible(unit_square):
    batch_sizes = []

    def predict(X):
        batch_sizes.append(len(X))
        return make_classifier(lambda X: X.a > 0.51)(X)

    inputs = pd.DataFrame({"a": [0.1], "b": [0.5]})
    explanation = find_counterfactuals(predict, inputs, unit_square, immutable="a")
    assert explanation.counterfactuals[0].shape == (0, 2)
    assert not explanation.found.any()
    assert "none found" in repr(explanation)
    assert sum(batch_sizes) < 5000


def test_search_preserves_missing_values(forest_and_table):
    model, X = forest_and_table
    explanation = find_counterfactuals(model, X[X.isna().any(axis=1)][:20], X)
    counterfactuals, originals = stack_counterfactuals(explanation)
    assert explanation.found.all()
    assert (model.predict(counterfactuals) != model.predict(originals)).all()
    assert counterfactuals.isna().equals(originals.isna())
    assert counterfactuals.dtypes.equals(X.dtypes)


def test_search_satisfies_all_constraint_types(forest_and_table):
    model, X = forest_and_table
    constraints = {
        "immutable": ["town"],
        "ranges": {"income": (40, 70)},
        "whole": ["debt"],
        "only_fall": ["debt"],
        "only_rise": "children",
        "categories": {"colour": ["red", "blue"]},
    }
    explanation = find_counterfactuals(model, X[:40], X, target="yes", **constraints)
    counterfactuals, originals = stack_counterfactuals(explanation)
    assert explanation.found.mean() > 0.9
    assert set(model.predict(counterfactuals)) == {"yes"}
    assert counterfactuals.town.equals(originals.town)
    assert counterfactuals.income.dropna().between(40, 70).all()
    assert (counterfactuals.debt <= originals.debt).all()
    assert (counterfactuals.children >= originals.children).all()
    assert ((counterfactuals.debt % 1 == 0) | (counterfactuals.debt == originals.debt)).all()
    assert set(counterfactuals.colour) == {"red", "blue"}


def test_counterfactuals_are_distinct_and_have_no_redundant_change(forest_and_table):
    model, X = forest_and_table
    explanation = find_counterfactuals(model, X[:15], X)
    assert all(len(set(changes)) == len(changes) <= 4 for changes in explanation.changes)
    assert np.median([len(changes) for changes in explanation.changes]) == 4
    counterfactuals, originals = stack_counterfactuals(explanation)
    for name in X:
        is_changed = (counterfactuals[name] != originals[name]) & originals[name].notna()
        reverted = counterfactuals.assign(**{name: originals[name]})[is_changed]
        assert (model.predict(reverted) == model.predict(originals[is_changed])).all()


def test_search_is_independent_of_workers_batch_and_column_order(forest_and_table):
    model, X = forest_and_table
    serial = find_counterfactuals(model, X[:12], X, workers=1)
    parallel = find_counterfactuals(model, X[:12], X, workers=2, memory_mb=0.1)
    assert parallel.changes == serial.changes
    assert find_counterfactuals(model, X[3:4], X).changes == serial[3].changes
    reordered = find_counterfactuals(model, X[:12][X.columns[::-1]], X)
    assert list(reordered.counterfactuals[0]) == list(X.columns[::-1])
    assert stack_counterfactuals(reordered)[0][X.columns].equals(stack_counterfactuals(serial)[0])


def test_search_meets_probability_and_class_goals(forest_and_table):
    model, X = forest_and_table
    explanation = find_counterfactuals(model, X[:10], X, target="yes", probability=0.9)
    assert explanation.found.all()
    assert model.predict_proba(stack_counterfactuals(explanation)[0])[:, 1].min() >= 0.9
    explanation = find_counterfactuals(model, X[:10], X, target="no")
    meets_goal = model.predict(X[:10]) == "no"
    assert [changes == ("no change",) for changes in explanation.changes] == meets_goal.tolist()


@pytest.mark.parametrize(
    "estimator", [LinearRegression(), RandomForestRegressor(15, random_state=0)]
)
@pytest.mark.parametrize("between", [(0.5, 0.7), (None, -1)])
def test_regression_output_is_within_goal_range(estimator, between):
    X, y = make_mixed_table()
    model = make_encoding_pipeline(estimator).fit(X, y)
    explanation = find_counterfactuals(model, X[:20], X, between=between)
    outputs = pd.Series(model.predict(stack_counterfactuals(explanation)[0]))
    assert explanation.found.all()
    assert outputs.between(between[0] or -np.inf, between[1]).all()


def test_goal_range_includes_its_bound(unit_square):
    explanation = find_counterfactuals(
        lambda X: (X.a > 0.9).astype(float), unit_square[:5], unit_square, between=(1, None)
    )
    assert explanation.found.all()
    assert (stack_counterfactuals(explanation)[0].a > 0.9).all()


def test_search_uses_decision_threshold_of_model(unit_square):
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.8)
    model.fit(unit_square, unit_square.a > 0.5)
    explanation = find_counterfactuals(model, unit_square[:10], unit_square)
    counterfactuals, originals = stack_counterfactuals(explanation)
    assert explanation.found.all()
    assert (model.predict(counterfactuals) != model.predict(originals)).all()


def test_search_succeeds_when_model_is_constant_on_background():
    X = np.random.default_rng(0).random((50, 4))
    model = make_classifier(lambda X: (np.abs(X[:, :3] - 0.6) < 0.08).all(axis=1))
    assert not model(X)[:, 1].any()
    explanation = find_counterfactuals(model, X[:5], X)
    assert explanation.found.all()
    assert model(np.concatenate(explanation.counterfactuals))[:, 1].all()


def test_search_succeeds_with_single_positive_row_in_large_background():
    X = np.random.default_rng(0).random((5000, 4))
    model = make_classifier(lambda batch: (np.abs(batch - X[-1]) < 0.01).all(axis=1))
    assert find_counterfactuals(model, X[:3], X).found.all()


def test_grouped_one_hot_columns_change_together():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.eye(3)[rng.integers(3, size=100)], rng.random(100)])
    model = make_classifier(lambda X: X[:, 2] + X[:, 3] > 1.5)
    explanation = find_counterfactuals(model, X[:20], X, features={"g": [0, 1, 2]})
    counterfactuals = np.concatenate(explanation.counterfactuals)
    assert len(counterfactuals) >= 20
    assert (np.sort(counterfactuals[:, :3]) == [0, 0, 1]).all()


def test_search_preserves_column_dtypes():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.random(100).astype("float32"),
            "flag": rng.random(100) < 0.5,
            "grade": pd.Categorical(rng.choice(["a", "b"], 100)),
            "day": pd.date_range("2020-01-01", periods=100),
            "count": pd.array([None, *range(99)], dtype="Int64"),
        }
    )
    model = make_classifier(lambda X: X["size"] + X.flag + (X.day > "2020-03-01") > 2.09)
    ranges = {"size": (0, 0.1), "day": (None, "2020-03-20")}
    explanation = find_counterfactuals(model, X[:10], X, ranges=ranges, target=1)
    counterfactuals, _ = stack_counterfactuals(explanation)
    assert explanation.found.all()
    assert counterfactuals.dtypes.equals(X.dtypes)
    assert model(counterfactuals)[:, 1].all()
    assert counterfactuals["size"].astype(float).max() <= 0.1
    assert set(counterfactuals.day) == {X.day[61]}
    assert "day 2020-01-01 → 2020-03-02" in explanation.changes[0][0]


def test_nearest_row_returns_nearest_feasible_background_row(unit_square):
    X = unit_square
    model = make_classifier(lambda X: X.a > 0.5)
    inputs = X[X.a < 0.5][:10]
    explanation = find_counterfactuals(model, inputs, X, "nearest_row", only_rise="b")
    scales = median_abs_deviation(X)
    for (_, row), actual in zip(inputs.iterrows(), explanation.counterfactuals, strict=True):
        feasible = X[(X.a > 0.5) & (X.b >= row.b)]
        nearest_index = ((feasible - row).abs() / scales).sum(axis=1).nsmallest(1).index
        assert actual.to_numpy().tolist() == X.loc[nearest_index].to_numpy().tolist()


@pytest.mark.parametrize("goal", [{}, {"target": 2}, {"target": 0, "probability": 0.9}])
def test_wachter_satisfies_constraints_and_is_closer_than_nearest_row(goal):
    torch = pytest.importorskip("torch")
    X = np.random.default_rng(0).normal(size=(300, 5)).astype("float32")
    network = train_mlp(X, X[:, :3].argmax(axis=1), 3, steps=60)
    X = torch.tensor(X)
    explanation = find_counterfactuals(network, X[:20], X, "wachter", immutable=[4], **goal)
    counterfactuals = torch.cat(explanation.counterfactuals)
    logits = network(counterfactuals)
    assert torch.equal(counterfactuals[:, 4], X[:20, 4])
    assert logits.argmax(1).tolist() == list(explanation.target)
    assert logits.softmax(1).max(1).values.min() >= goal.get("probability", 0)
    nearest_row = find_counterfactuals(network, X[:20], X, "nearest_row", **goal)
    assert np.mean(explanation.distances) < np.mean(nearest_row.distances)


def test_wachter_regression_output_is_within_goal_range():
    torch = pytest.importorskip("torch")
    X = np.random.default_rng(0).normal(size=(200, 3))
    network = train_mlp(X, X[:, 0] - X[:, 1], 1, steps=60)
    explanation = find_counterfactuals(network, X[:20], X, "wachter", between=(0.5, 0.6))
    outputs = network(torch.tensor(np.concatenate(explanation.counterfactuals)).float())
    assert explanation.found.all()
    assert outputs.min() >= 0.5
    assert outputs.max() <= 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"immutable": ["incme"]}, "Did you mean 'income'"),
        ({"ranges": {"age": (0, 1)}}, "Unknown column 'age'"),
        ({"ranges": {"income": (5, 1)}}, "lower bound first"),
        ({"ranges": {"income": 5}}, "two numbers"),
        ({"ranges": ["income"]}, "must be a dict"),
        ({"ranges": {"children": (1.2, 1.8)}}, "contradict"),
        ({"ranges": {"colour": (0, 1)}}, "categories="),
        ({"ranges": {"debt": (0, 1)}, "immutable": "debt"}, "contradict"),
        ({"only_rise": "debt", "only_fall": "debt"}, "contradict"),
        ({"categories": {"colour": []}}, "at least one"),
        ({"categories": {"colour": ["pink"]}}, "no value 'pink'"),
        ({"categories": {"debt": [1]}}, "ranges="),
        ({"probability": 1.5}, "at most 1"),
        ({"between": (0, 1)}, "for a regression"),
        ({"count": 0}, "at least 1"),
        ({"count": 51}, "limit is 50"),
        ({"target": "maybe"}, "Unknown class"),
        ({"imutable": []}, "Did you mean 'immutable'"),
    ],
)
def test_search_rejects_invalid_options(forest_and_table, options, message):
    model, X = forest_and_table
    with pytest.raises(xaudit.InputError, match=message):
        find_counterfactuals(model, X[:2], X, **options)


def test_search_requires_goal_range_for_regression(unit_square):
    with pytest.raises(xaudit.InputError, match="between="):
        find_counterfactuals(lambda X: X.a, unit_square[:2], unit_square)


def test_counterfactuals_have_input_type_for_polars_and_sparse_inputs(unit_square):
    pl = pytest.importorskip("polars")
    for convert in (lambda X: pl.DataFrame(X.to_dict("list")), csr_matrix):
        background = convert(unit_square)
        model = LogisticRegression().fit(background, unit_square.a > 0.5)
        inputs = convert(unit_square[:3])
        explanation = find_counterfactuals(model, inputs, background)
        assert type(explanation.counterfactuals[0]) is type(inputs)
        assert (model.predict(explanation.counterfactuals[0]) == explanation.target[0]).all()
        assert (xaudit.measure("validity", explanation, model, background=background) == 1).all()


@pytest.mark.parametrize("method", ["wachter", "nearest_row"])
def test_image_counterfactuals_are_valid_and_within_pixel_range(method):
    torch = pytest.importorskip("torch")
    digits = load_digits()
    images = torch.tensor(digits.images[:300, None] / 16, dtype=torch.float32)
    network = torch.nn.Sequential(
        torch.nn.Flatten(), train_mlp(images.flatten(1), digits.target[:300], 10, steps=60)
    )
    explanation = find_counterfactuals(network, images[:5], images, method, target=9)
    counterfactuals = torch.cat(explanation.counterfactuals)
    assert counterfactuals.shape == (5, 1, 8, 8)
    assert counterfactuals.min() >= 0
    assert counterfactuals.max() <= 1
    assert (network(counterfactuals).argmax(1) == 9).all()
    assert (xaudit.measure("validity", explanation, network, background=images) == 1).all()


def test_search_finds_nearest_counterfactual_with_very_wide_range():
    X = np.random.default_rng(0).normal(size=(30, 2))
    options = {"between": (9, None), "ranges": {0: (0, 1e30)}}
    explanation = find_counterfactuals(lambda x: x[:, 0], X[:1], X, **options)
    assert explanation.counterfactuals[0][0, 0] == pytest.approx(9, rel=0.01)


def test_search_returns_requested_count_for_forest_of_integer_columns():
    rng = np.random.default_rng(0)
    y = rng.random(400) < 0.35
    X = (1 + rng.exponential(1, (400, 9)) + y[:, None] * rng.normal(4, 3, (400, 9))).clip(1, 10)
    X = X.astype(int)
    model = RandomForestClassifier(20, random_state=0).fit(X, y)
    explanation = find_counterfactuals(model, X[:40], X, count=4)
    assert [len(set(changes)) for changes in explanation.changes] == [4] * 40
    flipped = model.predict(np.concatenate(explanation.counterfactuals))
    assert (flipped != model.predict(X[:40]).repeat(4)).all()
    for index in range(4):
        assert find_counterfactuals(model, X[[index]], X).changes == explanation[index].changes


@pytest.mark.parametrize("count", [4, 12])
@pytest.mark.parametrize("seed", range(4))
def test_result_count_matches_brute_force_count_of_minimal_counterfactuals(seed, count):
    grid = np.array(list(product(range(5), repeat=3)))
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, 3)
    model = make_classifier(lambda X: X @ weights > 2.6 * weights.sum())
    positives = grid[model(grid)[:, 1] == 1]
    rows = grid[model(grid)[:, 1] == 0][::6]
    explanation = find_counterfactuals(model, rows, grid, count=count)
    for row, actual in zip(rows, explanation.counterfactuals, strict=True):
        reachable = positives[(positives >= row).all(axis=1)]
        minimal = reachable[(reachable[:, None] >= reachable).all(axis=2).sum(axis=1) == 1]
        assert len(actual) == min(count, len(minimal))
        assert set(map(tuple, actual)) <= set(map(tuple, minimal))
