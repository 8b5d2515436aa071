"""Networks that are a chain of linear layers and elementwise activations, recognized by type."""

from collections.abc import Iterator
from types import NoneType

from torch import nn

_LAYER_TYPES = frozenset(
    {nn.Linear, nn.Identity, nn.Dropout}
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid}
)


def get_dense_layers(module: nn.Module) -> list[nn.Module] | None:
    """Return the layers of such a chain in calling order; None for any other module.

    In eval mode, a chain is deterministic and stateless, and treats each row of a table separately.
    """
    layers = list(_iter_chained_layers(module))
    has_global_hooks = nn.modules.module._has_any_global_hook()
    return layers if all(map(_is_dense_layer, layers)) and not has_global_hooks else None


def is_unmodified(layer: nn.Module) -> bool:
    """Return whether a layer has no hook and no replaced method."""
    return not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or any(map(callable, vars(layer).values()))
    )


def _is_dense_layer(layer: nn.Module) -> bool:
    # A tensor subclass, as in quantization, redefines the operations on it.
    parameter_types = set(map(type, layer._parameters.values()))
    has_plain_parameters = parameter_types <= {nn.Parameter, NoneType}
    return type(layer) in _LAYER_TYPES and has_plain_parameters and is_unmodified(layer)


def _iter_chained_layers(module: nn.Module) -> Iterator[nn.Module]:
    if type(module) is nn.Sequential and is_unmodified(module):
        for layer in module:
            yield from _iter_chained_layers(layer)
    else:
        yield module
