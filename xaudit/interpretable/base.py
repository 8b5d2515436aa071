"""The scikit-learn interface of all networks: a base class, and a mixin per prediction task.

A model is a dataclass that extends `NetworkEstimator` with its parameters and `_build_network`.
Its public estimators combine that with `NetworkClassifierMixin` or `NetworkRegressorMixin`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Generator, Tensor

from xaudit.arrays import FloatArray, iter_slices
from xaudit.errors import InputError
from xaudit.interpretable.network import Network
from xaudit.interpretable.training import TrainingParameters, train_network
from xaudit.models.pytorch.parameters import group_parameters, randomize_parameters
from xaudit.random_state import draw_seed
from xaudit.validation import check_integer

PREDICTION_BATCH_SIZE = 1024


@dataclass(kw_only=True, repr=False, eq=False)
class NetworkEstimator(TrainingParameters, BaseEstimator, ABC):
    """A network on standardized numeric columns. It trains in float32 and predicts in float64.

    Args:
        hidden_layer_sizes: The number of units in each hidden layer.
        random_state: An integer, a `RandomState`, or None for fresh entropy. The global random
            state is never used.

    Attributes:
        network_: The fitted module.
        input_mean_: Each column's training mean, of shape (column_count,).
        input_scale_: Each column's training standard deviation. It is infinite for a constant
            column, whose untrained weights then have no effect.
        output_offset_: Shape (output_count,). The logits or predictions are
            `output_offset_ + output_scale_ * network_(standardized inputs)`.
        output_scale_: Shape (output_count,); 0 for a constant target.
        n_iter_: The number of steps that ran.
    """

    hidden_layer_sizes: tuple[int, ...] = (32,)
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the network.

        Args:
            X: Finite numbers, of shape (row_count, column_count).
            y: Labels or targets, of shape (row_count,). A regressor also takes
                (row_count, output_count).

        Returns:
            This estimator.
        """
        return self._fit_network(*self._prepare_training_data(X, y))

    @abstractmethod
    def _build_network(self, inputs: Tensor, output_count: int, generator: Generator) -> Network:
        """Build the untrained network for standardized (row_count, column_count) inputs."""

    @abstractmethod
    def _encode_targets(self, y: np.ndarray) -> FloatArray:
        """Set the output attributes, and return targets of shape (row_count, output_count)."""

    @abstractmethod
    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the prediction task's `Criterion` on the network's outputs."""

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if not isinstance(self.hidden_layer_sizes, tuple | list) or not self.hidden_layer_sizes:
            raise InputError(
                "hidden_layer_sizes must be a non-empty tuple of integers, not "
                f"{self.hidden_layer_sizes!r}. Pass, for example, (32,)."
            )
        for unit_count in self.hidden_layer_sizes:
            check_integer("Each of hidden_layer_sizes", unit_count)

    def _prepare_training_data(self, X: Any, y: Any) -> tuple[FloatArray, FloatArray]:
        """Validate the parameters and data, and return standardized inputs and encoded targets."""
        self._check_parameters()
        is_multi_output = self.__sklearn_tags__().target_tags.multi_output
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=is_multi_output)
        scaler = StandardScaler().fit(X)
        self.input_mean_ = scaler.mean_
        self.input_scale_ = np.where(np.ptp(X, axis=0) > 0, scaler.scale_, np.inf)
        return (X - self.input_mean_) / self.input_scale_, self._encode_targets(y)

    def _fit_network(self, inputs: FloatArray, targets: FloatArray, *arrays: FloatArray) -> Self:
        """Build and train the network. Its `compute_loss` gets batches of all the arguments."""
        generator = Generator().manual_seed(draw_seed(self.random_state))
        with torch.inference_mode(False), torch.enable_grad():
            tensors = [torch.tensor(np.float32(array)) for array in (inputs, targets, *arrays)]
            network = self._build_network(tensors[0], targets.shape[1], generator)
            self.n_iter_ = train_network(
                network, self._compute_row_losses, tensors, self, generator
            )
            self.network_: Any = network.double().requires_grad_(False)
        return self

    def _standardize_inputs(self, X: Any) -> FloatArray:
        """Validate rows against the training data, and standardize them."""
        check_is_fitted(self, "network_")
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return (X - self.input_mean_) / self.input_scale_

    def _compute_outputs(self, X: Any) -> FloatArray:
        """Return logits or predictions, of shape (row_count, output_count)."""
        inputs = self._standardize_inputs(X)
        return self.output_offset_ + self.output_scale_ * apply_in_batches(self.network_, inputs)

    def _build_explanation(
        self, values: FloatArray, meaning: str, base_values: FloatArray | None = None
    ) -> dict[str, Any]:
        """Build the result of `explain_predictions`, without an output axis for one output.

        Args:
            values: Shape (row_count, column_count), or (row_count, column_count, output_count).
            meaning: What the values claim to be.
            base_values: For contributions, the rest of the network's output, which broadcasts to
                (row_count, output_count). Both are then converted to the estimator's units.
        """
        scale = "logit" if isinstance(self, ClassifierMixin) else "raw"
        explanation: dict[str, Any] = {"meaning": meaning, "scale": scale}
        if base_values is not None:
            values = values * self.output_scale_
            base_values = self.output_offset_ + self.output_scale_ * base_values
            base_values = np.full((len(values), len(self.output_scale_)), base_values)
            explanation["base_values"] = drop_single_output(base_values)
        return explanation | {"values": drop_single_output(values) if values.ndim == 3 else values}

    def _group_network_parameters(self) -> dict[str, list[str]]:
        """Return the network's parameter names by layer, from the output down."""
        inputs = torch.zeros(1, len(self.input_mean_), dtype=torch.float64)
        return group_parameters(self.network_, lambda: self.network_(inputs))

    def _randomize_network(self, layer_names: Sequence[str], seed: int, antithetic: bool) -> None:
        """Redraw these layers. An audit calls this on a copy of the estimator."""
        names_by_layer = self._group_network_parameters()
        groups = [names_by_layer[name] for name in layer_names]
        self.network_ = randomize_parameters(self.network_, groups, seed, antithetic)


class NetworkClassifierMixin(ClassifierMixin):
    """Cross-entropy on one logit for two classes, and otherwise on one logit per class."""

    def decision_function(self, X: Any) -> FloatArray:
        """Return logits of shape (row_count,) for two classes, else (row_count, class_count)."""
        return drop_single_output(self._compute_outputs(X))

    def predict_proba(self, X: Any) -> FloatArray:
        """Return probabilities of shape (row_count, class_count)."""
        return compute_probabilities(self._compute_outputs(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels, of shape (row_count,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def _encode_targets(self, y: np.ndarray) -> FloatArray:
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError("y has only one class, but a classifier needs at least two.")
        targets = np.eye(len(self.classes_))[class_indices]
        log_priors = np.log(targets.mean(axis=0))
        is_binary = len(self.classes_) == 2
        self.output_offset_ = np.diff(log_priors) if is_binary else log_priors
        self.output_scale_ = np.ones_like(self.output_offset_)
        return targets[:, 1:] if is_binary else targets

    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs + outputs.new_tensor(self.output_offset_)
        if len(self.classes_) == 2:
            return (torch.nn.functional.softplus(logits) - targets * logits).squeeze(-1)
        return -(logits.log_softmax(-1) * targets).sum(-1)


class NetworkRegressorMixin(MultiOutputMixin, RegressorMixin):
    """Half the squared error on one or more standardized targets."""

    def predict(self, X: Any) -> FloatArray:
        """Return predictions of shape (row_count,), or (row_count, output_count) for several."""
        return drop_single_output(self._compute_outputs(X))

    def _encode_targets(self, y: np.ndarray) -> FloatArray:
        targets = np.asarray(y, dtype=np.float64).reshape(len(y), -1)
        scaler = StandardScaler().fit(targets)
        self.output_offset_ = scaler.mean_
        self.output_scale_ = np.where(np.ptp(targets, axis=0) > 0, scaler.scale_, 0)
        return scaler.transform(targets)

    def _compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(-1) / 2


def apply_in_batches(function: Callable[[Tensor], Tensor], inputs: FloatArray) -> FloatArray:
    """Call a fitted network, or one of its methods, on float64 rows in bounded memory."""
    with torch.no_grad():
        batches = iter_slices(len(inputs), PREDICTION_BATCH_SIZE)
        return np.concatenate([function(torch.tensor(inputs[batch])).numpy() for batch in batches])


def compute_probabilities(logits: FloatArray) -> FloatArray:
    """Convert (row_count, output_count) logits to (row_count, class_count) probabilities."""
    return expit(logits * [-1, 1]) if logits.shape[1] == 1 else softmax(logits, axis=1)


def drop_single_output(values: FloatArray) -> FloatArray:
    """Remove the last axis if its length is 1."""
    return values[..., 0] if values.shape[-1] == 1 else values
