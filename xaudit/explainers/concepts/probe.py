"""A linear probe for one concept, with its permutation test.

The probe is ridge regression on the labels, whose solution is linear in them. One decomposition
therefore serves the concept, its leave-one-out accuracy, its bootstrap and every random set.
"""

from functools import cached_property

import numpy as np

from xaudit.arrays import FloatArray, iter_slices

_DEGREES_OF_FREEDOM = 10
_RELATIVE_PENALTIES = np.geomspace(0.02, 1, 18)  # fractions of the activations' total variance
_BOOTSTRAP_COUNT = 200
_RANDOM_SET_BATCH_SIZE = 1000


class LinearProbe:
    """Separates examples from counterexamples. Weights are stored in the principal axes.

    Args:
        positives: Activations of the examples, of shape (positive_count, unit_count).
        negatives: Activations of the counterexamples, of shape (negative_count, unit_count).
    """

    def __init__(self, positives: FloatArray, negatives: FloatArray) -> None:
        self._positive_count = len(positives)
        self._negative_count = len(negatives)
        self._centered = np.concatenate([positives, negatives])
        self._centered -= self._centered.mean(axis=0, dtype=float)
        self._left_vectors, eigenvalues = _decompose_activations(self._centered)
        penalty = _select_penalty(eigenvalues)
        self._singular_values = np.sqrt(eigenvalues)
        self._shrinkage = eigenvalues / (eigenvalues + penalty)
        self._ridge_factors = self._singular_values / (eigenvalues + penalty)
        self._weights = self._left_vectors[: len(positives)].sum(axis=0) * self._ridge_factors

    @cached_property
    def direction(self) -> FloatArray:
        """The unit vector of shape (unit_count,); zero if all rows have the same activations."""
        dual_weights = self._left_vectors @ (_normalize_rows(self._weights) / self._singular_values)
        return (dual_weights.astype(self._centered.dtype) @ self._centered).astype(float)

    @cached_property
    def accuracy(self) -> float:
        """The balanced leave-one-out accuracy."""
        row_count = len(self._centered)
        is_positive = np.arange(row_count) < self._positive_count
        labels = is_positive - is_positive.mean()
        fitted = self._left_vectors @ (self._shrinkage * (labels @ self._left_vectors))
        leverages = self._left_vectors**2 @ self._shrinkage + 1 / row_count
        predictions = labels - (labels - fitted) / (1 - leverages)
        positives = predictions[is_positive]
        negatives = predictions[~is_positive]
        threshold = (positives.mean() + negatives.mean()) / 2
        return float((positives > threshold).mean() + (negatives <= threshold).mean()) / 2

    @property
    def is_above_chance(self) -> bool:
        """Whether the accuracy exceeds one half by two standard errors."""
        standard_error = np.sqrt(1 / self._positive_count + 1 / self._negative_count) / 4
        return bool(self.accuracy > 0.5 + 2 * standard_error)

    def compute_p_values(
        self, gradients: FloatArray, set_count: int, rng: np.random.Generator
    ) -> FloatArray:
        """Test the magnitude of each directional derivative against those of random sets.

        The sets are drawn from the examples and counterexamples together, so the test is exact.

        Args:
            gradients: Mean gradients, of shape (test_count, unit_count).
            set_count: The number of random sets.
            rng: Draws the sets.

        Returns:
            p-values of shape (test_count,).
        """
        gradients = self._project_gradients(gradients)
        statistics = np.abs(gradients @ _normalize_rows(self._weights))
        exceedance_counts = np.ones(len(gradients))
        last_index = self._positive_count - 1
        for batch in iter_slices(set_count, _RANDOM_SET_BATCH_SIZE):
            uniform_samples = rng.random((batch.stop - batch.start, len(self._centered)))
            labels = uniform_samples <= np.partition(uniform_samples, last_index)[:, [last_index]]
            null_statistics = np.abs(self._fit_directions(labels) @ gradients.T)
            exceedance_counts += (null_statistics >= statistics * (1 - 1e-6)).sum(axis=0)
        return exceedance_counts / (set_count + 1)

    def bootstrap_sensitivities(
        self, gradients: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Return (row_count, bootstrap_count) sensitivities under a Bayesian bootstrap."""
        positive_weights = rng.dirichlet(np.ones(self._positive_count), _BOOTSTRAP_COUNT)
        negative_weights = rng.dirichlet(np.ones(self._negative_count), _BOOTSTRAP_COUNT)
        directions = self._fit_directions(np.hstack([positive_weights, -negative_weights]))
        return self._project_gradients(gradients) @ directions.T

    def _fit_directions(self, labels: np.ndarray) -> FloatArray:
        """Return a unit vector in the principal axes for each row of `labels`."""
        return _normalize_rows(labels @ self._left_vectors * self._ridge_factors)

    def _project_gradients(self, gradients: FloatArray) -> FloatArray:
        """Convert (count, unit_count) gradients to the principal axes."""
        products = gradients.astype(self._centered.dtype) @ self._centered.T
        return products @ self._left_vectors / self._singular_values


def _decompose_activations(centered: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the left singular vectors and squared singular values, by the smaller Gram matrix."""
    is_wide = centered.shape[1] > len(centered)
    gram_matrix = centered @ centered.T if is_wide else centered.T @ centered
    eigenvalues, vectors = np.linalg.eigh(gram_matrix.astype(float))
    is_nonzero = eigenvalues > 16 * np.finfo(centered.dtype).eps * max(eigenvalues[-1], 0)
    eigenvalues = eigenvalues[is_nonzero]
    vectors = vectors[:, is_nonzero]
    return (vectors if is_wide else centered @ vectors / np.sqrt(eigenvalues)), eigenvalues


def _select_penalty(eigenvalues: FloatArray) -> float:
    """Select the penalty nearest to `_DEGREES_OF_FREEDOM`. It must not depend on the labels.

    With too few degrees of freedom, all random sets point along the first principal axis and no
    concept differs from them. With too many, the direction overfits.
    """
    penalties = _RELATIVE_PENALTIES * eigenvalues.sum()
    degrees_of_freedom = (eigenvalues / (eigenvalues + penalties[:, None])).sum(axis=1)
    return penalties[np.abs(degrees_of_freedom - _DEGREES_OF_FREEDOM).argmin()]


def _normalize_rows(vectors: FloatArray) -> FloatArray:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)
