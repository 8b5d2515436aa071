"""The varying-coefficient model (Hastie and Tibshirani, 1993), with neural coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import chi2, rankdata
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Generator, Tensor, nn

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.errors import InputError
from xaudit.interpretable.base import NetworkClassifierMixin, NetworkRegressorMixin
from xaudit.interpretable.column_functions import ColumnFunctions
from xaudit.interpretable.local_linear import LocalLinearModel, LocalLinearNetwork
from xaudit.interpretable.network import Criterion, Network
from xaudit.validation import check_non_negative

SIGNIFICANCE_LEVEL = 0.01  # for selecting any spurious effect modifier
FREQUENCY_COUNT = 3


class VaryingCoefficientNetwork(LocalLinearNetwork):
    """Each coefficient is a small network of one column, its effect modifier."""

    def __init__(
        self, modifier_indices: IntArray, layer_sizes: list[int], alpha: float, generator: Generator
    ) -> None:
        super().__init__()
        self.modifier_indices = modifier_indices.tolist()
        self.coefficients = ColumnFunctions(len(modifier_indices), layer_sizes, generator)
        self.intercept = nn.Parameter(torch.zeros(layer_sizes[-1], dtype=torch.float32))
        self.alpha = alpha

    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        return self.coefficients(inputs[:, self.modifier_indices])

    def compute_intercepts(self, inputs: Tensor) -> Tensor:
        return self.intercept.expand(len(inputs), -1)

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        inputs, targets = batch
        contributions = self.compute_contributions(inputs)
        losses = criterion(self.intercept + contributions.sum(1), targets)
        return losses.mean() + self.alpha * contributions.square().sum(1).mean()


@dataclass(kw_only=True, repr=False, eq=False)
class VaryingCoefficientModel(LocalLinearModel):
    """A linear model in which each coefficient is a function of one column, its effect modifier.

    Args:
        effect_modifiers: A column's name or index, for all coefficients, or one for each column.
            With None, it is the column with the most significant interaction, or else the
            coefficient's own column.
        alpha: Weight of the squared contributions in the loss, relative to the sum over rows.

    Attributes:
        modifier_indices_: Each column's effect modifier, of shape (column_count,).
    """

    hidden_layer_sizes: tuple[int, ...] = (16,)
    effect_modifiers: int | str | Sequence[int | str] | None = None
    alpha: float = 5.0

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("alpha", self.alpha)

    def _prepare_training_data(self, X: Any, y: Any) -> tuple[FloatArray, FloatArray]:
        inputs, targets = super()._prepare_training_data(X, y)
        if self.effect_modifiers is None:
            residuals = _compute_linear_residuals(inputs, targets, is_classifier(self))
            self.modifier_indices_ = _select_effect_modifiers(inputs, residuals)
            return inputs, targets
        indices = self._find_column_indices("effect_modifiers", self.effect_modifiers)
        if len(indices) not in (1, self.n_features_in_):
            raise InputError(
                f"effect_modifiers has {len(indices)} items, but X has {self.n_features_in_} "
                "columns. Pass one effect modifier, or one for each column."
            )
        self.modifier_indices_ = np.full(self.n_features_in_, indices)
        return inputs, targets

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        layer_sizes = [*self.hidden_layer_sizes, output_count]
        alpha = self.alpha / len(inputs)
        return VaryingCoefficientNetwork(self.modifier_indices_, layer_sizes, alpha, generator)


class VaryingCoefficientClassifier(NetworkClassifierMixin, VaryingCoefficientModel):
    """A classifier whose logits are a `VaryingCoefficientModel`."""


class VaryingCoefficientRegressor(NetworkRegressorMixin, VaryingCoefficientModel):
    """A regressor whose predictions are a `VaryingCoefficientModel`."""


def _compute_linear_residuals(
    inputs: FloatArray, targets: FloatArray, is_classification: bool
) -> FloatArray:
    """Return a linear or logistic model's residuals, of shape (row_count, output_count)."""
    if not is_classification:
        return targets - Ridge().fit(inputs, targets).predict(inputs).reshape(targets.shape)
    output_count = targets.shape[1]
    class_indices = targets[:, 0] if output_count == 1 else targets.argmax(axis=1)
    classifier = LogisticRegression(max_iter=1000).fit(inputs, class_indices)
    return targets - classifier.predict_proba(inputs)[:, -output_count:]


def _select_effect_modifiers(inputs: FloatArray, residuals: FloatArray) -> IntArray:
    """Select each column's effect modifier by score tests on the residuals of a linear model.

    Args:
        inputs: Standardized, of shape (row_count, column_count).
        residuals: Shape (row_count, output_count).

    Returns:
        For each column, the modifier whose interaction with it is most significant, or the column
        itself if none is significant after a Bonferroni correction.
    """
    # Cosines of a modifier's ranks span its smooth functions, and are bounded.
    quantiles = (rankdata(inputs, axis=0) - 0.5) / len(inputs)
    bases = np.cos(np.pi * np.arange(1, FREQUENCY_COUNT + 1)[:, None, None] * quantiles)
    bases -= bases.mean(axis=1, keepdims=True)
    statistics = np.zeros((inputs.shape[1], inputs.shape[1]))
    for output_residuals in residuals.T:
        gradients = inputs.T * output_residuals
        squared_scores = safe_divide((gradients @ bases) ** 2, gradients**2 @ bases**2, 0)
        statistics = np.maximum(statistics, squared_scores.max(axis=0))
    test_count = statistics.size * FREQUENCY_COUNT * residuals.shape[1]
    threshold = chi2.isf(SIGNIFICANCE_LEVEL / test_count, 1)
    is_significant = statistics.max(axis=1) > threshold
    return np.where(is_significant, statistics.argmax(axis=1), np.arange(inputs.shape[1]))
