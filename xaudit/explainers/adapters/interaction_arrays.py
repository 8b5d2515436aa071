"""Align an external array of interaction values with a task's rows, targets and features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.adapters.arrays import to_feature_values
from xaudit.results.explanation import Explanation, Meaning
from xaudit.results.interactions import INTERACTION_INDEX_SETTING
from xaudit.tasks.task import ExplanationTask

_MAX_RELATIVE_ASYMMETRY = 1e-3


def has_matrices(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is one square matrix per row, with or without a last class axis."""
    return len(shape) in (3, 4) and 1 < shape[1] == shape[2]


def is_interaction_array(result: Any, task: ExplanationTask) -> bool:
    """Return whether `result` is a plain array of a table's interaction values.

    In a list, or with as many columns as outputs, only symmetry tells matrices from values for
    every class.
    """
    is_list = isinstance(result, list) and len(result) == len(task.inputs)
    shape = getattr(result, "shape", ())
    if is_list and len(row_shapes := {getattr(item, "shape", ()) for item in result}) == 1:
        shape = (len(result), *row_shapes.pop())
    if task.codec.kind != "table" or not has_matrices(shape):
        return False
    values = to_numpy(result)
    if values.ndim == 4 or not (is_list or values.shape[2] == task.outputs.shape[1]):
        return True
    asymmetry = np.abs(values - values.swapaxes(1, 2)).max()
    return bool(0 < np.abs(values).max() >= asymmetry / _MAX_RELATIVE_ASYMMETRY)


def declare_index(explanation: Explanation, index_name: str) -> Explanation:
    """Record the interaction index of any pairs, under which their fidelity is then measured."""
    if explanation.interaction_values is None:
        return explanation
    settings = {**explanation.settings, INTERACTION_INDEX_SETTING: index_name}
    return replace(explanation, settings=settings)


def aggregate_matrices(
    matrices: FloatArray, aggregate_values: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Apply a function of the second axis to both axes of the matrices."""
    for _ in range(2):
        matrices = aggregate_values(matrices).swapaxes(1, 2)
    return matrices


def build_array_explanation(
    result: Any,
    task: ExplanationTask,
    meaning: Meaning | None = None,
    names: Sequence[Any] | None = None,
) -> Explanation:
    """Build the explanation of what `to_feature_values` or `to_interaction_values` accepts."""
    if not is_interaction_array(result, task):
        return task.build_explanation(to_feature_values(result, task, meaning, names))
    if meaning not in (None, "contribution"):
        raise InputError(
            f"Interaction values need meaning='contribution', but meaning is {meaning!r}. Pass "
            "one value per feature."
        )
    matrices = to_interaction_values(to_numpy(result), task, names)
    return replace(task.build_explanation(matrices.sum(axis=2)), interaction_values=matrices)


def to_interaction_values(
    matrices: FloatArray, task: ExplanationTask, names: Sequence[Any] | None = None
) -> FloatArray:
    """Select each row's target, and sum the columns of each feature.

    Args:
        matrices: Shape (row_count, column_count, column_count), and optionally a class axis.
        task: The task that they explain.
        names: The names of the columns, if they are known.

    Returns:
        Shape (row_count, feature_count, feature_count).
    """
    feature_mask = task.codec.feature_mask
    column_counts = (feature_mask.feature_count, feature_mask.feature_ids.size)
    if len(matrices) != len(task.inputs) or matrices.shape[1] not in column_counts:
        expected_shape = (len(task.inputs), task.feature_count, task.feature_count)
        raise InputError(
            f"The interaction values have shape {matrices.shape}, but {expected_shape} is "
            "expected. Pass one matrix per row of X, without a column for the base value."
        )

    def convert_axis(array: FloatArray) -> FloatArray:
        slices = [to_feature_values(item, task, names=names) for item in np.moveaxis(array, 2, 0)]
        return np.stack(slices, axis=2)

    return aggregate_matrices(matrices, convert_axis)
