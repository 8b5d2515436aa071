"""Other libraries' tables, which may have row weights: `DMatrix`, and `shap.kmeans` summaries."""

from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, get_package_name, select_rows, to_numpy
from xaudit.data.limits import check_shape_limits
from xaudit.errors import InputError
from xaudit.random_state import create_rng

MAX_EXACT_ROWS = 100_000  # the largest sum of integer weights that is reproduced exactly
MIN_ROUNDED_ROWS = 10_000
MIN_MEAN_REPEATS = 10  # of a row whose weight is rounded
_RELATIVE_TOLERANCE = 2e-7  # XGBoost stores weights as float32


def is_dmatrix(data: Any) -> bool:
    """Return whether `data` is an XGBoost `DMatrix`, without importing XGBoost."""
    return get_package_name(data) == "xgboost" and hasattr(data, "num_row")


def read_dmatrix(data: Any, name: str) -> pd.DataFrame | np.ndarray:
    """Read the rows of a `DMatrix`.

    Args:
        data: The matrix.
        name: Parameter name for error messages.

    Returns:
        A frame if it has feature names, otherwise an array. Absent entries are NaN, as XGBoost
        reads them.
    """
    class_name = type(data).__name__
    if class_name != "DMatrix":
        raise InputError(
            f"{name} is a {class_name}, which holds bins in place of the values. Pass a DMatrix, "
            "or the table that it was built from."
        )
    if "c" in (data.feature_types or ()):
        raise InputError(
            f"{name} is a DMatrix with categorical columns, which holds codes in place of the "
            "categories. Pass the frame that it was built from."
        )
    check_shape_limits((data.num_row(), data.num_col()), name)
    entries = data.get_data().tocoo()
    values = np.full(entries.shape, np.nan, dtype=entries.dtype)
    values[entries.row, entries.col] = entries.data
    return pd.DataFrame(values, columns=data.feature_names) if data.feature_names else values


def expand_weighted_rows(background: Any) -> Any:
    """Repeat each row in proportion to its weight, so that uniform sampling applies the weights.

    Args:
        background: User input. Anything but a `DMatrix`, a shap summary or shap's `Independent`
            masker is returned unchanged.

    Returns:
        A frame or an array. Repeated rows are shuffled, so that any slice is representative.
    """
    if is_dmatrix(background):
        table = read_dmatrix(background, "background")
        weights = background.get_weight()
        if not len(weights):
            return table
    elif get_package_name(background) == "shap" and hasattr(background, "group_names"):
        table = _read_shap_summary(background)
        weights = background.weights
    elif get_package_name(background) == "shap" and type(background).__name__ == "Independent":
        names = getattr(background, "feature_names", None)
        return background.data if names is None else pd.DataFrame(background.data, columns=names)
    else:
        return background
    counts = _compute_repeat_counts(np.asarray(weights, dtype=float), len(table))
    check_shape_limits((int(counts.sum()), table.shape[1]), "background, with its weights,")
    row_indices = np.arange(len(table)).repeat(counts)
    return select_rows(table, create_rng(0, "weighted rows").permutation(row_indices))


def _read_shap_summary(summary: Any) -> pd.DataFrame | np.ndarray:
    """Read the rows of shap's `DenseData` or `SparseData`."""
    if any(
        len(group) != 1 or group[0] != index for index, group in enumerate(summary.groups or ())
    ):
        raise InputError(
            "background is a shap summary with groups of columns, but one group per column is "
            "expected. Pass it without groups, and the groups as features=."
        )
    values = to_numpy(summary.data.T if summary.transposed else summary.data)
    default_names = [str(index) for index in range(values.shape[1])]
    names = summary.group_names
    if names is None or (isinstance(names, list) and names == default_names):
        return values
    return pd.DataFrame(values, columns=names)


def _compute_repeat_counts(weights: FloatArray, row_count: int) -> IntArray:
    """Return the smallest integers in proportion to `weights`, or else round them to integers."""
    if len(weights) != row_count:
        raise InputError(
            f"background has {len(weights)} weights, but {row_count} rows. Pass one weight per row."
        )
    if not np.isfinite(weights).all() or weights.min() < 0 or not weights.any():
        raise InputError(
            f"background has weights from {weights.min():g} to {weights.max():g}, but they must be "
            "finite, non-negative and not all zero."
        )
    ratios = weights / weights[weights > 0].min()
    max_factor = int((max(MAX_EXACT_ROWS, row_count) + 0.5) / ratios.sum())
    unique_ratios = np.unique(ratios)
    multiples = np.arange(1, max_factor + 1)[:, None] * unique_ratios
    is_exact = (np.abs(multiples - multiples.round()) <= _RELATIVE_TOLERANCE * multiples).all(
        axis=1
    )
    if is_exact.any():
        return (ratios * (is_exact.argmax() + 1)).round().astype(int)
    # Rounding the cumulative weights keeps each count within 1 of its exact value.
    total_count = max(MIN_ROUNDED_ROWS, MIN_MEAN_REPEATS * row_count)
    boundaries = (weights.cumsum() / weights.sum() * total_count).round().astype(int)
    return np.diff(boundaries, prepend=0)
