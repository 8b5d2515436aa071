"""shap's explainers and results. Their sums reveal which class and scale they explain."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.text.codec import TextCodec
from xaudit.errors import InputError
from xaudit.explainers.adapters.arrays import predict_on_all_scales, to_feature_values
from xaudit.explainers.adapters.interaction_arrays import (
    aggregate_matrices,
    build_array_explanation,
    declare_index,
    has_matrices,
    to_interaction_values,
)
from xaudit.explainers.adapters.single_column import explain_native_output, switch_class
from xaudit.explainers.baselines import is_torch_adapter
from xaudit.results.explanation import Explanation, OutputScale
from xaudit.tasks.task import ExplanationTask

_MAX_RELATIVE_ERROR = 0.02
_KERNEL_CLASS_NAMES = ("KernelExplainer", "SamplingExplainer")


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain the task with a shap explainer, passing `options` to its call."""
    class_name = type(explainer).__name__
    if class_name in ("DeepExplainer", "GradientExplainer"):
        if not is_torch_adapter(task.model):
            raise InputError(
                f"shap's {class_name} is supported for torch modules, but model is a "
                f"{type(task.model.user_model).__name__}. Use another shap explainer."
            )
        values = explainer.shap_values(task.model.to_tensor(task.inputs), **options)
        explanation = explain_native_output(
            task, lambda native: native.build_explanation(to_feature_values(values, native))
        )
        return replace(explanation, output=task.output_spec.available_scales[0])
    if isinstance(task.codec, TextCodec):
        task.codec.check_single_texts("The shap package")
    inputs = task.codec.decode_for_model(task.inputs)
    if class_name in _KERNEL_CLASS_NAMES:
        return build_shap_explanation(*_run_kernel_explainer(explainer, inputs, options), task)
    explanation = convert_result(_call_explainer(explainer, inputs, options), task)
    return _declare_explainer_index(explanation, explainer)


def explain_transformed(
    explainer: Any,
    inputs: Any,
    aggregate_values: Callable[[FloatArray], FloatArray],
    task: ExplanationTask,
    options: Mapping[str, Any],
) -> Explanation:
    """Explain the task with a shap explainer of its pipeline's last step.

    Args:
        explainer: The explainer.
        inputs: The task's rows as that step takes them, of shape (row_count, column_count).
        aggregate_values: Sums the second axis from those columns to the task's features.
        task: The task of the whole pipeline, whose outputs the values must sum to.
        options: Arguments of the explainer's call.

    Returns:
        The explanation, on the scale that its sums show.
    """
    if type(explainer).__name__ in _KERNEL_CLASS_NAMES:
        values, base_values = _run_kernel_explainer(explainer, inputs, options)
    else:
        result = _call_explainer(explainer, inputs, options)
        values = result.values
        base_values = np.asarray(result.base_values)
    values = _restore_class_axis(to_numpy(values), base_values)
    has_pairs = values.ndim > 1 + base_values.ndim and has_matrices(values.shape)
    values = aggregate_matrices(values, aggregate_values) if has_pairs else aggregate_values(values)
    return _declare_explainer_index(build_shap_explanation(values, base_values, task), explainer)


def _call_explainer(explainer: Any, inputs: Any, options: Mapping[str, Any]) -> Any:
    is_interventional = getattr(explainer, "feature_perturbation", None) == "interventional"
    if options.get("interactions") and is_interventional:  # shap would return zeros
        raise InputError(
            f"interactions=True needs path-dependent trees, but shap's {type(explainer).__name__} "
            "has feature_perturbation='interventional'. Build a TreeExplainer without background "
            "data, or use 'shap_interactions'."
        )
    return explainer(inputs, **options)


def _declare_explainer_index(explanation: Explanation, explainer: Any) -> Explanation:
    """Declare the Shapley-Taylor index for the pairs of shap's `ExactExplainer`."""
    is_exact = type(explainer).__name__ == "ExactExplainer"
    return declare_index(explanation, "STII") if is_exact else explanation


def _restore_class_axis(values: FloatArray, base_values: FloatArray) -> FloatArray:
    """Split a last axis of column_count * class_count, as `ExactExplainer`'s matrices have it."""
    if values.ndim != 3 or base_values.ndim != 2:
        return values
    row_count, column_count, width = values.shape
    if column_count == 1 or width != column_count * base_values.shape[1]:
        return values
    return values.reshape(row_count, column_count, column_count, -1)


def _run_kernel_explainer(
    explainer: Any, inputs: Any, options: Mapping[str, Any]
) -> tuple[FloatArray, FloatArray]:
    """Return the values and each row's base values, from the call that takes `nsamples`."""
    values = explainer.shap_values(inputs, **{"silent": True, **options})
    expected_value = np.asarray(explainer.expected_value).squeeze()
    return values, np.broadcast_to(expected_value, (len(inputs), *expected_value.shape))


def convert_result(result: Any, task: ExplanationTask) -> Explanation:
    """Convert a `shap.Explanation`, or a list of one per row, to an explanation of the task."""
    if isinstance(result, list | tuple):
        values = np.stack([row_result.values for row_result in result])
        base_values = np.stack([row_result.base_values for row_result in result])
        return build_shap_explanation(values, base_values, task, result[0].feature_names)
    if isinstance(task.codec, TextCodec):
        task.codec.check_single_texts("The shap package")
        values = np.array(list(_iter_word_values(result, task, task.codec)))
        return build_shap_explanation(values, np.asarray(result.base_values), task)
    values = to_numpy(result.values)
    if result.base_values is None:
        return build_array_explanation(values, task, names=result.feature_names)
    base_values = np.asarray(result.base_values)
    if len(task.inputs) == 1 and values.shape[:1] != (1,):
        values = values[None]
        base_values = base_values[None]
    return build_shap_explanation(values, base_values, task, result.feature_names)


def _iter_word_values(result: Any, task: ExplanationTask, codec: TextCodec) -> Iterator[FloatArray]:
    """Yield each row's word values from those of shap's tokens, which spell the text in order."""
    if len(result.values) != len(task.inputs):
        raise InputError(
            f"There are {len(result.values)} shap results for {len(task.inputs)} rows of X. "
            "Pass one result per row of X."
        )
    for row, tokens, values in zip(task.inputs, result.data, result.values, strict=True):
        text = codec.decode(row[None])[0]
        spans = []
        end = 0
        for token in map(str.strip, tokens):
            start = text.find(token, end)
            if start < 0:
                raise InputError(
                    f"shap's token {token!r} isn't in its row of X. Pass the texts that shap "
                    "explained, in the same order."
                )
            end = start + len(token)
            spans.append((start, end))
        yield codec.aggregate_spans(row, spans, values)


def build_shap_explanation(
    values: FloatArray,
    base_values: FloatArray,
    task: ExplanationTask,
    names: Sequence[Any] | None = None,
) -> Explanation:
    """Select the task's targets from SHAP values for one class or for all, and infer the scale.

    A table's `values` may be interaction values.
    """
    row_count = len(task.inputs)
    if base_values.ndim < 2:
        base_values = np.asarray(base_values, dtype=float).reshape(-1, 1)
    has_all_classes = base_values.shape[1] > 1
    matrices = None
    if task.codec.kind == "table":
        values = _restore_class_axis(values, base_values)
    if (
        task.codec.kind == "table"
        and values.ndim > 2 + has_all_classes
        and has_matrices(values.shape)
    ):
        is_single_class = not has_all_classes and values.ndim == 4
        matrices = to_interaction_values(values[..., 0] if is_single_class else values, task, names)
        values = matrices.sum(axis=2)
    else:
        if not has_all_classes and values.ndim == task.inputs.ndim + 1:
            values = values[..., 0]
        values = to_feature_values(values, task, names=names)
    base_values = np.broadcast_to(base_values, (row_count, base_values.shape[1]))
    base_values = base_values[np.arange(row_count), task.output_indices if has_all_classes else 0]
    totals = base_values + values.sum(axis=1)
    scale, output_indices = _infer_explained_output(totals, task, has_all_classes)
    is_other_class = output_indices != task.output_indices
    if is_other_class.any() and not task.output_spec.has_complementary_outputs:
        raise InputError(
            f"These SHAP values are for one class, {task.output_spec.get_labels(output_indices[0])}"
            f", but {is_other_class.sum()} rows have other targets. Pass that class as target=, or "
            "the values for all classes."
        )
    explanation = task.build_explanation(
        values, base_values=base_values, reference="the shap explainer's background"
    )
    explanation = replace(explanation, output=scale, interaction_values=matrices)
    return switch_class(explanation, is_other_class)


def _infer_explained_output(
    totals: FloatArray, task: ExplanationTask, has_all_classes: bool
) -> tuple[OutputScale, IntArray]:
    """Return the scale and (row_count,) output indices whose outputs are closest to `totals`."""
    candidate_indices = [task.output_indices]
    if not has_all_classes:
        output_count = task.outputs.shape[1]
        candidate_indices += [np.full(len(totals), k) for k in reversed(range(output_count))]
    candidates = []
    for scale, outputs in predict_on_all_scales(task).items():
        for output_indices in candidate_indices:
            error = np.abs(outputs[np.arange(len(totals)), output_indices] - totals).mean()
            candidates.append((error / (np.abs(outputs).mean() or 1), scale, output_indices))
    relative_error, scale, output_indices = min(candidates, key=lambda candidate: candidate[0])
    if relative_error > _MAX_RELATIVE_ERROR:
        raise InputError(
            "The SHAP values and their base value add up to none of this model's outputs on these "
            f"rows (the smallest relative error is {relative_error:.0%}, above "
            f"{_MAX_RELATIVE_ERROR:.0%}), so their class and scale are unknown. Check that they "
            "are for this model and these rows, or pass only the array of values."
        )
    return scale, output_indices
