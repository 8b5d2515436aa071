"""Layer lookup and recording hooks. Register hooks on a copy, never on the user's module."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from xaudit.validation import build_unknown_error


def get_layer(module: Module, layer_name: str) -> Module:
    """Return the submodule named `layer_name`, or raise an `InputError` with the valid names."""
    layers = dict(module.named_modules())
    if layer_name not in layers:
        raise build_unknown_error("layer", layer_name, filter(None, layers))
    return layers[layer_name]


def get_main_output(output: Any) -> Any:
    """Drop the state or weights that recurrent and attention layers return after their output."""
    return output[0] if type(output) is tuple and output else output


def replace_main_output(output: Any, activations: Tensor) -> Any:
    """Return a layer's `output` with `activations` as its main output."""
    return (activations, *output[1:]) if type(output) is tuple else activations


def record_inputs(layer: Module) -> list[Tensor]:
    """Return a list to which each later call of `layer` appends a copy of its first argument."""
    recorded: list[Tensor] = []
    layer.register_forward_pre_hook(lambda _layer, args: recorded.append(args[0].clone()))
    return recorded


def record_outputs(layer: Module) -> list[Tensor]:
    """Return a list to which each later call of `layer` appends a copy of its output."""
    recorded: list[Tensor] = []
    layer.register_forward_hook(lambda _layer, _args, output: recorded.append(output.clone()))
    return recorded


def trace_layers(module: Module, run_forward: Callable[[], object]) -> list[tuple[str, Any]]:
    """Return the name and output of each layer call in `run_forward`, in order of completion."""
    calls: list[tuple[str, Any]] = []

    def record_call(layer_name: str, _layer: Module, _args: Any, output: Any) -> None:
        calls.append((layer_name, output))

    with ExitStack() as stack:
        for layer_name, layer in module.named_modules():
            stack.enter_context(layer.register_forward_hook(partial(record_call, layer_name)))
        run_forward()
    return calls
