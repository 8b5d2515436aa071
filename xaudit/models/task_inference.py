"""Inference of the prediction task of a model that doesn't declare it."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.models.output_spec import OutputSpec
from xaudit.results.explanation import PREDICTION_TASKS, OutputScale, PredictionTask
from xaudit.validation import build_unknown_error

type FinalOperation = Literal["sigmoid", "linear", "unknown"]
type LabelKind = Literal[
    "binary", "integer_pair", "other_vector", "one_hot", "indicators", "real_matrix"
]

BINARY_LABEL_SETS = ({0}, {1}, {0, 1}, {-1, 1}, {1, 2})
PROBABILITY_SUM_TOLERANCE = 5e-3


@dataclass(frozen=True)
class TaskHints:
    """What the user's arguments say about the prediction task.

    Attributes:
        task: The `task=` argument.
        label_kind: The form of the labels in `y` and `train=`, if there are any.
        has_target: Whether `target=` is given.
        output: The `output=` argument.
    """

    task: PredictionTask | None = None
    label_kind: LabelKind | None = None
    has_target: bool = False
    output: OutputScale | None = None

    @classmethod
    def from_arguments(
        cls, task: Any, has_target: bool, output: OutputScale | None, *label_sets: Any
    ) -> TaskHints:
        """Validate `task`, and classify the label arrays that aren't None."""
        if task is not None and task not in PREDICTION_TASKS:
            raise build_unknown_error("task", task, PREDICTION_TASKS)
        arrays = [to_numpy(labels) for labels in label_sets if labels is not None]
        return cls(task, _classify_labels(arrays), has_target, output)


def infer_from_outputs(
    outputs: FloatArray,
    hints: TaskHints,
    declared_task: PredictionTask | None,
    final_operation: FinalOperation,
) -> OutputSpec:
    """Describe a function or a module by its outputs.

    The task comes from the first that states one: `task=`, the model's configuration, the labels,
    and the model's final operation.

    Args:
        outputs: The model's outputs for the probe inputs, of shape (row_count, column_count).
        hints: What the user's arguments say.
        declared_task: The task in the model's configuration, if any.
        final_operation: The operation that produces the outputs.

    Returns:
        The specification, on the model's own scale.
    """
    column_count = outputs.shape[1]
    is_bounded = final_operation != "linear" and outputs.min() >= 0 and outputs.max() <= 1
    is_fractional = is_bounded and bool((outputs % 1).any())
    is_distribution = outputs.min() >= 0 and np.allclose(
        outputs.sum(axis=1), 1, atol=PROBABILITY_SUM_TOLERANCE
    )
    task = hints.task or declared_task
    if task is None and column_count == 1:
        task = _infer_single_column_task(hints, is_fractional, final_operation)
    elif task is None:
        task = _infer_multi_column_task(hints, final_operation)
        may_be_sigmoids = is_fractional and not is_distribution and final_operation == "unknown"
        if task == "multiclass" and may_be_sigmoids and hints.output == "probability":
            raise InputError(
                f"output is 'probability', but the model's {column_count} columns are from 0 to 1 "
                "and don't sum to 1, so they could be probabilities or logits. Pass "
                "task='multilabel' for a probability per label, or task='multiclass' for a softmax."
            )
    elif task == "multilabel" and column_count == 1:
        task = "binary"
    _check_column_count(task, column_count)
    if task in ("regression", "anomaly"):
        return replace(OutputSpec.for_regression(column_count), task=task)

    is_single_column = column_count == 1
    is_independent = is_single_column or task == "multilabel"
    is_probability = is_bounded if is_independent else is_distribution
    scales: tuple[OutputScale, ...] = ("probability",) if is_probability else ("raw", "probability")
    if final_operation == "sigmoid" and not is_single_column:
        is_probability = True
        scales = ("probability", "raw")  # the model's unconverted output is accepted by either name
    output_spec = OutputSpec.from_classes(np.arange(max(column_count, 2)), scales)
    return replace(
        output_spec,
        task=task if task in ("multilabel", "clustering") else output_spec.task,
        has_anonymous_classes=task not in ("multilabel", "clustering"),
        has_single_column=is_single_column,
        is_raw_margin=not is_probability,
        raw_name="probability" if is_probability else "log-odds" if is_independent else "logit",
    )


def is_regression_on_labels(column: FloatArray, labels: np.ndarray) -> bool:
    """Return whether one output column estimates two-valued labels itself, and isn't their logit.

    Args:
        column: The model's outputs, of shape (row_count,).
        labels: The labels of the same rows, of shape (row_count,).

    Returns:
        Whether the column has a lower squared error than both its sigmoid and a constant. It is
        False for labels of -1 and 1, where a logit has the same decision threshold.
    """
    if set(labels.tolist()) not in ({0, 1}, {1, 2}):
        return False
    values = labels.astype(float)
    logit_error = np.mean((values.min() + expit(column) - values) ** 2)
    return bool(np.mean((column - values) ** 2) < min(logit_error, values.var()))


def _infer_single_column_task(
    hints: TaskHints, is_fractional: bool, final_operation: FinalOperation
) -> PredictionTask:
    """Decide whether one column, whose values may all be fractions, scores a positive class."""
    if hints.label_kind == "integer_pair" and (is_fractional or final_operation == "sigmoid"):
        return "binary"  # a regression on these labels would leave the range from 0 to 1
    if hints.label_kind is not None:
        return "binary" if hints.label_kind == "binary" else "regression"
    is_binary = final_operation == "sigmoid" or (hints.has_target and is_fractional)
    return "binary" if is_binary else "regression"


def _infer_multi_column_task(hints: TaskHints, final_operation: FinalOperation) -> PredictionTask:
    match hints.label_kind:
        case "real_matrix":
            return "regression"
        case "indicators":
            return "multilabel"
        case None | "one_hot" if final_operation == "sigmoid":
            return "multilabel"
    return "multiclass"


def _check_column_count(task: PredictionTask, column_count: int) -> None:
    minimum = 2 if task in ("multiclass", "clustering") else 1
    maximum = {"binary": 2, "anomaly": 1}.get(task, column_count)
    if not minimum <= column_count <= maximum:
        expected = f"at least {minimum}" if column_count < minimum else f"at most {maximum}"
        raise InputError(
            f"task is {task!r}, which needs {expected} output columns, but the model returns "
            f"{column_count}. Pass the task that the model was trained for."
        )


def _classify_labels(arrays: list[np.ndarray]) -> LabelKind | None:
    """Classify label arrays together. Invalid shapes are reported where labels are read."""
    if not arrays:
        return None
    distinct = {value for array in arrays for value in pd.unique(array.ravel()).tolist()}
    matrices = [array for array in arrays if array.ndim == 2 and array.shape[1] > 1]
    if not matrices:
        is_text_pair = len(distinct) == 2 and all(isinstance(label, str) for label in distinct)
        if is_text_pair or distinct in BINARY_LABEL_SETS:
            return "binary"
        is_pair = len(distinct) == 2 and all(
            isinstance(label, int | float) and label % 1 == 0 for label in distinct
        )
        # With a label of 0, a regression on rare events also stays from 0 to 1.
        return "integer_pair" if is_pair and 0 not in distinct else "other_vector"
    if not distinct <= {0, 1}:
        return "real_matrix"
    is_one_hot = all((matrix.sum(axis=1) == 1).all() for matrix in matrices)
    return "one_hot" if is_one_hot else "indicators"
