"""Grad-CAM (Selvaraju et al. 2017), guided backprop (Springenberg et al. 2015), and both."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.explainers.baselines import get_torch_adapter
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.registry import register_explainer
from xaudit.models.base import ModelAdapter
from xaudit.models.pretrained import has_convolution
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


def _is_convnet(model: ModelAdapter) -> bool:
    spatial_ndim = {"image": 2, "volume": 3}.get(model.codec.kind)
    return spatial_ndim is not None and has_convolution(model.user_model, spatial_ndim)


@register_explainer(
    "gradcam",
    kinds=GRID_KINDS,
    is_default=_is_convnet,
    needs_gradients=True,
    needs_torch=True,
    uses_background=False,
)
def explain_gradcam(task: ExplanationTask, layer: str | None = None) -> Explanation:
    """Weight a layer's feature maps by their mean gradients, and upsample to the input.

    Args:
        task: A task whose model is a torch module.
        layer: The layer's name; by default the last whose positions affect the output.

    Returns:
        Non-negative importances.
    """
    activation_maps, layer_name = _compute_activation_maps(task, layer)
    element_values = np.broadcast_to(activation_maps / task.inputs.shape[1], task.inputs.shape)
    values = task.feature_mask.base.aggregate(element_values)
    return task.build_explanation(values, "importance", error=0, settings={"layer": layer_name})


@register_explainer(
    "guided_backprop",
    kinds=("table", *GRID_KINDS, "composite"),
    needs_gradients=True,
    needs_torch=True,
    uses_background=False,
)
def explain_guided_backprop(task: ExplanationTask) -> Explanation:
    """Compute the gradient, clipping negative values at every ReLU in the backward pass."""
    values = task.codec.aggregate_gradients(_compute_guided_gradients(task))
    return task.build_explanation(values, "sensitivity", error=0)


@register_explainer(
    "guided_gradcam",
    kinds=GRID_KINDS,
    needs_gradients=True,
    needs_torch=True,
    uses_background=False,
)
def explain_guided_gradcam(task: ExplanationTask, layer: str | None = None) -> Explanation:
    """Multiply guided backprop's gradients by the Grad-CAM map of `layer`."""
    activation_maps, layer_name = _compute_activation_maps(task, layer)
    values = task.codec.aggregate_gradients(_compute_guided_gradients(task) * activation_maps)
    return task.build_explanation(values, "sensitivity", error=0, settings={"layer": layer_name})


def _compute_guided_gradients(task: ExplanationTask) -> FloatArray:
    from xaudit.models.pytorch.saliency import compute_guided_gradients

    model = get_torch_adapter(task)
    check_gradients(task)
    return compute_guided_gradients(model, task.inputs, task.target)


def _compute_activation_maps(
    task: ExplanationTask, layer_name: str | None
) -> tuple[FloatArray, str]:
    """Return maps of shape (row_count, 1, *grid_shape), and the name of their layer."""
    from xaudit.models.pytorch.saliency import compute_class_activation_maps

    return compute_class_activation_maps(
        get_torch_adapter(task), task.inputs, task.target, layer_name
    )
