"""Containers, dtypes and column order of tabular inputs."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from lightgbm import LGBMRegressor
from scipy import sparse
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from table_fixtures import ARRAY, FRAME, MODEL_AGNOSTIC_METHODS, Y, predict_nonlinear

import xaudit

X = np.random.default_rng(0).normal(size=(60, 3))


def make_frame_with_every_dtype():
    return pd.DataFrame(
        {
            "text": ["a", None, "007", "None"],
            "object": pd.Series(["x", "y", None, "x"], dtype=object),
            "category": pd.Categorical(["lo", "hi", None, "lo"], ["lo", "mid", "hi"], ordered=True),
            "bool": [True, False, True, True],
            "nullable_bool": pd.array([True, None, False, True], dtype="boolean"),
            "date": pd.to_datetime(["2020-01-01", None, "1950-06-30", "2031-02-03"]),
            "timestamp": pd.date_range("2020-01-01 00:00:01.5", periods=4, tz="Europe/Oslo"),
            "int16": np.array([1, 2, 3, 9], dtype="int16"),
            "nullable_int": pd.array([1, None, 3, 4], dtype="Int64"),
            "large_int": [2**60 + 1, 2**60 + 2, 5, 6],
            "float32": np.array([0.1, np.nan, 2, 3], dtype="float32"),
        }
    )


@pytest.mark.parametrize(("method", "options"), MODEL_AGNOSTIC_METHODS)
def test_model_receives_original_pandas_dtypes(method, options):
    table = make_frame_with_every_dtype()

    def predict_scores(batch):
        assert batch.dtypes.equals(table.dtypes)
        for name in table.columns.drop("float32"):
            assert batch[name].dropna().isin(table[name]).all()
        return (batch.text == "007") * 1.0 + batch.date.isna()

    explanation = xaudit.explain(predict_scores, table, method, background=table, **options)
    pd.testing.assert_frame_equal(explanation.data, table)
    assert explanation.to_frame().loc[2].abs().drop("date").idxmax() == "text"


def test_model_receives_original_polars_schema():
    table = pl.from_pandas(make_frame_with_every_dtype())
    table = table.with_columns(day=pl.col("date").cast(pl.Date))

    def predict_scores(batch):
        assert batch.schema == table.schema
        return (batch["text"] == "007").fill_null(False).to_numpy()

    explanation = xaudit.explain(predict_scores, table, "shap", background=table)
    assert explanation.data.equals(table)
    assert explanation.to_frame().text.tolist() == pytest.approx([-0.25, -0.25, 0.75, -0.25])


@pytest.mark.parametrize(("method", "options"), MODEL_AGNOSTIC_METHODS)
def test_values_are_equal_for_every_container(method, options):
    torch = pytest.importorskip("torch")

    def explain_container(convert):
        inputs = convert(ARRAY[:2])
        background = convert(ARRAY[:30])
        return xaudit.explain(predict_nonlinear, inputs, method, background=background, **options)

    expected = explain_container(np.array).values
    for convert in (np.ndarray.tolist, pd.DataFrame, pl.DataFrame, sparse.csr_matrix, torch.tensor):
        np.testing.assert_array_equal(explain_container(convert).values, expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("estimator", [KNeighborsRegressor(), LGBMRegressor(verbose=-1)])
@pytest.mark.parametrize("method", ["shap", "lime"])
def test_values_are_equal_for_array_and_reordered_frame(estimator, method):
    model = estimator.fit(FRAME, Y)
    expected = xaudit.explain(model, FRAME[:2], method, background=FRAME[:20])
    from_array = xaudit.explain(model, ARRAY[:2], method, background=ARRAY[:20])
    reordered = FRAME.iloc[:, ::-1].assign(id=range(150))
    from_reordered = xaudit.explain(model, reordered[:2], method, background=reordered[:20])
    np.testing.assert_array_equal(from_array.values, expected.values)
    np.testing.assert_array_equal(from_reordered.values[:, ::-1], expected.values)
    assert from_reordered.feature_names == expected.feature_names[::-1]


def test_inconsistent_column_order_is_rejected_if_model_has_no_feature_names():
    frame = pd.DataFrame(X, columns=list("abc"))
    reordered = frame[list("cba")]
    with pytest.raises(xaudit.InputError, match="by position"):
        xaudit.explain(LinearRegression().fit(X, X @ [1, 2, 3]), frame, background=reordered)
    by_name = xaudit.explain(lambda batch: batch.a + 2 * batch.b, frame, background=reordered)
    np.testing.assert_allclose(by_name.values, (X - X.mean(axis=0)) * [1, 2, 0], atol=1e-12)


def test_shap_supports_sparse_columns_and_list_columns():
    is_good = X[:, 0] > 0
    tag_counts = np.arange(60) % 3
    categories = pd.DataFrame({"kind": np.where(is_good, "good", "bad")})
    frame = pd.get_dummies(categories, sparse=True, dtype=int)
    frame = frame.assign(amount=X[:, 0], tags=[["a"] * count for count in tag_counts])

    def predict_scores(batch):
        return batch.amount + 2 * batch.kind_good.sparse.to_dense() + batch.tags.map(len)

    terms = np.column_stack([np.zeros(60), 2 * is_good, X[:, 0], tag_counts])
    values = xaudit.explain(predict_scores, frame).values
    np.testing.assert_allclose(values, terms - terms.mean(axis=0), atol=1e-12)
