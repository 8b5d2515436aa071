"""The self-explaining neural network (Alvarez-Melis and Jaakkola, 2018) on raw columns."""

from dataclasses import dataclass

from torch import Generator, Tensor, nn

from xaudit.interpretable.base import NetworkClassifierMixin, NetworkRegressorMixin
from xaudit.interpretable.local_linear import LocalLinearModel, LocalLinearNetwork
from xaudit.interpretable.network import (
    Criterion,
    Linear,
    Network,
    build_perceptron,
    compute_jacobian,
)
from xaudit.validation import check_non_negative


class SelfExplainingNetwork(LocalLinearNetwork):
    """The coefficients are those of a linear model, plus a perceptron of all columns."""

    def __init__(
        self, linear: Linear, perceptron: nn.Module, robustness_weight: float, alpha: float
    ) -> None:
        super().__init__()
        self.linear = linear
        self.perceptron = perceptron
        self.robustness_weight = robustness_weight
        self.alpha = alpha

    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        deviations = self.perceptron(inputs).unflatten(1, self.linear.weight.shape)
        return self.linear.weight + deviations / inputs.shape[1] ** 0.5

    def compute_intercepts(self, inputs: Tensor) -> Tensor:
        return self.linear.bias.expand(len(inputs), -1)

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        inputs, targets = batch
        coefficients = self.compute_coefficients(inputs)
        contributions = coefficients * inputs[:, :, None]
        outputs = self.linear.bias + contributions.sum(1)
        penalty = contributions.square().sum(1).mean()
        loss = criterion(outputs, targets).mean() + self.alpha * penalty
        if not self.robustness_weight:
            return loss
        gradients = compute_jacobian(self, inputs, is_differentiable=True)
        distances = (gradients - coefficients).norm(dim=1)
        return loss + self.robustness_weight * distances.mean()


@dataclass(kw_only=True, repr=False, eq=False)
class SelfExplainingModel(LocalLinearModel):
    """A linear model whose coefficients depend on the whole row and approximate its gradient.

    Args:
        robustness_weight: Weight in the loss of the distance between coefficients and gradient.
        alpha: Weight of the squared contributions in the loss, relative to the sum over rows.
    """

    robustness_weight: float = 0.01
    alpha: float = 5.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("robustness_weight", self.robustness_weight)
        check_non_negative("alpha", self.alpha)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        row_count, column_count = inputs.shape
        linear = Linear(column_count, output_count, generator, gain=0.01)
        layer_sizes = [column_count, *self.hidden_layer_sizes, column_count * output_count]
        perceptron = build_perceptron(layer_sizes, generator, activation=nn.Tanh)
        alpha = self.alpha / row_count
        return SelfExplainingNetwork(linear, perceptron, self.robustness_weight, alpha)


class SelfExplainingClassifier(NetworkClassifierMixin, SelfExplainingModel):
    """A classifier whose logits are a `SelfExplainingModel`."""


class SelfExplainingRegressor(NetworkRegressorMixin, SelfExplainingModel):
    """A regressor whose predictions are a `SelfExplainingModel`."""
