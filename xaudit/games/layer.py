"""The game whose features are the units of a network layer, or directions in that layer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, Self, cast

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices, subsample_rows
from xaudit.games.base import Game
from xaudit.models.base import ModelAdapter
from xaudit.models.outputs import call_checked
from xaudit.models.target import Target

if TYPE_CHECKING:
    from xaudit.models.pytorch.adapter import TorchAdapter
    from xaudit.models.pytorch.layers import LayerAccessor

# Maps row, draw and coalition indices, each of shape (count,), to (count, feature_count).
type CoalitionGetter = Callable[[IntArray, IntArray, IntArray], BoolArray]

_EDIT_BYTES_PER_UNIT = 32  # the scales, shifts and temporaries of one edit


def build_layer_accessor(
    model: ModelAdapter, layer_names: Any, flatten: bool | None = False
) -> LayerAccessor:
    """Build the `LayerAccessor` of a torch model. Torch is imported only by this call.

    Args:
        model: The adapter of a torch module.
        layer_names: The user's `layer`: one name or a sequence of names.
        flatten: Whether each element of a layer's output is a unit; None for small layers only.
    """
    from xaudit.models.pytorch.layers import LayerAccessor

    return LayerAccessor(cast("TorchAdapter", model), layer_names, flatten)


class Ablation(Protocol):
    """Defines the features of a layer, and the edit of its activations that removes them."""

    @property
    def displacements(self) -> FloatArray:
        """Each row's offset from the mean along each feature, shape (row_count, feature_count)."""

    def compute_edits(
        self, row_indices: IntArray, coalitions: BoolArray
    ) -> tuple[np.ndarray, FloatArray]:
        """Compute the affine edits that remove the features outside each coalition.

        Args:
            row_indices: The row of each coalition, shape (count,).
            coalitions: True where a feature is present, shape (count, feature_count).

        Returns:
            The scales and the shifts of the units. Both broadcast to (count, unit_count).
        """


class UnitAblation:
    """Replaces a removed unit by its mean, at every position.

    Args:
        activations: Shape (row_count, unit_count).
        mean_activations: Shape (unit_count,).
    """

    def __init__(self, activations: FloatArray, mean_activations: FloatArray) -> None:
        self.displacements = activations - mean_activations
        self._mean_activations = mean_activations

    def compute_edits(
        self, row_indices: IntArray, coalitions: BoolArray
    ) -> tuple[np.ndarray, FloatArray]:
        return coalitions, np.where(coalitions, 0, self._mean_activations)


class DirectionAblation:
    """Projects the removed directions out of the centered activations.

    They are projected out jointly, because they need not be orthogonal.

    Args:
        activations: Shape (row_count, unit_count).
        mean_activations: Shape (unit_count,).
        directions: Shape (feature_count, unit_count).
    """

    def __init__(
        self, activations: FloatArray, mean_activations: FloatArray, directions: FloatArray
    ) -> None:
        self._directions = directions
        self._projections = (activations - mean_activations) @ directions.T
        self._gram_matrix = directions @ directions.T
        squared_norms = self._gram_matrix.diagonal()
        self.displacements = self._projections / np.where(squared_norms > 0, squared_norms, 1)

    def compute_edits(
        self, row_indices: IntArray, coalitions: BoolArray
    ) -> tuple[np.ndarray, FloatArray]:
        coefficients = np.empty(coalitions.shape)
        removal_masks, mask_indices = np.unique(~coalitions, axis=0, return_inverse=True)
        for mask_index, is_removed in enumerate(removal_masks):
            has_mask = mask_indices.ravel() == mask_index
            gram_matrix = self._gram_matrix * np.outer(is_removed, is_removed)
            inverse = np.linalg.pinv(gram_matrix, 1e-10, hermitian=True)
            coefficients[has_mask] = self._projections[row_indices[has_mask]] @ inverse
        return np.ones((len(row_indices), 1)), -coefficients @ self._directions


@dataclass(frozen=True, eq=False)
class LayerGame(Game):
    """Removes features by editing one layer's output. Paths that bypass the layer are unchanged.

    Build one with `build_layer_game`. Every draw has the same baseline, the mean activations.

    Attributes:
        layers: Access to the model's layers.
        layer_name: The layer to edit.
        inputs: All encoded rows that the game was built for.
        target: Their targets.
        ablation: The features of those rows.
        row_indices: The selected rows of `inputs`, shape (row_count,).
        draw_count: The number of identical draws; each can have its own coalitions.
        null_feature_count: The number of appended features whose removal has no effect.
    """

    layers: LayerAccessor
    layer_name: str
    inputs: FloatArray
    target: Target
    ablation: Ablation
    row_indices: IntArray
    draw_count: int = 1
    null_feature_count: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        feature_count = self.ablation.displacements.shape[1] + self.null_feature_count
        return len(self.row_indices), self.draw_count, feature_count

    @property
    def displacements(self) -> FloatArray:
        """Each row's offset from the mean along each feature, shape (row_count, feature_count)."""
        displacements = self.ablation.displacements[self.row_indices]
        return np.pad(displacements, [(0, 0), (0, self.null_feature_count)])

    def select_rows(self, row_indices: IntArray | slice) -> Self:
        return replace(self, row_indices=self.row_indices[row_indices])

    def select_draws(self, draw_indices: IntArray) -> Self:
        return replace(self, draw_count=len(draw_indices))

    def evaluate_coalitions(self, coalitions: BoolArray) -> FloatArray:
        coalitions = np.broadcast_to(coalitions, (*self.shape[:2], *coalitions.shape[-2:]))
        return self._evaluate_batches(lambda *indices: coalitions[indices], coalitions.shape[2])

    def evaluate_removal_order(self, ranks: IntArray, removal_counts: IntArray) -> FloatArray:
        ranks = np.broadcast_to(ranks, self.shape)

        # The coalitions of all steps together would take memory quadratic in the feature count.
        def get_coalitions(row_indices: IntArray, draws: IntArray, steps: IntArray) -> BoolArray:
            return ranks[row_indices, draws] >= removal_counts[steps, None]

        return self._evaluate_batches(get_coalitions, len(removal_counts))

    def _evaluate_batches(
        self, get_coalitions: CoalitionGetter, coalition_count: int
    ) -> FloatArray:
        model = self.layers.model
        shape = (*self.shape[:2], coalition_count)
        scores = np.empty(prod(shape))
        edit_bytes = _EDIT_BYTES_PER_UNIT * self.layers.get_unit_count(self.layer_name)
        batch_size = min(int(model.config.memory_mb * 2**20) // edit_bytes, model.max_batch_size)

        def evaluate_batch(batch: slice) -> None:
            indices = np.unravel_index(np.arange(batch.start, batch.stop), shape)
            row_indices = self.row_indices[indices[0]]
            outputs = self._predict(row_indices, get_coalitions(*indices))
            scores[batch] = self.target.select_rows(row_indices).compute_scores(outputs)

        model.map_batches(evaluate_batch, iter_slices(len(scores), batch_size))
        return scores.reshape(shape)

    def _predict(self, row_indices: IntArray, coalitions: BoolArray) -> FloatArray:
        """Return (count, output_count) outputs for rows of `inputs`, each with one coalition."""
        coalitions = coalitions[:, : self.ablation.displacements.shape[1]]
        scales, shifts = self.ablation.compute_edits(row_indices, coalitions)

        def predict_edited(indices: IntArray) -> FloatArray:
            return self.layers.predict_edited(self.layer_name, self.inputs, indices, scales, shifts)

        return self.layers.model.finalize_outputs(call_checked(predict_edited, row_indices))


def build_layer_game(
    layers: LayerAccessor,
    layer_name: str,
    inputs: FloatArray,
    target: Target,
    background_inputs: FloatArray,
    directions: FloatArray | None = None,
) -> LayerGame:
    """Build the game over a layer's units, or over directions in its activations.

    Args:
        layers: Access to the model's layers.
        layer_name: One of `layers.names`.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        target: Their targets.
        background_inputs: The rows whose mean activations are the baseline.
        directions: The features, of shape (feature_count, unit_count); None for the units.

    Returns:
        The game, with one draw.
    """
    background_activations = layers.compute_activations(subsample_rows(background_inputs))
    mean_activations = background_activations[layer_name].mean(axis=0, dtype=float)
    activations = layers.compute_activations(inputs)[layer_name]
    ablation: Ablation
    if directions is None:
        ablation = UnitAblation(activations, mean_activations)
    else:
        ablation = DirectionAblation(activations, mean_activations, directions)
    return LayerGame(layers, layer_name, inputs, target, ablation, np.arange(len(inputs)))
