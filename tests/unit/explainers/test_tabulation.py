"""Lookup tables reproduce a pipeline's preprocessing in a counterfactual search."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import xaudit
from xaudit.explainers.counterfactuals import search
from xaudit.explainers.counterfactuals.tabulation import TabulatedTransform, find_covering_rows


def test_tabulated_transform_interpolates_only_affine_columns_within_their_range():
    row_counts = []

    def transform(inputs):
        row_counts.append(len(inputs))
        scaled = np.nan_to_num(3 * inputs[:, 0].clip(-10, 10) + 1, nan=7)
        return np.column_stack([inputs[:, 1] ** 2, scaled, inputs[:, 1] == 2])

    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.normal(size=200), rng.integers(8, size=200)])
    inputs[100, 0] = np.nan
    tabulated = TabulatedTransform(transform, inputs[find_covering_rows(inputs)], np.r_[1, 0, 1])
    queries = np.vstack([inputs, [[20, 1], [-20, 1], [0, 2.5], [0, np.nan]]])
    actual = tabulated(queries)
    assert row_counts[1:] == [4]
    np.testing.assert_allclose(actual, transform(queries), atol=1e-12)


def test_counterfactuals_on_tables_equal_those_on_pipeline(monkeypatch):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=99), "b": rng.integers(40, size=99)})
    X["c"] = rng.choice(list("xyz"), 99)
    y = X.a + X.b / 20 + (X.c == "x") > 1.3
    X.loc[50, "a"] = np.nan
    encoder = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["a", "b"]), (OneHotEncoder(), ["c"])
    )
    model = make_pipeline(encoder, LogisticRegression()).fit(X, y)
    fast_problems = []
    build_fast_problem = search.build_fast_problem

    def record_problem(problem):
        fast_problems.append(build_fast_problem(problem))
        return fast_problems[-1]

    monkeypatch.setattr(search, "build_fast_problem", record_problem)
    actual = xaudit.explain(model, X[:3], "counterfactual", background=X, count=2)
    assert fast_problems[0] is not None
    monkeypatch.setattr(search, "build_fast_problem", lambda problem: None)
    expected = xaudit.explain(model, X[:3], "counterfactual", background=X, count=2)
    pd.testing.assert_frame_equal(*(pd.concat(e.counterfactuals) for e in (actual, expected)))
