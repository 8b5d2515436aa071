"""Detection of the calls in a forward pass that may hide a dependence from autograd."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from xaudit.arrays import FloatArray
from xaudit.models.pytorch import formats
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.dense import is_unmodified

# Functions, without their outer underscores, that keep `requires_grad` or return no tensor.
_BLOCKING_NAMES = frozenset(
    {"round", "floor", "ceil", "trunc", "fix", "frac", "sign", "sgn", "copysign", "heaviside"}
    | {"floor_divide", "floordiv", "ifloordiv", "rfloordiv", "remainder", "fmod", "mod", "imod"}
    | {"threshold", "hardshrink", "register_hook"}
    | {"item", "tolist", "numpy", "array", "bool", "int", "index", "local_scalar_dense"}
)
_SHAPE_ONLY_NAMES = frozenset({"new_zeros", "new_ones", "new_full", "new_empty"})
# Layers that autograd records in full. A subclass may differ, so types must match exactly.
_TRANSPARENT_TYPES = frozenset(
    {nn.Sequential, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Flatten, nn.Identity, nn.Dropout}
    | {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softmax}
    | {nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
)


class _GraphBreakMode(TorchFunctionMode):
    """Records whether a call reads a differentiable tensor without passing its gradient on."""

    has_break = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        full_name = getattr(func, "__name__", "").partition(".")[0]  # without an ATen overload
        name = full_name.strip("_")
        if self.has_break or name.endswith("_like") or name in _SHAPE_ONLY_NAMES:
            return func(*args, **kwargs)
        # The other arguments of these functions give only a shape, a dtype or a device.
        sources = args[:1] if name == "to" or name.endswith("_as") else [*args, *kwargs.values()]
        is_differentiable = any(
            tensor.requires_grad and not isinstance(tensor, Parameter)
            for tensor in _iter_tensors(sources)
        )
        result = func(*args, **kwargs)
        self.has_break = is_differentiable and (
            not torch.is_grad_enabled()
            or name in _BLOCKING_NAMES
            or full_name == "__float__"
            or "quantize" in name
            or kwargs.get("rounding_mode") is not None
            or not all(tensor.requires_grad for tensor in _iter_tensors([result]))
        )
        return result


def may_block_gradients(model: TorchAdapter, inputs: FloatArray) -> bool:
    """Trace one forward pass for casts, comparisons, rounding, `detach`, `no_grad` and the like.

    Args:
        model: The adapter of a module of floats.
        inputs: One batch of encoded rows, of shape (row_count, *input_shape).

    Returns:
        False if autograd records every use of the inputs. True doesn't imply a wrong gradient.
    """
    if model.dense_layers is not None:
        return False
    if any(map(_is_compiled, model.module.modules())):
        return True
    has_global_hooks = nn.modules.module._has_any_global_hook()
    is_plain = not has_global_hooks and model.format_input is not formats.to_indices
    # The layers of a `ScoredModule` omit the wrapper, which calls the target function.
    if is_plain and all(map(_is_transparent, [model.module, *model.module.modules()])):
        return False
    with model.enable_gradients():
        batch = model.to_tensor(inputs).requires_grad_().clone()
        with _GraphBreakMode() as mode:
            model.call_module(model.module, batch)
    return mode.has_break


def _is_transparent(module: nn.Module) -> bool:
    """Return whether a module is one of `_TRANSPARENT_TYPES`, with no hook or replaced method."""
    return type(module) in _TRANSPARENT_TYPES and is_unmodified(module)


def _is_compiled(module: torch.nn.Module) -> bool:
    """Return whether `torch.compile` hides the module's calls."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _iter_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among `values` and within their nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _iter_tensors(value)
