"""The sparse-input neural network (Feng and Simon, 2017): a lasso penalty on the first layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Generator, Tensor

from xaudit.arrays import BoolArray, FloatArray
from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkEstimator,
    NetworkRegressorMixin,
)
from xaudit.interpretable.network import Criterion, Linear, Network, build_perceptron
from xaudit.validation import check_non_negative

# A column's penalty grows logarithmically beyond this norm, which keeps strong effects unbiased.
PENALTY_SCALE = 0.5
# The penalty starts at zero: a column with no linear effect has no gradient once it is removed.
MAX_WARMUP_STEP_COUNT = 100


class SparseInputNetwork(Network):
    """A perceptron with a reweighted sparse group lasso on its first layer."""

    def __init__(
        self,
        layer_sizes: list[int],
        alpha: float,
        l1_ratio: float,
        warmup_step_count: float,
        generator: Generator,
    ) -> None:
        super().__init__()
        self.first_layer = Linear(layer_sizes[0], layer_sizes[1], generator)
        self.other_layers = build_perceptron(layer_sizes[1:], generator)
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.warmup_step_count = warmup_step_count
        self.step_count = 0

    def forward(self, inputs: Tensor) -> Tensor:
        return self.other_layers(self.first_layer(inputs).relu())

    def compute_lasso_penalties(self) -> Tensor:
        """Return each column's sparse group lasso norm, of shape (column_count, 1)."""
        weight = self.first_layer.weight
        l1_norms = weight.abs().sum(1, keepdim=True)
        return self.l1_ratio * l1_norms + (1 - self.l1_ratio) * weight.norm(dim=1, keepdim=True)

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        loss = super().compute_loss(criterion, *batch)
        if self.training:  # the proximal step minimizes the penalty
            return loss
        penalties = PENALTY_SCALE * (self.compute_lasso_penalties() / PENALTY_SCALE).log1p()
        return loss + self.alpha * penalties.sum()

    def apply_proximal_step(self, get_step_sizes: Callable[[Tensor], Tensor]) -> None:
        weight = self.first_layer.weight
        self.step_count += 1
        alpha = self.alpha * min(self.step_count / self.warmup_step_count, 1) ** 2
        alphas = alpha / (1 + self.compute_lasso_penalties() / PENALTY_SCALE)
        step_sizes = get_step_sizes(weight)
        weight.copy_(weight.sign() * (weight.abs() - self.l1_ratio * alphas * step_sizes).relu())
        group_alphas = (1 - self.l1_ratio) * alphas
        # The condition for zero is exact. The shrinkage is exact for equal step sizes.
        is_selected = (weight / step_sizes).norm(dim=1, keepdim=True) > group_alphas
        shrinkage = (1 - group_alphas * step_sizes / weight.norm(dim=1, keepdim=True)).relu()
        weight.copy_(torch.where(is_selected, weight * shrinkage, 0))
        # Later layers keep a fixed norm, or they would grow while the first shrinks and so evade
        # the penalty. The paper's ridge penalty instead makes a constant network a local minimum.
        for layer in self.other_layers:
            if isinstance(layer, Linear):
                input_count, output_count = layer.weight.shape
                unit_norms = layer.weight.norm(dim=1, keepdim=True)
                layer.weight.mul_((output_count / input_count) ** 0.5 / unit_norms)


@dataclass(kw_only=True, repr=False, eq=False)
class SparseInputModel(NetworkEstimator):
    """A perceptron in which all the weights of an unselected column are exactly zero.

    Args:
        alpha: Weight of the first layer's penalty, times the square root of the row count. A
            higher one selects fewer columns.
        l1_ratio: The element-wise lasso's share of that penalty, in [0, 1). The rest
            is the group lasso, with one group per column.
    """

    learning_rate: float = 0.03
    alpha: float = 0.7
    l1_ratio: float = 0.1

    @property
    def feature_importances_(self) -> FloatArray:
        """The norm of each standardized column's first-layer weights, of shape (column_count,)."""
        check_is_fitted(self, "network_")
        return np.linalg.norm(self.network_.first_layer.weight.numpy(), axis=1)

    @property
    def support_(self) -> BoolArray:
        """Whether each column is selected, of shape (column_count,)."""
        return self.feature_importances_ > 0

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report `feature_importances_` as the importances of every row."""
        row_count = len(self._standardize_inputs(X))
        values = np.tile(self.feature_importances_, (row_count, 1))
        return self._build_explanation(values, "importance")

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("alpha", self.alpha)
        check_non_negative("l1_ratio", self.l1_ratio, upper_bound=1)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        row_count, column_count = inputs.shape
        layer_sizes = [column_count, *self.hidden_layer_sizes, output_count]
        alpha = self.alpha / row_count**0.5
        warmup_step_count = min(MAX_WARMUP_STEP_COUNT, self.max_iter / 2)
        return SparseInputNetwork(layer_sizes, alpha, self.l1_ratio, warmup_step_count, generator)


class SparseInputClassifier(NetworkClassifierMixin, SparseInputModel):
    """A classifier whose logits are a `SparseInputModel`."""


class SparseInputRegressor(NetworkRegressorMixin, SparseInputModel):
    """A regressor whose predictions are a `SparseInputModel`."""
