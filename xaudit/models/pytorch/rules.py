"""DeepLIFT's rules, applied to every torch operation that a module calls.

The module runs twice. The first pass records the input of each nonlinear operation at the baseline.
In the second, the same operation returns its true value with the rule's multiplier as its gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xaudit.arrays import IntArray
from xaudit.errors import InputError
from xaudit.models.pytorch.interceptor import (
    BILINEAR_OPERATIONS,
    ELEMENTWISE_OPERATIONS,
    POOLING_OPERATIONS,
    Operation,
    OverrideGradient,
    RuleInterceptor,
    depends_on_input,
    mark_input_dependent,
)

type TensorFunction = Callable[[Tensor], Tensor]


def apply_rescale_rule(forward: TensorFunction, baseline: Tensor) -> TensorFunction:
    """Replace a forward function's gradient by DeepLIFT's multipliers.

    Args:
        forward: Maps (row_count, *input_shape) inputs to outputs.
        baseline: Reference inputs, of shape (1, *input_shape) or (row_count, *input_shape).

    Returns:
        A function with the same outputs as `forward`.
    """

    def record_and_replay(inputs: Tensor, reference: Tensor) -> Tensor:
        with _RescaleMode() as mode:
            forward(mark_input_dependent(reference.detach().clone().requires_grad_().clone()))
            mode.start_replay()
            return forward(mark_input_dependent(inputs.clone()))

    def forward_with_rules(inputs: Tensor) -> Tensor:
        try:
            return record_and_replay(inputs, baseline)
        except _BroadcastError:
            return record_and_replay(inputs, baseline.expand_as(inputs))

    return forward_with_rules


def compute_dense_multipliers(
    layers: list[nn.Module], inputs: Tensor, baseline: Tensor, output_indices: IntArray
) -> Tensor:
    """Apply the rescale rule layer by layer, which avoids the overhead of interception.

    Args:
        layers: The result of `get_dense_layers`.
        inputs: Rows of shape (row_count, column_count).
        baseline: Reference rows, of shape (1, column_count) or (row_count, column_count).
        output_indices: Each row's column of the last layer's output, of shape (row_count,).

    Returns:
        Multipliers in the shape of `inputs`.
    """
    backward_steps: list[tuple[Callable[[Tensor, Tensor], Tensor], Tensor]] = []
    with torch.inference_mode(False), torch.no_grad():
        for layer in layers:
            if isinstance(layer, nn.Linear):
                inputs = layer.forward(inputs)
                baseline = layer.forward(baseline)
                backward_steps.append((torch.mm, layer.weight))
            elif not isinstance(layer, nn.Identity | nn.Dropout):
                inputs, baseline, factors = _rescale(partial(_call_layer, layer), inputs, baseline)
                backward_steps.append((torch.mul, factors))
        is_target = np.arange(inputs.shape[1]) == output_indices[:, None]
        multipliers = inputs.new_tensor(is_target)
        for multiply, factors in reversed(backward_steps):
            multipliers = multiply(multipliers, factors)
    return multipliers


def _call_layer(layer: nn.Module, inputs: Tensor) -> Tensor:
    return layer.forward(inputs.clone() if getattr(layer, "inplace", False) else inputs)


class _BroadcastError(Exception):
    """A recorded baseline tensor doesn't broadcast to the batch, so the baseline must be tiled."""


class _RescaleMode(RuleInterceptor):
    """Records a baseline pass, and applies the rules to the pass that follows `start_replay`."""

    method_name = "DeepLIFT"

    def __init__(self) -> None:
        super().__init__()
        self._tape: list[Tensor] = []
        self._tape_index: int | None = None  # None while recording

    def start_replay(self) -> None:
        self._tape_index = 0

    def apply_nonlinear_rule(self, operation: Operation) -> Any:
        func, name, args, kwargs, variables = operation
        operand, *other_args = args
        is_unary = operation.is_unary
        call_unary = operation.call_unary
        if name in ("rsqrt", "reciprocal") and is_unary:
            return self._apply_inverse_rule(call_unary, operand)
        if name in ELEMENTWISE_OPERATIONS and is_unary:
            return self._apply_elementwise_rule(call_unary, operand)
        if name in POOLING_OPERATIONS and is_unary:
            return self._apply_max_rule(call_unary, operand)
        if name == "max" and is_unary and not any(map(torch.is_tensor, other_args)):
            result = call_unary(operand.detach())
            if isinstance(result, Tensor):
                raise InputError(
                    "DeepLIFT has no rule for 'max' without dim, which reduces over all rows. "
                    "Use method 'integrated_gradients'."
                )
            maxima = self._apply_max_rule(lambda inputs: call_unary(inputs)[0], operand)
            return type(result)((maxima, result[1]))
        if name in ("softmax", "log_softmax"):
            dim = kwargs.get("dim", other_args[0] if other_args else None)
            result = self._apply_log_softmax_rule(operand, -1 if dim is None else dim)
            return self._apply_elementwise_rule(torch.exp, result) if name == "softmax" else result
        if name in ("mul", "imul", "rmul", "rmatmul", *BILINEAR_OPERATIONS) and len(args) == 2:
            multiply = torch.mul if name in ("mul", "imul") else partial(func, **kwargs)
            if len(variables) == 2:
                return self._apply_product_rule(multiply, *args)
            return multiply(*args)
        if name in ("div", "truediv", "itruediv") and not kwargs.get("rounding_mode"):
            divisor = other_args[0]
            return operand / divisor if is_unary else self._apply_quotient_rule(operand, divisor)
        if name in ("rdiv", "rtruediv") and is_unary:
            return self._apply_quotient_rule(other_args[0], operand)
        return super().apply_nonlinear_rule(operation)

    def _advance_tape(self, inputs: Tensor) -> Tensor | None:
        """Return this operation's input at the baseline, or record `inputs` and return None."""
        if self._tape_index is None:
            self._tape.append(inputs.detach().clone())
            return None
        if self._tape_index == len(self._tape):
            raise InputError(
                "DeepLIFT requires the same operations for every input, but model calls more for "
                "X than for the baseline. Use method 'integrated_gradients'."
            )
        baseline = self._tape[self._tape_index]
        self._tape_index += 1
        if baseline.ndim != inputs.ndim or any(
            actual not in (1, expected)
            for actual, expected in zip(baseline.shape, inputs.shape, strict=True)
        ):
            raise _BroadcastError
        return baseline

    def _apply_elementwise_rule(self, function: TensorFunction, inputs: Tensor) -> Tensor:
        baseline = self._advance_tape(inputs)
        if baseline is None:
            return function(inputs)
        outputs, _, multipliers = _rescale(function, inputs.detach(), baseline)
        return OverrideGradient.apply(inputs, outputs, multipliers)

    def _apply_max_rule(self, function: TensorFunction, inputs: Tensor) -> Tensor:
        """Attribute an increase to the input's argmax, and a decrease to the baseline's."""
        baseline = self._advance_tape(inputs)
        if baseline is None:
            return function(inputs)
        values = inputs.detach()
        deltas = values - baseline
        multipliers = torch.where(deltas.abs() > _get_tolerance(values) ** 2, 1 / deltas, 0)
        maxima = function(OverrideGradient.apply(inputs, values, multipliers))
        baseline_maxima = function(
            OverrideGradient.apply(inputs, baseline.expand_as(values), multipliers)
        )
        output_deltas = (maxima - baseline_maxima).detach()
        surrogate = maxima * output_deltas.clamp(min=0) + baseline_maxima * output_deltas.clamp(
            max=0
        )
        return OverrideGradient.apply(surrogate, maxima.detach(), torch.ones_like(output_deltas))

    def _apply_product_rule(
        self, multiply: Callable[..., Tensor], left: Tensor, right: Tensor
    ) -> Tensor:
        """Multiply each factor's delta by a mean of the other's input and baseline values."""
        left_baseline = self._advance_tape(left)
        right_baseline = self._advance_tape(right)
        if left_baseline is None or right_baseline is None:
            return multiply(left, right)
        # The weights of `right`'s input and baseline values; for `left` they are swapped.
        input_weight: Tensor | float = 0.5
        baseline_weight: Tensor | float = 0.5
        for factor, baseline in ((left, left_baseline), (right, right_baseline)):
            if multiply is torch.mul and getattr(factor, "_is_inverse", False):
                # A near-zero divisor, as in normalizing a constant baseline, would dominate an
                # unweighted mean.
                magnitude_sum = baseline.abs() + factor.detach().abs()
                input_weight = baseline.abs() / magnitude_sum
                baseline_weight = factor.detach().abs() / magnitude_sum
                if factor is not right:
                    input_weight, baseline_weight = baseline_weight, input_weight
        right_mean = input_weight * right.detach() + baseline_weight * right_baseline
        left_mean = baseline_weight * left.detach() + input_weight * left_baseline
        surrogate = multiply(left, right_mean) + multiply(left_mean, right)
        outputs = multiply(left.detach(), right.detach())
        return OverrideGradient.apply(surrogate, outputs, outputs.new_ones(()))

    def _apply_inverse_rule(self, function: TensorFunction, inputs: Tensor) -> Tensor:
        """Apply the elementwise rule, and tag the result as a divisor for the product rule."""
        inverse = self._apply_elementwise_rule(function, inputs)
        inverse._is_inverse = True  # type: ignore[attr-defined]
        return inverse

    def _apply_quotient_rule(self, numerator: Any, denominator: Tensor) -> Tensor:
        """Treat a quotient as a product with the reciprocal."""
        inverse = self._apply_inverse_rule(torch.reciprocal, denominator)
        if depends_on_input(numerator):
            return self._apply_product_rule(torch.mul, numerator, inverse)
        return numerator * inverse

    def _apply_log_softmax_rule(self, inputs: Tensor, dim: int) -> Tensor:
        """Split the log-sum-exp delta in proportion to the probabilities' logarithmic means."""
        baseline = self._advance_tape(inputs)
        if baseline is None:
            return inputs.log_softmax(dim)
        outputs = inputs.detach().log_softmax(dim)
        baseline_outputs = baseline.log_softmax(dim)
        distances = (outputs - baseline_outputs).abs().clamp_min(1e-12)
        log_ratios = (-torch.expm1(-distances) / distances).log()
        log_means = torch.maximum(outputs, baseline_outputs) + log_ratios
        surrogate = inputs - (inputs * log_means.softmax(dim)).sum(dim, keepdim=True)
        return OverrideGradient.apply(surrogate, outputs, outputs.new_ones(()))


def _rescale(
    function: TensorFunction, inputs: Tensor, baseline: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return an elementwise function at both points, and its output delta over the input delta."""
    outputs = function(inputs)
    baseline_outputs = function(baseline)
    deltas = inputs - baseline
    multipliers = (outputs - baseline_outputs) / deltas
    # Where the delta is near zero the ratio is rounding noise, and its limit is the derivative.
    tolerance = _get_tolerance(inputs)
    is_near_zero = deltas.abs() <= tolerance * (baseline.abs() + tolerance)
    if is_near_zero.any():
        with torch.enable_grad():
            midpoints = (inputs - deltas / 2).requires_grad_()
            derivatives = torch.autograd.grad(function(midpoints).sum(), midpoints)[0]
        multipliers = torch.where(is_near_zero, derivatives, multipliers)
    return outputs, baseline_outputs, multipliers


def _get_tolerance(tensor: Tensor) -> float:
    """Return the square root of the machine epsilon of `tensor`'s dtype."""
    return float(torch.finfo(tensor.dtype).eps ** 0.5)
