"""Conversion between the user's containers and pandas frames or NumPy arrays."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_polars_dataframe, is_polars_lazyframe

from xaudit.arrays import find_base_package, get_package_name, is_tensor, to_numpy, to_pandas
from xaudit.data.library_tables import is_dmatrix, read_dmatrix
from xaudit.errors import InputError
from xaudit.formatting import format_list

type Container = Literal["array", "tensor", "sparse", "pandas", "polars"]


@dataclass(frozen=True)
class ContainerSpec:
    """A container type, with the metadata needed to build new instances of it.

    Attributes:
        container: The container type.
        template: For polars, each column's dtype; for a tensor, an empty tensor of the same dtype
            and device; for a sparse matrix, its CSR class; otherwise None.
    """

    container: Container
    template: Any = None

    @classmethod
    def from_data(cls, data: Any) -> ContainerSpec:
        """Infer the container of user input. Dicts and lists of dicts count as pandas."""
        if is_dmatrix(data):
            return cls("pandas" if data.feature_names else "array")
        if isinstance(data, pd.DataFrame | pd.Series) or _is_records(data):
            return cls("pandas")
        if is_polars_dataframe(data):
            return cls("polars", dict(data.schema))
        if is_tensor(data):
            return cls("tensor", data.new_empty(0))
        if hasattr(data, "toarray"):
            return cls("sparse", type(data.tocsr()))
        return cls("array")

    @property
    def is_frame(self) -> bool:
        """Whether the container has named columns."""
        return self.container in ("pandas", "polars")

    def from_array(self, values: np.ndarray) -> Any:
        """Convert an array to this container, which must not be a frame.

        Args:
            values: Array of shape (row_count, ...).

        Returns:
            An array, sparse matrix or tensor of the same shape.
        """
        if self.container == "sparse":
            return self.template(values)
        if self.container == "tensor":
            tensor = sys.modules["torch"].tensor(values, device=self.template.device)
            return tensor.to(self.template.dtype) if self.template.is_floating_point() else tensor
        return values

    def from_frame(self, frame: pd.DataFrame) -> Any:
        """Convert a pandas frame to this container, which must be a frame.

        Args:
            frame: Columns of the original data, with any values.

        Returns:
            A frame with the original dtypes, except that an integer column that now holds
            fractions stays floating-point.
        """
        if self.container == "pandas":
            return frame
        columns = {}
        for name, column in frame.items():
            dtype = self.template[name]
            series = _to_nullable_series(column).to_native()
            # The cast is native because narwhals dtypes omit a Categorical's named categories.
            has_fractions = dtype.is_integer() and _has_fractions(column)
            columns[str(name)] = series if has_fractions else series.cast(dtype)
        return nw.from_dict(columns, backend="polars").to_native()


def check_materialized(data: Any, name: str) -> None:
    """Raise `InputError` if `data` is a lazy frame, or a torch object other than a tensor.

    Args:
        data: User input.
        name: Parameter name for the error message.
    """
    is_lazy_dask = get_package_name(data) == "dask" and hasattr(data, "explain")
    if is_polars_lazyframe(data) or is_lazy_dask:
        raise InputError(
            f"{name} is a lazy frame, but must be in memory. Call collect() or compute() first."
        )
    if find_base_package(data, ["torch"]) and not is_tensor(data):
        raise InputError(
            f"{name} is a {type(data).__name__}, but must be a tensor, a Dataset or a "
            "DataLoader. Stack its rows into one tensor."
        )


def check_row_order(data: Any, X: Any, name: str) -> None:
    """Raise `InputError` if the pandas index of `data` is a permutation of that of `X`.

    Rows are paired by position. A default index (0, 1, ...) carries no order, so it is accepted.

    Args:
        data: Labels or values with one row per row of `X`.
        X: The inputs that `data` belongs to.
        name: Parameter name of `data` for the error message.
    """
    if isinstance(data, tuple) and len(data) == 2:  # (values, base_values)
        for item in data:
            check_row_order(item, X, name)
    if not isinstance(data, pd.Series | pd.DataFrame) or not hasattr(X, "iloc"):
        return
    has_default_index = data.index.equals(pd.RangeIndex(len(data)))
    if not has_default_index and not data.index.equals(X.index) and set(data.index) == set(X.index):
        raise InputError(
            f"{name} has its rows in another order than their features: its index is "
            f"{format_list(data.index, 3)}, but {format_list(X.index, 3)} is expected. Align it "
            "with .loc[X.index], or pair the rows by position with .to_numpy()."
        )


def read_table(data: Any, name: str) -> pd.DataFrame | np.ndarray:
    """Convert tabular user input to pandas or NumPy, and validate its shape and column names.

    Args:
        data: A frame, a series, a dict of scalars or of columns, a list of dicts, a `DMatrix`, or
            a 1-D or 2-D array-like.
        name: Parameter name for error messages.

    Returns:
        A frame if the columns have names, otherwise an array of shape (row_count, column_count).
        It may share memory with `data`, so callers must not modify it.
    """
    if data is None or isinstance(data, str | bytes):
        raise InputError(f"{name} must be a table of rows, not {data!r}.")
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if is_dmatrix(data):
        data = read_dmatrix(data, name)
    elif _is_records(data):
        data = _read_mapping(data, name) if isinstance(data, Mapping) else pd.DataFrame(data)
    elif is_polars_dataframe(data):
        data = to_pandas(data)
    elif not isinstance(data, pd.DataFrame):
        data = _read_array(data, name)
    if 0 in data.shape:
        axis = "columns" if len(data) else "rows"
        raise InputError(f"{name} is empty: it has no {axis}. Pass at least one.")
    if isinstance(data, pd.DataFrame) and data.columns.has_duplicates:
        duplicates = data.columns[data.columns.duplicated()].unique()
        raise InputError(
            f"{name} has duplicate columns: {format_list(duplicates)}. Make the names unique."
        )
    return data


def _read_mapping(data: Mapping[Any, Any], name: str) -> pd.DataFrame:
    """Read a dict of scalars as one row, or a dict of 1-D columns, in which scalars broadcast."""
    shapes = {key: _get_column_shape(value, f"{name}[{key!r}]") for key, value in data.items()}
    column_keys = [key for key, shape in shapes.items() if shape]
    if not column_keys:
        return pd.DataFrame([data])
    first_key = column_keys[0]
    for key in column_keys:
        if shapes[key] != shapes[first_key]:
            raise InputError(
                f"{name}[{key!r}] has shape {shapes[key]}, but {name}[{first_key!r}] has shape "
                f"{shapes[first_key]}. Pass columns of equal length."
            )
    return pd.DataFrame(data)


def _get_column_shape(value: Any, name: str) -> tuple[int, ...]:
    """Return the shape of a scalar or a 1-D column, and raise `InputError` for anything else."""
    requirement = (
        "but each value of a dict must be a scalar or a column of shape (row_count,). "
        "Pass one key per column, or pass images or series as a single array. "
        "Several inputs must be named after the model's parameters."
    )
    try:
        shape = tuple(np.shape(value))
    except ValueError as error:
        raise InputError(f"{name} holds sequences of unequal lengths, {requirement}") from error
    if len(shape) > 1:
        raise InputError(f"{name} has shape {shape}, {requirement}")
    return shape


def _read_array(data: Any, name: str) -> np.ndarray:
    """Read an array-like as (row_count, column_count); a 1-D input is one row."""
    try:
        values = to_numpy(data)
    except ValueError as error:
        raise InputError(
            f"The rows of {name} differ in length. Pass the same number of columns in each row."
        ) from error
    if values.dtype.kind in "US":
        values = np.array(data, dtype=object)  # preserves numbers in a list that also holds strings
    if values.ndim not in (1, 2):
        raise InputError(f"{name} must have rows and columns, but its shape is {values.shape}.")
    return values[None] if values.ndim == 1 and values.size else values


def _to_nullable_series(column: pd.Series) -> nw.Series[Any]:
    """Convert a column to polars without pyarrow, with nulls for its missing values."""
    if column.dtype.kind not in "iuf":
        items = column.astype(object).where(column.notna(), None).tolist()
        return nw.new_series(str(column.name), items, backend="polars")
    values = column.to_numpy()
    series = nw.new_series(str(column.name), values, backend="polars")
    return series.fill_nan(None) if np.isnan(values).any() else series


def _has_fractions(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column % 1 > 0).any())


def _is_records(data: Any) -> bool:
    """Return whether `data` is a dict or a list of dicts. A DOK sparse matrix is neither."""
    first = data[0] if isinstance(data, list) and data else data
    return isinstance(first, Mapping) and not hasattr(first, "toarray")
