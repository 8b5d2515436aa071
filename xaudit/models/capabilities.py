"""Optional abilities of a model adapter. An adapter has one by implementing its methods."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.target import Target
from xaudit.models.trees.ensemble import TreeEnsemble
from xaudit.models.trees.linked import LinkedTrees


@runtime_checkable
class Differentiable(Protocol):
    """Gives gradients of a target with respect to the inputs."""

    def compute_gradients(self, inputs: FloatArray, target: Target) -> FloatArray:
        """Return the gradients of `target`, in the shape of `inputs`: (row_count, *input_shape)."""

    def integrate_gradients(
        self,
        starts: FloatArray,
        ends: FloatArray,
        target: Target,
        positions: FloatArray,
        weights: FloatArray,
    ) -> FloatArray:
        """Sum weighted gradients along line segments.

        Args:
            starts: Start points, of shape (segment_count, *input_shape).
            ends: End points, of the same shape.
            target: One target per segment.
            positions: Quadrature nodes in [0, 1], of shape (node_count,) or
                (segment_count, node_count).
            weights: Quadrature weights, of shape (node_count,).

        Returns:
            Weighted sums, in the shape of `starts`.
        """

    def estimate_rounding_error(self, *scores: FloatArray) -> FloatArray:
        """Bound the rounding error of a difference of these scores, each of shape (row_count,)."""


@runtime_checkable
class Trainable(Protocol):
    """Can be trained again, which data randomization needs."""

    def fit_clone(self, inputs: FloatArray, labels: np.ndarray, seed: int) -> Any:
        """Train a new model, leaving the user's model unchanged.

        To support an audit's `sample_weight`, also take a keyword of that name.

        Args:
            inputs: Encoded training rows, of shape (row_count, *input_shape).
            labels: The user's labels, of shape (row_count,).
            seed: Seed of all randomness in training.

        Returns:
            A model of the user's type.
        """


@runtime_checkable
class HeadTrainable(Protocol):
    """Can retrain its last layer alone."""

    def fit_head(self, inputs: FloatArray, labels: np.ndarray, seed: int) -> Any:
        """Train as `Trainable.fit_clone` does, but with all layers below the last frozen."""


@runtime_checkable
class Randomizable(Protocol):
    """Can have its parameters redrawn, which model randomization needs."""

    def get_layer_names(self) -> list[str]:
        """Return the names of the parameter groups, from the output down."""

    def randomize_layers(self, layer_names: Sequence[str], seed: int, antithetic: bool) -> Any:
        """Redraw parameters in a copy of the model.

        Args:
            layer_names: The groups to redraw, from `get_layer_names`.
            seed: Seed of the draws.
            antithetic: Whether to negate the draw of the first group.

        Returns:
            A model of the user's type.
        """


@runtime_checkable
class HasActivations(Protocol):
    """Exposes hidden representations."""

    def get_activations(self, inputs: FloatArray, layer_name: str | None = None) -> FloatArray:
        """Compute a layer's output.

        Args:
            inputs: Shape (row_count, *input_shape).
            layer_name: The layer; None for the last layer's input.

        Returns:
            Activations of shape (row_count, unit_count).
        """


@runtime_checkable
class HasTrees(Protocol):
    """May be a sum of decision trees, which has exact Shapley values."""

    def get_tree_ensemble(self) -> TreeEnsemble | None:
        """Return the trees over the split's transformed inputs, if they reproduce the outputs."""


@runtime_checkable
class HasUnverifiedTrees(Protocol):
    """Reads its trees without calling the model."""

    def get_unverified_trees(self) -> TreeEnsemble | None:
        """Return the trees that `HasTrees.get_tree_ensemble` would verify."""


@runtime_checkable
class HasLinkedTrees(Protocol):
    """May be a nonlinear function of sums of trees, which is evaluated without the model."""

    def get_linked_trees(self) -> LinkedTrees | None:
        """Return the trees and that function, if they reproduce the outputs."""


@runtime_checkable
class HasLinearWeights(Protocol):
    """May be linear in the split's transformed inputs."""

    def get_linear_weights(self) -> FloatArray | None:
        """Return weights of shape (column_count, output_count), if they reproduce the outputs."""


@runtime_checkable
class AcceptsTensors(Protocol):
    """Predicts from tensors on its device, so that inputs can be mixed there."""

    device: Any

    def to_tensor(self, array: np.ndarray) -> Any:
        """Copy an array to the model's device and precision."""

    def predict_tensor(self, inputs: Any) -> Any:
        """Return one batch's checked (row_count, output_count) outputs, as a tensor or an array."""

    def backpropagate(self, inputs: Any, target: Target) -> Any:
        """Return the gradient of each row's target score, as a tensor in the shape of `inputs`."""


@runtime_checkable
class Hookable(Protocol):
    """Is a torch module whose layers and backward pass xaudit can hook."""

    def copy_for_hooks(self) -> Any:
        """Return a copy that takes hooks in place of the user's module."""


class EmbeddingGroup(NamedTuple):
    """Texts of one token count, as differentiable inputs.

    Attributes:
        row_indices: The texts' indices among the inputs.
        model: The adapter of the model above the embedding layer.
        embeddings: Offsets from the baseline, of shape (row_count, token_count, embedding_dim).
        word_shares: Each token's share in each word, of shape (row_count, token_count, word_count).
        outputs: The outputs of `model` at `embeddings`, of shape (row_count, output_count).
    """

    row_indices: IntArray
    model: Any
    embeddings: FloatArray
    word_shares: FloatArray
    outputs: FloatArray


@runtime_checkable
class HasEmbeddings(Protocol):
    """Reads discrete tokens, and is differentiated at their embeddings."""

    def iter_embedding_groups(self, inputs: FloatArray) -> Iterator[EmbeddingGroup]:
        """Yield the encoded texts, of shape (row_count, word_count), grouped by token count."""

    def get_baseline_token(self) -> str:
        """Return the token whose embedding is the baseline."""


MISSING_CAPABILITY_MESSAGES: dict[type, str] = {
    Differentiable: "A {} gives no gradients. Pass a torch module of floats.",
    Trainable: "xaudit can't train this model (a {}). Pass fit=lambda X, y, seed: model.",
    HeadTrainable: "Only a torch module has a head to retrain, not a {}. Leave out fit='head'.",
    Randomizable: "The model (a {}) has no parameters that xaudit can reach.",
    HasActivations: "The model (a {}) has no hidden layer that xaudit can read.",
}


def find_tree_ensemble(model: object, is_probed: bool = True) -> TreeEnsemble | None:
    """Return an adapter's trees, or None if it has none.

    Args:
        model: The adapter.
        is_probed: Whether the trees must reproduce the probe rows' outputs. False saves a model
            call, for a caller that verifies them on all of its own rows and on mixtures of them.
    """
    if not is_probed and isinstance(model, HasUnverifiedTrees):
        return model.get_unverified_trees()
    return model.get_tree_ensemble() if isinstance(model, HasTrees) else None


def find_linked_trees(model: object) -> LinkedTrees | None:
    """Return an adapter's verified linked trees, or None if it has none."""
    return model.get_linked_trees() if isinstance(model, HasLinkedTrees) else None


def find_linear_weights(model: object) -> FloatArray | None:
    """Return an adapter's verified (column_count, output_count) weights, or None if it has none."""
    return model.get_linear_weights() if isinstance(model, HasLinearWeights) else None
