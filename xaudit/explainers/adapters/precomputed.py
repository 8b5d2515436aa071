"""Convert precomputed results, from a library or as plain arrays, to explanations of a task."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import pad_rows
from xaudit.data.composite.codec import CompositeCodec
from xaudit.errors import InputError
from xaudit.explainers.adapters.arrays import has_class_axis
from xaudit.explainers.adapters.base_values import convert_base_values, split_base_values
from xaudit.explainers.adapters.interaction_arrays import build_array_explanation
from xaudit.explainers.adapters.registry import find_adapter
from xaudit.explainers.adapters.single_column import switch_class
from xaudit.models.target_function import TARGET_FUNCTION_SETTING
from xaudit.results.explanation import Explanation, Meaning
from xaudit.tasks.task import ExplanationTask

_RESULT_CLASS_SUFFIXES = (
    "Explanation",
    "Explanations",
    "InteractionValues",
    "InteractionValuesBatch",
)


def is_precomputed(source: Any) -> bool:
    """Return whether `source` is a result, and not a method that computes one."""
    return (
        isinstance(source, list | tuple | Explanation)
        or hasattr(source, "shape")
        or type(source).__name__.endswith(_RESULT_CLASS_SUFFIXES)
    )


def convert_precomputed(
    result: Any, task: ExplanationTask, meaning: Meaning | None, in_users_order: bool = False
) -> Explanation:
    """Convert a precomputed result to an explanation of the task.

    Args:
        result: An `Explanation`, a library's result or a list of them, array-like values, or the
            tuple `(values, base_values)`.
        task: The task whose rows and targets the result explains.
        meaning: Overrides the inferred meaning of the values.
        in_users_order: Whether unnamed columns follow the order of X, and not of the model.

    Returns:
        The explanation, with features in the model's order.
    """
    if isinstance(task.codec, CompositeCodec):
        result = task.codec.join_values(result)
    result, base_values = split_base_values(result)
    first_item = result[0] if isinstance(result, list | tuple) and result else result
    if isinstance(result, Explanation):
        explanation = _align_explanation(result, task)
    elif adapter := find_adapter(first_item):
        if base_values is not None:
            raise InputError(
                f"base_values can accompany an array, but not a {type(first_item).__name__}, which "
                "has its own. Return that result alone."
            )
        explanation = adapter.convert_result(result, task)
    else:
        names = task.codec.user_element_names if in_users_order else None
        if isinstance(result, pd.DataFrame):
            names = tuple(result.columns)
        explanation = build_array_explanation(result, task, meaning, names)
        if base_values is not None:
            if meaning not in (None, "contribution"):
                raise InputError(
                    f"base_values needs meaning='contribution', but meaning is {meaning!r}. Return "
                    "the values alone."
                )
            has_pairs = explanation.interaction_values is not None
            has_classes = np.ndim(result) == 4 if has_pairs else has_class_axis(result, task)
            base_values = convert_base_values(base_values, task, has_classes)
            explanation = replace(explanation, base_values=base_values)
    return replace(explanation, meaning=meaning or explanation.meaning)


def _align_explanation(explanation: Explanation, task: ExplanationTask) -> Explanation:
    """Check the rows and targets, and adopt the task's padding, feature order and labels."""
    task.check_same_rows(explanation)
    if TARGET_FUNCTION_SETTING in explanation.settings:
        task.check_same_scores(explanation)
    output_indices = task.output_spec.get_explained_indices(explanation)
    target_labels = task.target_labels
    if task.output_spec.has_single_column and explanation.kind == "attribution":
        if output_indices is None:  # the model's column was explained as a regression
            output_indices = np.ones(len(explanation), dtype=int)
            if explanation.task == "regression" and "raw" not in task.output_spec.available_scales:
                explanation = replace(explanation, output="probability")
        explanation = switch_class(explanation, output_indices != task.output_indices)
    elif output_indices is not None and explanation.kind == "counterfactual":
        # A counterfactual's target is the class that it reaches.
        target_labels = task.with_target(output_indices).target_labels
    elif output_indices is not None and (output_indices != task.output_indices).any():
        row_index = (output_indices != task.output_indices).argmax()
        get_labels = task.output_spec.get_labels
        raise InputError(
            "The explanation is of other target classes, so it can't be compared: in row "
            f"{row_index} it explains {get_labels(output_indices[row_index])}, but target is "
            f"{get_labels(task.output_indices[row_index])}. Pass target=explanation.target."
        )
    if explanation.lengths is not None and task.lengths is not None:
        # The explanation may have been padded to the length of a row that isn't in the task.
        pairs = zip(explanation.flat, explanation.lengths, strict=True)
        values = pad_rows([row[:length] for row, length in pairs], task.lengths, task.feature_count)
        explanation = replace(
            explanation, values=values, feature_names=task.feature_names, error=None
        )
    return replace(explanation.reorder_features(task.feature_names), target=target_labels)
