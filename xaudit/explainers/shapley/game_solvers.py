"""Shapley values of any `Game`, averaged over its draws: by enumeration or by permutations."""

from collections.abc import Callable

import numpy as np
from scipy.special import comb

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.errors import InputError
from xaudit.execution.threads import map_in_threads
from xaudit.explainers.sampling import (
    Sampler,
    StratifiedPlan,
    check_sampling_options,
    sample_until_converged,
)
from xaudit.games.base import Game
from xaudit.random_state import sample_permutations

_MAX_EXACT_FEATURES = 20
_MAX_HELD_SCORES = 2**22


def enumerate_coalitions(feature_count: int) -> BoolArray:
    """Return all coalitions from the empty to the full, shape (2**feature_count, feature_count)."""
    return (np.arange(2**feature_count)[:, None] >> np.arange(feature_count) & 1).astype(bool)


def compute_shapley_weights(coalitions: BoolArray) -> FloatArray:
    """Return the coefficient of each coalition's score in each Shapley value, in the same shape."""
    feature_count = coalitions.shape[1]
    other_member_counts = coalitions.sum(axis=1, keepdims=True) - coalitions
    signs = np.where(coalitions, 1, -1)
    return signs / (feature_count * comb(feature_count - 1, other_member_counts))


def compute_exact_values(game: Game) -> FloatArray:
    """Compute Shapley values from all coalitions.

    Args:
        game: A game of at most 20 features.

    Returns:
        Values of shape (row_count, feature_count).
    """
    return sum_over_coalitions(game, compute_shapley_weights)


def sum_over_coalitions(
    game: Game, compute_weights: Callable[[BoolArray], FloatArray]
) -> FloatArray:
    """Return (row_count, sum_count) weighted sums of the scores of all coalitions.

    `compute_weights` maps the coalitions to (coalition_count, sum_count) weights of zero sum.
    """
    row_count, draw_count, feature_count = game.shape
    if feature_count > _MAX_EXACT_FEATURES:
        raise InputError(
            f"exact=True needs all 2^{feature_count} coalitions for this model, but the limit is "
            f"{_MAX_EXACT_FEATURES} features. Leave out exact=True, or group columns."
        )
    coalitions = enumerate_coalitions(feature_count)
    weights = compute_weights(coalitions)
    coalition_batches = iter_slices(len(coalitions), _MAX_HELD_SCORES // draw_count)

    def solve_rows(row_batch: slice) -> FloatArray:
        evaluate = game.select_rows(row_batch).evaluate_coalitions
        coalition_values = np.hstack(
            [evaluate(coalitions[batch]).mean(axis=1) for batch in coalition_batches]
        )
        return (coalition_values - coalition_values[:, :1]) @ weights

    row_batches = iter_slices(row_count, _MAX_HELD_SCORES // (len(coalitions) * draw_count))
    values = np.concatenate(map_in_threads(solve_rows, row_batches, workers=1))
    # A null feature gets zero, because rounding error would give it a rank and a sign.
    return np.where(np.abs(values) > 1e-13 * np.abs(values).max(axis=1, keepdims=True), values, 0)


def estimate_values(
    game: Game,
    full_scores: FloatArray,
    empty_scores: FloatArray,
    tolerance: float,
    samples: int,
    seed: int,
) -> FloatArray:
    """Estimate Shapley values from random permutations, cycling through all draws of the game.

    Args:
        game: The game.
        full_scores: Scores of the full coalition, shape (row_count,).
        empty_scores: Scores of the empty coalition; broadcasts to (row_count, draw_count).
        tolerance: The relative standard error at which a row stops.
        samples: The maximum number of permutations for each row.
        seed: Seed of the permutations, which all rows share.

    Returns:
        The values and their standard errors, stacked to shape (2, row_count, feature_count).
    """
    check_sampling_options(tolerance, samples)
    row_count, draw_count, _ = game.shape
    plan = StratifiedPlan(draw_count, samples, seed)
    sampler = build_game_sampler(game, full_scores, empty_scores)
    totals = (full_scores[:, None] - empty_scores).mean(axis=1)
    return sample_until_converged(plan, sampler, totals, tolerance, seed, slice(0, row_count))


def build_game_sampler(game: Game, full_scores: FloatArray, empty_scores: FloatArray) -> Sampler:
    """Build a sampler of marginal contributions, with a new permutation for each draw.

    Each permutation is averaged with its reverse, which is exact for pairwise interactions.

    Args:
        game: The game. The sampler's baseline indices select its draws.
        full_scores: Scores of the full coalition, shape (row_count,).
        empty_scores: Scores of the empty coalition; broadcasts to (row_count, draw_count).
    """
    feature_count = game.shape[2]
    empty_scores = np.broadcast_to(empty_scores, game.shape[:2])

    def sample_contributions(
        row_indices: IntArray, baseline_indices: IntArray, rng: np.random.Generator
    ) -> FloatArray:
        ranks = sample_permutations(rng, len(baseline_indices), feature_count)
        ranks = np.concatenate([ranks, feature_count - 1 - ranks])
        draw_indices = np.tile(baseline_indices, 2)
        subgame = game.select_rows(row_indices).select_draws(draw_indices)
        scores = np.empty((len(row_indices), len(draw_indices), feature_count + 1))
        scores[..., 0] = full_scores[row_indices, None]
        scores[..., 1:-1] = subgame.evaluate_removal_order(ranks, np.arange(1, feature_count))
        scores[..., -1] = empty_scores[row_indices[:, None], draw_indices]
        drops = (scores[..., :-1] - scores[..., 1:])[:, np.arange(len(ranks))[:, None], ranks]
        return drops.reshape(len(row_indices), 2, -1, feature_count).mean(axis=1)

    return sample_contributions
