"""The gradient at the input, alone and times the input."""

import numpy as np

from xaudit.explainers.baselines import get_differentiable_model
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.registry import register_explainer
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


@register_explainer("gradient", is_default=True, needs_gradients=True, uses_background=False)
def explain_gradient(task: ExplanationTask) -> Explanation:
    """Compute the gradient of the target score with respect to each feature."""
    check_gradients(task)
    gradients = get_differentiable_model(task).compute_gradients(task.inputs, task.target)
    return task.build_explanation(task.codec.aggregate_gradients(gradients), "sensitivity", error=0)


@register_explainer("gradient_x_input", needs_gradients=True, uses_background=False)
def explain_gradient_x_input(task: ExplanationTask) -> Explanation:
    """Multiply the gradient of the target score by the input."""
    check_gradients(task)
    check_gradients(task, np.zeros_like(task.inputs[:1]))
    gradients = get_differentiable_model(task).compute_gradients(task.inputs, task.target)
    values = task.feature_mask.base.aggregate(gradients * task.inputs)
    return task.build_explanation(values, error=0, reference="zeros")
