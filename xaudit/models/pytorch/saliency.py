"""Backward passes that stop at a layer or modify gradients: Grad-CAM and guided backprop."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from xaudit.arrays import FloatArray, to_numpy
from xaudit.data.grid.upsampling import upsample_to_box
from xaudit.errors import InputError
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.feature_maps import FeatureMapProbe, ForcedGradientMode, force_gradients
from xaudit.models.pytorch.hooks import get_main_output, replace_main_output
from xaudit.models.pytorch.input_box import find_input_box
from xaudit.models.target import Target

CLAMP_NAMES = ("clamp", "clamp_min", "clip", "hardtanh")


class _GuidedReluMode(TorchFunctionMode):
    """Zeroes negative gradients at every ReLU: a layer, function or method, in place or not."""

    relu_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        minimum = kwargs.get("min", kwargs.get("min_val", args[1] if len(args) > 1 else None))
        clamps_at_zero = name in CLAMP_NAMES and not torch.is_tensor(minimum) and minimum == 0
        if (name in ("relu", "relu6") or clamps_at_zero) and result.requires_grad:
            result.register_hook(torch.relu)
            self.relu_count += 1
        return result


def compute_guided_gradients(model: TorchAdapter, inputs: FloatArray, target: Target) -> FloatArray:
    """Compute guided backpropagation gradients.

    Args:
        model: The adapter of a module that calls at least one ReLU.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        target: One target per row.

    Returns:
        Gradients in the shape of `inputs`.
    """

    def forward_guided(batch_inputs: Tensor) -> Tensor:
        with _GuidedReluMode() as mode:
            outputs = model.forward(batch_inputs)
        if not mode.relu_count:
            raise InputError(
                "Guided backprop requires a ReLU, but model calls none that xaudit can detect. "
                "Use method 'gradient'."
            )
        return outputs

    def differentiate_batch(batch: slice) -> FloatArray:
        tensor = model.to_tensor(inputs[batch])
        return to_numpy(model.backpropagate(tensor, target.select_rows(batch), forward_guided))

    return np.concatenate(model.map_batches(differentiate_batch, model.get_batches(inputs)))


def compute_class_activation_maps(
    model: TorchAdapter, inputs: FloatArray, target: Target, layer_name: str | None
) -> tuple[FloatArray, str]:
    """Compute Grad-CAM maps, interpolated to the input's resolution.

    Args:
        model: The adapter of a convolutional network or a vision transformer.
        inputs: Encoded rows, of shape (row_count, channel_count, *spatial_shape).
        target: One target per row.
        layer_name: The layer to read; None selects the default of `FeatureMapProbe`.

    Returns:
        Maps of shape (row_count, 1, *spatial_shape), and the name of the layer that was read.
    """
    probe = FeatureMapProbe(model)
    layer_name, layout = probe.select_layer(layer_name)
    box = find_input_box(probe, layer_name, layout)
    clone = probe.model
    layer = probe.layers[layer_name]
    del probe  # it holds every layer's activations
    recorded: list[Tensor] = []

    def record_activations(_layer: Module, _args: Any, output: Any) -> Any:
        with force_gradients():
            recorded[:] = [get_main_output(output).detach().clone().requires_grad_()]
            # The next operation may be in place.
            return replace_main_output(output, recorded[0].clone())

    def compute_batch_maps(batch: slice) -> FloatArray:
        with clone.enable_gradients():
            with ForcedGradientMode():
                outputs = clone.forward(model.to_tensor(inputs[batch]))
            score_sum = target.select_rows(batch).compute_scores(outputs).sum()
            gradients = torch.autograd.grad(score_sum, recorded[0], materialize_grads=True)[0]
        spatial_axes = tuple(range(2, inputs.ndim))
        channel_weights = layout.to_feature_maps(gradients).mean(spatial_axes, keepdim=True)
        feature_maps = layout.to_feature_maps(recorded[0].detach())
        return to_numpy((channel_weights * feature_maps).sum(1).relu())

    layer.register_forward_hook(record_activations)
    maps = np.concatenate([compute_batch_maps(batch) for batch in model.get_batches(inputs)])
    return upsample_to_box(maps, inputs.shape[2:], box), layer_name
