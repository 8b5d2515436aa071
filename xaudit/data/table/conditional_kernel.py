"""The compiled inner loop of `ConditionalSampler.sample_rows`."""

import numpy as np
from numba import njit

from xaudit.arrays import BoolArray, FloatArray, IntArray

_PROBABILITY_ROUNDING = 1e-9


@njit(cache=True, nogil=True, fastmath=True)
def resample_latents(
    precision: FloatArray,
    latents: FloatArray,
    gradients: FloatArray,
    uniform_samples: FloatArray,
    variable_ids: IntArray,
    is_complete: BoolArray,
    is_kept: BoolArray,
    sample_order: IntArray,
) -> FloatArray:
    """Move each baseline's removed latents to their distribution given the row's kept ones.

    Each removed latent is regressed on the kept ones and on those drawn before it, by the Cholesky
    factor of the removed latents' precision. A score keeps the baseline's residual. An indicator
    changes with the smallest probability that turns the baseline's regression into the row's.

    Args:
        precision: The inverse covariance, of shape (latent_count, latent_count).
        latents: Of each pair's row and its baseline, shape (2, pair_count, latent_count).
        gradients: The centered `latents` times `precision`.
        uniform_samples: The baselines' samples from [0, 1), shape (pair_count, latent_count).
        variable_ids: Equal for mutually exclusive indicators, and below `latent_count`; -1 for a
            score.
        is_complete: For each latent, whether one indicator of its variable must be 1.
        is_kept: Shape (pair_count * coalition_count, latent_count).
        sample_order: Indices into `is_kept`. Consecutive equal masks share a factorization.

    Returns:
        The latents, in the shape of `is_kept`.
    """
    latent_count = len(precision)
    coalition_count = len(is_kept) // len(uniform_samples)
    samples = np.empty(is_kept.shape)
    removed = np.full(latent_count, -1)
    removed_count = 0
    factor = np.empty((0, 0))
    residuals = np.empty((2, latent_count))
    indicator_sums = np.empty((2, latent_count))
    pending_counts = np.empty(latent_count, np.int64)
    for sample in sample_order:
        pair = sample // coalition_count
        indicator_sums[:] = 0
        pending_counts[:] = 0
        previous_count = removed_count
        removed_count = 0
        is_new_mask = False
        for index in range(latent_count):
            samples[sample, index] = latents[0, pair, index]
            variable = variable_ids[index]
            if not is_kept[sample, index]:
                is_new_mask |= removed[removed_count] != index
                removed[removed_count] = index
                removed_count += 1
                if variable >= 0:
                    pending_counts[variable] += 1
            elif variable >= 0:
                for side in range(2):
                    indicator_sums[side, variable] += latents[side, pair, index]
        if removed_count and (is_new_mask or removed_count != previous_count):
            factor = np.empty((removed_count, removed_count))
            for i in range(removed_count):
                for j in range(removed_count):
                    factor[i, j] = precision[removed[i], removed[j]]
            factor = np.linalg.cholesky(factor)
        for side in range(2):
            for i in range(removed_count):
                residual = gradients[side, pair, removed[i]]
                for j in range(i):
                    residual -= factor[i, j] * residuals[side, j]
                residuals[side, i] = residual / factor[i, i]
        for i in range(removed_count - 1, -1, -1):
            index = removed[i]
            variable = variable_ids[index]
            baseline = latents[1, pair, index]
            mean = latents[0, pair, index] - residuals[0, i] / factor[i, i]
            baseline_mean = baseline - residuals[1, i] / factor[i, i]
            if variable < 0:
                value = baseline + mean - baseline_mean
            else:
                pending_counts[variable] -= 1
                if indicator_sums[0, variable]:
                    value = 0.0
                elif is_complete[index] and not pending_counts[variable]:
                    value = 1.0
                else:
                    baseline_mean = 0.0 if indicator_sums[1, variable] else baseline_mean
                    value = _couple_indicator(
                        baseline, baseline_mean, mean, uniform_samples[pair, index]
                    )
                indicator_sums[0, variable] += value
                indicator_sums[1, variable] += baseline
            samples[sample, index] = value
            change = value - latents[0, pair, index]
            for j in range(i):
                residuals[0, j] += factor[i, j] * change
    return samples


@njit(cache=True, nogil=True)
def _couple_indicator(value: float, old_mean: float, new_mean: float, uniform: float) -> float:
    """Turn a Bernoulli draw with `old_mean` into one with `new_mean`, by maximal coupling."""
    old_mean = min(max(old_mean, 0.0), 1.0)
    new_mean = min(max(new_mean, 0.0), 1.0)
    if value:
        return 1.0 if uniform * old_mean <= new_mean + _PROBABILITY_ROUNDING else 0.0
    return 0.0 if uniform * (1 - old_mean) <= 1 - new_mean + _PROBABILITY_ROUNDING else 1.0
