"""LRP's rules, applied to every torch operation that a module calls.

Each operation returns its true value with a modified gradient, such that a tensor times its
gradient is its relevance. Sums, pooling and reshaping need no modification. Softmax needs none
either: AttnLRP's rule for it is the gradient times the input.
"""

from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.continuations import EmbeddingScorer
from xaudit.models.pytorch.embeddings import EmbeddingClassifier
from xaudit.models.pytorch.interceptor import (
    BILINEAR_OPERATIONS,
    ELEMENTWISE_OPERATIONS,
    POOLING_OPERATIONS,
    Operation,
    OverrideGradient,
    RuleInterceptor,
    depends_on_input,
    iter_leaves,
    mark_input_dependent,
)
from xaudit.models.pytorch.relevance_rules import (
    Composite,
    LinearLayer,
    propagate_relevance,
    stabilize,
)
from xaudit.models.target import Target

# Their gradient times their input already is the rule.
UNMODIFIED_OPERATIONS = POOLING_OPERATIONS | {"max", "maximum", "where", "softmax", "log_softmax"}
GATE_OPERATIONS = ("sigmoid", "hardsigmoid", "rsqrt", "reciprocal")
PRODUCT_OPERATIONS = ("mul", "imul", "rmul", "multiply")
QUOTIENT_OPERATIONS = ("div", "truediv", "itruediv")
ARITHMETIC_OPERATIONS = ("add", "radd", "sub", "rsub", "neg", *PRODUCT_OPERATIONS)


class _LayerCall(NamedTuple):
    """A call of a layer with weights, kept so that batch normalization can be merged into it."""

    layer: LinearLayer
    inputs: Tensor
    is_convolution: bool
    is_first: bool


class _OverrideBackward(torch.autograd.Function):
    """Returns `outputs`, with `backward(gradient)` as the gradient of `inputs`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, outputs: Tensor, backward: Callable) -> Tensor:
        ctx.compute_gradient = backward
        return outputs.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch.enable_grad():
            return ctx.compute_gradient(gradient), None, None


class _RelevanceMode(RuleInterceptor):
    """Applies a composite's rules to layers with weights, and AttnLRP's to everything else.

    Attributes:
        first_inputs: The input of the first layer, if the composite has a rule for that layer.
        first_ones: Ones in that shape, whose gradient is the relevance of `first_inputs`.
    """

    method_name = "LRP"

    def __init__(self, composite: Composite) -> None:
        super().__init__()
        self._composite = composite
        self.first_inputs: Tensor | None = None
        self.first_ones: Tensor | None = None

    def call_constant(self, operation: Operation) -> Any:
        """Compute constants without a graph, so that any other graph reveals hidden operations."""
        self._check_visible(operation)
        if operation.name == "set_grad_enabled":
            return operation.call()
        with torch.no_grad():
            return operation.call()

    def _check_visible(self, operation: Operation) -> None:
        for value in iter_leaves((*operation.args, *operation.kwargs.values())):
            if isinstance(value, Tensor) and value.grad_fn and not depends_on_input(value):
                raise self.build_rule_error(f"hidden operation {value.grad_fn.name()!r}")

    def apply_linear_rule(self, operation: Operation) -> Any:
        self._check_visible(operation)
        if layer := _parse_layer(operation):
            is_first = self._composite.first_rule is not None and self.first_inputs is None
            inputs = operation.variables[0]
            call = _LayerCall(layer, inputs, operation.name.startswith("conv"), is_first)
            result = self._apply_layer_rule(call, layer(inputs.detach()))
            # Batch normalization scales axis 1, which must be the first axis of the weights.
            is_mergeable = "transpose" not in operation.name and layer.weight.ndim == result.ndim
            return _set_note(result, "layer_call", call if is_mergeable else None, inputs)
        source = _find_elementwise_source(operation)
        is_gate = operation.name not in BILINEAR_OPERATIONS or operation.name in PRODUCT_OPERATIONS
        is_gate = is_gate and all(map(_is_gate, operation.variables))
        result = operation.call()
        for output in iter_leaves([result]):
            if isinstance(output, Tensor):
                _set_gate(output, is_gate)
        return result if source is None else _set_note(result, "source", source, source)

    def apply_nonlinear_rule(self, operation: Operation) -> Any:
        self._check_visible(operation)
        name = operation.name
        if name in UNMODIFIED_OPERATIONS:
            return operation.call()
        operand, *other_args = operation.args
        if name in ELEMENTWISE_OPERATIONS and operation.is_unary:
            result = _apply_activation_rule(operation)
            source = _get_source(operand)
            return result if operation.is_in_place else _set_note(result, "source", source, source)
        if name in PRODUCT_OPERATIONS and len(other_args) == 1:
            if len(operation.variables) == 1:
                return operand * other_args[0]
            return _set_gate(_apply_product_rule(operand, other_args[0]), False)
        if name in (*BILINEAR_OPERATIONS, "rmatmul"):
            return _apply_uniform_rule(operation.call(), len(operation.variables))
        is_quotient = name in QUOTIENT_OPERATIONS and not operation.kwargs.get("rounding_mode")
        if is_quotient and depends_on_input(operand):
            divisor = other_args[0]  # it counts as a constant, as in a normalization
            return operand / (divisor.detach() if torch.is_tensor(divisor) else divisor)
        is_frozen_norm = name == "batch_norm" and not operation.kwargs.get("training")
        if is_frozen_norm and (call := _get_note(operand, "layer_call")):
            merged_call = call._replace(layer=_merge_batch_norm(call.layer, operation))
            return self._apply_layer_rule(merged_call, operation.call_unary(operand.detach()))
        return super().apply_nonlinear_rule(operation)

    def _apply_layer_rule(self, call: _LayerCall, outputs: Tensor) -> Tensor:
        """Return a layer's `outputs`, with the gradient of the composite's rule for it."""
        composite = self._composite
        layer = call.layer
        outputs = outputs.detach()
        rule = composite.convolution_rule if call.is_convolution else composite.dense_rule
        if rule is None and not call.is_first:
            multipliers = outputs / stabilize(outputs, composite.epsilon)
            return OverrideGradient.apply(layer(call.inputs), outputs, multipliers)
        inputs = call.inputs.detach().clone().requires_grad_()
        if call.is_first and composite.first_rule is not None:
            self.first_inputs = call.inputs
            source = variable = self.first_ones = torch.ones_like(inputs, requires_grad=True)
            terms = composite.first_rule(layer, inputs, variable)
        else:
            assert rule is not None
            source = call.inputs
            variable = inputs
            terms = rule(layer, inputs)
        # `terms` is a generator, so it is computed in the backward pass, or never if merged.
        return _OverrideBackward.apply(
            source,
            outputs,
            lambda gradient: propagate_relevance(terms, gradient * outputs, variable),
        )


def compute_relevance(
    model: TorchAdapter, inputs: FloatArray, target: Target, composite: Composite
) -> FloatArray:
    """Propagate each row's target score to its input elements.

    Args:
        model: The adapter of a module that is not compiled.
        inputs: One batch of encoded rows, of shape (row_count, *input_shape).
        target: One target per row.
        composite: The rules for layers with weights.

    Returns:
        Relevance in the shape of `inputs`.
    """
    with model.enable_gradients():
        leaf = model.to_tensor(inputs).requires_grad_()
        batch = mark_input_dependent(leaf.clone())
        with _RelevanceMode(composite) as mode:
            outputs = model.forward(batch)
        if not outputs.requires_grad:
            raise mode.build_rule_error("output without a gradient")
        sources = [leaf] if mode.first_ones is None else [leaf, mode.first_ones]
        score_sum = target.compute_scores(outputs).sum()
        gradients = torch.autograd.grad(
            score_sum, sources, retain_graph=len(sources) > 1, materialize_grads=True
        )
        values = leaf.detach()
        if isinstance(
            model.module, EmbeddingClassifier | EmbeddingScorer
        ):  # its inputs are offsets
            values = values + model.module.baseline
        relevance = values * gradients[0]
        if mode.first_inputs is not None:
            relevance = relevance + _move_to_inputs(gradients[1], mode.first_inputs, leaf)
    if not relevance.isfinite().all():
        raise InputError(
            f"LRP gives NaN or infinity in {model.dtype}. Raise epsilon=, or the precision."
        )
    return to_numpy(relevance)


def _move_to_inputs(relevance: Tensor, layer_inputs: Tensor, inputs: Tensor) -> Tensor:
    """Move the relevance of the first layer's input back through reshaping and scaling."""
    ones = torch.ones_like(relevance)
    scales = torch.autograd.grad(layer_inputs, inputs, ones, retain_graph=True)[0]
    moved = torch.autograd.grad(layer_inputs, inputs, relevance)[0] / scales
    tolerance = torch.finfo(moved.dtype).eps ** 0.5 * relevance.abs().sum()
    if (
        layer_inputs.numel() != inputs.numel()
        or not (moved.sum() - relevance.sum()).abs() <= tolerance
    ):
        raise InputError(
            "The flat and box rules need a first layer that reads each input element once, but "
            "model pads, resizes or mixes its input before it. Pass composite='epsilon_gamma'."
        )
    return moved


def _parse_layer(operation: Operation) -> LinearLayer | None:
    """Return the convolution or dense layer that an operation applies to its first argument."""
    if not operation.is_unary:
        return None
    _, *args = operation.args
    kwargs = dict(operation.kwargs)
    if operation.name in ("matmul", "mm") and args and args[0].ndim == 2:
        return LinearLayer(functional.linear, args[0].detach().T, None)
    if not operation.name.startswith(("conv", "linear")):
        return None
    weight = args.pop(0) if args else kwargs.pop("weight")
    bias = args.pop(0) if args else kwargs.pop("bias", None)
    return LinearLayer(
        lambda *tensors: operation.function(*tensors, *args, **kwargs),
        weight.detach(),
        None if bias is None else bias.detach(),
    )


def _merge_batch_norm(layer: LinearLayer, operation: Operation) -> LinearLayer:
    """Return one layer that equals `layer` followed by a frozen batch normalization."""
    _, means, variances = operation.args
    kwargs = operation.kwargs
    scales = (variances + kwargs["eps"]).rsqrt()
    if kwargs["weight"] is not None:
        scales = scales * kwargs["weight"].detach()
    bias = scales * (-means if layer.bias is None else layer.bias - means)
    if kwargs["bias"] is not None:
        bias = bias + kwargs["bias"].detach()
    weight = layer.weight * scales.reshape(-1, *[1] * (layer.weight.ndim - 1))
    return layer._replace(weight=weight, bias=bias)


def _apply_activation_rule(operation: Operation) -> Tensor:
    """Pass relevance on unchanged. The activation's value at zero counts as a bias."""
    inputs = operation.args[0]
    outputs = operation.call_unary(inputs.detach()).detach()
    offsets = operation.call_unary(torch.zeros_like(inputs[:1])).detach().nan_to_num(0, 0, 0)
    result = _apply_identity_rule(inputs, outputs, offsets)
    exponent = operation.args[1] if operation.name == "pow" and len(operation.args) > 1 else 1
    is_inverse = isinstance(exponent, float | int) and exponent < 0
    return _set_gate(result, is_inverse or operation.name in GATE_OPERATIONS)


def _apply_identity_rule(inputs: Tensor, outputs: Tensor, offsets: Tensor | float = 0) -> Tensor:
    values = inputs.detach()
    multipliers = torch.where(values == 0, 0, (outputs - offsets) / values)
    return OverrideGradient.apply(inputs, outputs, multipliers)


def _apply_product_rule(left: Tensor, right: Tensor) -> Tensor:
    """Give relevance to the signal of a gate or normalization, and otherwise half to each."""
    source = _get_source(left)
    if _is_gate(left) != _is_gate(right):
        gate, signal = (left, right) if _is_gate(left) else (right, left)
        return signal * gate.detach().clone()
    if source is _get_source(right) and source.shape == left.shape == right.shape:
        return _apply_identity_rule(source, left.detach() * right.detach())  # such as a GELU
    return _apply_uniform_rule(left.clone() * right.clone(), 2)  # the result may overwrite `left`


def _apply_uniform_rule(product: Tensor, factor_count: int) -> Tensor:
    """Divide a product's relevance equally among its input-dependent factors."""
    return OverrideGradient.apply(product, product.detach(), product.new_tensor(1 / factor_count))


def _set_gate(tensor: Tensor, is_gate: bool) -> Tensor:
    """Record whether `tensor` is a gate or a normalization's factor, and return it."""
    vars(tensor)["_is_gate"] = is_gate
    return tensor


def _is_gate(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_gate", False)


def _find_elementwise_source(operation: Operation) -> Tensor | None:
    """Return the one tensor of which arithmetic with scalars is a function, if there is one."""
    if operation.name not in ARITHMETIC_OPERATIONS:
        return None
    source = _get_source(operation.variables[0])
    is_elementwise = all(
        isinstance(value, Number) or (depends_on_input(value) and _get_source(value) is source)
        for value in operation.args
    )
    return source if is_elementwise and not operation.is_in_place else None


def _get_source(tensor: Tensor) -> Tensor:
    """Return the earliest tensor of which `tensor` is an elementwise function."""
    source = _get_note(tensor, "source")
    return tensor if source is None else source


def _set_note(tensor: Tensor, name: str, value: Any, dependency: Tensor) -> Tensor:
    """Attach `value` to `tensor` until it or `dependency` is modified, and return `tensor`."""
    versions = tensor._version, dependency._version
    vars(tensor)[f"_note_{name}"] = value, dependency, versions
    return tensor


def _get_note(tensor: Tensor, name: str) -> Any:
    value, dependency, versions = vars(tensor).get(f"_note_{name}", (None, tensor, None))
    return value if versions == (tensor._version, dependency._version) else None
