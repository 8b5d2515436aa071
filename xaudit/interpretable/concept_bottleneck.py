"""The concept bottleneck model (Koh et al., 2020): a linear model of predicted concepts."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array
from torch import Generator, Tensor, nn

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.interpretable.base import (
    NetworkClassifierMixin,
    NetworkEstimator,
    NetworkRegressorMixin,
    apply_in_batches,
    compute_probabilities,
    drop_single_output,
)
from xaudit.interpretable.network import (
    Criterion,
    Linear,
    Network,
    PerceptronNetwork,
    build_perceptron,
)


class BottleneckNetwork(Network):
    """A perceptron that predicts standardized concepts, followed by a linear head.

    Args:
        layer_sizes: The unit counts of the input, each hidden layer, the concepts and the output.
        binary_levels: The standardized values of 0 and 1, of shape (2, concept_count); zeros for a
            continuous concept.
        generator: Source of the initial parameters.
    """

    binary_levels: Tensor

    def __init__(self, layer_sizes: list[int], binary_levels: Tensor, generator: Generator) -> None:
        super().__init__()
        self.encoder = build_perceptron(layer_sizes[:-1], generator)
        self.head = Linear(layer_sizes[-2], layer_sizes[-1], generator, gain=0.01)
        self.register_buffer("binary_levels", binary_levels)

    def predict_concepts(self, inputs: Tensor) -> Tensor:
        """Return each concept's expected value, of shape (row_count, concept_count)."""
        return self._convert_scores(self.encoder(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.predict_concepts(inputs))

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        inputs, targets, concepts = batch
        is_labeled = ~concepts.isnan()
        scores = self.encoder(inputs)
        # The task's gradient never reaches the encoder, which would otherwise leak the target.
        concepts = torch.where(is_labeled, concepts, self._convert_scores(scores).detach())
        low, high = self.binary_levels
        cross_entropies = nn.functional.softplus(scores) - scores * (concepts > (low + high) / 2)
        concept_losses = torch.where(low < high, cross_entropies, (scores - concepts).square() / 2)
        task_losses = criterion(self.head(concepts), targets)
        return (task_losses + (concept_losses * is_labeled).sum(1)).mean()

    def _convert_scores(self, scores: Tensor) -> Tensor:
        low, high = self.binary_levels
        return torch.where(low < high, low + (high - low) * scores.sigmoid(), scores)


@dataclass(kw_only=True, repr=False, eq=False)
class ConceptBottleneckModel(NetworkEstimator):
    """Predicts concepts from the columns, and the target from the concepts alone.

    The head is trained on the concepts' labels, so a correction at prediction time has the effect
    that the concept has in the training data.

    Attributes:
        concept_names_: The column names of `concepts`, or "c0", "c1" and so on.
        concept_coef_: The head's weight of each concept, of shape (concept_count, output_count).
        concept_intercept_: The head's intercepts, of shape (output_count,).
    """

    def fit(self, X: Any, y: Any, concepts: Any = None) -> Self:
        """Fit the concepts and the head.

        Args:
            X: Finite numbers, of shape (row_count, column_count).
            y: Labels or targets, as for `NetworkEstimator.fit`.
            concepts: Shape (row_count, concept_count), with NaN for a missing label. A column of
                0 and 1 is a binary concept, and any other is continuous. Without concepts, the
                model is a plain perceptron, and its concept methods raise `InputError`.

        Returns:
            This estimator.
        """
        inputs, targets = self._prepare_training_data(X, y)
        self.concept_names_: list[Any] = []
        if concepts is None:
            return self._fit_network(inputs, targets)
        labels = _convert_concepts(concepts, len(inputs))
        default_names = [f"c{index}" for index in range(labels.shape[1])]
        self.concept_names_ = list(getattr(concepts, "columns", default_names))
        is_constant = ~(np.fmax.reduce(labels) > np.fmin.reduce(labels))
        if is_constant.any():
            names = [self.concept_names_[index] for index in np.flatnonzero(is_constant)]
            raise InputError(
                f"Each of concepts needs two distinct labels, but {format_list(names)} has fewer. "
                "Drop that column."
            )
        self._is_binary = (np.isin(labels, [0, 1]) | np.isnan(labels)).all(axis=0)
        self._concept_scaler = scaler = StandardScaler().fit(labels)
        self._fit_network(inputs, targets, scaler.transform(labels))
        head = self.network_.head
        self.concept_coef_ = head.weight.numpy() * self.output_scale_ / scaler.scale_[:, None]
        mean_outputs = self.output_offset_ + self.output_scale_ * head.bias.numpy()[0]
        self.concept_intercept_ = mean_outputs - scaler.mean_ @ self.concept_coef_
        return self

    def predict_concepts(self, X: Any, concepts: Any = None) -> FloatArray:
        """Predict the concepts, and apply interventions.

        Args:
            X: Shape (row_count, column_count).
            concepts: Corrected values of shape (row_count, concept_count), in the column order of
                `fit`. NaN keeps the predicted value.

        Returns:
            Shape (row_count, concept_count); a probability for a binary concept.
        """
        inputs = self._standardize_inputs(X)
        if not self.concept_names_:
            raise InputError("This model was fitted without concepts. Call fit(X, y, concepts).")
        standardized = apply_in_batches(self.network_.predict_concepts, inputs)
        values = self._concept_scaler.inverse_transform(standardized)
        values = np.where(self._is_binary, values.clip(0, 1), values)  # removes rounding errors
        if concepts is None:
            return values
        corrections = _convert_concepts(concepts, len(inputs))
        has_expected_shape = corrections.shape == values.shape
        default_names = self.concept_names_ if has_expected_shape else range(corrections.shape[1])
        names = list(getattr(concepts, "columns", default_names))
        if names != self.concept_names_:
            raise InputError(
                f"concepts must have the columns {format_list(self.concept_names_)} in this order, "
                f"but has {format_list(names)}. "
                "Pass NaN for a concept that isn't corrected."
            )
        is_invalid = self._is_binary & ((corrections < 0) | (corrections > 1))
        if is_invalid.any():
            raise InputError(
                f"concepts has the value {corrections[is_invalid][0]:g} for a binary concept. Pass "
                "a probability in [0, 1], or NaN."
            )
        return np.where(np.isnan(corrections), values, corrections)

    def _compute_outputs(self, X: Any, concepts: Any = None) -> FloatArray:
        if concepts is None:
            return super()._compute_outputs(X)
        return self.predict_concepts(X, concepts) @ self.concept_coef_ + self.concept_intercept_

    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        layer_sizes = [inputs.shape[1], *self.hidden_layer_sizes]
        if not self.concept_names_:
            return PerceptronNetwork([*layer_sizes, output_count], generator)
        concept_count = len(self.concept_names_)
        levels = self._concept_scaler.transform(np.outer([0, 1], np.ones(concept_count)))
        binary_levels = inputs.new_tensor(levels * self._is_binary)
        return BottleneckNetwork(
            [*layer_sizes, concept_count, output_count], binary_levels, generator
        )


class ConceptBottleneckClassifier(NetworkClassifierMixin, ConceptBottleneckModel):
    """A classifier whose logits are a `ConceptBottleneckModel`.

    Its prediction methods take interventions as `concepts`, as `predict_concepts` does.
    """

    def decision_function(self, X: Any, concepts: Any = None) -> FloatArray:
        return drop_single_output(self._compute_outputs(X, concepts))

    def predict_proba(self, X: Any, concepts: Any = None) -> FloatArray:
        return compute_probabilities(self._compute_outputs(X, concepts))

    def predict(self, X: Any, concepts: Any = None) -> np.ndarray:
        class_indices = self.predict_proba(X, concepts).argmax(axis=1)
        return self.classes_[class_indices]


class ConceptBottleneckRegressor(NetworkRegressorMixin, ConceptBottleneckModel):
    """A regressor whose predictions are a `ConceptBottleneckModel`.

    `predict` takes interventions as `concepts`, as `predict_concepts` does.
    """

    def predict(self, X: Any, concepts: Any = None) -> FloatArray:
        return drop_single_output(self._compute_outputs(X, concepts))


def _convert_concepts(concepts: Any, row_count: int) -> FloatArray:
    """Validate concept values, and return them with the shape (row_count, concept_count)."""
    values = check_array(
        concepts, dtype=np.float64, ensure_all_finite="allow-nan", input_name="concepts"
    )
    if len(values) != row_count:
        raise InputError(
            f"concepts has {len(values)} rows, but X has {row_count}. Pass one row per row of X."
        )
    return values
