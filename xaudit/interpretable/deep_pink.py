"""DeepPINK (Lu et al., 2018): feature selection with a controlled false discovery rate."""

import warnings
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np
import torch
from sklearn.feature_selection import SelectorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Generator, Tensor, nn

from xaudit.arrays import BoolArray, FloatArray
from xaudit.errors import InputError
from xaudit.interpretable.base import NetworkEstimator, apply_in_batches
from xaudit.interpretable.knockoffs import check_gaussian, compute_threshold, sample_knockoffs
from xaudit.interpretable.network import Criterion, Network, PerceptronNetwork, compute_jacobian
from xaudit.random_state import create_rng, draw_seed
from xaudit.validation import check_non_negative, check_positive

_MAX_CLASS_COUNT = 10  # a numeric y with more distinct values is a regression target


class PairedInputNetwork(PerceptronNetwork):
    """A perceptron on one weighted sum of each column and its knockoff.

    Its inputs have the shape (row_count, 2 * column_count), with the knockoffs last.
    """

    def __init__(self, layer_sizes: list[int], l1_penalty: float, generator: Generator) -> None:
        super().__init__(layer_sizes, generator)
        # Equal initial weights make training symmetric in a column and its knockoff.
        self.filter_weights = nn.Parameter(
            torch.full((2, layer_sizes[0]), 0.5, dtype=torch.float32)
        )
        self.l1_penalty = l1_penalty

    def forward(self, inputs: Tensor) -> Tensor:
        return self.perceptron(self._apply_filter(inputs))

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        weights = [value for name, value in self.named_parameters() if "weight" in name]
        penalty = sum(weight.abs().sum() for weight in weights)
        return super().compute_loss(criterion, *batch) + self.l1_penalty * penalty

    def compute_statistics(self, inputs: Tensor) -> Tensor:
        """Subtract the knockoffs' squared gradients from the columns', for each row."""
        jacobian = compute_jacobian(self.perceptron, self._apply_filter(inputs))
        column_weights, knockoff_weights = self.filter_weights.square()
        return jacobian.square().sum(-1) * (column_weights - knockoff_weights)

    def _apply_filter(self, inputs: Tensor) -> Tensor:
        return (inputs.unflatten(1, (2, -1)) * self.filter_weights).sum(1)


@dataclass(kw_only=True, repr=False, eq=False)
class DeepPinkSelector(SelectorMixin, NetworkEstimator):
    """Selects the columns that y depends on, given the other columns.

    The guarantee assumes independent, multivariate Gaussian rows of X, and nothing about y.

    Args:
        false_discovery_rate: The bound on the expected fraction of irrelevant columns among the
            selected ones. A selection is empty or has at least 1 / false_discovery_rate columns.
        l1_penalty: Weight of the network's L1 norm in the loss, in units of
            sqrt(2 * log(2 * column_count) / row_count).

    Attributes:
        statistics_: Each column's importance minus its knockoff's, of shape (column_count,).
        threshold_: The smallest statistic that is selected; infinite if none is.
    """

    false_discovery_rate: float = 0.1
    l1_penalty: float = 0.01
    max_iter: int = 300
    validation_fraction: float = 0

    def fit(self, X: Any, y: Any) -> Self:
        """Sample knockoffs, train the network and set the threshold.

        Args:
            X: Finite numbers, of shape (row_count, column_count), with row_count greater than
                2 * column_count.
            y: Labels or targets, of shape (row_count,).

        Returns:
            This selector.
        """
        inputs, targets = self._prepare_training_data(X, y)
        self._check_inputs(inputs)
        knockoffs = sample_knockoffs(inputs, create_rng(draw_seed(self.random_state), "knockoffs"))
        self.statistics_ = self._compute_statistics(np.hstack([inputs, knockoffs]), targets)
        self.threshold_ = compute_threshold(self.statistics_, self.false_discovery_rate)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _compute_statistics(self, paired_inputs: FloatArray, targets: FloatArray) -> FloatArray:
        """Train the network on columns and knockoffs, and return (column_count,) statistics."""
        self._fit_network(paired_inputs, targets)
        return apply_in_batches(self.network_.compute_statistics, paired_inputs).mean(axis=0)

    def _get_support_mask(self) -> BoolArray:
        check_is_fitted(self, "threshold_")
        return self.statistics_ >= self.threshold_

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_positive("false_discovery_rate", self.false_discovery_rate)
        check_non_negative("false_discovery_rate", self.false_discovery_rate, upper_bound=1)
        check_non_negative("l1_penalty", self.l1_penalty)

    def _check_inputs(self, inputs: FloatArray) -> None:
        """Refuse standardized inputs on which the false discovery rate isn't controlled."""
        row_count, column_count = inputs.shape
        if row_count <= 2 * column_count:
            raise InputError(
                f"X has {row_count} sample(s), but knockoffs of {column_count} columns need more "
                f"than {2 * column_count}. Pass more rows or fewer columns."
            )
        min_column_count = ceil(1 / self.false_discovery_rate)
        if column_count < min_column_count:  # the selection is empty under any distribution
            warnings.warn(
                f"false_discovery_rate={self.false_discovery_rate} selects at least "
                f"{min_column_count} columns or none, but X has {column_count}. Pass a higher one.",
                stacklevel=3,
            )
            return
        default_names = [f"x{index}" for index in range(column_count)]
        check_gaussian(inputs, list(getattr(self, "feature_names_in_", default_names)))

    def _encode_targets(self, y: np.ndarray) -> FloatArray:
        labels, label_indices = np.unique(y, return_inverse=True)
        is_categorical = isinstance(labels[0], str) or len(labels) <= _MAX_CLASS_COUNT
        targets = np.eye(len(labels))[label_indices] if is_categorical else y[:, None]
        return StandardScaler().fit_transform(targets)

    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(-1) / 2

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        row_count, input_count = inputs.shape
        l1_penalty = self.l1_penalty * (2 * np.log(input_count) / row_count) ** 0.5
        layer_sizes = [input_count // 2, *self.hidden_layer_sizes, output_count]
        return PairedInputNetwork(layer_sizes, l1_penalty, generator)
