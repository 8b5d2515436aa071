"""Array conversion, indexing and reduction helpers."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xaudit.errors import InputError
from xaudit.random_state import create_rng

if TYPE_CHECKING:
    import pandas as pd

type FloatArray = NDArray[Any]  # float32 or float64
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]

MAX_REFERENCE_ROWS = 500


def get_package_name(value: object) -> str:
    """Return the top-level package that defines the class of `value`."""
    return type(value).__module__.partition(".")[0]


def find_base_package(value: object, packages: Iterable[str]) -> str | None:
    """Find the package that defines the class of `value` or one of its base classes.

    Args:
        value: Any object.
        packages: Top-level package names, in order of priority.

    Returns:
        The first matching package, or None.
    """
    base_packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    return next((package for package in packages if package in base_packages), None)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(data: Any) -> np.ndarray:
    """Convert array-like data to a dense NumPy array.

    Args:
        data: A tensor on any device, a sparse matrix, or anything that `np.asarray` accepts.

    Returns:
        An array that may share memory with `data`. Tensors of under 32-bit floats become float32.
    """
    if is_tensor(data):
        tensor = data.detach().cpu()
        is_low_precision = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_low_precision else tensor).numpy()
    return data.toarray() if hasattr(data, "toarray") else np.asarray(data)


def get_array_module(array: Any) -> Any:
    """Return `torch` for a tensor and `numpy` for an array, for code that takes either."""
    return sys.modules["torch"] if is_tensor(array) else np


def convert_like(array: np.ndarray, reference: Any) -> Any:
    """Copy `array` to the device and dtype of `reference` if that is a tensor, else return it."""
    return reference.new_tensor(array) if is_tensor(reference) else array


def to_pandas(native_frame: Any) -> pd.DataFrame:
    """Convert an eager data frame to pandas column by column, which does not require pyarrow.

    Args:
        native_frame: A data frame that narwhals supports, such as a polars one.

    Returns:
        A frame of the same values. Numeric nulls become NaN and dates become timestamps;
        decimals stay `Decimal` objects, and enums and categoricals become strings.
    """
    import narwhals as nw
    import pandas as pd

    def convert_column(column: nw.Series[Any]) -> pd.Series:
        dtype = column.dtype
        if dtype.is_numeric() and not dtype.is_decimal():
            return pd.Series(column.to_numpy())
        values = pd.Series(column.to_list())
        return pd.to_datetime(values) if dtype == nw.Date else values

    columns = nw.from_native(native_frame, eager_only=True).iter_columns()
    return pd.DataFrame({column.name: convert_column(column) for column in columns})


def pad_rows(ragged_values: Sequence[Any], lengths: IntArray, feature_count: int) -> FloatArray:
    """Pad variable-length rows of feature values with zeros.

    Args:
        ragged_values: One sequence per row, of that row's length or of `feature_count`.
        lengths: Number of features in each row, of shape (row_count,).
        feature_count: Padded length.

    Returns:
        Values of shape (row_count, feature_count).
    """
    if len(ragged_values) != len(lengths):
        raise InputError(
            f"There are {len(ragged_values)} lists of values, but X has {len(lengths)} rows. "
            "Pass one list per row of X."
        )
    padded = np.zeros((len(ragged_values), feature_count))
    for row_index, (values, length) in enumerate(zip(ragged_values, lengths, strict=True)):
        if np.shape(values) not in ((length,), (feature_count,)):
            raise InputError(
                f"Row {row_index} has {length} features, but its values have shape "
                f"{np.shape(values)}. For a text, pass one value per word of "
                "xaudit.split_words(text)."
            )
        padded[row_index, : len(values)] = values
    return padded


def sum_by_id(values: np.ndarray, ids: IntArray, id_count: int) -> FloatArray:
    """Sum the elements of the last axis that share an id.

    Args:
        values: Array of shape (..., element_count).
        ids: Id of each element, of shape (element_count,), in [0, id_count).
        id_count: Number of ids.

    Returns:
        Sums of shape (..., id_count); zero for an id without elements.
    """
    order = np.argsort(ids, kind="stable")
    unique_ids, starts = np.unique(ids[order], return_index=True)
    sums = np.zeros((*values.shape[:-1], id_count))
    sums[..., unique_ids] = np.add.reduceat(values[..., order], starts, axis=-1, dtype=float)
    return sums


def compute_finite_mean(values: FloatArray) -> FloatArray:
    """Average the finite values along the first axis.

    Args:
        values: Array of shape (row_count, ...).

    Returns:
        Means of shape (...); zero where no value is finite.
    """
    is_finite = np.isfinite(values)
    return np.where(is_finite, values, 0).sum(axis=0) / np.maximum(is_finite.sum(axis=0), 1)


def is_different(left: np.ndarray, right: np.ndarray) -> BoolArray:
    """Compare two broadcastable arrays elementwise for inequality, with NaN equal to NaN."""
    return (left != right) & ((left == left) | (right == right))


def select_rows(data: Any, row_indices: np.ndarray) -> Any:
    """Select rows by position.

    Args:
        data: A list, tuple, array, tensor, sparse matrix, series or data frame.
        row_indices: Positions of shape (selected_count,).

    Returns:
        The selected rows, in the container type of `data`.
    """
    if isinstance(data, list | tuple):
        return type(data)(data[index] for index in row_indices)
    return data.iloc[row_indices] if hasattr(data, "iloc") else data[row_indices]


def safe_divide(
    numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan
) -> FloatArray:
    """Divide elementwise, without warnings for a zero denominator.

    Args:
        numerator: Array that broadcasts with `denominator`.
        denominator: Array that may contain zeros.
        default: Result where `denominator` is zero.

    Returns:
        Quotients of the broadcast shape.
    """
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    quotients = np.full(numerator.shape, float(default))
    return np.divide(numerator, denominator, out=quotients, where=denominator != 0)


def subsample_rows(inputs: np.ndarray, max_rows: int = MAX_REFERENCE_ROWS) -> np.ndarray:
    """Subsample rows with a fixed seed, so that a concept direction is the same for every seed.

    Args:
        inputs: Array of shape (row_count, ...).
        max_rows: Maximum number of rows to return.

    Returns:
        At most `max_rows` rows, in their original order.
    """
    if len(inputs) <= max_rows:
        return inputs
    return inputs[np.sort(create_rng(0, "reference").permutation(len(inputs))[:max_rows])]


def iter_slices(count: int, batch_size: int) -> list[slice]:
    """Split `range(count)` into consecutive batches.

    Args:
        count: Number of items.
        batch_size: Items per batch; raised to 1 if it is lower.

    Returns:
        One slice per batch. The last may be shorter.
    """
    batch_size = max(1, batch_size)
    return [slice(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
