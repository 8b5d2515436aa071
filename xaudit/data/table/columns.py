"""Lossless encoding of one table column as floats. A missing value is NaN."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_hashable

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.formatting import format_list

_MAX_EXACT_INTEGER = 2**53  # in float64
_INFERRED_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float")


@dataclass(frozen=True, eq=False)
class Column:
    """Encodes numbers as themselves, dates as days, and categories as indices into `levels`.

    Attributes:
        name: The column's name.
        kind: The encoding that applies.
        dtype: The dtype of decoded values.
        levels: The distinct values, followed by the column's missing-value marker if it has one;
            None for numbers.
    """

    name: Any
    kind: Literal["number", "date", "category"]
    dtype: Any
    levels: pd.Series | None = None

    @classmethod
    def from_series(cls, name: Any, all_series: Sequence[pd.Series]) -> Column:
        """Infer an encoding for the values of `all_series`; the first dtype takes precedence."""
        # The dtype of a series with only missing values is arbitrary.
        typed_series = list(filter(_has_values, all_series)) or list(all_series)
        if any(isinstance(series.dtype, pd.CategoricalDtype) for series in typed_series):
            return cls._from_categorical(name, typed_series)
        value_types = {_infer_value_type(series) for series in typed_series}
        if len(value_types) > 1 and "mixed" not in value_types:
            raise InputError(
                f"Column {name!r} holds {' in one table and '.join(sorted(value_types))} in "
                "another. Use the same dtype in X, background and train."
            )
        if value_types == {"numbers"} and not any(map(_exceeds_float_precision, typed_series)):
            return cls(name, "number", _find_common_dtype(typed_series))
        dtype = typed_series[0].dtype
        if isinstance(dtype, pd.StringDtype) and all(item.dtype == dtype for item in typed_series):
            return cls._from_strings(name, typed_series)
        is_date = value_types == {"dates"}
        values = pd.concat(typed_series, ignore_index=True)
        levels = values.dropna()
        levels = levels[~_to_hashable_index(levels).duplicated()]
        if is_date:
            levels = levels.sort_values()
        missing_values = values[values.isna()]
        if len(missing_values):
            levels = values[[*levels.index, missing_values.index[0]]]
        return cls(name, "date" if is_date else "category", values.dtype, levels)

    @classmethod
    def _from_strings(cls, name: Any, all_series: Sequence[pd.Series]) -> Column:
        """Infer the levels of one string dtype, converting only the distinct values."""
        dtype = all_series[0].dtype
        distinct = dict.fromkeys(value for item in all_series for value in item.unique().tolist())
        strings = [value for value in distinct if isinstance(value, str)]
        levels = strings if len(strings) == len(distinct) else [*strings, None]
        return cls(name, "category", dtype, pd.Series(levels, dtype=dtype))

    @classmethod
    def _from_categorical(cls, name: Any, all_series: Sequence[pd.Series]) -> Column:
        """Extend the first categorical dtype with the other values of `all_series`."""
        dtype = next(
            series.dtype for series in all_series if isinstance(series.dtype, pd.CategoricalDtype)
        )
        values = np.concatenate([series.dropna().to_numpy(object) for series in all_series])
        # Boosters identify a category by its position, so new categories are appended.
        if new_levels := [level for level in pd.unique(values) if level not in dtype.categories]:
            dtype = pd.CategoricalDtype([*dtype.categories, *new_levels], dtype.ordered)
        return cls(name, "category", dtype, pd.Series(dtype.categories, dtype=dtype))

    def encode(self, values: pd.Series) -> FloatArray:
        """Convert user values to codes of shape (row_count,)."""
        if not _has_values(values):
            return np.full(len(values), np.nan)
        if self.kind != "category":
            try:
                if self.kind == "date":
                    return _to_days(values)
                return values.to_numpy(dtype=float, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"Column {self.name!r} must hold {self.kind}s: {error}."
                ) from error
        levels = self._level_index
        if isinstance(values.dtype, pd.StringDtype):  # only the distinct values are converted
            positions, distinct = values.array.factorize()
            is_present = positions >= 0
            codes = levels.get_indexer(_to_hashable_index(distinct))[positions]
        else:
            is_present = values.notna().to_numpy()
            codes = levels.get_indexer(_to_hashable_index(values))
        is_unknown = is_present & (codes < 0)
        if is_unknown.any():
            unknown_values = _to_hashable_index(values[is_unknown]).unique()
            raise InputError(
                f"Column {self.name!r} has no value {format_list(unknown_values)}. "
                f"Choose from {format_list(levels)}."
            )
        return np.where(is_present, codes, np.nan)

    def decode(self, codes: FloatArray) -> Any:
        """Convert codes of shape (row_count,) to an array or a series of user values."""
        if self.levels is None:
            return cast_lossless(codes, self.dtype)
        is_missing = np.isnan(codes)
        level_count = len(self._present_levels)
        if self.kind == "date":
            codes = np.searchsorted(_to_days(self._present_levels), codes).clip(max=level_count - 1)
        missing_index = level_count if len(self.levels) > level_count else -1
        level_indices = np.where(is_missing, missing_index, codes).astype(np.intp)
        values = self.levels.array.take(level_indices, allow_fill=True)
        if isinstance(self.dtype, pd.StringDtype):
            return values
        return pd.Series(values, dtype=object if self.dtype == np.dtype(object) else None)

    @cached_property
    def _level_index(self) -> pd.Index:
        return _to_hashable_index(self._present_levels)

    @cached_property
    def _present_levels(self) -> pd.Series:
        assert self.levels is not None
        return self.levels.dropna() if self.levels.array.isna().any() else self.levels


def cast_lossless(values: FloatArray, dtype: Any) -> Any:
    """Cast `values` to a NumPy or pandas `dtype`, or copy them if the cast would change them."""
    if isinstance(dtype, pd.SparseDtype):
        return pd.arrays.SparseArray(
            cast_lossless(values, dtype.subtype), fill_value=dtype.fill_value
        )
    numpy_dtype = getattr(dtype, "numpy_dtype", dtype)
    is_nullable = numpy_dtype is not dtype
    if numpy_dtype.kind in "iub":
        present_values = values[~np.isnan(values)] if is_nullable else values
        with np.errstate(invalid="ignore"):
            if not np.array_equal(present_values.astype(numpy_dtype), present_values):
                return values.copy()
    return pd.array(values, dtype="Float64").astype(dtype) if is_nullable else values.astype(dtype)


def _has_values(values: pd.Series) -> bool:
    return not values.array.isna().all()


def _to_hashable_index(values: Any) -> pd.Index:
    """Convert values to lookup keys; a list, a dict or an array becomes its pickled bytes."""
    keys = values.to_numpy(object)
    if values.dtype == object and infer_dtype(keys, skipna=True).startswith("mixed"):
        keys = values.map(lambda item: item if is_hashable(item) else pickle.dumps(item)).to_numpy()
    return pd.Index(keys, dtype=object, tupleize_cols=False)


def _infer_value_type(values: pd.Series) -> Literal["dates", "numbers", "text", "mixed"]:
    if values.dtype.kind in "mM":
        return "dates"
    if values.dtype.kind in "iufb":
        return "numbers"
    inferred_type = infer_dtype(values, skipna=True)
    if inferred_type in _INFERRED_NUMERIC_TYPES:
        return "numbers"
    return "text" if inferred_type == "string" else "mixed"


def _find_common_dtype(all_series: Sequence[pd.Series]) -> Any:
    """Return the shared dtype, or else the promotion of the underlying NumPy dtypes."""
    dtypes = {series.dtype for series in all_series}
    if len(dtypes) == 1:
        return dtypes.pop()
    return np.result_type(
        *(getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in dtypes)
    )


def _exceeds_float_precision(values: pd.Series) -> bool:
    if values.dtype.kind not in "iu":
        return False
    integers = values.to_numpy() if isinstance(values.dtype, np.dtype) else values
    return len(values) > 0 and max(integers.max(), -int(integers.min())) > _MAX_EXACT_INTEGER


def _to_days(values: pd.Series) -> FloatArray:
    """Convert timestamps to days since the Unix epoch, and durations to days."""
    if values.dtype.kind == "M":
        values = values - pd.Timestamp(0, tz=values.dt.tz).as_unit("s")
    return (values / pd.Timedelta(days=1)).to_numpy(dtype=float, na_value=np.nan)
