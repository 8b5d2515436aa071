"""The interactions of pairs of features, measured on the model for a method to be held against.

Each is the mean of two independent halves of the draws. A product of the halves estimates a square
without the sampling noise, which for a pair is often larger than its effect.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices, safe_divide
from xaudit.data.background import CONDITIONAL_SCHEME, Baselines
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.effect_sampling import sample_background, sample_strata
from xaudit.evaluation.memoization import cache_on_disk, memoize
from xaudit.games.pairs import compute_second_differences, sample_coalitions
from xaudit.results.interactions import list_pairs
from xaudit.tasks.task import ExplanationTask

HALF_DRAW_COUNT = 16

_SHARED_PAIR_COUNT = 64
_SAMPLED_PAIR_COUNT = 16
_SCREENING_ROW_COUNT = 64
_DRAW_BATCH_SIZE = 4096


class PairSelection(NamedTuple):
    """The pairs to measure, as indices into `list_pairs`.

    Attributes:
        shared_indices: Those for every row, shape (shared_count,).
        sampled_indices: Each row's draws from the other pairs, shape (row_count, sampled_count).
        sampled_weights: Factors that make a sum over those draws unbiased for all other pairs.
    """

    shared_indices: IntArray
    sampled_indices: IntArray
    sampled_weights: FloatArray


def select_pairs(
    context: EvaluationContext, stated_squares: FloatArray, screening_context: EvaluationContext
) -> PairSelection:
    """Select all pairs, or else those that the method or the model suggests and a sample.

    Args:
        context: The rows to measure.
        stated_squares: The mean square of the method's values for each pair, shape (pair_count,).
        screening_context: The rows on which to find the features that interact.
    """
    row_count = context.shape[0]
    pair_count = len(stated_squares)
    if pair_count <= _SHARED_PAIR_COUNT + _SAMPLED_PAIR_COUNT:
        no_draws = np.empty((row_count, 0), dtype=int)
        return PairSelection(np.arange(pair_count), no_draws, no_draws.astype(float))
    suggested = _screen_features(screening_context)[list_pairs(context.shape[1])].prod(axis=1)
    priorities = np.array([stated_squares, suggested])
    orders = np.argsort(-priorities, axis=1, kind="stable")
    shared_indices = np.array(list(dict.fromkeys(orders.T.ravel()))[:_SHARED_PAIR_COUNT])
    masses = np.vstack([priorities, np.ones(pair_count)])
    masses[:, shared_indices] = 0
    probabilities = safe_divide(masses, masses.sum(axis=1, keepdims=True), 0).sum(axis=0)
    probabilities /= probabilities.sum()
    sampled_indices = context.create_rng("sampled pairs").choice(
        pair_count, (row_count, _SAMPLED_PAIR_COUNT), p=probabilities
    )
    weights = 1 / (_SAMPLED_PAIR_COUNT * probabilities[sampled_indices])
    return PairSelection(shared_indices, sampled_indices, weights)


@cache_on_disk
def measure_pair_effects(
    context: EvaluationContext,
    task: ExplanationTask,
    pairs: IntArray,
    index_name: str,
    half_draw_count: int = HALF_DRAW_COUNT,
) -> FloatArray:
    """Estimate interaction indices under the context's reference.

    Args:
        context: Keys the draws.
        task: The context's rows, or one neighbor of each.
        pairs: Feature indices, of shape (row_count, pair_count, 2).
        index_name: As for `sample_coalitions`.
        half_draw_count: The limit on each half's draws for one row.

    Returns:
        The two halves' means, of shape (2, row_count, pair_count).
    """
    row_count, feature_count = context.shape
    halves = np.empty((2, row_count, pairs.shape[1]))
    for index, half in enumerate(halves):
        purpose = f"pairs {index}"
        baselines, weights = _sample_baselines(context, half_draw_count, purpose)
        game = task.build_game(baselines, context.executor.remote_map)
        rng = context.create_rng("coalitions", purpose)
        for batch in iter_slices(row_count, _DRAW_BATCH_SIZE // half_draw_count):
            subgame = game.select_rows(batch)
            coalitions = sample_coalitions(rng, *subgame.shape[:2], feature_count, index_name)
            differences = compute_second_differences(subgame, coalitions, pairs[batch])
            half[batch] = (weights[batch, :, None] * differences).mean(axis=1)
    return halves


def _sample_baselines(
    context: EvaluationContext, draw_count: int, purpose: str
) -> tuple[Baselines, FloatArray]:
    """Return up to `draw_count` baselines for each row, and weights in their `indices`' shape."""
    scheme = context.resolve_scheme("contribution")
    if scheme in ("background", CONDITIONAL_SCHEME) and len(context.task.background) > draw_count:
        rng = context.create_rng("strata", purpose)
        quantiles = np.array([sample_strata(rng, 2 * draw_count) for _ in range(context.shape[0])])
        baselines, weights = sample_background(context.task, quantiles, scheme)
        # Each half of those draws covers every stratum.
        return replace(baselines, indices=baselines.indices[:, :draw_count]), weights[
            :, :draw_count
        ]
    baselines = context.get_game(scheme, draw_count, purpose).baselines
    indices = np.tile(baselines.indices, draw_count // baselines.indices.shape[1])
    return replace(baselines, indices=indices), np.ones(indices.shape)


@memoize
def _screen_features(context: EvaluationContext) -> FloatArray:
    """Return how much each feature's effect varies with the others, shape (feature_count,)."""
    row_count, feature_count = context.shape
    rng = context.create_rng("pair screening")
    game = context.get_game(context.resolve_scheme("contribution"), 4, "pair screening")
    game = game.select_rows(rng.permutation(row_count)[:_SCREENING_ROW_COUNT])
    coalitions = rng.random((1, game.shape[1], 1, feature_count)) < 0.5
    toggled = coalitions ^ np.eye(feature_count + 1, feature_count, -1, dtype=bool)
    # Where the effects in a coalition and in its complement are equal, their changes cancel.
    sums = game.evaluate_coalitions(toggled) + game.evaluate_coalitions(~toggled)
    return ((sums[..., 1:] - sums[..., :1]) ** 2).mean(axis=(0, 1))
