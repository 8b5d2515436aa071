"""Interception of every torch operation that depends on a module's input, to modify its gradient.

DeepLIFT (`rules.py`) and LRP (`relevance.py`) are sets of rules on `RuleInterceptor`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xaudit.errors import InputError
from xaudit.models.pytorch.composites import COMPOSITES


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE_OPERATIONS = _parse_names(
    """
    abs celu clamp clamp_max clamp_min clip cos elu erf exp expm1 gelu hardshrink hardsigmoid
    hardswish hardtanh leaky_relu log log1p log_sigmoid mish pow prelu reciprocal relu relu6
    rrelu rsqrt selu sigmoid silu sin softplus softshrink softsign sqrt square tanh tanhshrink
    threshold
    """
)
POOLING_OPERATIONS = _parse_names(
    """
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d amax max_pool1d max_pool2d
    max_pool3d
    """
)
BILINEAR_OPERATIONS = _parse_names(
    """
    bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d dot einsum linear matmul mm mul
    multiply mv
    """
)
LINEAR_OPERATIONS = _parse_names(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add alpha_dropout avg_pool1d
    avg_pool2d avg_pool3d cat chunk clone concat concatenate contiguous cumsum double dropout
    dropout1d dropout2d dropout3d expand expand_as flatten flip float get getitem half hstack iadd
    index_select interpolate isub masked_fill mean movedim narrow neg pad permute radd repeat
    repeat_interleave reshape reshape_as roll rsub select setitem split squeeze stack sub sum
    swapaxes t to transpose type type_as unbind unflatten unfold unsqueeze view view_as
    """
)


class Operation(NamedTuple):
    """One call of a torch function.

    Attributes:
        function: The torch function.
        name: Its name without outer underscores.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        variables: The tensors among them that depend on the module's input.
    """

    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    variables: list[Tensor]

    @property
    def is_unary(self) -> bool:
        """Whether only the first argument depends on the input."""
        return len(self.variables) == 1 and any(arg is self.variables[0] for arg in self.args[:1])

    @property
    def is_in_place(self) -> bool:
        has_suffix = getattr(self.function, "__name__", None) == self.name + "_"
        return has_suffix or self.name in ("imul", "itruediv") or bool(self.kwargs.get("inplace"))

    def call(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def call_unary(self, inputs: Tensor) -> Any:
        """Call the function with a copy of `inputs` as its first argument."""
        return self.function(inputs.clone(), *self.args[1:], **self.kwargs)


class OverrideGradient(torch.autograd.Function):
    """Returns `outputs`, with `multipliers` as its elementwise derivative by `inputs`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, outputs: Tensor, multipliers: Tensor) -> Tensor:
        ctx.multipliers = multipliers
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.multipliers, None, None


class RuleInterceptor(TorchFunctionMode):
    """Decomposes fused operations, and passes each remaining one to the rule for its kind.

    The module's input must be marked with `mark_input_dependent`.

    Attributes:
        method_name: The name of the method in error messages.
    """

    method_name: str

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        variables = list(filter(depends_on_input, iter_leaves((*args, *kwargs.values()))))
        name = getattr(func, "__name__", str(func)).strip("_")
        if variables and not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        operation = Operation(func, name, args, kwargs, variables)
        if not variables:
            return self.call_constant(operation)
        if name in LINEAR_OPERATIONS or (name in BILINEAR_OPERATIONS and len(variables) == 1):
            result = self.apply_linear_rule(operation)
            if name == "setitem":
                mark_input_dependent(args[0])
            return mark_input_dependent(result)
        if name in COMPOSITES:
            try:
                with self:  # each operation of the decomposition gets its own rule
                    return COMPOSITES[name](*args, **kwargs)
            except NotImplementedError as error:
                raise self.build_rule_error(f"operation {error}") from error
        result = self.apply_nonlinear_rule(operation)
        if operation.is_in_place:
            vars(args[0]).update(vars(result))  # the attributes that the rule set
            result = args[0].copy_(result)
        return mark_input_dependent(result)

    def call_constant(self, operation: Operation) -> Any:
        """Call an operation that doesn't depend on the input."""
        return operation.call()

    def apply_linear_rule(self, operation: Operation) -> Any:
        """Call an operation that is linear in its variables."""
        return operation.call()

    def apply_nonlinear_rule(self, operation: Operation) -> Any:
        """Call an operation for which a subclass has no rule, or reject it if it needs one.

        An override must not modify its arguments: the caller writes an in-place result back.
        """
        result = operation.call()
        is_frozen_norm = operation.name == "batch_norm" and not operation.kwargs.get("training")
        has_gradient = any(getattr(leaf, "requires_grad", False) for leaf in iter_leaves([result]))
        if is_frozen_norm or not has_gradient:
            return result
        raise self.build_rule_error(f"operation {operation.name!r}")

    def build_rule_error(self, description: str) -> InputError:
        return InputError(
            f"{self.method_name} has no rule for the {description} in model. "
            "Use method 'integrated_gradients', which needs none."
        )


def iter_leaves(values: Iterable[Any]) -> Iterator[Any]:
    """Flatten nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from iter_leaves(value)
        else:
            yield value


def depends_on_input(value: object) -> bool:
    """Return whether `value` is marked as input-dependent; `requires_grad` includes parameters."""
    return getattr(value, "_depends_on_input", False)


def mark_input_dependent[Result](result: Result) -> Result:
    """Mark the differentiable tensors within `result`, and return it."""
    for leaf in iter_leaves([result]):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            leaf._depends_on_input = True  # type: ignore[attr-defined]
    return result
