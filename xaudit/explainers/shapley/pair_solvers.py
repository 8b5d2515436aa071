"""Shapley interaction indices from model calls alone: by enumeration or by sampling."""

from typing import NamedTuple

import numpy as np
from scipy.special import beta

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.explainers.sampling import SamplingPlan, select_uniform_plan
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights, sum_over_coalitions
from xaudit.games.pairs import compute_second_differences, sample_coalitions
from xaudit.random_state import create_rng
from xaudit.results.interactions import list_pairs, sum_by_feature
from xaudit.tasks.task import ExplanationTask

_MAX_HELD_DRAWS = 2**22  # values of one batch of rows
# The tolerance is relative to at least this fraction of the Shapley values' norm, so that sampling
# stops for a model without interactions.
_MIN_RELATIVE_NORM = 0.2
_POOLED_VARIANCE_FRACTION = 0.25


class PairEstimates(NamedTuple):
    """Sampled interaction indices.

    Attributes:
        values: Shape (row_count, pair_count).
        errors: Their standard errors.
        sum_errors: Those of their sums over each feature's partners; (row_count, feature_count).
    """

    values: FloatArray
    errors: FloatArray
    sum_errors: FloatArray


def enumerate_pair_values(task: ExplanationTask) -> tuple[FloatArray, FloatArray]:
    """Return the exact (row_count, feature_count) values and (row_count, pair_count) indices."""
    totals = sum(
        weight * sum_over_coalitions(task.build_game(inputs), _compute_weights)
        for weight, inputs in task.background.weighted_subsets
    )
    values, pair_values = np.hsplit(np.asarray(totals), [task.feature_count])
    return values, pair_values


def _compute_weights(coalitions: BoolArray) -> FloatArray:
    """Return each coalition's coefficient in each Shapley value, and then in each pair's index."""
    feature_count = coalitions.shape[1]
    first, second = (coalitions[:, features] for features in list_pairs(feature_count).T)
    other_counts = coalitions.sum(axis=1, keepdims=True, dtype=np.int8) - first - second
    counts = np.arange(feature_count - 1)
    magnitudes = beta(counts + 1, feature_count - 1 - counts)[other_counts]
    pair_weights = np.where(first == second, magnitudes, -magnitudes)
    return np.hstack([compute_shapley_weights(coalitions), pair_weights])


def estimate_pair_values(
    task: ExplanationTask, shapley_values: FloatArray, tolerance: float, samples: int
) -> PairEstimates:
    """Average second differences over random coalitions and baselines, which all rows share.

    A sample pairs a coalition with its complement, which is exact for terms of three features.

    Args:
        task: The rows to explain.
        shapley_values: Their values, of shape (row_count, feature_count).
        tolerance: The relative standard error of the pairs at which a row stops.
        samples: The maximum number of samples for each row.
    """
    feature_count = task.feature_count
    pairs = list_pairs(feature_count)
    plan = select_uniform_plan(len(task.background), samples, task.seed)
    game = task.build_game(task.background.inputs[plan.baseline_indices])
    min_squares = _MIN_RELATIVE_NORM**2 * (shapley_values**2).sum(axis=1)

    def sample_round(row_indices: IntArray, round_index: int) -> FloatArray:
        draw_indices = plan.rounds[round_index]
        rng = create_rng(task.seed, "pair round", round_index)
        coalitions = sample_coalitions(rng, 1, len(draw_indices), feature_count)
        subgame = game.select_rows(row_indices).select_draws(draw_indices)
        draws = compute_second_differences(subgame, coalitions, pairs[None]) / 2
        draws += compute_second_differences(subgame, ~coalitions, pairs[None]) / 2
        return np.concatenate([draws, sum_by_feature(draws, feature_count)], axis=2)

    means, errors = np.empty((2, len(task.inputs), len(pairs) + feature_count))
    for batch in iter_slices(len(means), _MAX_HELD_DRAWS // (samples * means.shape[1])):
        active = np.arange(batch.start, batch.stop)
        draws = np.empty((len(active), 0, means.shape[1]))
        for round_index in range(len(plan.rounds)):
            draws = np.hstack([draws, sample_round(active, round_index)])
            means[active], errors[active] = _summarize_draws(plan, draws, len(pairs))
            squares = (means[active, : len(pairs)] ** 2).sum(axis=1) + min_squares[active]
            is_active = (errors[active, : len(pairs)] ** 2).sum(axis=1) > tolerance**2 * squares
            active = active[is_active]
            draws = draws[is_active]
            if not len(active):
                break
    return PairEstimates(means[:, : len(pairs)], *np.hsplit(errors, [len(pairs)]))


def _summarize_draws(
    plan: SamplingPlan, draws: FloatArray, pair_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return means and standard errors of the pairs, followed by those of the features' sums."""
    means, variances = plan.estimate_mean(draws)
    # A pair's rare effects may be unsampled so far, so part of the mean variance is added.
    for columns in (variances[:, :pair_count], variances[:, pair_count:]):
        columns += _POOLED_VARIANCE_FRACTION * columns.mean(axis=1, keepdims=True)
    return means, np.sqrt(variances)
