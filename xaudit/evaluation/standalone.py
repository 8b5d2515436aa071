"""Construction of an evaluation case for a metric that is called outside an audit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import to_numpy
from xaudit.data.containers import check_row_order
from xaudit.data.layouts import restore_features_argument
from xaudit.errors import InputError
from xaudit.evaluation.case import EvaluationCase, RepeatableExplainer
from xaudit.evaluation.context import DEFAULT_RADIUS, EvaluationContext
from xaudit.models.decision_threshold import DECISION_THRESHOLD_SETTING
from xaudit.models.target_function import TARGET_FUNCTION_SETTING, TargetFunction
from xaudit.results.explanation import Explanation, Meaning, PredictionTask
from xaudit.tasks.builder import MIN_DEFAULT_BACKGROUND_ROWS, build_task
from xaudit.tasks.datasets import read_dataset_arguments
from xaudit.tasks.finalize import has_own_background
from xaudit.tasks.labels import build_retrainer, read_labels


def to_explanation(explanation: Any, meaning: Meaning | None = None) -> Explanation:
    """Convert user input to an `Explanation`.

    Args:
        explanation: An `Explanation`, or values of shape (feature_count,),
            (row_count, feature_count) or (row_count, height, width).
        meaning: Overrides the meaning. Plain values default to "contribution".

    Returns:
        The explanation. Plain values have a frame's column names, or else indices, as names.
    """
    if isinstance(explanation, Explanation):
        return replace(explanation, meaning=meaning) if meaning else explanation
    if explanation is None:
        raise InputError(
            "explanation is None. Pass an Explanation or an array of values as the first argument."
        )
    values = np.atleast_2d(to_numpy(explanation))
    names = explanation.columns if isinstance(explanation, pd.DataFrame) else range(values[0].size)
    data_kind = "image" if values.ndim == 3 else "table"
    return Explanation(values, tuple(names), meaning=meaning or "contribution", data_kind=data_kind)


def build_case(
    explanation: Any,
    model: Any = None,
    *,
    X: Any = None,
    y: Any = None,
    background: Any = None,
    explain: RepeatableExplainer | None = None,
    meaning: Meaning | None = None,
    train: Any = None,
    sample_weight: Any = None,
    fit: Callable[..., Any] | None = None,
    target: TargetFunction | None = None,
    task: PredictionTask | None = None,
    decision_threshold: float | None = None,
    features: Any = None,
    fixed_inputs: Any = None,
    perturbations: int = 10,
    permutations: int = 10,
    radius: float = DEFAULT_RADIUS,
    seed: int | None = None,
) -> EvaluationCase:
    """Build an evaluation case from the arguments of a direct metric call.

    Args:
        explanation: An `Explanation`, or plain values; see `to_explanation`.
        model: The explained model; None allows only metrics of the values alone.
        X: The explained rows. Required for plain values, which don't store them.
        y: The true labels of those rows.
        background: The reference rows. Required if the explanation was computed against some.
        explain: The method, for metrics that re-explain.
        meaning: Overrides the meaning of the values.
        train: `(X_train, y_train)`, for metrics that retrain.
        sample_weight: The weights that the model was trained with, one per row of `train`.
        fit: `fit(X, y, seed) -> model`, to replace the default training procedure.
        target: The function that was explained. Required for plain values of its score, and after
            saving or pickling, which keeps only its name.
        task: The prediction task; by default the explanation's, or else inferred.
        decision_threshold: As for `explain`; by default the explanation's.
        features: The feature grouping; by default the explanation's.
        fixed_inputs: As for `explain`; by default the explanation's.
        perturbations: Number of neighbors of each row.
        permutations: Number of models to train on permuted labels.
        radius: Distance to a neighbor, in standard deviations.
        seed: The seed of all random draws; by default the explanation's, or 0.

    Returns:
        The case, with its features in the model's order.
    """
    is_plain = not isinstance(explanation, Explanation)
    converted = to_explanation(explanation, meaning)
    if model is None:
        return EvaluationCase(converted, None)
    if X is None and converted.data is None:
        raise InputError(
            "X is None, but explanation doesn't store the rows that it explains. Pass them as X=."
        )
    if features is None:
        features = restore_features_argument(converted.data_kind, converted.layout)
    if fixed_inputs is None:
        fixed_inputs = converted.layout.get("fixed_inputs")
    if decision_threshold is None:
        decision_threshold = converted.settings.get(DECISION_THRESHOLD_SETTING)
    target = _resolve_target_function(converted, target)
    is_background_x = converted.settings.get("background") == "X"  # an audit needs no minimum
    X, y, train, background = read_dataset_arguments(
        X, y, train, background, sample_weight=sample_weight, uses_y=target is None
    )
    request = build_task(
        model,
        converted.data if X is None else X,
        y,
        train=train,
        background=background,
        target=target if converted.target is None else converted,
        task=task or converted.task,
        output=None if is_plain else converted.output,
        decision_threshold=decision_threshold,
        features=features,
        fixed_inputs=fixed_inputs,
        seed=(converted.seed or 0) if seed is None else seed,
        is_preprocessed=X is None,
        min_background_rows=1 if is_background_x else MIN_DEFAULT_BACKGROUND_ROWS,
    )
    if X is not None:  # otherwise the task was built from the explanation's data
        check_row_order(explanation, X, "explanation")
        request.check_same_rows(converted)
    if target is not None:
        request.check_same_scores(converted)
    is_table = request.codec.kind == "table"
    needs_background = request.codec.kind != "text" and not has_own_background(converted)
    if needs_background and background is None and train is None:
        raise InputError(
            "background is None, but explanation was computed against a separate background. "
            "Pass those rows as background=."
        )
    if is_plain and not isinstance(explanation, pd.DataFrame):
        names = request.codec.user_feature_names if is_table else request.feature_names
        converted = replace(converted, feature_names=names, lengths=request.lengths)
    retrainer = build_retrainer(request.model, train, fit, sample_weight)
    labels = None if y is None else read_labels(y, request.output_spec, len(request.inputs), "y")
    if converted.target is not None:  # metrics expect the task's class labels
        converted = replace(converted, target=request.target_labels)
    context = EvaluationContext(request, perturbations, permutations, radius, retrainer, labels)
    return EvaluationCase(converted.reorder_features(request.feature_names), context, explain)


def _resolve_target_function(explanation: Explanation, target: Any) -> TargetFunction | None:
    """Return the `target=` of a metric call, or else the function that the explanation retains."""
    if target is not None and (not callable(target) or explanation.target is not None):
        raise InputError(
            f"target is {target!r}, but a metric takes classes from the explanation. Pass target= "
            "only as the function whose score was explained."
        )
    if target is None:
        target = explanation.target_function.value
    if target is None and TARGET_FUNCTION_SETTING in explanation.settings:
        raise InputError(
            f"explanation is of the target function "
            f"{explanation.settings[TARGET_FUNCTION_SETTING]!r}, which isn't saved with it. Pass "
            "that function as target=."
        )
    return target
