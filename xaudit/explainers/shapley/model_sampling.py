"""Sampled Shapley values of any model, by the estimator that suits the background."""

import numpy as np

from xaudit.arrays import IntArray
from xaudit.explainers.sampling import (
    DEFAULT_SAMPLE_COUNT,
    DEFAULT_TOLERANCE,
    Sampler,
    average_over_background,
    check_sampling_options,
    has_converged,
)
from xaudit.explainers.shapley.design_sampling import estimate_by_design, is_design_suitable
from xaudit.explainers.shapley.game_solvers import build_game_sampler
from xaudit.explainers.shapley.surrogate_sampling import (
    estimate_by_surrogate,
    is_surrogate_suitable,
)
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MIN_REFINEMENT_SAMPLES = 32  # fewer permutations don't estimate their own variance reliably
_MAX_CHEAP_MULTIPLICATIONS = 100_000  # for one row; about 10 µs


def estimate_shapley_values(task: ExplanationTask, tolerance: float, samples: int) -> Explanation:
    """Estimate Shapley values from model calls alone.

    Args:
        task: The rows to explain.
        tolerance: The relative standard error at which a row stops.
        samples: The limit on a row's model calls, in units of 2 * (feature_count - 1).

    Returns:
        Contributions that sum to the prediction minus the base value, with standard errors.
    """
    check_sampling_options(tolerance, samples)
    tolerance = max(tolerance, task.relative_tolerance)
    if _are_permutations_faster(task, tolerance, samples):
        return average_over_background(task, build_permutation_sampler, tolerance, samples)
    if is_surrogate_suitable(task, samples):
        values, errors, unused_samples = estimate_by_surrogate(task, tolerance, samples)
    elif is_design_suitable(task, tolerance, samples):
        values, errors, unused_samples = estimate_by_design(task, tolerance, samples)
    else:
        return average_over_background(task, build_permutation_sampler, tolerance, samples)
    active = np.flatnonzero(~has_converged(values, errors, tolerance))
    if len(active) and unused_samples >= len(task.background) + _MIN_REFINEMENT_SAMPLES:
        # Permutations are unbiased, so the inverse-variance mean converges to the exact values.
        refinement = average_over_background(
            task.select_rows(active), build_permutation_sampler, tolerance, unused_samples
        )
        assert refinement.error is not None
        variances = np.stack([errors[active], refinement.error.reshape(len(active), -1)]) ** 2
        total_variances = variances.sum(axis=2, keepdims=True)
        weights = total_variances[::-1] / total_variances.sum(axis=0)
        values[active] = weights[0] * values[active] + weights[1] * refinement.flat
        errors[active] = np.sqrt((weights**2 * variances).sum(axis=0))
    return task.build_explanation(
        values, base_values=task.mean_background_score, error=errors, reference=task.background
    )


def _are_permutations_faster(task: ExplanationTask, tolerance: float, samples: int) -> bool:
    """Return whether a surrogate would take longer to fit than the model calls that it saves."""
    multiplication_count = task.model.count_multiplications()
    return (
        multiplication_count is not None
        and multiplication_count <= _MAX_CHEAP_MULTIPLICATIONS
        and is_surrogate_suitable(task, samples)
        and tolerance >= DEFAULT_TOLERANCE
        and samples >= DEFAULT_SAMPLE_COUNT
    )


def build_permutation_sampler(
    task: ExplanationTask, background_indices: IntArray, scheme: str = "background"
) -> Sampler:
    """Build the sampler of Shapley values for `average_over_background`.

    Args:
        task: Rows that have the same target.
        background_indices: The background rows to use as baselines.
        scheme: As for `Background.select_baselines`.
    """
    game = task.build_background_game(background_indices, scheme)
    background_outputs = task.model.predict_background(task.background)
    empty_scores = background_outputs[background_indices, task.output_indices[0]]
    return build_game_sampler(game, task.prediction, empty_scores)
