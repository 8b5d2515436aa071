"""The contextual explanation network (Al-Shedivat et al., 2020), with a dictionary of models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkRegressorMixin,
    apply_in_batches,
)
from xaudit.interpretable.local_linear import LocalLinearModel, LocalLinearNetwork
from xaudit.interpretable.network import Criterion, Linear, Network, build_perceptron
from xaudit.validation import check_integer, check_non_negative


class ContextualNetwork(LocalLinearNetwork):
    """An encoder of the context gives the weights of a convex combination of linear models."""

    def __init__(
        self,
        context_indices: list[int],
        is_regressor: Tensor,
        encoder: torch.nn.Module,
        dictionary: Linear,
        alpha: float,
    ) -> None:
        super().__init__()
        self.context_indices = context_indices
        self.is_regressor = is_regressor
        self.encoder = encoder
        self.dictionary = dictionary
        self.alpha = alpha

    def compute_mixture_weights(self, inputs: Tensor) -> Tensor:
        """Return weights of shape (row_count, component_count) that sum to 1 in each row."""
        return self.encoder(inputs[:, self.context_indices]).softmax(1)

    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        coefficients = self.dictionary.weight * self.is_regressor[:, None]
        return torch.tensordot(self.compute_mixture_weights(inputs), coefficients, 1)

    def compute_intercepts(self, inputs: Tensor) -> Tensor:
        return self.compute_mixture_weights(inputs) @ self.dictionary.bias[:, 0]

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        penalty = self.dictionary.weight.square().sum(1).mean()
        return super().compute_loss(criterion, *batch) + self.alpha * penalty


@dataclass(kw_only=True, repr=False, eq=False)
class ContextualExplanationModel(LocalLinearModel):
    """A linear model for each row, mixed from a few shared ones according to the row's context.

    Args:
        context_columns: Names or indices of the columns that only set the mixture, and have no
            coefficient. With None, every column is both context and regressor.
        component_count: The number of shared linear models.
        alpha: Weight of their mean squared norm in the loss, relative to the sum over rows.
    """

    context_columns: int | str | Sequence[int | str] | None = None
    component_count: int = 4
    alpha: float = 5.0

    def compute_mixture_weights(self, X: Any) -> FloatArray:
        """Return each shared model's weight, of shape (row_count, component_count)."""
        inputs = self._standardize_inputs(X)
        return apply_in_batches(self.network_.compute_mixture_weights, inputs)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_integer("component_count", self.component_count)
        check_non_negative("alpha", self.alpha)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        row_count, column_count = inputs.shape
        context_indices = list(range(column_count))
        is_regressor = torch.ones(column_count, dtype=torch.bool)
        if self.context_columns is not None:
            context_indices = self._find_column_indices("context_columns", self.context_columns)
            if not context_indices:
                raise InputError("context_columns is empty. Pass at least one column, or None.")
            is_regressor[context_indices] = False
        layer_sizes = [len(context_indices), *self.hidden_layer_sizes, self.component_count]
        encoder = build_perceptron(layer_sizes, generator)
        dictionary = Linear(column_count, output_count, generator, (self.component_count,), 0.1)
        alpha = self.alpha / row_count
        return ContextualNetwork(context_indices, is_regressor, encoder, dictionary, alpha)


class ContextualExplanationClassifier(NetworkClassifierMixin, ContextualExplanationModel):
    """A classifier whose logits are a `ContextualExplanationModel`."""


class ContextualExplanationRegressor(NetworkRegressorMixin, ContextualExplanationModel):
    """A regressor whose predictions are a `ContextualExplanationModel`."""
