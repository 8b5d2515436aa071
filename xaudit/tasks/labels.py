"""Validation of the user's labels, targets and training arguments."""

from copy import copy
from dataclasses import replace
from math import ceil
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.containers import check_row_order
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.base import ModelAdapter
from xaudit.models.function import ProbedAdapter
from xaudit.models.output_spec import BINARY_OUTPUT_HINT, OutputSpec
from xaudit.models.resolution import adapt_replacement
from xaudit.models.retraining import Retrainer, is_same_model
from xaudit.models.task_inference import is_regression_on_labels
from xaudit.validation import accepts_keyword

MAX_COMPARED_TABLE_ROWS = 1024
MAX_COMPARED_OTHER_ROWS = 32


def split_training(train: Any) -> tuple[Any, Any]:
    """Return `(X_train, y_train)` from the `train=` argument, or `(None, None)`."""
    if train is None:
        return None, None
    if not isinstance(train, tuple | list) or len(train) != 2:
        length = f" of length {len(train)}" if isinstance(train, tuple | list) else ""
        raise InputError(
            f"train must be a pair (X_train, y_train), not a {type(train).__name__}{length}."
        )
    check_row_order(train[1], train[0], "y_train")
    return train[0], train[1]


def predicts_label_values(model: ModelAdapter, *labeled_sets: tuple[Any, Any]) -> bool:
    """Return whether a column that was read as a logit is a regression on two-valued labels.

    Args:
        model: The adapter, whose task is inferred.
        labeled_sets: Pairs of the user's rows and labels. The first that has labels is used.
    """
    output_spec = model.output_spec
    if not isinstance(model, ProbedAdapter) or not output_spec.has_single_column:
        return False
    pair = next((pair for pair in labeled_sets if pair[1] is not None), None)
    if pair is None or model.returns_probabilities or model.get_declared_task(1) is not None:
        return False
    inputs = model.codec.encode(pair[0], "the labeled rows")
    labels = to_numpy(pair[1]).ravel()
    if len(labels) != len(inputs):  # reported by `read_labels`
        return False
    max_count = MAX_COMPARED_TABLE_ROWS if model.codec.kind == "table" else MAX_COMPARED_OTHER_ROWS
    row_indices = np.argsort(labels == 1, kind="stable")[:: ceil(len(labels) / max_count)]
    column = model.with_scale("raw").predict(inputs[row_indices])[:, 1]
    return is_regression_on_labels(column, labels[row_indices])


def apply_labels(model: ModelAdapter, *label_sets: Any) -> ModelAdapter:
    """Name a model's anonymous outputs by the first label set that has every class, or their union.

    Args:
        model: The adapter, which is returned unchanged if the model declares its classes.
        label_sets: The user's label arrays, the most complete first; None is skipped.

    Returns:
        The adapter with its final output specification.
    """
    if model.output_spec.is_multi_target:
        return _name_targets(model, label_sets)
    if not model.output_spec.has_anonymous_classes:
        return model
    arrays = [to_numpy(labels) for labels in label_sets if labels is not None]
    # Other shapes are reported by `read_labels`.
    distinct = [pd.unique(array.ravel()).astype(object) for array in arrays if _is_column(array)]
    for labels in distinct:
        if len(labels) == model.output_spec.output_count:
            return model.with_labels(labels)
    return model.with_labels(np.concatenate(distinct)) if distinct else model


def _name_targets(model: ModelAdapter, label_sets: tuple[Any, ...]) -> ModelAdapter:
    """Accept the column names of a frame of labels as names of the model's outputs."""
    output_spec = model.output_spec
    for labels in label_sets:
        names = tuple(getattr(labels, "columns", ()))
        if len(names) == output_spec.output_count and not output_spec.class_names:
            named = copy(model)
            named.output_spec = replace(output_spec, class_names=names)
            return named
    return model


def read_labels(
    labels: Any, output_spec: OutputSpec, row_count: int, parameter_name: str
) -> np.ndarray:
    """Check that there is one valid label per row.

    Args:
        labels: The user's labels, as a vector or a single column; one column per target if
            the model has several; or one-hot.
        output_spec: The model's outputs, after `apply_labels`.
        row_count: The expected number of labels.
        parameter_name: The argument's name in errors. Only "y" may lack classes of anonymous
            outputs; what then needs its labels reports that.

    Returns:
        The labels, of shape (row_count,) or, for several targets, (row_count, output_count).
        A model that ignores labels gets zeros.
    """
    if output_spec.ignores_labels:
        return np.zeros(row_count, dtype=int)
    array = _reshape_labels(to_numpy(labels), output_spec, row_count, parameter_name)
    if output_spec.task == "multilabel":
        if not (is_valid := np.isin(array, (0, 1))).all():
            raise InputError(
                f"The model is multi-label, so {parameter_name} must be 0 or 1, but it holds "
                f"{format_list(array[~is_valid][:3])}."
            )
        return array.astype(int)
    if output_spec.is_regression:
        if array.dtype.kind not in "iufb" or not np.isfinite(array).all():
            invalid = array if array.dtype.kind not in "iufb" else array[~np.isfinite(array)]
            raise InputError(
                f"The model is a regression, so {parameter_name} must be numbers, none missing, "
                f"but it holds {format_list(invalid.ravel()[:3])} of type {array.dtype}."
            )
        return array
    is_unnamed = output_spec.has_anonymous_classes and not output_spec.user_labels
    if parameter_name == "y" and is_unnamed and len(set(array.tolist())) < output_spec.output_count:
        return array
    try:
        output_spec.get_output_indices(array)
    except InputError as error:
        raise InputError(f"{parameter_name} doesn't fit the model's classes. {error}") from None
    return array


def read_labeled_rows(
    model: ModelAdapter, labeled_rows: Any
) -> tuple[ModelAdapter, FloatArray, np.ndarray]:
    """Read a method's `labelled=(X, y)` option.

    Returns:
        The adapter after `apply_labels`, the encoded rows, and the result of `read_labels`.
    """
    is_sequence = isinstance(labeled_rows, tuple | list)
    if not is_sequence or len(labeled_rows) != 2:
        length = f" of length {len(labeled_rows)}" if is_sequence else ""
        raise InputError(
            f"labelled must be a pair (X, y), not a {type(labeled_rows).__name__}{length}."
        )
    X, y = labeled_rows
    check_row_order(y, X, "labelled's y")
    model = apply_labels(model, y)
    inputs = model.codec.encode(X, "labelled")
    return model, inputs, read_labels(y, model.output_spec, len(inputs), "labelled's y")


def _reshape_labels(
    array: np.ndarray, output_spec: OutputSpec, row_count: int, parameter_name: str
) -> np.ndarray:
    """Check the shape of labels. A single target's become a vector, also if they are one-hot."""
    matrix_shape = (row_count, output_spec.output_count)
    if output_spec.is_multi_target:
        if array.shape != matrix_shape:
            raise InputError(
                f"{parameter_name} has shape {array.shape}, but {matrix_shape} is expected: the "
                f"{output_spec.task} model needs one column per output. If it isn't "
                f"{output_spec.task}, pass task=."
            )
        return array.astype(float) if array.dtype == object and _is_numeric(array) else array
    if _is_column(array) and len(array) == row_count:
        return array.ravel()
    if array.shape == matrix_shape and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        return output_spec.get_labels(array.argmax(axis=1))
    raise InputError(
        f"{parameter_name} has shape {array.shape}, but {row_count} rows need a label each."
    )


def _is_numeric(array: np.ndarray) -> bool:
    return all(isinstance(value, Real | np.bool_) for value in array.flat)


def resolve_target(target: Any, output_spec: OutputSpec, row_count: int) -> IntArray | None:
    """Convert the `target=` argument to output indices of shape (1,) or (row_count,), or None."""
    if target is None:
        return None
    labels = to_numpy(target)
    if output_spec.is_regression and not output_spec.is_multi_target:
        if (labels != 0).any():
            raise InputError(
                f"The model is a regression, so it has no class {format_list(np.unique(labels))}. "
                f"Leave out target=. {BINARY_OUTPUT_HINT}"
            )
        return np.zeros(1, dtype=int)
    if labels.ndim and labels.shape != (row_count,):
        raise InputError(
            f"target has shape {labels.shape} for {row_count} rows. Give one class, or one per row."
        )
    return output_spec.get_output_indices(labels.ravel())


def build_retrainer(
    model: ModelAdapter, train: Any, fit: Any, sample_weight: Any = None
) -> Retrainer | None:
    """Resolve the `train=`, `fit=` and `sample_weight=` arguments.

    Args:
        model: The audited model, on its final scale.
        train: `(X_train, y_train)` or None.
        fit: A function `(X, y, seed) -> model`, "all", "head", a list of models trained on
            permuted labels, or None.
        sample_weight: One weight per training row, or None.

    Returns:
        The retrainer, or None if neither argument is given.
    """
    if sample_weight is not None and (train is None or isinstance(fit, list)):
        actual = "train is None" if train is None else "fit is a list of trained models"
        raise InputError(
            f"sample_weight weights the rows that models are retrained on, but {actual}. Omit it, "
            "or pass train= with a function or nothing for fit=."
        )
    if isinstance(fit, list):
        if not fit or any(is_same_model(other, model.user_model) for other in fit):
            problem = "holds the audited model" if fit else "is empty"
            raise InputError(
                f"A list for fit must hold other models than the one being audited, but {problem}."
            )
        models = tuple(adapt_replacement(model, other) for other in fit)
        no_inputs = model.config.probe_inputs[:0]
        return Retrainer(model, no_inputs, np.empty(0), None, pretrained_models=models)
    X_train, y_train = split_training(train)
    is_keyword = isinstance(fit, str) and fit in ("all", "head")
    if fit is not None and (X_train is None or not (callable(fit) or is_keyword)):
        actual = "train is None" if X_train is None else f"fit is {fit!r}"
        raise InputError(
            "fit must be a function (X, y, seed) -> model, 'all' or 'head', given with train=; "
            f"or a list of models trained on permuted labels. But {actual}."
        )
    if X_train is None:
        return None
    inputs = model.codec.encode(X_train, "the training rows")
    labels = read_labels(y_train, model.output_spec, len(inputs), "y_train")
    is_head_only = fit == "head" or (fit is None and model.is_large)
    fit = None if is_keyword else fit
    if sample_weight is not None:
        check_row_order(sample_weight, X_train, "sample_weight")
        sample_weight = _read_sample_weight(sample_weight, len(inputs))
        if fit is not None and not accepts_keyword(fit, "sample_weight"):
            raise InputError(
                "sample_weight is given, but fit has no parameter of that name. Define it as "
                "fit(X, y, seed, sample_weight)."
            )
    return Retrainer(model, inputs, labels, y_train, fit, is_head_only, sample_weight=sample_weight)


def _read_sample_weight(sample_weight: Any, row_count: int) -> FloatArray:
    """Check that there is one non-negative weight per row, and return shape (row_count,)."""
    weights = to_numpy(sample_weight)
    if not _is_column(weights) or len(weights) != row_count:
        raise InputError(
            f"sample_weight has shape {weights.shape}, but train has {row_count} rows. Pass one "
            "weight per training row."
        )
    weights = pd.to_numeric(weights.ravel(), errors="coerce").astype(float)
    invalid = weights[~(np.isfinite(weights) & (weights >= 0))]
    if len(invalid) or not weights.any():
        actual = f"holds {format_list(invalid[:3])}" if len(invalid) else "is all zeros"
        raise InputError(
            f"sample_weight must be finite, non-negative numbers with a positive sum, but {actual}."
        )
    return weights


def _is_column(array: np.ndarray) -> bool:
    return array.ndim == 1 or array.shape[1:] == (1,)
