"""pytorch-grad-cam's class activation maps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.errors import InputError
from xaudit.explainers.adapters import torch_libraries
from xaudit.explainers.adapters.arrays import to_feature_values
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_LIBRARY_NAME = "pytorch-grad-cam"

convert_result = torch_libraries.reject_result


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain the task with a subclass of `BaseCAM`, passing `options` to its call."""
    if not hasattr(explainer, "activations_and_grads"):
        raise InputError(
            f"source returned a {type(explainer).__name__}, but wrap needs a subclass of "
            f"{_LIBRARY_NAME}'s BaseCAM. Pass other code as a function (model, X, target)."
        )
    with _restore_module(explainer):
        model = torch_libraries.get_numeric_module(task, _LIBRARY_NAME)
        torch_libraries.reject_target_option(options, "targets", _LIBRARY_NAME)
        targets = [_build_target(task, index) for index in task.output_indices]
        maps = []
        with model.enable_gradients():
            for batch in model.get_batches(task.inputs):
                inputs = torch_libraries.to_module_inputs(model, task.inputs[batch])
                maps.append(explainer(inputs, targets[batch], **options))
    values = to_feature_values(np.concatenate(maps), task, "importance")
    scale = torch_libraries.infer_output_scale(explainer.model, model, task)
    return replace(task.build_explanation(values, "importance"), output=scale)


def _build_target(task: ExplanationTask, output_index: int) -> Callable[[Any], Any]:
    """Build the function from one row's outputs to its score. One column stands for class 1."""
    if task.output_spec.has_single_column:
        return lambda outputs: outputs.sum() if output_index else -outputs.sum()
    return lambda outputs: outputs.reshape(-1)[output_index]


@contextmanager
def _restore_module(explainer: Any) -> Iterator[None]:
    """Remove the explainer's hooks on exit, and restore the `grad` that it overwrites."""
    gradients = {parameter: parameter.grad for parameter in explainer.model.parameters()}
    explainer.model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        explainer.activations_and_grads.release()
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
