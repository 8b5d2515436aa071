"""Shapley values against a small background, from a designed sample for each baseline.

Fitting hyperparameters for each of many baselines would cost more than the model calls. The
surrogate's kernel is therefore fixed, which makes the estimator a cached matrix. That matrix is
constrained to be unbiased over permutations of the players, so errors average out over baselines.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.explainers.sampling import finalize_estimates, has_converged
from xaudit.explainers.shapley.coalition_design import (
    MIN_PAIRS_PER_PLAYER,
    build_design,
    compute_unsampled_fractions,
    count_pairs_by_size,
    find_varying_features,
)
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights
from xaudit.explainers.shapley.surrogate import compute_product_values
from xaudit.games.base import Game
from xaudit.random_state import create_rng, sample_permutations
from xaudit.tasks.task import ExplanationTask

_MAX_BASELINE_COUNT = 128
_MAX_FEATURE_COUNT = 128
_MAX_PAIR_COUNT = 512  # for each baseline
# Rows share a few densities, so that their estimators are cached.
_DENSITIES = np.array([3, 4, 5, 6, 8, 11, 16, 22, 32, 45, 64, 128, _MAX_PAIR_COUNT])
_TOTAL_RELEVANCE = 2.0
_LINEAR_VARIANCE = 1e3  # relative to that of the interactions
# Permutations typically take `_PERMUTATION_VARIANCE / tolerance**2` samples, and at least
# `_MIN_PERMUTATION_COUNT`. Designs match them at `_BREAK_EVEN_SAMPLES` for each baseline.
_PERMUTATION_VARIANCE = 0.5
_MIN_PERMUTATION_COUNT = 32
_BREAK_EVEN_SAMPLES = 3


class _LinearEstimator(NamedTuple):
    value_weights: FloatArray  # (pair_count, player_count): odd scores to Shapley values
    residual_weights: FloatArray  # (pair_count, pair_count): odd scores to held-out residuals
    variance_weights: FloatArray  # (pair_count, player_count): squared residuals to variances


def is_design_suitable(task: ExplanationTask, tolerance: float, samples: int) -> bool:
    """Return whether designs are expected to reach `tolerance` in fewer calls than permutations."""
    baseline_count = len(task.background)
    permutation_count = max(
        _PERMUTATION_VARIANCE / max(tolerance, 1e-3) ** 2, _MIN_PERMUTATION_COUNT
    )
    return (
        baseline_count <= min(_MAX_BASELINE_COUNT, permutation_count / _BREAK_EVEN_SAMPLES)
        and 2 <= task.feature_count <= _MAX_FEATURE_COUNT
        and samples >= MIN_PAIRS_PER_PLAYER * baseline_count
    )


def estimate_by_design(
    task: ExplanationTask, tolerance: float, samples: int
) -> tuple[FloatArray, FloatArray, int]:
    """Estimate Shapley values in rounds, until each row's error is within `tolerance`.

    Args:
        task: The rows to explain, for which `is_design_suitable` holds.
        tolerance: The relative standard error at which a row stops.
        samples: The limit on a row's model calls, in units of 2 * (feature_count - 1).

    Returns:
        The values and their standard errors, both of shape (row_count, feature_count), and the
        number of `samples` that `_MAX_PAIR_COUNT` leaves unused.
    """
    background = task.background
    baseline_count = len(background)
    max_density = min(samples / baseline_count, _MAX_PAIR_COUNT // (task.feature_count - 1))
    empty_scores = task.model.predict_background(background).T[task.output_indices]
    rng = create_rng(task.seed, "players")
    estimate_row = partial(
        _estimate_row,
        task,
        task.build_game(background.inputs),
        task.prediction[:, None] - empty_scores,
        sample_permutations(rng, baseline_count, task.feature_count),
        max_density,
        tolerance,
    )
    values, errors = np.stack(task.model.map_batches(estimate_row, range(len(task.inputs))), axis=1)
    return values, errors, samples - round(max_density * baseline_count)


def _estimate_row(
    task: ExplanationTask,
    game: Game,
    totals: FloatArray,
    feature_orders: IntArray,
    max_density: float,
    tolerance: float,
    row_index: int,
) -> FloatArray:
    """Return one row's values and errors, stacked to shape (2, feature_count).

    The density is the number of coalition pairs for each baseline, divided by its players less one.
    """
    row = slice(row_index, row_index + 1)
    game = game.select_rows(row)
    is_varying = find_varying_features(task.select_rows(row))[0]
    player_counts = is_varying.sum(axis=1)
    groups = []
    for player_count in np.unique(player_counts[player_counts > 0]):
        baseline_indices = np.flatnonzero(player_counts == player_count)
        orders = feature_orders[baseline_indices]
        players = orders[is_varying[baseline_indices[:, None], orders]].reshape(-1, player_count)
        groups.append(
            _BaselineGroup(baseline_indices, players, totals[row_index, baseline_indices])
        )
    if not groups:
        return np.zeros((2, task.feature_count))
    baseline_count = len(feature_orders)
    density: float = MIN_PAIRS_PER_PLAYER
    while True:
        _evaluate_groups(game, groups, density)
        sums = np.sum([group.sum_estimates(task.feature_count) for group in groups], axis=0)
        values, errors = finalize_estimates(
            sums[0] / baseline_count, sums[1] / baseline_count**2, totals[row_index].mean()
        )
        if density == max_density or has_converged(values[None], errors[None], tolerance)[0]:
            return np.stack([values, errors])
        # The error falls about as fast as 1 / density, or slower.
        with np.errstate(divide="ignore", over="ignore"):
            growth = np.linalg.norm(errors) / (tolerance * np.linalg.norm(values))
        is_sufficient = min(max(density + 1, density * growth), _DENSITIES[-1]) <= _DENSITIES
        density = min(_DENSITIES[is_sufficient][0], max_density)


def _evaluate_groups(game: Game, groups: list[_BaselineGroup], density: float) -> None:
    """Extend the samples of all groups to `density`, in one evaluation of the one-row `game`."""
    blocks = [group.draw_coalitions(density, game.shape[2]) for group in groups]
    draw_indices = [
        np.repeat(group.baseline_indices, block.shape[1])
        for group, block in zip(groups, blocks, strict=True)
    ]
    coalitions = np.concatenate([block.reshape(-1, game.shape[2]) for block in blocks])
    pairs = np.stack([coalitions, ~coalitions], axis=1)
    scores = game.select_draws(np.concatenate(draw_indices)).evaluate_coalitions(pairs[None])[0]
    boundaries = np.cumsum([len(indices) for indices in draw_indices])[:-1]
    for group, odd_scores in zip(groups, np.split(scores @ [0.5, -0.5], boundaries), strict=True):
        group.add_scores(odd_scores)


class _BaselineGroup:
    """The samples of one row's baselines that have the same number of players.

    Args:
        baseline_indices: Shape (baseline_count,).
        players: The features that differ from each baseline, in random order; shape
            (baseline_count, player_count).
        totals: The row's score minus each baseline's, shape (baseline_count,).
    """

    def __init__(self, baseline_indices: IntArray, players: IntArray, totals: FloatArray) -> None:
        self.baseline_indices = baseline_indices
        self._players = players
        self._odd_scores = totals[:, None] / 2

    def draw_coalitions(self, density: float, feature_count: int) -> BoolArray:
        """Return the new coalitions, of shape (baseline_count, pair_count, feature_count)."""
        baseline_count, player_count = self._players.shape
        pair_count = min(1 + int(density * (player_count - 1)), 2 ** (player_count - 1))
        is_present = build_design(player_count, pair_count)[self._odd_scores.shape[1] :] > 0
        coalitions = np.ones((baseline_count, feature_count, len(is_present)), bool)
        coalitions[np.arange(baseline_count)[:, None], self._players] = is_present.T
        return coalitions.transpose(0, 2, 1)

    def add_scores(self, odd_scores: FloatArray) -> None:
        """Append the flattened odd scores of the coalitions from `draw_coalitions`."""
        new_scores = odd_scores.reshape(len(self._players), len(odd_scores) // len(self._players))
        self._odd_scores = np.hstack([self._odd_scores, new_scores])

    def sum_estimates(self, feature_count: int) -> FloatArray:
        """Return the sums over baselines of the values and variances, shape (2, feature_count)."""
        estimator = build_linear_estimator(self._players.shape[1], self._odd_scores.shape[1])
        values = self._odd_scores @ estimator.value_weights
        residuals = self._odd_scores @ estimator.residual_weights
        variances = residuals**2 @ estimator.variance_weights
        features = self._players.ravel()
        return np.array(
            [np.bincount(features, x.ravel(), feature_count) for x in (values, variances)]
        )


@lru_cache(maxsize=128)
def build_linear_estimator(player_count: int, pair_count: int) -> _LinearEstimator:
    """Build the unbiased estimator of least prior variance on `build_design`'s coalitions."""
    signs = build_design(player_count, pair_count).astype(float)
    exact_weights = 2 * compute_shapley_weights(signs > 0)
    if pair_count == 2 ** (player_count - 1):
        return _LinearEstimator(
            exact_weights, np.empty((pair_count, 0)), np.empty((0, player_count))
        )
    relevance = _TOTAL_RELEVANCE / player_count
    inner_products = relevance * signs @ signs.T
    precision = np.linalg.inv(np.sinh(inner_products) + _LINEAR_VARIANCE * inner_products)
    kernel_values = compute_product_values(np.cosh(relevance), signs * np.sinh(relevance))
    weights = precision @ (kernel_values + 2 * _LINEAR_VARIANCE * relevance * signs)

    # The mean over permutations of the players has one free coefficient for each coalition size.
    # Lagrange multipliers make it equal to the exact one.
    centered = signs - signs.mean(axis=1, keepdims=True)
    sizes = ((player_count - np.abs(signs.sum(axis=1))) // 2).astype(int)
    has_size = np.eye(player_count // 2 + 1)[sizes, 1:]
    exact_traces = (exact_weights * centered).sum(axis=1) @ has_size
    exact_traces *= count_pairs_by_size(player_count)[1:] / has_size.sum(axis=0)
    couplings = has_size.T @ (precision * (centered @ centered.T)) @ has_size
    trace_errors = exact_traces - (weights * centered).sum(axis=1) @ has_size
    weights += precision @ (
        centered * (has_size @ np.linalg.solve(couplings, trace_errors))[:, None]
    )

    # `_LINEAR_VARIANCE` is finite, so the linear part is projected out to make it exact.
    pseudoinverse = np.linalg.pinv(signs)
    weights += pseudoinverse.T @ (2 * np.eye(player_count) - signs.T @ weights)
    residual_weights = precision / precision.diagonal()
    residual_weights -= pseudoinverse.T @ (signs.T @ residual_weights)
    variance_weights = weights**2 * compute_unsampled_fractions(signs)[:, None]
    # Held-out residuals overstate the variance by the leverage of the linear part.
    variance_weights *= 1 - (player_count - 1) / pair_count
    return _LinearEstimator(weights, residual_weights, variance_weights)
