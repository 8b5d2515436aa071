"""The attentive mixture of experts (Schwab et al., 2019), with its Granger-causal loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkEstimator,
    NetworkRegressorMixin,
    apply_in_batches,
)
from xaudit.interpretable.network import Criterion, Linear, Network, build_perceptron
from xaudit.validation import check_non_negative

EXPERT_UNIT_COUNT = 8
MIN_ERROR_INCREASE = 1e-6


class AuxiliaryPredictor(nn.Module):
    """Predicts from all columns, and without each one, which a learned embedding then replaces."""

    def __init__(self, layer_sizes: list[int], generator: Generator) -> None:
        super().__init__()
        self.first_layer = Linear(layer_sizes[0], layer_sizes[1], generator)
        self.removal_embeddings = nn.Parameter(torch.zeros_like(self.first_layer.weight))
        self.other_layers = build_perceptron(layer_sizes[1:], generator)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (1 + column_count, row_count, output_count) outputs; the first has all columns."""
        hidden = self.first_layer(inputs)
        column_terms = inputs.T[:, :, None] * self.first_layer.weight[:, None]
        reduced_hidden = hidden - column_terms + self.removal_embeddings[:, None]
        return self.other_layers(torch.cat([hidden[None], reduced_hidden]).relu())


class AttentiveMixtureNetwork(Network):
    """One expert per column, weighted by attention over all experts' hidden states."""

    def __init__(self, layer_sizes: list[int], granger_weight: float, generator: Generator) -> None:
        super().__init__()
        column_count, *hidden_sizes, output_count = layer_sizes
        self.encoders = Linear(1, EXPERT_UNIT_COUNT, generator, (column_count,))
        self.experts = Linear(EXPERT_UNIT_COUNT, output_count, generator, (column_count,), 0.01)
        gate_sizes = [column_count * EXPERT_UNIT_COUNT, *hidden_sizes, column_count]
        self.gate = build_perceptron(gate_sizes, generator, activation=nn.Tanh)
        self.auxiliary = AuxiliaryPredictor(layer_sizes, generator)
        self.granger_weight = granger_weight

    def mix_experts(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and log attention weights of shape (row_count, column_count)."""
        hidden = self.encoders(inputs.T[:, :, None]).relu()
        scale = inputs.shape[1] ** 0.5  # keeps the effect of one step similar at any width
        log_attention = self.gate(hidden.transpose(0, 1).flatten(1) / scale).log_softmax(1)
        expert_outputs = self.experts(hidden) * scale
        return (log_attention.exp().T[:, :, None] * expert_outputs).sum(0), log_attention

    def compute_attention(self, inputs: Tensor) -> Tensor:
        """Return weights of shape (row_count, column_count) that sum to 1 in each row."""
        return self.mix_experts(inputs)[1].exp()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.mix_experts(inputs)[0]

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        inputs, targets = batch
        outputs, log_attention = self.mix_experts(inputs)
        loss = criterion(outputs, targets).mean()
        if not self.granger_weight:
            return loss
        errors = criterion(self.auxiliary(inputs), targets)
        error_increases = (errors[1:] - errors[0]).detach().clamp(min=MIN_ERROR_INCREASE).T
        importances = error_increases / error_increases.sum(1, keepdim=True)
        # Cross-entropy has the gradient of the KL divergence, which unlike it would be lowest
        # before training, when both distributions are uniform, and so mislead early stopping.
        granger_loss = -(importances * log_attention).sum(1).mean()
        return loss + self.granger_weight * (granger_loss + errors.mean())


@dataclass(kw_only=True, repr=False, eq=False)
class AttentiveMixtureModel(NetworkEstimator):
    """An attention-weighted sum of experts, each of which sees one column.

    Args:
        granger_weight: Weight of the loss that matches each attention weight to the increase in
            an auxiliary predictor's error without that column. With 0, attention is unconstrained.
    """

    granger_weight: float = 0.1

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report the attention weights as importances."""
        inputs = self._standardize_inputs(X)
        attention = apply_in_batches(self.network_.compute_attention, inputs)
        return self._build_explanation(attention, "importance")

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("granger_weight", self.granger_weight)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        layer_sizes = [inputs.shape[1], *self.hidden_layer_sizes, output_count]
        return AttentiveMixtureNetwork(layer_sizes, self.granger_weight, generator)


class AttentiveMixtureClassifier(NetworkClassifierMixin, AttentiveMixtureModel):
    """A classifier whose logits are an `AttentiveMixtureModel`."""


class AttentiveMixtureRegressor(NetworkRegressorMixin, AttentiveMixtureModel):
    """A regressor whose predictions are an `AttentiveMixtureModel`."""
