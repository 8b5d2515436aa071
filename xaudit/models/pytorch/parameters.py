"""Ordering and randomization of a torch module's parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.random_state import derive_seed


class _DataflowTracer(TorchFunctionMode):
    """Records, by object id, when each argument was last used and what each tensor depends on."""

    def __init__(self) -> None:
        super().__init__()
        self.last_use: dict[int, int] = {}
        self._use_count = 0
        # Each entry also references its tensor, so that the id is not reused.
        self._sources: dict[int, tuple[Tensor | None, list[int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        argument_ids = [id(argument) for argument in tree_leaves((args, kwargs))]
        for argument_id in argument_ids:
            self._use_count += 1
            self.last_use[argument_id] = self._use_count
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(args[:1] if result is None else result)):
            self._sources.setdefault(id(tensor), (tensor, []))[1].extend(argument_ids)
        return result

    def find_ancestor_ids(self, tensor: Tensor) -> set[int]:
        """Return the ids of `tensor` and of all objects that it was computed from."""
        ancestor_ids = set()
        stack = [id(tensor)]
        while stack:
            object_id = stack.pop()
            if object_id not in ancestor_ids:
                ancestor_ids.add(object_id)
                stack += self._sources.get(object_id, (None, []))[1]
        return ancestor_ids


def group_parameters(module: Module, run_forward: Callable[[], Tensor]) -> dict[str, list[str]]:
    """Group parameter names by layer, from the output down in reverse order of use.

    Args:
        module: The module.
        run_forward: Calls the module once and returns its scores.

    Returns:
        Parameter names by layer name. Layers that don't affect the scores, such as an auxiliary
        head, come last.
    """
    with torch.no_grad(), _DataflowTracer() as tracer:
        ancestor_ids = tracer.find_ancestor_ids(run_forward())
    parameters = dict(module.named_parameters())

    def get_sort_key(name: str) -> tuple[bool, int]:
        parameter_id = id(parameters[name])
        return parameter_id not in ancestor_ids, -tracer.last_use.get(parameter_id, 0)

    groups: dict[str, list[str]] = {}
    names = list(parameters)[::-1]  # ties keep the reverse order of definition
    names.sort(key=get_sort_key)
    for name in names:
        groups.setdefault(name.rpartition(".")[0] or name, []).append(name)
    return groups


def randomize_parameters(
    module: Module, groups: Sequence[Sequence[str]], seed: int, antithetic: bool
) -> Module:
    """Return a copy with the named parameters redrawn; `antithetic` negates the first group."""
    all_names = [name for names in groups for name in names]
    clone = copy_sharing_parameters(module, unshared_names=all_names)
    parameters = dict(clone.named_parameters())
    for group_index, names in enumerate(groups):
        sign = -1 if antithetic and group_index == 0 else 1
        for name in names:
            redraw_parameter(parameters[name], derive_seed(seed, name), sign)
    return clone


def redraw_parameter(parameter: Tensor, seed: int, sign: int = 1) -> None:
    """Fill with Gaussian values of equal root mean square, preserving the activations' scale."""
    with torch.no_grad():
        scale = float(parameter.float().square().mean().sqrt()) or 0.1
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed))
        parameter.copy_(noise * (sign * scale))
