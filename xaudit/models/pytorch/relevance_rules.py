"""LRP's rules for layers with weights, and the composites that assign them to layers.

A tensor's relevance is the tensor times its modified gradient. A rule yields pairs of a linear
function of the layer's input and a factor. The gradient of that function, weighted by the factor
times the output's relevance over the function's value, is the input's modified gradient.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xaudit.errors import InputError
from xaudit.validation import build_unknown_error

STABILIZER = 1e-6  # of all rules but the epsilon rule

type Terms = Iterator[tuple[Tensor, Tensor | float]]
type Rule = Callable[[LinearLayer, Tensor], Terms]


class LinearLayer(NamedTuple):
    """A convolution or dense layer: `function(inputs, weight, bias)`."""

    function: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.function(inputs, self.weight, self.bias)

    def sum_contributions(self, inputs: Tensor, sign: int) -> Tensor:
        """Sum the products of inputs and weights, and the bias, that have this sign."""
        return self.apply_weights(_select_sign(inputs, 1), _select_sign(inputs, -1), sign)

    def apply_weights(self, inputs: Tensor, other_inputs: Tensor, sign: int) -> Tensor:
        """Apply the weights and biases of this sign to `inputs`, the others to `other_inputs`."""
        bias = None if self.bias is None else _select_sign(self.bias, sign)
        outputs = self.function(inputs, _select_sign(self.weight, sign), bias)
        return outputs + self.function(other_inputs, _select_sign(self.weight, -sign), None)


class Composite(NamedTuple):
    """The rules of one composite.

    Attributes:
        epsilon: The stabilizer of the epsilon rule, which applies where a rule is None.
        convolution_rule: The rule for convolutions.
        dense_rule: The rule for dense layers.
        first_rule: The rule for the first layer. Its functions are linear in a tensor of ones, and
            their gradient with respect to that tensor is the relevance.
    """

    epsilon: float
    convolution_rule: Rule | None = None
    dense_rule: Rule | None = None
    first_rule: Callable[[LinearLayer, Tensor, Tensor], Terms] | None = None


def build_composite(name: str, epsilon: float, gamma: float, bounds: Any) -> Composite:
    """Validate the options of the method `lrp`, and return the composite that they select."""
    for option_name, value in (("epsilon", epsilon), ("gamma", gamma)):
        if not _is_finite_number(value) or value < 0:
            raise InputError(f"{option_name} must be a finite number of 0 or more, not {value!r}.")
    gamma_rule = partial(_apply_gamma_rule, gamma=gamma)
    plus_rule = partial(_apply_alpha_beta_rule, beta=0)
    alpha2_beta1_rule = partial(_apply_alpha_beta_rule, beta=1)
    box_rule = partial(_apply_box_rule, bounds=bounds)
    composites = {
        "epsilon": Composite(epsilon),
        "gamma": Composite(epsilon, gamma_rule, gamma_rule),
        "epsilon_gamma": Composite(epsilon, gamma_rule),
        "epsilon_gamma_box": Composite(epsilon, gamma_rule, first_rule=box_rule),
        "epsilon_plus": Composite(epsilon, plus_rule),
        "epsilon_plus_flat": Composite(epsilon, plus_rule, first_rule=_apply_flat_rule),
        "epsilon_alpha2_beta1": Composite(epsilon, alpha2_beta1_rule),
        "epsilon_alpha2_beta1_flat": Composite(
            epsilon, alpha2_beta1_rule, first_rule=_apply_flat_rule
        ),
    }
    if name not in composites:
        raise build_unknown_error("composite", name, composites)
    if name == "epsilon_gamma_box":
        is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
        if not (is_pair and all(map(_is_finite_number, bounds)) and bounds[0] < bounds[1]):
            raise InputError(
                f"composite={name!r} needs bounds=(minimum, maximum) of the first layer's input, "
                f"but bounds is {bounds!r}."
            )
    elif bounds is not None:
        raise InputError(
            f"bounds={bounds!r} applies only to composite='epsilon_gamma_box', not {name!r}."
        )
    return composites[name]


def propagate_relevance(terms: Terms, relevance: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient of a rule's terms at `inputs`, for this relevance of the outputs."""
    denominators, factors = zip(*terms, strict=True)
    weights = [
        factor * relevance / stabilize(denominator.detach(), STABILIZER)
        for denominator, factor in zip(denominators, factors, strict=True)
    ]
    return torch.autograd.grad(denominators, inputs, weights)[0]


def stabilize(denominators: Tensor, epsilon: float) -> Tensor:
    """Move values away from zero by `epsilon`, and by at least the smallest normal number."""
    epsilon = max(epsilon, torch.finfo(denominators.dtype).tiny)
    return torch.where(denominators < 0, denominators - epsilon, denominators + epsilon)


def _apply_alpha_beta_rule(layer: LinearLayer, inputs: Tensor, beta: float) -> Terms:
    """Give positive contributions 1 + beta of the relevance, and negative ones -beta."""
    yield layer.sum_contributions(inputs, 1), 1 + beta
    if beta:
        yield layer.sum_contributions(inputs, -1), -beta


def _apply_gamma_rule(layer: LinearLayer, inputs: Tensor, gamma: float) -> Terms:
    """Weight the contributions that have the output's sign by 1 + gamma."""
    outputs = layer(inputs)
    supporting = torch.where(
        outputs > 0, layer.sum_contributions(inputs, 1), layer.sum_contributions(inputs, -1)
    )
    yield outputs + gamma * supporting, 1


def _apply_flat_rule(layer: LinearLayer, _inputs: Tensor, ones: Tensor) -> Terms:
    """Divide each output's relevance equally over its receptive field."""
    yield layer.function(ones, torch.ones_like(layer.weight), None), 1


def _apply_box_rule(
    layer: LinearLayer, inputs: Tensor, ones: Tensor, bounds: tuple[float, float]
) -> Terms:
    """Measure each contribution from its lowest possible value within `bounds`."""
    low, high = bounds
    layer = layer._replace(bias=None)  # it cancels
    yield layer.apply_weights((inputs - low) * ones, (inputs - high) * ones, 1), 1


def _select_sign(values: Tensor, sign: int) -> Tensor:
    """Replace the values of the other sign by zero."""
    return values.clamp(min=0) if sign > 0 else values.clamp(max=0)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
