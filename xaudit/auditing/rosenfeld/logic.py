"""Comparison of the model's predictions with those that each explanation implies."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray
from xaudit.auditing.rosenfeld.difference import TestSet, build_test_set
from xaudit.auditing.rosenfeld_scoring import AucScorer
from xaudit.errors import InputError, NotApplicableError
from xaudit.evaluation.context import EvaluationContext
from xaudit.models.outputs import add_negative_class
from xaudit.results.explanation import Explanation
from xaudit.results.global_explanations import Proxy
from xaudit.spooling import map_blocks
from xaudit.surrogates.performance import Predictions, Scorer
from xaudit.tasks.task import ExplanationTask

_ALL_ROWS_GROUP = "all"
_REGRESSION_TOLERANCE = 0.25  # as a fraction of the standard deviation of the predictions
_GROUP_COLUMNS = ["method", "group", "n", "disagree", "gap", "low", "high"]
_DISAGREEMENT_COLUMNS = ["method", "row", "group", "model", "logic"]


def compare_implied_predictions(
    explanations: Mapping[str, Explanation],
    context: EvaluationContext,
    row_table: pd.DataFrame,
    scorer: Scorer,
) -> dict[str, pd.DataFrame]:
    """Compare the model with each explanation that implies predictions.

    Args:
        explanations: Explanations of the context's task, by method label.
        context: The task, and its labels if there are any.
        row_table: Each audited row's index in X under "row", and optionally its "group".
        scorer: The score whose gap to compute.

    Returns:
        The tables of `build_logic_tables`. Each method's first record is over all rows.
    """
    task = context.task
    groups = np.asarray(row_table.get("group", [_ALL_ROWS_GROUP] * len(row_table)))
    group_masks = [(_ALL_ROWS_GROUP, np.ones(len(row_table), dtype=bool))]
    if "group" in row_table:
        group_masks += [(str(group), groups == group) for group in np.unique(groups)]
    model_labels = _convert_outputs(task.outputs, task).labels
    test_set = None
    if context.labels is not None:
        with suppress(NotApplicableError):
            test_set = build_test_set(task, context.labels, scorer)
    if test_set is not None and task.output_spec.scale == "margin":
        has_link = not np.allclose(test_set.model_predictions.outputs, task.outputs)
        test_set = None if has_link else test_set  # implied margins don't compare with the labels
    if test_set is not None and isinstance(scorer, AucScorer):
        # Rows are ranked on the explanations' scale, where an exact explanation has no gap.
        test_set = replace(test_set, model_predictions=_convert_outputs(task.outputs, task))
    group_records = []
    disagreements = []
    for label, explanation in explanations.items():
        predictions = _compute_implied_predictions(explanation, task)
        if predictions is None:
            continue
        disagrees = _find_disagreements(predictions, model_labels)
        for group_index, (group, mask) in enumerate(group_masks):
            record = {"n": mask.sum(), "disagree": disagrees[mask].mean()}
            if test_set is not None:
                record |= _compute_gap_columns(
                    test_set.select_rows(mask),
                    predictions.select_rows(mask),
                    with_interval=group_index == 0,
                )
            group_records.append({"method": label, "group": group, **record})
        implied_labels = predictions.labels
        disagreements += [
            (label, row_table.row.iloc[i], groups[i], model_labels[i], implied_labels[i])
            for i in np.flatnonzero(disagrees)
        ]
    return build_logic_tables(group_records, disagreements)


def build_logic_tables(
    group_records: Sequence[Mapping[str, Any]] = (), disagreements: Sequence[tuple[Any, ...]] = ()
) -> dict[str, pd.DataFrame]:
    """Build the `logic` and `logic_rows` tables of `AuditResult`, which are empty by default."""
    return {
        "logic": pd.DataFrame(list(group_records), columns=_GROUP_COLUMNS),
        "logic_rows": pd.DataFrame(list(disagreements), columns=_DISAGREEMENT_COLUMNS),
    }


def _find_disagreements(predictions: Predictions, model_labels: np.ndarray) -> BoolArray:
    """Return the mask of rows where `predictions` differ from the model, of shape (row_count,)."""
    if predictions.classes is not None:
        return predictions.labels != model_labels
    tolerance = _REGRESSION_TOLERANCE * model_labels.std() + 1e-6 * np.abs(model_labels)
    return np.abs(predictions.labels - model_labels) > tolerance


def _compute_gap_columns(
    test_set: TestSet, predictions: Predictions, with_interval: bool
) -> dict[str, float]:
    """Return the gap in score and optionally its bounds, or nothing if the score is undefined."""
    # A scorer can require probabilities, or both classes in the group.
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        if not with_interval:
            return {"gap": test_set.compute_gap(predictions)}
        gap = test_set.compute_gap_interval(predictions)
        return {"gap": gap.mean, "low": gap.low, "high": gap.high}
    return {}


def _compute_implied_predictions(
    explanation: Explanation, task: ExplanationTask
) -> Predictions | None:
    """Predict with a proxy, or with base value plus contributions as each row's target output."""
    if isinstance(explanation, Proxy):
        return _convert_outputs(explanation.outputs, task)
    is_additive = explanation.kind == "attribution" and explanation.meaning == "contribution"
    if not is_additive or explanation.base_values is None:
        return None
    sums = map_blocks(lambda values: values.sum(axis=1), explanation.flat)
    residuals = explanation.base_values + sums - task.prediction
    outputs = task.outputs
    output_count = outputs.shape[1]
    # If the outputs have a constant sum, the other outputs absorb the residual in equal shares.
    has_constant_sum = output_count > 1 and np.ptp(outputs.sum(axis=1)) < 1e-4
    other_weight = -1 / (output_count - 1) if has_constant_sum else 0.0
    weights = np.where(np.arange(output_count) == task.output_indices[:, None], 1, other_weight)
    return _convert_outputs(outputs + residuals[:, None] * weights, task)


def _convert_target_outputs(scores: FloatArray, task: ExplanationTask) -> Predictions:
    """Convert each row's score for one of several targets to its value, or its 0/1 label."""
    output_spec = task.output_spec
    if output_spec.is_regression:
        return Predictions(scores[:, None], np.zeros(len(scores), dtype=int), None, False)
    row_sum = int(output_spec.is_probability)
    label_indices = (scores > row_sum / 2).astype(int)
    return Predictions(
        add_negative_class(scores, row_sum), label_indices, np.arange(2), bool(row_sum)
    )


def _convert_outputs(outputs: FloatArray, task: ExplanationTask) -> Predictions:
    """Convert outputs on the model's scale, of shape (row_count, output_count), to predictions."""
    output_spec = task.output_spec
    if output_spec.is_multi_target:
        return _convert_target_outputs(task.target.compute_scores(outputs), task)
    argmax_indices = outputs.argmax(axis=1)
    # The model may have a decision threshold, so its class is used where the argmax is the same.
    class_indices = np.where(
        argmax_indices == task.outputs.argmax(axis=1),
        task.model.predict_native_class_indices(task.inputs, task.outputs),
        argmax_indices,
    )
    are_probabilities = output_spec.scale == "probability"
    if are_probabilities:
        outputs = outputs.clip(1e-15, 1)
        outputs = outputs / outputs.sum(axis=1, keepdims=True)
    return Predictions(outputs, class_indices, output_spec.class_labels, are_probabilities)
