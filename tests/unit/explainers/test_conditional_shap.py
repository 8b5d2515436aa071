"""Conditional removal, and its Shapley values against closed forms."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import xaudit
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights, enumerate_coalitions
from xaudit.tasks.builder import build_task

COVARIANCE = np.array([[1, 0.8, -0.6, 0], [0.8, 1, -0.4, 0], [-0.6, -0.4, 4, 0], [0, 0, 0, 1]])
GAUSSIAN_ROWS = np.random.default_rng(0).multivariate_normal(np.zeros(4), COVARIANCE, 4000)
WEIGHTS = np.array([2, 0, 0.5, -1])


def predict_linear(X):
    return X @ WEIGHTS


def predict_product(X):
    return X[:, 0] * X[:, 2]


def compute_gaussian_values(X, compute_expectation):
    """Solve the game of a function of the conditional mean and covariance."""
    coalitions = enumerate_coalitions(4)
    scores = []
    for kept in coalitions:
        slopes = np.linalg.solve(COVARIANCE[np.ix_(kept, kept)], COVARIANCE[kept])
        covariance = COVARIANCE - COVARIANCE[:, kept] @ slopes
        scores.append(compute_expectation(X[:, kept] @ slopes, covariance))
    return np.transpose(scores) @ compute_shapley_weights(coalitions)


def sample_given(table, row_index, kept_columns):
    """Draw the other columns once for each row of `table`."""
    task = build_task(lambda X: np.zeros(len(X)), table.iloc[[row_index]], background=table)
    is_kept = np.broadcast_to(table.columns.isin(kept_columns), (len(table), 1, table.shape[1]))
    rows = task.background.conditional_sampler.sample_rows(
        task.inputs.repeat(len(table), axis=0), np.arange(len(table)), is_kept
    )
    return task.codec.decode(rows[:, 0])


def make_dependent_table(row_count=3000):
    rng = np.random.default_rng(1)
    level = rng.choice(3, row_count, p=[0.5, 0.3, 0.2])
    size = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "kind": np.array(["a", "b", "c"])[level],
            "code": 10 * level,
            "flag": rng.random(row_count) < np.array([0.2, 0.5, 0.9])[level],
            "size": size,
            "weight": np.where(
                rng.random(row_count) < np.array([0.1, 0.6, 0.3])[level],
                np.nan,
                0.9 * size + 0.19**0.5 * rng.normal(size=row_count),
            ),
            "date": pd.Timestamp("2020") + pd.to_timedelta((30 * size).round(), unit="D"),
        }
    )


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    ("model", "compute_expectation"),
    [
        (predict_linear, lambda means, covariance: means @ WEIGHTS),
        (predict_product, lambda means, covariance: predict_product(means) + covariance[0, 2]),
    ],
    ids=["linear", "product"],
)
def test_values_match_closed_form_for_correlated_gaussians(model, compute_expectation, exact):
    X = GAUSSIAN_ROWS[:8]
    options = {"background": GAUSSIAN_ROWS, "exact": exact, "tolerance": 0.01}
    explanation = xaudit.explain(model, X, "conditional_shap", **options)
    expected = compute_gaussian_values(X, compute_expectation)
    assert np.linalg.norm(explanation.values - expected) < 0.07 * np.linalg.norm(expected)
    assert explanation.values.sum(axis=1) + explanation.base_values == approx(model(X))


def test_values_equal_shap_for_independent_columns():
    rows = np.random.default_rng(0).normal(size=(100, 4))
    conditional, interventional = (
        xaudit.explain(predict_product, rows[:3], method, background=rows).values
        for method in ("conditional_shap", "shap")
    )
    assert conditional == approx(interventional)


def test_unused_duplicate_of_binary_column_gets_half_of_the_credit():
    rows = (np.random.default_rng(0).random((500, 1)) < 0.3).repeat(2, axis=1).astype(float)
    explanation = xaudit.explain(
        lambda X: 3 * X[:, 0], rows[:9], "conditional_shap", background=rows
    )
    assert explanation.values == approx(1.5 * (rows[:9] - rows.mean()), abs=0.01)


def test_draws_without_kept_columns_are_the_background():
    table = make_dependent_table()
    pd.testing.assert_frame_equal(sample_given(table, 0, []), table)


@pytest.mark.parametrize("kind", ["a", "b", "c"])
def test_draws_given_category_match_its_rows(kind):
    table = make_dependent_table()
    expected = table[table.kind == kind]
    draws = sample_given(table, expected.index[0], ["kind"])
    assert (draws.code == expected.code.iloc[0]).mean() > 0.995
    assert draws.flag.mean() == approx(expected.flag.mean(), abs=0.03)
    assert draws.weight.isna().mean() == approx(expected.weight.isna().mean(), abs=0.03)
    assert draws.date.isin(table.date).all()


def test_draws_of_column_with_missing_cells_follow_its_regression():
    table = make_dependent_table()
    row_index = (table["size"] - 1.5).abs().argmin()
    draws = sample_given(table, row_index, ["size"])
    assert draws.weight.mean() == approx(0.9 * 1.5, abs=0.07)
    assert draws.weight.std() == approx(0.19**0.5, abs=0.05)


def test_kept_missing_cell_informs_only_through_its_absence():
    table = make_dependent_table()
    expected = table[table.weight.isna()]
    draws = sample_given(table, expected.index[0], ["weight"])
    # It rises from 0.3 to 0.6, which a chain of linear probabilities only approximates.
    assert (draws.kind == "b").mean() == approx((expected.kind == "b").mean(), abs=0.06)
    assert draws["size"].std() == approx(1, abs=0.05)


@pytest.mark.parametrize("kept_columns", [["kind_a"], ["kind_c", "flag"], ["size"]])
def test_draws_of_dummy_columns_are_one_hot(kept_columns):
    table = pd.get_dummies(make_dependent_table(300), columns=["kind"], dtype=int)
    for row_index in range(3):
        draws = sample_given(table, row_index, kept_columns)
        assert (draws.filter(like="kind_").sum(axis=1) == 1).all()


def test_constant_and_empty_columns_get_no_credit():
    rows = GAUSSIAN_ROWS[:100].copy()
    rows[:, 1] = np.nan
    rows[:, 3] = 7
    explanation = xaudit.explain(predict_product, rows[:3], "conditional_shap", background=rows)
    assert not explanation.values[:, [1, 3]].any()


@pytest.mark.parametrize(
    ("shape", "message"), [((5, 4), "background has 5 rows"), ((30, 1100), "at most 1,024")]
)
def test_small_background_or_wide_table_is_refused(shape, message):
    rows = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(predict_product, rows[:1], "conditional_shap", background=rows)


def test_weights_of_background_rows_create_no_dependence():
    rows = np.random.default_rng(0).normal(size=(25, 4))
    options = {"background": rows.repeat(20, axis=0), "progress": False}
    actual = xaudit.explain(predict_linear, rows[:3], "conditional_shap", **options)
    assert actual.values == approx((rows[:3] - rows.mean(axis=0)) * WEIGHTS)


def test_weighted_background_with_few_distinct_rows_is_refused():
    rows = GAUSSIAN_ROWS[:10].repeat(20, axis=0)
    with pytest.raises(xaudit.InputError, match="background has 10 distinct rows"):
        xaudit.explain(predict_linear, rows[:1], "conditional_shap", background=rows)


def test_repeated_rows_of_discrete_columns_count_as_independent():
    rows = (GAUSSIAN_ROWS[:500] > 0).astype(float)
    explanation = xaudit.explain(predict_linear, rows[:3], "conditional_shap", background=rows)
    assert np.abs(explanation.values[:, 1]).min() > 0.1
