"""zennit's gradient attributors, with or without a composite."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.adapters import torch_libraries
from xaudit.explainers.adapters.arrays import to_feature_values
from xaudit.explainers.adapters.single_column import explain_native_output
from xaudit.results.explanation import Explanation, Meaning
from xaudit.tasks.task import ExplanationTask

convert_result = torch_libraries.reject_result


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain the task with zennit's `Gradient`, `SmoothGrad` or `IntegratedGradients`."""
    from zennit import attribution

    if not isinstance(explainer, attribution.Gradient):
        raise InputError(
            f"source returned a {type(explainer).__name__}, but wrap needs zennit's Gradient, "
            "SmoothGrad or IntegratedGradients. Return Gradient(model, composite)."
        )
    torch_libraries.reject_target_option(options, "attr_output", "zennit")
    if explainer.attr_output_fn is not attribution.identity:
        raise InputError(
            f"The {type(explainer).__name__} has attr_output=, but wrap sets zennit's target "
            "itself. Omit it, and pass target= to explain or audit."
        )
    model = torch_libraries.get_numeric_module(task, "zennit")
    is_relevance = _has_relevance_rules(explainer)
    is_integrated = isinstance(explainer, attribution.IntegratedGradients)
    meaning: Meaning = "contribution" if is_relevance or is_integrated else "sensitivity"

    def attribute_batch(inputs: FloatArray, output_indices: np.ndarray) -> FloatArray:
        def select_outputs(outputs: Any) -> Any:
            columns = outputs.detach().reshape(len(inputs), -1)
            indices = output_indices * (not task.output_spec.has_single_column)
            mask = model.to_tensor(np.equal.outer(indices, np.arange(columns.shape[1])))
            # Relevance starts from the score, and a gradient from 1.
            return (mask * columns if is_relevance else mask).reshape(outputs.shape)

        with model.enable_gradients():
            tensor = torch_libraries.to_module_inputs(model, inputs)
            return to_numpy(explainer(tensor, select_outputs, **options)[1])

    def explain_task(native: ExplanationTask) -> Explanation:
        results = [
            attribute_batch(native.inputs[batch], native.output_indices[batch])
            for batch in model.get_batches(native.inputs)
        ]
        values = to_feature_values(np.concatenate(results), native, meaning)
        scale = torch_libraries.infer_output_scale(explainer.model, model, native)
        return replace(native.build_explanation(values, meaning), output=scale)

    return explain_native_output(task, explain_task)


def _has_relevance_rules(explainer: Any) -> bool:
    """Return whether the attributor's composite has an LRP rule, and not only gradient rules."""
    from zennit.core import BasicHook

    context: dict[str, Any] = {}
    return explainer.composite is not None and any(
        isinstance(explainer.composite.module_map(context, name, layer), BasicHook)
        for name, layer in explainer.model.named_modules()
    )
