"""`shap_interactions` against the definition, on every route."""

from functools import cache
from itertools import combinations, product
from math import factorial

import numpy as np
import pandas as pd
import pytest
from helpers import compute_relative_error, make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.explainers.shapley import interactions
from xaudit.results.targets import select_target

X, Y = make_mixed_table()
BACKGROUND = X[20:27]
NUMBERS = np.random.default_rng(0).normal(size=(400, 7))


def compute_brute_force_interactions(score, row, background, groups=None):
    """Compute one row's matrix from the definitions of the Shapley value and interaction index."""
    groups = groups or [[name] for name in row.columns]
    count = len(groups)
    coalitions = list(product([0, 1], repeat=count))
    repeated_row = row.iloc[[0] * len(background)].set_axis(background.index)
    frames = [
        background.assign(
            **{name: repeated_row[name] for index in np.flatnonzero(mask) for name in groups[index]}
        )
        for mask in coalitions
    ]
    means = np.reshape(score(pd.concat(frames)), (len(frames), -1)).mean(axis=1, dtype=float)
    matrix = np.zeros((count, count))
    for members in [*combinations(range(count), 2), *combinations(range(count), 1)]:
        total = 0
        for mask, mean in zip(coalitions, means, strict=True):
            present_count = sum(mask[index] for index in members)
            other_count = sum(mask) - present_count
            order_count = factorial(other_count) * factorial(count - len(members) - other_count)
            weight = order_count / factorial(count - len(members) + 1)
            total += (-1) ** (len(members) - present_count) * weight * mean
        if len(members) == 2:
            matrix[members] = matrix[members[::-1]] = total / 2
        else:
            matrix[members * 2] = total - matrix[members].sum()
    return matrix


def explain(model, inputs, background=BACKGROUND, method="shap_interactions", **options):
    return xaudit.explain(model, inputs, method, background=background, progress=False, **options)


def build_regressor(library):
    if library == "xgboost":
        return pytest.importorskip(library).XGBRegressor(n_estimators=5, n_jobs=1)
    if library == "lightgbm":
        return pytest.importorskip(library).LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
    if library == "catboost":
        return pytest.importorskip(library).CatBoostRegressor(
            5, verbose=0, allow_writing_files=False, thread_count=1
        )
    return {
        "tree": DecisionTreeRegressor(random_state=0),
        "forest": RandomForestRegressor(3, random_state=0),
        "boosting": GradientBoostingRegressor(n_estimators=5, random_state=0),
        "histogram": HistGradientBoostingRegressor(max_iter=5),
        "ridge": Ridge(),
        "neighbors": KNeighborsRegressor(),
    }[library]


@cache
def fit_pipeline(library):
    return make_encoding_pipeline(build_regressor(library)).fit(X, Y)


def predict_nonlinear(inputs):
    return np.tanh(inputs[:, :5].sum(axis=1)) + np.maximum(inputs[:, 3:], 0).prod(axis=1)


TREE_LIBRARIES = ["tree", "forest", "boosting", "histogram", "xgboost", "lightgbm", "catboost"]


@pytest.mark.parametrize(
    ("library", "route"),
    [*product(TREE_LIBRARIES, ["trees"]), ("ridge", "linear"), ("neighbors", "all coalitions")],
)
def test_exact_routes_equal_brute_force_through_pipeline(library, route):
    model = fit_pipeline(library)
    expected = compute_brute_force_interactions(model.predict, X[:1], BACKGROUND)
    batch = explain(model, X[:12])  # one row and a batch take different tree kernels
    for explanation in (batch, explain(model, X[:1])):
        assert explanation.settings["route"] == route
        assert not explanation.interaction_error.any()
        np.testing.assert_allclose(explanation.interaction_values[0], expected, atol=1e-6)
    shapley_values = explain(model, X[:12], method="shap").values
    np.testing.assert_allclose(batch.interaction_values.sum(axis=2), shapley_values, atol=1e-10)


def test_native_categories_and_missing_values_equal_brute_force():
    table = X.astype({"colour": "category", "town": "category"})
    model = build_regressor("lightgbm").set_params(min_data_per_group=5).fit(table, Y)
    rows = table[table.income.isna()][:3]
    explanation = explain(model, rows, table[20:27])
    assert explanation.settings["route"] == "trees"
    expected = compute_brute_force_interactions(model.predict, rows[:1], table[20:27])
    np.testing.assert_allclose(explanation.interaction_values[0], expected, atol=1e-9)


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_with_grouped_columns_explains_each_predicted_class(class_count):
    labels = pd.qcut(Y, class_count, labels=False)
    model = make_encoding_pipeline(RandomForestClassifier(3, random_state=0)).fit(X, labels)
    explanation = explain(model, X[:12], features={"money": ["income", "debt"]})
    groups = [["income", "debt"] if n == "money" else [n] for n in explanation.feature_names]
    for target, index in zip(*np.unique(explanation.target, return_index=True), strict=True):
        expected = compute_brute_force_interactions(
            lambda rows, k=target: model.predict_proba(rows)[:, k],
            X[index:][:1],
            BACKGROUND,
            groups,
        )
        np.testing.assert_allclose(explanation.interaction_values[index], expected, atol=1e-9)


def test_selecting_binary_target_negates_pairs_of_other_class():
    model = make_encoding_pipeline(RandomForestClassifier(3, random_state=0)).fit(X, Y > 0.5)
    np.testing.assert_allclose(
        select_target(explain(model, X[:12])).interaction_values,
        explain(model, X[:12], target=True).interaction_values,
        atol=1e-12,
    )


def test_matrices_follow_user_column_order_and_survive_saving(tmp_path):
    model = fit_pipeline("forest")
    explain(model, X.iloc[:4, ::-1]).save(tmp_path)
    expected = explain(model, X[:4]).interaction_values[:, ::-1, ::-1]
    np.testing.assert_allclose(xaudit.load(tmp_path).interaction_values, expected, atol=1e-12)


def test_row_batches_give_same_matrices(monkeypatch):
    expected = explain(fit_pipeline("forest"), X[:12]).interaction_values
    monkeypatch.setattr(interactions, "_MAX_BATCH_VALUES", 5**3)
    actual = explain(fit_pipeline("forest"), X[:12]).interaction_values
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("background_count", [1, 30, 300])
def test_sampled_errors_cover_exact_values(background_count):
    background = NUMBERS[-background_count:]
    exact = explain(predict_nonlinear, NUMBERS[:8], background, exact=True).interaction_values
    runs = [
        explain(predict_nonlinear, NUMBERS[:8], background, exact=False, seed=seed)
        for seed in range(4)
    ]
    values = np.array([run.interaction_values for run in runs])
    errors = np.array([run.interaction_error for run in runs])
    assert (np.abs(values - exact) <= 2 * errors).mean() > 0.92
    assert np.linalg.norm(errors) < 3 * np.linalg.norm(values - exact)
    assert compute_relative_error(values.mean(axis=0), exact) < 0.1


def test_sampled_matrices_sum_to_shap_and_are_same_alone_and_in_batch():
    batch = explain(predict_nonlinear, NUMBERS[:4], NUMBERS[-20:], exact=False)
    shapley = explain(predict_nonlinear, NUMBERS[:4], NUMBERS[-20:], "shap", exact=False)
    np.testing.assert_allclose(batch.interaction_values.sum(axis=2), shapley.values, atol=1e-12)
    alone = explain(predict_nonlinear, NUMBERS[2:3], NUMBERS[-20:], exact=False)
    np.testing.assert_allclose(alone.interaction_values, batch[2].interaction_values, atol=1e-9)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((80, 1000), {}, "at most 67 rows"),
        ((2, 201), {}, "limited to 200 features"),
        ((2, 17), {"exact": True}, "limited to 16 features"),
        ((2, 1), {}, "needs at least 2"),
        ((2, 3), {"samples": 1}, "samples"),
    ],
)
def test_input_beyond_limit_is_refused(shape, options, message):
    inputs = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(xaudit.InputError, match=message):
        explain(lambda rows: rows.sum(axis=1), inputs, inputs, **options)


@pytest.mark.parametrize(
    "matrices", [np.ones((1, 2)), np.eye(2)[None] * 2, np.full((1, 2, 2), np.nan)]
)
def test_explanation_rejects_matrices_that_do_not_sum_to_values(matrices):
    with pytest.raises(xaudit.InputError, match="interaction_values"):
        xaudit.Explanation(np.ones((1, 2)), ("a", "b"), interaction_values=matrices)
