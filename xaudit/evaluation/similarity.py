"""Similarities, ranks and top-k selection along the last axis, which holds the features."""

from collections.abc import Callable
from numbers import Real

import numpy as np
import scipy

from xaudit.arrays import BoolArray, FloatArray, IntArray, safe_divide
from xaudit.errors import InputError
from xaudit.validation import build_unknown_error

type Similarity = Callable[[FloatArray, FloatArray], FloatArray]


def compute_norm(values: FloatArray) -> FloatArray:
    """Reduce the last axis to its Euclidean norm."""
    return np.linalg.norm(values, axis=-1)


def compute_cosine(left: FloatArray, right: FloatArray) -> FloatArray:
    """Reduce the last axis to the cosine similarity; 0 if either vector is zero."""
    dot_products = (left * right).sum(axis=-1)
    return safe_divide(dot_products, compute_norm(left) * compute_norm(right), 0).clip(-1, 1)


def compute_pearson(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute the Pearson correlation of broadcastable arrays of shape (..., feature_count).

    Returns:
        Correlations of shape (...); 0 if either vector is constant.
    """
    has_variance = (np.ptp(left, axis=-1) > 0) & (np.ptp(right, axis=-1) > 0)
    centered = (values - values.mean(axis=-1, keepdims=True) for values in (left, right))
    return has_variance * compute_cosine(*centered)  # unlike np.where, this propagates NaN


def compute_spearman(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute `compute_pearson` of the ranks, with average ranks for ties."""
    return compute_pearson(
        scipy.stats.rankdata(left, axis=-1), scipy.stats.rankdata(right, axis=-1)
    )


def compute_relative_change(left: FloatArray, right: FloatArray) -> FloatArray:
    """Compute ‖left - right‖ / √(‖left‖² + ‖right‖²) for arrays of shape (..., feature_count).

    Returns:
        Changes of shape (...): 0 for equal vectors, about 1 for unrelated ones, √2 for opposites.
    """
    return safe_divide(
        compute_norm(left - right), np.hypot(compute_norm(left), compute_norm(right)), 0
    )


def compute_mean_tanimoto(replicates: FloatArray) -> FloatArray:
    """Average the Tanimoto similarity over all pairs. For binary values it is the Jaccard index.

    Args:
        replicates: Shape (replicate_count, ..., feature_count).

    Returns:
        Similarities of shape (...). A pair of zero vectors counts as 1.
    """
    left, right = (replicates[indices] for indices in np.triu_indices(len(replicates), 1))
    intersections = (left * right).sum(axis=-1)
    unions = (left**2 + right**2).sum(axis=-1) - intersections
    return safe_divide(intersections, unions, 1).mean(axis=0)


SIMILARITIES: dict[str, Similarity] = {
    "rank": compute_spearman,
    "pearson": compute_pearson,
    "cosine": compute_cosine,
}


def compute_similarity(left: FloatArray, right: FloatArray, similarity: str = "rank") -> FloatArray:
    """Compute a signed similarity under which equal vectors score 1, even constant ones.

    Args:
        left: Shape (..., feature_count).
        right: Broadcasts with `left`.
        similarity: A key of `SIMILARITIES`.

    Returns:
        Similarities of shape (...), from -1 to 1.
    """
    if similarity not in SIMILARITIES:
        raise build_unknown_error("similarity", similarity, [*SIMILARITIES, "ssim", "hog"])
    return np.where((left == right).all(axis=-1), 1, SIMILARITIES[similarity](left, right))


def compute_ranks(values: FloatArray) -> IntArray:
    """Rank values of shape (..., feature_count) in descending order.

    Returns:
        Ranks of the same shape, 0 for the largest. Ties are broken by feature index.
    """
    order = np.argsort(-values, axis=-1, kind="stable")
    ranks = np.empty_like(order)
    np.put_along_axis(ranks, order, np.arange(values.shape[-1]), axis=-1)
    return ranks


def resolve_top_k(k: float, feature_count: int) -> int:
    """Convert the option `k` to a number of features.

    Args:
        k: A feature count if an integer, else a fraction of `feature_count`.
        feature_count: The total number of features.

    Returns:
        A count from 1 to `feature_count`.
    """
    is_count = isinstance(k, int | np.integer)
    if not isinstance(k, Real) or not 0 < k <= (feature_count if is_count else 1):
        raise InputError(
            f"k must be an integer from 1 to {feature_count}, or a fraction above 0 and at most "
            f"1.0, not {k!r}."
        )
    return int(k) if is_count else max(1, round(k * feature_count))


def resolve_top_k_per_row(k: float, lengths: IntArray) -> IntArray:
    """Apply `resolve_top_k` to each row's feature count. A count is capped for shorter rows.

    Returns:
        Counts of shape (row_count, 1).
    """
    resolve_top_k(k, int(lengths.max()))  # validates k before it is capped
    return np.array([[resolve_top_k(min(k, length), length)] for length in lengths.tolist()])


def find_top_features(values: FloatArray, k: float, lengths: IntArray) -> BoolArray:
    """Mark the top `k` features by magnitude, excluding those whose value is zero.

    Args:
        values: Shape (..., row_count, feature_count).
        k: A feature count if an integer, else a fraction of the row's features.
        lengths: Each row's feature count, of shape (row_count,).

    Returns:
        A mask of the shape of `values`.
    """
    return (compute_ranks(np.abs(values)) < resolve_top_k_per_row(k, lengths)) & (values != 0)


def compute_masked_mean(scores: FloatArray, mask: BoolArray) -> FloatArray:
    """Average the last axis where `mask` is true and the score isn't NaN; NaN if that is empty."""
    is_included = mask & ~np.isnan(scores)
    return safe_divide(np.where(is_included, scores, 0).sum(axis=-1), is_included.sum(axis=-1))
