"""Copying of a torch module's state (modes, buffers and hooks) without copying its weights."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from functools import update_wrapper
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves

# A search for a layer's state doesn't descend into attributes of these types.
OPAQUE_TYPES = (Module, torch.nn.Parameter, type, ModuleType, FunctionType)


def copy_sharing_parameters(module: Module, unshared_names: Collection[str] = ()) -> Module:
    """Copy a module's modes, buffers and hooks, and share its parameters.

    Args:
        module: The module, which is not modified.
        unshared_names: Qualified names of the parameters to copy as well.

    Returns:
        The copy. Its closures refer to its own layers, and it has no inference tensors.
    """
    memo: dict[int, Any] = {
        id(parameter): parameter
        for name, parameter in module.named_parameters()
        if name not in unshared_names and not parameter.is_inference()
    }
    objects = list(_iter_referenced_objects(module))
    # Pruning, weight norm and stored activations leave non-leaf tensors, which deepcopy rejects.
    memo |= {
        id(value): value.detach()
        for value in objects
        if torch.is_tensor(value) and not value.is_leaf
    }
    # A hook that closes over its module must write to the copy, but deepcopy shares functions.
    mutable_ids = {
        id(value)
        for value in objects
        if isinstance(value, list | dict) or hasattr(value, "__dict__")
    }
    closures = {
        id(value): _copy_closure(value, mutable_ids)
        for value in objects
        if isinstance(value, FunctionType)
    }
    with torch.inference_mode(False):
        clone = deepcopy(module, memo)
    _replace_functions(memo, {key: function for key, (function, _) in closures.items()})
    for function, closure_cells in closures.values():
        for cell in closure_cells:
            cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
        if function.__defaults__:
            function.__defaults__ = tuple(
                memo.get(id(default), default) for default in function.__defaults__
            )
    return clone


def copy_uncompiled(module: Module) -> Module:
    """Copy as `copy_sharing_parameters` does, without the wrappers of `torch.compile`."""

    def unwrap_module(layer: Any) -> Any:
        return layer if layer is None else layer._modules.get("_orig_mod", layer)

    clone = copy_sharing_parameters(unwrap_module(module))
    for layer in list(clone.modules()):
        for name, child in layer._modules.items():
            if unwrap_module(child) is not child:
                layer._modules[name] = unwrap_module(child)
    return clone


def _replace_functions(memo: dict[int, Any], replacements: dict[int, FunctionType]) -> None:
    """Substitute functions in the objects that `deepcopy` made; it ignores its memo for them."""

    def substitute_value(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(substitute_value, value))
        return replacements.get(id(value), value)

    for original_id, copied in list(memo.items()):
        if original_id in (id(copied), id(memo)):  # shared with the original, or deepcopy's own
            continue
        if isinstance(copied, list):
            copied[:] = map(substitute_value, copied)
        for mapping in (copied, getattr(copied, "__dict__", None)):
            if isinstance(mapping, dict):
                for key, value in list(mapping.items()):
                    if isinstance(value, tuple | FunctionType):
                        mapping[key] = substitute_value(value)


def _iter_referenced_objects(module: Module) -> Iterator[Any]:
    """Yield each layer, its attributes, their items, and the attributes of those items."""
    for layer in module.modules():
        attributes = [value for value in vars(layer).values() if value is not None]
        yield from (layer, *attributes)
        for item in tree_leaves(attributes):
            yield item
            if not isinstance(item, (*OPAQUE_TYPES, torch.Tensor)):
                yield from tree_leaves(getattr(item, "__dict__", ()))


def _copy_closure(
    function: FunctionType, object_ids: set[int]
) -> tuple[FunctionType, list[CellType]]:
    """Copy `function` with new closure cells for `object_ids`; return it and the new cells."""
    closure = function.__closure__ or ()
    new_cells = {
        index: CellType(cell.cell_contents)
        for index, cell in enumerate(closure)
        if cell != CellType() and id(cell.cell_contents) in object_ids
    }
    if not new_cells and not function.__defaults__:
        return function, []
    closure = tuple(new_cells.get(index, cell) for index, cell in enumerate(closure))
    clone = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    clone.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(clone, function)
    return clone, list(new_cells.values())
