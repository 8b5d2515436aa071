"""Validation of a second explanation or a ground truth, and its alignment with an explanation."""

from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, pad_rows, to_numpy
from xaudit.data.containers import check_row_order
from xaudit.data.feature_mask import FeatureMask
from xaudit.errors import InputError
from xaudit.evaluation.standalone import to_explanation
from xaudit.formatting import format_list
from xaudit.models.output_spec import get_model_classes
from xaudit.results.explanation import Explanation


def align_values(explanation: Explanation, other: Any) -> FloatArray:
    """Convert `other` to the rows and features of `explanation`.

    Args:
        explanation: The explanation under test.
        other: An explanation, values or masks. A single row applies to all rows. Pixel values are
            summed into the regions of `explanation`, if it has any.

    Returns:
        Values of shape (row_count, feature_count).

    Raises:
        InputError: If the rows, features, output scale or targets differ.
    """
    if other is None:
        raise InputError(
            "other is None, but this metric compares two explanations. Pass the other explanation "
            "or the truth as the second argument, or as truth= to an audit."
        )
    row_count, feature_count = explanation.flat.shape
    if isinstance(other, pd.Series):
        other = other.to_frame().T
    lengths = explanation.lengths
    if lengths is not None and isinstance(other, list | tuple) and np.ndim(other[0]) == 1:
        other = pad_rows(other, lengths, feature_count)
    aligned = to_explanation(other)
    check_row_order(other, explanation.data, "other")
    if len(aligned) == row_count and any(
        map(_has_different_data, _list_inputs(explanation), _list_inputs(aligned), strict=False)
    ):
        raise InputError(
            "explanation and other are of different rows: their .data must be equal. To compare "
            "them regardless, pass other.values."
        )
    aligned = _aggregate_pixels(aligned, explanation)
    # Plain arrays have indices as feature names, so their features are matched by position.
    if tuple(range(feature_count)) not in (explanation.feature_names, aligned.feature_names):
        aligned = aligned.reorder_features(explanation.feature_names)
    if aligned.flat.shape not in ((row_count, feature_count), (1, feature_count)):
        raise InputError(
            f"other has values of shape {aligned.flat.shape}, but explanation has "
            f"{(row_count, feature_count)}. Pass that shape, or one row of {feature_count} values."
        )
    if isinstance(other, Explanation) and None not in (explanation.seed, aligned.seed):
        aligned.check_output_scale(explanation.output)
        _check_same_targets(explanation, aligned)
    return np.broadcast_to(aligned.flat, (row_count, feature_count))


def _list_inputs(explanation: Explanation) -> list[Any]:
    """Return the data of each explained input, in the order of their names."""
    if explanation.data_kind != "composite" or explanation.data is None:
        return [explanation.data]
    return [explanation.data[name] for name in sorted(explanation.layout["inputs"])]


def _has_different_data(data: Any, other_data: Any) -> bool:
    """Return whether two explanations' inputs differ; False if they can't be compared."""
    if data is None or other_data is None:
        return False
    if hasattr(data, "columns") and set(data.columns) == set(getattr(other_data, "columns", ())):
        other_data = other_data[list(data.columns)]
    left = to_numpy(data).ravel()
    right = to_numpy(other_data).ravel()
    if len(left) != len(right):  # the layouts differ
        return False
    if {left.dtype.kind, right.dtype.kind} <= set("iuf"):
        return not np.allclose(left, right, atol=0, equal_nan=True)
    is_present = ~(pd.isna(left) | pd.isna(right))
    return left[is_present].tolist() != right[is_present].tolist()


def _aggregate_pixels(other: Explanation, explanation: Explanation) -> Explanation:
    """Sum `other` into the regions of `explanation`, if it has one value per pixel of them."""
    regions = explanation.regions
    if regions is None or other.values.shape[1:] != regions.shape[1:]:
        return other
    names = explanation.feature_names
    region_ids = regions.reshape(len(explanation), -1)
    pixel_mask = FeatureMask.from_ids(np.arange(regions[0].size))
    region_mask = FeatureMask(region_ids, names, (len(names),), pixel_mask)
    return to_explanation(region_mask.aggregate_base(np.broadcast_to(other.flat, region_ids.shape)))


def _check_same_targets(explanation: Explanation, other: Explanation) -> None:
    expected = np.asarray(get_model_classes(explanation))
    actual = np.asarray(get_model_classes(other))
    if not np.array_equal(expected, actual):
        raise InputError(
            f"other has the target classes {format_list(actual.ravel().tolist(), 5)}, but "
            f"explanation has {format_list(expected.ravel().tolist(), 5)}. Explain both with the "
            "same target=."
        )
