"""LIME's surrogate: a ridge regression weighted by the lime package's kernel."""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray


def compute_stable_mean(scores: FloatArray, weights: FloatArray | None = None) -> float:
    """Return a mean that is exact for equal scores, so that a constant model gets exact zeros."""
    return scores[0] + np.average(scores - scores[0], weights=weights)


def fit_ridge(
    design: FloatArray, scores: FloatArray, squared_distances: FloatArray, kernel_width: float
) -> FloatArray:
    """Fit a kernel-weighted ridge regression with penalty 1 and an unpenalized intercept.

    Args:
        design: The transposed design matrix, of shape (feature_count, sample_count).
        scores: The response, of shape (sample_count,).
        squared_distances: Each sample's squared distance to the explained row.
        kernel_width: The width of the Gaussian kernel.

    Returns:
        Shape (2, feature_count + 1): the estimates and their standard errors, intercept last.
    """
    exponent_scale = np.float32(-0.25 / kernel_width**2)
    sqrt_weights = np.exp(squared_distances.astype(np.float32) * exponent_scale)
    score_mean = compute_stable_mean(scores)
    score_scale = scores.std() or 1.0
    # Single precision is twice as fast, and its error is far below the sampling noise.
    weighted = np.empty((len(design) + 2, len(scores)), dtype=np.float32)
    np.multiply(design, sqrt_weights, out=weighted[:-2], casting="same_kind")
    weighted[-2] = sqrt_weights
    weighted[-1] = sqrt_weights * ((scores - score_mean) / score_scale)
    moments = (weighted @ weighted.T).astype(float)
    gram = moments[:-1, :-1]
    cross_moments = moments[:-1, -1]
    penalty = np.append(np.ones(len(design)), 0)
    inverse = np.linalg.inv(gram + np.diag(penalty))
    estimates = inverse @ cross_moments
    residual_sum = max(moments[-1, -1] - estimates @ cross_moments - penalty @ estimates**2, 0)
    total_weight = gram[-1, -1]
    mean_weight = float((sqrt_weights**4).sum()) / total_weight
    variances = ((inverse @ gram) * inverse).sum(axis=1) * mean_weight * residual_sum / total_weight
    result = score_scale * np.array([estimates, np.sqrt(variances.clip(min=0))])
    result[0, -1] += score_mean
    return result


def fit_marginal_ridge(
    design: BoolArray, scores: FloatArray, squared_distances: FloatArray, kernel_width: float
) -> FloatArray:
    """Fit as `fit_ridge` does, but one at a time, for independent binary features."""
    weights = np.exp(squared_distances * (-0.5 / kernel_width**2))
    total_weight = weights.sum()
    score_mean = compute_stable_mean(scores, weights)
    deviations = scores - score_mean
    sums = np.array([weights, weights * deviations], np.float32) @ design.astype(np.float32).T
    feature_means = sums[0] / total_weight
    gram_diagonal = total_weight * feature_means * (1 - feature_means)
    coefficients = sums[1] / (gram_diagonal + 1)
    noise_variance = ((weights * deviations) ** 2).sum() / total_weight
    errors = np.sqrt(noise_variance * gram_diagonal.clip(min=0)) / (gram_diagonal + 1)
    intercept = score_mean - coefficients @ feature_means
    return np.array([np.append(coefficients, intercept), np.append(errors, 0)])
