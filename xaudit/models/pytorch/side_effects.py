"""Detection of the side effects of calling a torch module: mutated state and random draws."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from xaudit.arrays import to_numpy
from xaudit.errors import InputError
from xaudit.models.pytorch.state import OPAQUE_TYPES, copy_sharing_parameters

type Container = list[Any] | dict[Any, Any]

STATELESS_PACKAGES = ("torch.", "xaudit.")  # their layers store nothing during a call
MAX_DEPTH = 3  # of the lists, dicts and objects nested in a layer
TORCH_ATTRIBUTE_NAMES = set(vars(Module())) - {"_buffers"}


def has_new_layer_types(module: Module, template: Module) -> bool:
    """Return whether `module` runs user code in a layer type in which `template` does not."""
    return not _find_custom_layer_types(module) <= _find_custom_layer_types(template)


def _is_custom_type(value_type: type) -> bool:
    return not value_type.__module__.startswith(STATELESS_PACKAGES)


def _find_custom_layer_types(module: Module) -> set[tuple[type, bool]]:
    """Return (layer type, has hooks) for the layers that run user code."""
    layer_types = {
        (
            type(layer),
            bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks),
        )
        for layer in module.modules()
    }
    return {
        (layer_type, has_hooks)
        for layer_type, has_hooks in layer_types
        if has_hooks or _is_custom_type(layer_type)
    }


class MutationDetector:
    """A context manager that detects and reverts changes to a module's attributes.

    Args:
        module: The module, whose state is recorded on construction.

    Attributes:
        has_hooks: Whether any layer has a hook.
        has_mutated: Whether the module changed; set on exit.
    """

    def __init__(self, module: Module) -> None:
        custom_types = _find_custom_layer_types(module)
        self.has_hooks = any(has_hooks for _, has_hooks in custom_types)
        self.has_mutated = False
        self._container_snapshots: list[tuple[Container, Container]] = []
        self._tensor_snapshots: list[tuple[Tensor, int, Tensor]] = []
        for attributes in map(vars, module.modules() if custom_types else ()):
            self._container_snapshots.append((attributes, dict(attributes)))
            for name in attributes.keys() - TORCH_ATTRIBUTE_NAMES:
                self._record_state(attributes[name], MAX_DEPTH)

    def _record_state(self, value: object, remaining_depth: int) -> None:
        if isinstance(value, OPAQUE_TYPES) or not remaining_depth:
            return
        if isinstance(value, Tensor):
            if not value.is_inference():
                self._tensor_snapshots.append((value, value._version, value.detach().clone()))
        elif isinstance(value, list | dict):
            snapshot = list(value) if isinstance(value, list) else dict(value)
            self._container_snapshots.append((value, snapshot))
            for item in _get_values(value):
                self._record_state(item, remaining_depth - 1)
        elif hasattr(value, "__dict__") and _is_custom_type(type(value)):
            self._record_state(vars(value), remaining_depth)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for container, snapshot in self._container_snapshots:
            if len(container) != len(snapshot) or any(
                map(operator.is_not, _get_values(container), _get_values(snapshot), strict=False)
            ):
                self.has_mutated = True
                container.clear()
                if isinstance(container, list):
                    container.extend(snapshot)
                else:
                    container.update(snapshot)
        for tensor, version, original_values in self._tensor_snapshots:
            if tensor._version != version:
                self.has_mutated = True
                tensor.detach().copy_(original_values)


def _get_values(container: Container) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def get_rng_states(device: torch.device) -> dict[torch.Generator, Tensor]:
    """Return the state of each global generator that a module on `device` may draw from."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    return {generator: generator.get_state() for generator in generators}


def check_deterministic(
    run_forward: Callable[[], Any], rng_states: dict[torch.Generator, Tensor]
) -> None:
    """Raise an `InputError` if random draws made since `rng_states` affect the module's outputs."""
    if all(torch.equal(state, generator.get_state()) for generator, state in rng_states.items()):
        return
    if not np.array_equal(to_numpy(run_forward()), to_numpy(run_forward())):
        for generator, state in rng_states.items():
            generator.set_state(state)
        raise InputError(
            "model returns random outputs in eval mode, so its explanations are not reproducible. "
            "If it calls F.dropout, add training=self.training."
        )


def copy_stateful_module(module: Module, run_forward: Callable[[Module], Tensor]) -> Module:
    """Copy a module that calls mutate, after checking that its outputs ignore the mutations."""
    clone = copy_sharing_parameters(module)
    with torch.no_grad(), MutationDetector(module):
        expected, *repeats = (run_forward(instance).clone() for instance in (clone, clone, module))
    if not all(
        actual.shape == expected.shape and torch.allclose(actual, expected) for actual in repeats
    ):
        raise InputError(
            "The output of model depends on state stored in earlier calls, such as a recurrent "
            "layer's hidden state, so its explanations are not reproducible. Reset that state in "
            "forward."
        )
    return clone
