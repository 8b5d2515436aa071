"""The layers of an image or series model whose outputs map to input positions."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from xaudit.data.grid.codec import GridCodec
from xaudit.errors import InputError
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.hooks import get_main_output, replace_main_output
from xaudit.models.pytorch.layouts import Layout, LayoutDetector, build_probe_inputs
from xaudit.models.pytorch.state import copy_uncompiled
from xaudit.validation import build_unknown_error

COMPILED_PREFIX = "_orig_mod."  # of the layer names within a `torch.compile` wrapper


@contextmanager
def force_gradients() -> Iterator[None]:
    """Record gradients within a module's own `no_grad` or `inference_mode` block."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class ForcedGradientMode(TorchFunctionMode):
    """Records operations on differentiable activations, also in a backbone under `no_grad`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_grad_enabled() or not any(map(_is_activation, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        with force_gradients():
            return func(*args, **kwargs)


class FeatureMapProbe:
    """Runs a copy of a module on noise, to test the layouts and the gradients of its layers.

    Args:
        model: The adapter of a module of images or series.

    Attributes:
        model: The adapter of the copy, which is not compiled and may be hooked.
        layers: The copy's layers by name.
        activations: Each layer's last floating-point output, in order of completion.
        noise_row: The first probe, of shape (1, channel_count, *spatial_shape).
    """

    def __init__(self, model: TorchAdapter) -> None:
        self.model = model.adapt_clone(copy_uncompiled(model.module))
        self.layers = {name: layer for name, layer in self.model.module.named_modules() if name}
        self.activations: dict[str, Tensor] = {}
        inputs = build_probe_inputs(model.config.probe_inputs)
        self.noise_row = inputs[:1]
        self._detector = LayoutDetector(inputs.shape[2:])
        with self.model.enable_gradients(), ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_hook(partial(self._record_output, name)))
            with ForcedGradientMode(), self._detector:
                self._outputs = self.model.call_module(self.model.module, model.to_tensor(inputs))

    def _record_output(self, layer_name: str, _layer: Module, _args: Any, output: Any) -> Any:
        activations = get_main_output(output)
        if not isinstance(activations, Tensor) or not activations.is_floating_point():
            return None
        if not activations.requires_grad:
            with force_gradients():
                activations = activations.clone().requires_grad_().clone()
        self.activations.pop(layer_name, None)  # a layer that runs twice is read at its last call
        self.activations[layer_name] = activations
        return replace_main_output(output, activations)

    def find_layout(self, layer_name: str) -> Layout | None:
        """Return the layout of a layer's output, or None if it has no input positions."""
        activations = self.activations.get(layer_name.replace(COMPILED_PREFIX, ""))
        return None if activations is None else self._detector.detect_layout(activations)

    def find_token_layer(self, token_count: int) -> tuple[str, Layout] | None:
        """Return the name and layout of the last layer with this many tokens, special or not."""
        for name, activations in reversed(self.activations.items()):
            if activations.ndim == 3 and token_count in activations.shape:
                layout = self.find_layout(name)
                if layout and layout.flatten_positions(activations).shape[-1] == token_count:
                    return name, layout
        return None

    def select_layer(self, layer_name: str | None) -> tuple[str, Layout]:
        """Validate the layer that Grad-CAM reads, or select the default.

        Args:
            layer_name: The user's `layer`. None selects the last layer with input positions that
                affect the output, except pooling and the projections within attention.

        Returns:
            The layer's name in the copy, and its layout.
        """
        if layer_name is None:
            if default := self._find_default_layer():
                return default
            self._check_channel_axis()
            raise InputError(
                "Grad-CAM needs a convolutional layer or a grid of tokens with a gradient from the "
                "output, but model has none. Use method 'occlusion'."
            )
        name = str(layer_name).replace(COMPILED_PREFIX, "")
        if not isinstance(layer_name, str) or name not in self.layers:
            raise build_unknown_error("layer", layer_name, self.layers)
        layout = self.find_layout(name)
        if layout is None:
            fault = "does not output a feature map or a grid of tokens that follows the input"
        elif not self._affects_output(name, layout):
            fault = "has no gradient at its positions: it is detached, or only special tokens count"
        else:
            return name, layout
        default = self._find_default_layer()
        if default is None:
            self._check_channel_axis()
        remedy = f"Try layer={default[0]!r}." if default else "Use method 'occlusion'."
        raise InputError(f"Grad-CAM can't read layer={layer_name!r}, which {fault}. {remedy}")

    def _check_channel_axis(self) -> None:
        """Raise an `InputError` if X is read channels last, but convolved channels first."""
        codec = self.model.codec
        if not isinstance(codec, GridCodec) or codec.channels != "last":
            return
        layers = (self.layers[name] for name in self.activations)
        convolution = next((layer for layer in layers if isinstance(layer, _ConvNd)), None)
        last_size, first_size = codec.input_shape[:2]
        if convolution is not None and convolution.in_channels == first_size != last_size:
            class_name = {"image": "Images", "volume": "Volumes", "series": "Series"}[codec.kind]
            raise InputError(
                f"X is read with channels last, as {last_size} channels, but the first convolution "
                f"of model takes {first_size}, the length of axis 1 of X. Pass "
                f"features=xaudit.{class_name}(channels='first')."
            )

    def _find_default_layer(self) -> tuple[str, Layout] | None:
        names = list(self.activations)
        while names and not list(self.layers[names[0]].parameters()):
            del names[0]  # its output is the input, not a learned feature
        for name in reversed(names):
            if self._is_auxiliary(name):
                continue
            layout = self.find_layout(name)
            if layout is not None and self._affects_output(name, layout):
                return name, layout
        return None

    def _is_auxiliary(self, layer_name: str) -> bool:
        """Return whether a layer only pools, or is a leaf of an attention layer."""
        type_names = [type(layer).__name__ for layer in self.layers[layer_name].modules()]
        parent_type_name = type(self.layers.get(layer_name.rpartition(".")[0])).__name__
        if len(type_names) == 1 and parent_type_name.endswith(("Attention", "Attn")):
            return True
        has_weights = bool(list(self.layers[layer_name].parameters()))
        return not has_weights and any("Pool" in type_name for type_name in type_names)

    def _affects_output(self, layer_name: str, layout: Layout) -> bool:
        """Return whether the output depends on a layer, and not only on its special tokens."""
        gradients = differentiate_outputs(self._outputs, self.activations[layer_name])
        if gradients is None:
            return False
        return bool(layout.to_feature_maps(gradients).any() or not gradients.any())


def differentiate_outputs(outputs: Tensor, activations: Tensor) -> Tensor | None:
    """Differentiate a weighted sum of all outputs; return None if autograd has no path."""
    if not outputs.requires_grad or not activations.requires_grad:
        return None
    # The weights differ, because probabilities have a constant sum.
    weights = torch.linspace(1, 2, outputs[0].numel()).to(outputs).reshape(outputs.shape[1:])
    return torch.autograd.grad(
        outputs, activations, weights.expand_as(outputs), retain_graph=True, allow_unused=True
    )[0]


def _is_activation(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and not isinstance(value, Parameter)
