"""A perceptron with a sparsity prior on its expected gradients (Erion et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import roots_sh_legendre
from torch import Generator, Tensor, nn

from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkEstimator,
    NetworkRegressorMixin,
    apply_in_batches,
)
from xaudit.interpretable.network import Criterion, Network, PerceptronNetwork, compute_jacobian
from xaudit.validation import check_integer, check_non_negative

_QUADRATURE_NODE_COUNT = 16
_INTEGRATION_BATCH_SIZE = 4  # rows, each of which has a gradient per node and baseline
_EPSILON = 1e-12


class AttributionPriorNetwork(PerceptronNetwork):
    """A smooth perceptron, so that quadrature integrates its gradients accurately.

    Attributes:
        baselines: The rows that attributions are relative to: (baseline_count, column_count).
    """

    baselines: Tensor

    def __init__(
        self, layer_sizes: list[int], baselines: Tensor, prior_weight: float, generator: Generator
    ) -> None:
        super().__init__(layer_sizes, generator, nn.SiLU)
        self.register_buffer("baselines", baselines)
        self.prior_weight = prior_weight

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        loss = super().compute_loss(criterion, *batch)
        if self.prior_weight == 0:
            return loss
        # Batches are shuffled, so the previous row is a random baseline, and a row's index gives
        # a uniformly random position on the path: one sample of expected gradients per row.
        inputs = batch[0]
        positions = (torch.arange(len(inputs), dtype=inputs.dtype)[:, None] + 0.5) / len(inputs)
        attributions = self._sample_attributions(inputs, inputs.roll(1, 0), positions)
        return loss - self.prior_weight * compute_gini(attributions.abs().mean((0, 2)))

    def compute_expected_gradients(self, inputs: Tensor) -> Tensor:
        """Integrate over all baselines, and return (row_count, column_count, output_count)."""
        nodes, weights = map(inputs.new_tensor, roots_sh_legendre(_QUADRATURE_NODE_COUNT))
        integrals = []
        for batch in inputs.split(_INTEGRATION_BATCH_SIZE):
            samples = self._sample_attributions(
                batch[:, None, None], self.baselines, nodes[:, None, None]
            )
            integrals.append(torch.einsum("n,rnbco->rco", weights, samples) / len(self.baselines))
        values = torch.cat(integrals)
        # The quadrature error is divided by magnitude, so that the values add up to the output.
        errors = self(inputs) - self(self.baselines).mean(0) - values.sum(1)
        return values + errors[:, None] * nn.functional.normalize(values.abs(), p=1, dim=1)

    def _sample_attributions(self, inputs: Tensor, baselines: Tensor, positions: Tensor) -> Tensor:
        """Multiply the gradients at `positions` in [0, 1] along each path by its displacement."""
        displacements = inputs - baselines
        jacobian = compute_jacobian(self, baselines + positions * displacements, self.training)
        return displacements[..., None] * jacobian


def compute_gini(magnitudes: Tensor) -> Tensor:
    """Return the Gini coefficient of (count,) magnitudes: 0 if all are equal, at most 1."""
    count = len(magnitudes)
    rank_weights = 2 * torch.arange(1, count + 1) - count - 1
    return (rank_weights * magnitudes.sort().values).sum() / (count * magnitudes.sum() + _EPSILON)


@dataclass(kw_only=True, repr=False, eq=False)
class AttributionPriorModel(NetworkEstimator):
    """A perceptron whose loss rewards attributions that are concentrated on few columns.

    Args:
        prior_weight: Weight of the Gini coefficient of the columns' mean absolute expected
            gradients, which is subtracted from the loss. With 0, this is a plain perceptron.
        baseline_count: The number of training rows that `explain_predictions` averages over.
    """

    prior_weight: float = 0.2
    baseline_count: int = 32

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report expected gradients, as contributions relative to the baselines' mean output."""
        inputs = self._standardize_inputs(X)
        values = apply_in_batches(self.network_.compute_expected_gradients, inputs)
        base_values = self.network_(self.network_.baselines).mean(0).numpy()
        return self._build_explanation(values, "contribution", base_values)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_non_negative("prior_weight", self.prior_weight)
        check_integer("baseline_count", self.baseline_count)

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        layer_sizes = [inputs.shape[1], *self.hidden_layer_sizes, output_count]
        baselines = inputs[torch.randperm(len(inputs), generator=generator)[: self.baseline_count]]
        return AttributionPriorNetwork(layer_sizes, baselines, self.prior_weight, generator)


class AttributionPriorClassifier(NetworkClassifierMixin, AttributionPriorModel):
    """A classifier whose logits are an `AttributionPriorModel`."""


class AttributionPriorRegressor(NetworkRegressorMixin, AttributionPriorModel):
    """A regressor whose predictions are an `AttributionPriorModel`."""
