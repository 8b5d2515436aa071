"""shapiq's explainers and results, of Shapley values or of interactions up to order 2."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.adapters.interaction_arrays import aggregate_matrices, declare_index
from xaudit.explainers.adapters.shap_adapter import build_shap_explanation
from xaudit.formatting import format_list
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

# With half of each pair's value for each of its features, all of these give the Shapley values.
_INDICES = ("SV", "SII", "k-SII", "STII", "FSII")


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain the task with a shapiq explainer, passing `options` to its `explain_X`."""
    _check_table(task)
    inputs = task.codec.decode_for_model(task.inputs)
    return explain_transformed(explainer, inputs, np.asarray, task, options)


def explain_transformed(
    explainer: Any,
    inputs: Any,
    aggregate_values: Callable[[FloatArray], FloatArray],
    task: ExplanationTask,
    options: Mapping[str, Any],
) -> Explanation:
    """Explain the task from `inputs`, as `shap_adapter.explain_transformed` does."""
    values, base_values, index_name = _to_arrays(explainer.explain_X(to_numpy(inputs), **options))
    has_pairs = values.ndim == 3
    values = aggregate_matrices(values, aggregate_values) if has_pairs else aggregate_values(values)
    return _build_explanation(values, base_values, index_name, task)


def convert_result(result: Any, task: ExplanationTask) -> Explanation:
    """Convert an `InteractionValues`, or a sequence of one per row, to an explanation."""
    _check_table(task)
    return _build_explanation(*_to_arrays(result), task)


def _build_explanation(
    values: FloatArray, base_values: FloatArray, index_name: str, task: ExplanationTask
) -> Explanation:
    explanation = declare_index(build_shap_explanation(values, base_values, task), index_name)
    return replace(explanation, reference="the shapiq explainer's background")


def _to_arrays(result: Any) -> tuple[FloatArray, FloatArray, str]:
    """Return each row's Shapley values, or its matrix as in shap; its base value; the index."""
    results = [result] if hasattr(result, "interactions") else list(result)
    feature_count = results[0].n_players
    matrices = np.zeros((len(results), feature_count, feature_count))
    for matrix, item in zip(matrices, results, strict=True):
        if item.index not in _INDICES or item.max_order > 2 or item.min_order > 1:
            raise InputError(
                f"shapiq's result has index={item.index!r} and orders {item.min_order} to "
                f"{item.max_order}, but one of {format_list(_INDICES)} with order 1 and at most "
                "order 2 is expected. Pass index='k-SII' and max_order=2 to its explainer."
            )
        for players, value in item.interactions.items():
            if players:
                matrix[players[0], players[-1]] += value / 2
                matrix[players[-1], players[0]] += value / 2
        if item.index == "SII":  # its values of order 1 include their half of each pair
            matrix -= np.diag(matrix.sum(axis=1) - matrix.diagonal())
    base_values = np.array([item.baseline_value for item in results], dtype=float)
    has_pairs = any(item.max_order == 2 for item in results)
    return matrices if has_pairs else matrices.sum(axis=2), base_values, results[0].index


def _check_table(task: ExplanationTask) -> None:
    if task.codec.kind != "table":
        raise InputError(
            f"shapiq is supported for table data, but X is {task.codec.kind} data. Use 'shap'."
        )
