"""The compiled inner loop of `InputGame.evaluate_removal_order`."""

import numpy as np
from numba import njit

from xaudit.arrays import FloatArray, IntArray


@njit(cache=True, nogil=True)
def build_removal_inputs(
    inputs: FloatArray,
    baselines: FloatArray,
    removal_steps: IntArray,
    feature_ids: IntArray,
    step_count: int,
) -> tuple[FloatArray, IntArray]:
    """Build the distinct inputs along each path from an input to its baseline.

    A step that removes only features equal to the baseline is skipped. With categorical columns,
    that saves up to half of the model calls.

    Args:
        inputs: Shape (path_count, element_count).
        baselines: Shape (path_count, element_count).
        removal_steps: First step without each feature, of shape (path_count, feature_count).
        feature_ids: Each element's column in `removal_steps`, of shape (element_count,).
        step_count: Steps per path.

    Returns:
        The distinct inputs, and each step's index among them, of shape (path_count, step_count).
    """
    element_count = len(feature_ids)
    mixed = np.empty((len(inputs) * step_count, element_count), inputs.dtype)
    mixed_indices = np.empty((len(inputs), step_count), np.int64)
    mixed_count = 0
    element_steps = np.empty(element_count, np.int32)
    has_change = np.empty(step_count + 1, np.bool_)
    for path in range(len(inputs)):
        has_change[:] = False
        for element in range(element_count):
            value = inputs[path, element]
            baseline = baselines[path, element]
            element_steps[element] = removal_steps[path, feature_ids[element]]
            is_different = value != baseline and (value == value or baseline == baseline)
            has_change[element_steps[element]] |= is_different
        for step in range(step_count):
            if step == 0 or has_change[step]:
                for element in range(element_count):
                    value = inputs[path, element]
                    baseline = baselines[path, element]
                    is_removed = element_steps[element] <= step
                    mixed[mixed_count, element] = baseline if is_removed else value
                mixed_count += 1
            mixed_indices[path, step] = mixed_count - 1
    return mixed[:mixed_count], mixed_indices
