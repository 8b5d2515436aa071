"""Types and conversions that the tree readers share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_polars_dataframe

from xaudit.arrays import FloatArray, IntArray, to_numpy, to_pandas
from xaudit.models.trees.ensemble import Tree

# The trees, and the conversion of the estimator's input to the matrix that their splits read.
type ParsedTrees = tuple[list[Tree], Callable[[Any], FloatArray]]


class UnsupportedFormatError(Exception):
    """A model is not a sum of trees that the reader can represent."""


def check_known_values(name: str, values: Iterable[Any], known_values: Iterable[Any]) -> None:
    """Raise `UnsupportedFormatError` if `values`, described by `name`, has an unknown one."""
    if unknown_values := set(values).difference(known_values):
        raise UnsupportedFormatError(f"Unknown {name}: {unknown_values}.")


def to_numeric(
    X: Any, dtype: type, categories: Mapping[int, Sequence[Any]] | None = None
) -> FloatArray:
    """Convert an estimator's input to a matrix.

    Args:
        X: An array, a sparse matrix, or a pandas or polars frame.
        dtype: The precision in which the library compares values.
        categories: The categories in the order of their codes, by column index. Other columns
            are converted by value.

    Returns:
        Shape (row_count, column_count). An unknown category is NaN.
    """
    if is_polars_dataframe(X):
        X = to_pandas(X)
    if not isinstance(X, pd.DataFrame):
        return to_numpy(X).astype(dtype, copy=False)
    X = X.copy(deep=False)
    for column_index, column_categories in (categories or {}).items():
        codes = pd.Index(column_categories).get_indexer(X.iloc[:, column_index].to_numpy(object))
        X.isetitem(column_index, np.where(codes < 0, np.nan, codes))
    return X.to_numpy(dtype=dtype, na_value=np.nan)


def get_dtype_categories(X: Any) -> dict[int, Sequence[Any]]:
    """Return the categories of each pandas categorical or polars Enum column, by column index."""
    if not isinstance(X, pd.DataFrame) and not is_polars_dataframe(X):
        return {}
    return {
        column_index: dtype.categories.to_list()
        for column_index, dtype in enumerate(X.dtypes)
        if hasattr(getattr(dtype, "categories", None), "to_list")
    }


def decode_bitset(words: np.ndarray) -> IntArray:
    """Return the indices of the set bits in an array of 32-bit words."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
