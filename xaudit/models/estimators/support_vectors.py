"""An SVM's decision function by matrix products; libsvm computes one kernel entry at a time."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices, to_numpy

MAX_CLASSES = 16  # each pair of classes takes one weight per support vector
MAX_EXPONENT = 1e6  # above this, distances computed from dot products lose too much precision
KERNEL_BATCH_SIZE = 2**16  # kernel matrix entries, so that a batch fits in the CPU cache

type ArrayFunction = Callable[[FloatArray], FloatArray]


def has_support_vectors(estimator: Any) -> bool:
    """Return whether `estimator` is a fitted libsvm model."""
    return "_dual_coef_" in vars(estimator)


def build_svm_predictor(estimator: Any) -> ArrayFunction | None:
    """Build a vectorized decision function.

    Args:
        estimator: A fitted final estimator.

    Returns:
        A function from (row_count, column_count) inputs to (row_count, output_count) scores, or
        None if `estimator` is not a supported SVM.
    """
    kernel = _build_kernel(estimator) if has_support_vectors(estimator) else None
    if kernel is None:
        return None
    class_count = len(getattr(estimator, "classes_", ()))
    if class_count > MAX_CLASSES:
        return None
    weights = to_numpy(estimator.dual_coef_).T
    if class_count > 2:
        class_pairs = np.array(np.triu_indices(class_count, 1))
        first_one_hot, second_one_hot = np.eye(class_count)[class_pairs]
        weights = _expand_to_class_pairs(weights, estimator.n_support_, class_pairs)

    def predict_scores(inputs: FloatArray) -> FloatArray:
        batches = iter_slices(len(inputs), max(KERNEL_BATCH_SIZE // len(weights), 64))
        scores = np.concatenate([kernel(inputs[batch]) @ weights for batch in batches])
        scores += estimator.intercept_
        if class_count <= 2:
            return np.hstack([-scores, scores]) if class_count else scores
        # A class's score is its one-vs-one vote count, with ties broken by the summed margins.
        votes = (scores >= 0) @ first_one_hot + (scores < 0) @ second_one_hot
        margins = scores @ (first_one_hot - second_one_hot)
        return votes + margins / (3 * np.abs(margins) + 3)

    return predict_scores


def _build_kernel(svm: Any) -> ArrayFunction | None:
    """Build the map from inputs to the (row_count, vector_count) kernel matrix, if supported."""
    vectors = to_numpy(svm.support_vectors_)
    gamma = svm._gamma
    if not vectors.size:
        return None
    if svm.kernel == "rbf":
        return _build_rbf_kernel(vectors, gamma)
    return {
        "linear": lambda inputs: inputs @ vectors.T,
        "poly": lambda inputs: _compute_power(gamma * inputs @ vectors.T + svm.coef0, svm.degree),
        "sigmoid": lambda inputs: np.tanh(gamma * inputs @ vectors.T + svm.coef0),
    }.get(svm.kernel)


def _compute_power(base: FloatArray, degree: int) -> FloatArray:
    """Multiply repeatedly, since `np.power` is many times slower on negative bases."""
    return reduce(np.multiply, [base] * degree, np.ones_like(base))


def _build_rbf_kernel(vectors: FloatArray, gamma: float) -> ArrayFunction | None:
    center = vectors.mean(axis=0)
    squared_norms = ((vectors - center) ** 2).sum(axis=1)
    if gamma * squared_norms.max() > MAX_EXPONENT:
        return None
    factors = gamma * np.vstack([2 * (vectors - center).T, -squared_norms, -np.ones(len(vectors))])

    def compute_kernel(inputs: FloatArray) -> FloatArray:
        centered = inputs - center
        augmented = np.column_stack([centered, np.ones(len(inputs)), (centered**2).sum(axis=1)])
        exponents = augmented @ factors
        return np.exp(exponents, out=exponents)

    return compute_kernel


def _expand_to_class_pairs(
    weights: FloatArray, vectors_per_class: IntArray, class_pairs: IntArray
) -> FloatArray:
    """Convert libsvm's (vector_count, class_count - 1) weights to (vector_count, pair_count)."""
    vector_classes = np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)[:, None]
    first, second = class_pairs
    first_weights = (vector_classes == first) * weights[:, second - 1]
    return first_weights + (vector_classes == second) * weights[:, first]
