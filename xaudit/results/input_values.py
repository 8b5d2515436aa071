"""The data and the values of each of several inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, select_rows


def split_by_input(values: FloatArray, layout: Mapping[Any, Any]) -> dict[Any, FloatArray]:
    """Divide each feature's value evenly among its elements.

    Args:
        values: Shape (row_count, feature_count).
        layout: The `layout` of an explanation of several inputs.

    Returns:
        Values in the shape of each input that isn't fixed, by its name.
    """
    input_values = {}
    for name, description in layout["inputs"].items():
        feature_ids = description["feature_ids"]
        element_counts = np.bincount(feature_ids.ravel())[feature_ids]
        input_values[name] = values[:, feature_ids] / element_counts
    return input_values


def select_input_rows(data: Any, row_indices: IntArray) -> Any:
    """Select the same rows of each input in a dict or a tuple."""
    if isinstance(data, Mapping):
        return {name: select_rows(item, row_indices) for name, item in data.items()}
    return tuple(select_rows(item, row_indices) for item in data)
