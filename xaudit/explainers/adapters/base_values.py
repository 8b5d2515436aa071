"""The pair `(values, base_values)`, as a user's function returns it or as a precomputed result."""

from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.tasks.task import ExplanationTask


def split_base_values(result: Any) -> tuple[Any, Any]:
    """Return the values of `result`, and its base values or None.

    Two rows, or the values of two classes, have equally many axes. Base values have fewer axes than
    their values, which identifies the pair for any numbers of rows, features and classes.
    """
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and _count_axes(result[0]) > _count_axes(result[1]):
        return result
    return result, None


def convert_base_values(
    base_values: Any, task: ExplanationTask, has_class_axis: bool
) -> FloatArray:
    """Validate base values, and select those of each row's target.

    Args:
        base_values: One base value for all rows, or one for each row.
        task: The task that the values explain.
        has_class_axis: Whether the values have a last axis over the classes. The base values then
            need one too, because one number per class could be mistaken for one per row.

    Returns:
        Base values of shape (row_count,).
    """
    row_count, class_count = task.outputs.shape
    try:
        numbers = to_numpy(base_values).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"base_values must be numbers, not a {type(base_values).__name__}. Return "
            "(values, base_values), or the values alone."
        ) from error
    class_shape = (class_count,) if has_class_axis else ()
    if numbers.shape not in (class_shape, (row_count, *class_shape)):
        shared = f"{class_shape}, one for each class," if has_class_axis else "a number"
        raise InputError(
            f"base_values has shape {numbers.shape}, but {shared} or {(row_count, *class_shape)} "
            "is expected. Return the output at the reference, for the classes that the values "
            "explain."
        )
    if not np.isfinite(numbers).all():
        raise InputError(
            "base_values has NaN or infinite entries, but finite numbers are expected. Correct "
            "them, or return the values alone."
        )
    numbers = np.broadcast_to(numbers, (row_count, *class_shape))
    return numbers[np.arange(row_count), task.output_indices] if has_class_axis else numbers.copy()


def _count_axes(data: Any) -> int:
    """Count the axes of an array or of nested sequences, whose rows may differ in length."""
    if isinstance(data, list | tuple):
        return 1 + (_count_axes(data[0]) if data else 0)
    return len(getattr(data, "shape", ()))
