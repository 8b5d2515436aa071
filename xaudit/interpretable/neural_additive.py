"""The neural additive model (Agarwal et al., 2021): one small network per column."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Generator, Tensor

from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkEstimator,
    NetworkRegressorMixin,
    apply_in_batches,
)
from xaudit.interpretable.column_functions import ColumnFunctions
from xaudit.interpretable.network import Criterion, Network
from xaudit.validation import check_non_negative


class AdditiveNetwork(Network):
    """A sum of shape functions."""

    def __init__(self, shape_functions: ColumnFunctions, alpha: float) -> None:
        super().__init__()
        self.shape_functions = shape_functions
        self.alpha = alpha

    def forward(self, inputs: Tensor) -> Tensor:
        return self.shape_functions(inputs).sum(1)

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        inputs, targets = batch
        values = self.shape_functions(inputs)
        penalty = values.square().sum(1).mean()
        return criterion(values.sum(1), targets).mean() + self.alpha * penalty


@dataclass(kw_only=True, repr=False, eq=False)
class NeuralAdditiveModel(NetworkEstimator):
    """An intercept plus one shape function per column.

    Args:
        alpha: Weight of the squared shape values in the loss, relative to the sum over rows.

    Attributes:
        shape_means_: The training mean of each of the network's shape functions, of shape
            (column_count, output_count).
    """

    hidden_layer_sizes: tuple[int, ...] = (16,)
    alpha: float = 2.0

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report each shape function's value, centered on its training mean, as a contribution."""
        inputs = self._standardize_inputs(X)
        values = apply_in_batches(self.network_.shape_functions, inputs) - self.shape_means_
        return self._build_explanation(values, "contribution", self.shape_means_.sum(axis=0))

    def fit(self, X: Any, y: Any) -> Self:
        inputs, targets = self._prepare_training_data(X, y)
        self._fit_network(inputs, targets)
        self.shape_means_ = apply_in_batches(self.network_.shape_functions, inputs).mean(0)
        return self

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("alpha", self.alpha)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        layer_sizes = [*self.hidden_layer_sizes, output_count]
        shape_functions = ColumnFunctions(inputs.shape[1], layer_sizes, generator)
        return AdditiveNetwork(shape_functions, self.alpha / len(inputs))


class NeuralAdditiveClassifier(NetworkClassifierMixin, NeuralAdditiveModel):
    """A classifier whose logits are a `NeuralAdditiveModel`."""


class NeuralAdditiveRegressor(NetworkRegressorMixin, NeuralAdditiveModel):
    """A regressor whose predictions are a `NeuralAdditiveModel`."""
