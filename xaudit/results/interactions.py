"""Conversion between shap's interaction matrices and one value for each pair of features."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.errors import InputError

INTERACTION_INDEX_SETTING = "interaction_index"

_MAX_RELATIVE_SUM_ERROR = 1e-3  # boosters compute in single precision


def get_index_name(settings: Mapping[str, Any]) -> str:
    """Return shapiq's name of the index that an explanation's settings declare for its pairs."""
    return settings.get(INTERACTION_INDEX_SETTING, "SII")


def check_interaction_values(matrices: FloatArray, values: FloatArray) -> None:
    """Raise `InputError` unless there is one finite matrix per row that sums to its `values`."""
    expected_shape = (*values.shape, values.shape[1])
    if np.shape(matrices) != expected_shape or not isinstance(matrices, np.ndarray):
        raise InputError(
            f"interaction_values is a {type(matrices).__name__} of shape {np.shape(matrices)}, but "
            f"an array of shape {expected_shape} is expected. Pass one matrix per row."
        )
    errors = np.abs(matrices @ np.ones(values.shape[1]) - values).max(axis=1)
    magnitudes = np.abs(values).max(axis=1) + np.abs(matrices.diagonal(0, 1, 2)).max(axis=1)
    is_valid = np.isfinite(errors) & (errors <= _MAX_RELATIVE_SUM_ERROR * magnitudes + 1e-12)
    if not is_valid.all():
        raise InputError(
            f"interaction_values must sum over its last axis to values, but in row "
            f"{is_valid.argmin()} differs by {errors[is_valid.argmin()]:.3g}. Put the remainder "
            "on the diagonal, or pass interaction_values=None."
        )


def list_pairs(feature_count: int) -> IntArray:
    """Return the feature indices of all pairs, shape (pair_count, 2): (0, 1), (0, 2), (1, 2)..."""
    return np.column_stack(np.tril_indices(feature_count, -1)[::-1])


def format_pairs(feature_names: Sequence[Any], pairs: IntArray) -> list[str]:
    """Name pairs of shape (pair_count, 2), as in "latitude × longitude"."""
    return [f"{feature_names[first]} × {feature_names[second]}" for first, second in pairs]


def get_pair_values(matrices: FloatArray, pairs: IntArray) -> FloatArray:
    """Return the (row_count, pair_count) sums of each pair's two entries: its interaction index."""
    first, second = pairs.T
    return matrices[:, first, second] + matrices[:, second, first]


def describe_strongest_pair(matrix: FloatArray, feature_names: Sequence[Any]) -> str:
    """Return a clause that names one row's largest interaction; empty if all are zero."""
    pairs = list_pairs(len(matrix))
    [pair_values] = get_pair_values(matrix[None], pairs)
    if not pair_values.any():
        return ""
    index = np.abs(pair_values).argmax()
    [name] = format_pairs(feature_names, pairs[[index]])
    return f"; strongest pair {name} {pair_values[index]:+.3g}"


def sum_by_feature(pair_values: FloatArray, feature_count: int) -> FloatArray:
    """Sum the values of all pairs, shape (..., pair_count), over each feature's partners."""
    sums = np.zeros((*pair_values.shape[:-1], feature_count))
    for feature in range(1, feature_count):
        partner_values = pair_values[..., _get_partner_slice(feature)]
        sums[..., :feature] += partner_values
        sums[..., feature] += partner_values.sum(axis=-1)
    return sums


def build_matrices(diagonals: FloatArray, pair_values: FloatArray) -> FloatArray:
    """Build symmetric matrices, which divide each pair's value between its two entries.

    Args:
        diagonals: Shape (row_count, feature_count).
        pair_values: The values of all pairs, of shape (row_count, pair_count).

    Returns:
        Shape (row_count, feature_count, feature_count).
    """
    row_count, feature_count = diagonals.shape
    matrices = np.empty((row_count, feature_count, feature_count))
    for feature in range(feature_count):
        halves = pair_values[:, _get_partner_slice(feature)] / 2
        matrices[:, feature, :feature] = matrices[:, :feature, feature] = halves
        matrices[:, feature, feature] = diagonals[:, feature]
    return matrices


def build_interaction_values(values: FloatArray, pair_values: FloatArray) -> FloatArray:
    """Build the matrices that sum over their last axis to (row_count, feature_count) `values`."""
    return build_matrices(values - sum_by_feature(pair_values, values.shape[1]) / 2, pair_values)


def negate_rows(matrices: FloatArray | None, is_negated: BoolArray) -> FloatArray | None:
    """Negate any interaction values in the rows under a (row_count,) mask."""
    return None if matrices is None else np.where(is_negated[:, None, None], -matrices, matrices)


def _get_partner_slice(feature: int) -> slice:
    """Return the range of pairs that join `feature` with a lower one."""
    return slice(feature * (feature - 1) // 2, feature * (feature + 1) // 2)
