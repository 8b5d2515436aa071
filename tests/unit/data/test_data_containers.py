"""Reading dicts and polars frames, and restoring polars dtypes."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import xaudit
from xaudit.data.containers import ContainerSpec, read_table


def sum_columns(frame):
    return frame.sum(axis=1)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (
            {"a": np.ones(3), "b": np.ones(4)},
            r"X\['b'\] has shape \(4,\), but X\['a'\] has shape \(3,\)",
        ),
        ({"a": np.ones(3), "b": np.ones((3, 2))}, r"X\['b'\] has shape \(3, 2\).*\(row_count,\)"),
        ({"image": np.ones((3, 4, 4)), "b": np.ones(3)}, r"X\['image'\] has shape \(3, 4, 4\)"),
        ({"a": [[1, 2], [3]]}, r"X\['a'\] holds sequences of unequal lengths"),
    ],
)
def test_dict_of_incompatible_arrays_raises_with_key_and_shapes(X, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(sum_columns, X)


def test_dict_of_equal_length_columns_is_explained_like_a_frame():
    X = {"a": np.arange(3.0), "b": [1.0, 5.0, 6.0]}
    explanation = xaudit.explain(sum_columns, X, "shap", background=X)
    frame = pd.DataFrame(X)
    pd.testing.assert_frame_equal(explanation.to_frame(), frame - frame.mean())


def test_dict_scalars_form_one_row_or_broadcast_along_columns():
    assert read_table({"a": 1, "b": "x"}, "X").to_dict("list") == {"a": [1], "b": ["x"]}
    assert read_table({"a": 1, "b": [2, 3]}, "X").to_dict("list") == {"a": [1, 1], "b": [2, 3]}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, None, 3], pl.Int16),
        ([2**60 + 1, 2, 3], pl.Int64),
        ([0.5, None, 2.0], pl.Float32),
        ([True, None, False], pl.Boolean),
        (["007", None, "None"], pl.String),
        (["high", None, "low"], pl.Enum(["low", "unused", "high"])),
        (["high", None, "low"], pl.Categorical),
        (["high", None, "low"], pl.Categorical(pl.Categories("levels"))),
        ([datetime.date(2020, 1, 2), None], pl.Date),
        ([datetime.datetime(2020, 1, 2, 3), None], pl.Datetime("ms", "Europe/Oslo")),
        ([datetime.timedelta(days=2), None], pl.Duration("ms")),
        ([Decimal("1.10"), None], pl.Decimal(10, 2)),
        ([None, None], pl.Null),
    ],
    ids=str,
)
def test_polars_column_round_trips_with_its_dtype_and_nulls(values, dtype):
    original = pl.DataFrame({"column": pl.Series(values, dtype=dtype)})
    frame = read_table(original, "X")
    assert frame.column.isna().tolist() == [value is None for value in values]
    restored = ContainerSpec.from_data(original).from_frame(frame)
    assert restored.schema == original.schema
    assert_frame_equal(restored, original, check_exact=True)


def test_polars_integer_column_becomes_float_only_if_it_receives_fractions():
    spec = ContainerSpec.from_data(pl.DataFrame({"a": [1], "b": [1]}))
    restored = spec.from_frame(pd.DataFrame({"a": [-1.5, np.nan], "b": [2.0, np.nan]}))
    assert_frame_equal(restored, pl.DataFrame({"a": [-1.5, None], "b": [2, None]}))


def test_polars_conversion_works_without_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
import datetime
import polars as pl
from xaudit.data.containers import ContainerSpec, read_table
X = pl.DataFrame({"a": [1, None], "b": ["x", None], "c": [datetime.date(2020, 1, 2), None]})
assert ContainerSpec.from_data(X).from_frame(read_table(X, "X")).equals(X)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
