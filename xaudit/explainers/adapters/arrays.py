"""Align an external array of attributions with a task's rows, targets and features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, pad_rows, to_numpy
from xaudit.data.grid.upsampling import upsample_maps
from xaudit.errors import InputError
from xaudit.results.explanation import Meaning, OutputScale
from xaudit.tasks.task import ExplanationTask


def to_feature_values(
    result: Any,
    task: ExplanationTask,
    meaning: Meaning | None = None,
    names: Sequence[Any] | None = None,
) -> FloatArray:
    """Convert attributions in any accepted layout to one value per row and feature.

    Args:
        result: Array-like values per feature or per input element, optionally with a last axis
            over the classes; or one coarse map per image, which is upsampled.
        task: The task that the values explain.
        meaning: The meaning of the values; sensitivities are aggregated as gradients.
        names: The names of the columns of `result`, if they are known.

    Returns:
        Values of shape (row_count, feature_count), for the task's features or its base features.
    """
    codec = task.codec
    feature_mask = codec.feature_mask
    row_count = len(task.inputs)
    if task.lengths is not None and _is_row_sequence(result):
        result = pad_rows(result, task.lengths, task.feature_count)
    try:
        values = to_numpy(result).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A method must return numbers, not a {type(result).__name__}. Return one array of "
            "values, or the tuple (values, base_values) with base_values of shape (row_count,)."
        ) from error
    if values.shape == (row_count, task.feature_count) and task.feature_mask.has_regions:
        return values
    accepted_shapes = _list_accepted_shapes(task)
    element_shape, feature_shape, _ = accepted_shapes
    values = codec.to_element_layout(values)
    if row_count == 1 and (1, *values.shape) in accepted_shapes:
        values = values[None]
    if _is_class_shape(values.shape, task):
        values = values[np.arange(row_count), ..., task.output_indices]
    elif values.shape[:-1] in accepted_shapes and task.output_spec.has_single_column:
        values = values[..., 0] if values.shape[-1] == 1 else values
    if values.shape not in accepted_shapes and _is_coarse_map(values.shape, task):
        maps = values.reshape(row_count, *values.shape[-2:])
        maps = upsample_maps(maps, element_shape[2:], conserves_sum=meaning != "importance")
        values = codec.to_element_layout(maps)
    if values.shape not in accepted_shapes:
        raise InputError(
            f"The method returned values of shape {values.shape}, but {feature_shape} is expected. "
            "Return one value per row and feature of X."
        )
    is_per_element = values.shape == element_shape
    if names is not None:
        expected_names = codec.element_names if is_per_element else feature_mask.names
        values = reorder_columns(values, names, expected_names)
    if not is_per_element:
        return values.reshape(row_count, -1)
    if meaning == "sensitivity":
        return codec.aggregate_gradients(values)
    return feature_mask.aggregate(values)


def has_class_axis(result: Any, task: ExplanationTask) -> bool:
    """Return whether values that `to_feature_values` accepts have a last axis over the classes."""
    if _is_row_sequence(result):
        return False
    return _is_class_shape(task.codec.to_element_layout(to_numpy(result)).shape, task)


def predict_on_all_scales(task: ExplanationTask) -> dict[OutputScale, FloatArray]:
    """Return (row_count, output_count) outputs on each of the model's scales, the task's first."""
    output_spec = task.output_spec
    return {output_spec.scale: task.outputs} | {
        scale: task.model.with_scale(scale).predict(task.inputs)
        for scale in output_spec.available_scales
        if scale != output_spec.scale
    }


def _is_row_sequence(result: Any) -> bool:
    """Return whether `result` is a sequence of one-dimensional rows, which may differ in length."""
    return isinstance(result, list | tuple) and np.ndim(result[0]) == 1


def _list_accepted_shapes(task: ExplanationTask) -> list[tuple[int, ...]]:
    """Return the shapes of values per input element, per feature, and per feature flattened."""
    feature_mask = task.codec.feature_mask
    row_shapes = [feature_mask.feature_ids.shape, feature_mask.shape, (feature_mask.feature_count,)]
    return [(len(task.inputs), *row_shape) for row_shape in row_shapes]


def _is_coarse_map(shape: tuple[int, ...], task: ExplanationTask) -> bool:
    """Return whether `shape` is one map per image, smaller but with the same aspect ratio."""
    row_count = len(task.inputs)
    if task.codec.kind != "image" or shape[:-2] not in ((row_count,), (row_count, 1)):
        return False
    image_shape = np.array(task.inputs.shape[2:])
    map_shape = np.array(shape[-2:])
    # A stride rounds each side by less than one cell.
    has_one_stride = ((map_shape - 1) / image_shape).max() < (map_shape / image_shape).min()
    return bool(has_one_stride and (map_shape > 1).all() and (map_shape < image_shape).all())


def _is_class_shape(shape: tuple[int, ...], task: ExplanationTask) -> bool:
    return shape[:-1] in _list_accepted_shapes(task) and shape[-1] == task.outputs.shape[1]


def reorder_columns(
    values: FloatArray, names: Sequence[Any], expected_names: Sequence[Any]
) -> FloatArray:
    """Match columns by name if they have the expected names, and otherwise by position."""
    index_by_name = {str(name): index for index, name in enumerate(names)}
    if set(index_by_name) != set(map(str, expected_names)):
        return values
    return values[:, [index_by_name[str(name)] for name in expected_names]]
