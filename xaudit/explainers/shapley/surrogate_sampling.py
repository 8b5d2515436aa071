"""Shapley values against one or two baselines, from a surrogate of each row's game.

Every coalition is averaged over all baselines. Its draw depends only on the seed and the row, and
each row stops independently, so a row gets the same values alone and in a batch.
"""

from functools import partial
from math import ceil

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.explainers.sampling import finalize_estimates, has_converged
from xaudit.explainers.shapley.coalition_design import (
    MIN_PAIRS_PER_PLAYER,
    build_design,
    find_varying_features,
)
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights
from xaudit.explainers.shapley.surrogate import OddSurrogate
from xaudit.games.base import Game
from xaudit.random_state import create_rng
from xaudit.tasks.task import ExplanationTask

_MAX_PAIR_COUNT = 1200  # a fit takes time cubic in the number of coalition pairs

_MAX_BASELINE_COUNT = 2
_MAX_FEATURE_COUNT = 256
_MIN_FIRST_ROUND_PAIRS = 64
_FIRST_ROUND_UPDATE_COUNT = 3
_ROW_BATCH_SIZE = 16


def is_surrogate_suitable(task: ExplanationTask, samples: int) -> bool:
    """Return whether a surrogate is the most accurate estimator, and `samples` suffices for it."""
    baseline_count = len(task.background)
    return (
        baseline_count <= _MAX_BASELINE_COUNT
        and 2 <= task.feature_count <= _MAX_FEATURE_COUNT
        and samples >= MIN_PAIRS_PER_PLAYER * baseline_count
    )


def estimate_by_surrogate(
    task: ExplanationTask, tolerance: float, samples: int
) -> tuple[FloatArray, FloatArray, int]:
    """Estimate Shapley values in rounds, until each row's error is within `tolerance`.

    Args:
        task: The rows to explain, for which `is_surrogate_suitable` holds.
        tolerance: The relative standard error at which a row stops.
        samples: The limit on a row's model calls, in units of 2 * (feature_count - 1).

    Returns:
        The values and their standard errors, both of shape (row_count, feature_count), and the
        number of `samples` that `_MAX_PAIR_COUNT` leaves unused.
    """
    baseline_count = len(task.background)
    path_length = task.feature_count - 1
    # The scores of the first pair, which is the full and the empty coalition, are known.
    pair_count = min(1 + samples * path_length // baseline_count, _MAX_PAIR_COUNT)
    unused_samples = samples - ceil((pair_count - 1) * baseline_count / path_length)
    estimate_batch = partial(
        _estimate_batch,
        task,
        task.build_game(task.background.inputs),
        task.prediction - task.mean_background_score,
        _schedule_rounds(task.feature_count, pair_count),
        tolerance,
    )
    batches = iter_slices(len(task.inputs), _ROW_BATCH_SIZE)
    values, errors = np.concatenate(task.model.map_batches(estimate_batch, batches), axis=1)
    return values, errors, unused_samples


def _schedule_rounds(feature_count: int, max_pair_count: int) -> list[int]:
    """Return the number of pairs after each round. A round at most doubles it."""
    pair_counts = [max_pair_count]
    min_pair_count = max(_MIN_FIRST_ROUND_PAIRS, MIN_PAIRS_PER_PLAYER * feature_count)
    while pair_counts[0] >= 2 * min_pair_count:
        pair_counts.insert(0, (pair_counts[0] + 1) // 2)
    return pair_counts


def _estimate_batch(
    task: ExplanationTask,
    game: Game,
    totals: FloatArray,
    pair_counts: list[int],
    tolerance: float,
    batch: slice,
) -> FloatArray:
    """Return the values and errors of a batch, stacked to shape (2, row_count, feature_count)."""
    feature_order = create_rng(task.seed, "players").permutation(task.feature_count)
    is_varying = find_varying_features(task.select_rows(batch)).any(axis=1)[:, feature_order]
    estimators = [
        _RowEstimator(feature_order[is_player], task.feature_count, total)
        for is_player, total in zip(is_varying, totals[batch], strict=True)
    ]
    active = np.arange(len(estimators))
    for pair_count in pair_counts:
        coalitions = [estimators[index].draw_coalitions(pair_count) for index in active]
        counts = np.array([len(row_coalitions) for row_coalitions in coalitions])
        for count in np.unique(counts):  # lower for the rows that run out of coalitions
            group = np.flatnonzero(counts == count)
            subgame = game.select_rows(batch.start + active[group])
            scores = subgame.evaluate_coalitions(np.array([coalitions[i] for i in group])[:, None])
            for index, row_scores in zip(active[group], scores.mean(axis=1), strict=True):
                estimators[index].update_estimates(row_scores)
        estimates = np.stack([estimator.estimates for estimator in estimators], axis=1)
        values, errors = estimates[:, active]
        active = active[~has_converged(values, errors, tolerance)]
    return estimates


class _RowEstimator:
    """The scores and the surrogate of one row.

    Args:
        players: The indices of the features that can have an effect, in random order.
        feature_count: The number of all features.
        total: The score of the full coalition minus that of the empty one.

    Attributes:
        estimates: The values and their standard errors, stacked to shape (2, feature_count).
    """

    def __init__(self, players: IntArray, feature_count: int, total: float) -> None:
        self.estimates = np.zeros((2, feature_count))
        self._players = players
        self._all_pair_count = 2 ** max(len(players) - 1, 0)
        self._odd_scores = np.array([total / 2])
        self._surrogate = OddSurrogate()

    def draw_coalitions(self, pair_count: int) -> BoolArray:
        """Return the coalitions that extend the sample to `pair_count`, then their complements."""
        design = build_design(len(self._players), min(pair_count, self._all_pair_count))
        new_signs = design[len(self._odd_scores) :]
        coalitions = np.ones((2 * len(new_signs), self.estimates.shape[1]), bool)
        coalitions[:, self._players] = np.concatenate([new_signs > 0, new_signs < 0])
        return coalitions

    def update_estimates(self, scores: FloatArray) -> None:
        """Add the scores of the coalitions from `draw_coalitions`, and update `estimates`."""
        player_count = len(self._players)
        update_count = _FIRST_ROUND_UPDATE_COUNT if len(self._odd_scores) == 1 else 1
        new_scores = np.subtract(*scores.reshape(2, len(scores) // 2)) / 2
        odd_scores = self._odd_scores = np.concatenate([self._odd_scores, new_scores])
        signs = build_design(player_count, len(odd_scores)).astype(float)
        if len(signs) == self._all_pair_count:
            self.estimates[1] = 0
            self.estimates[0, self._players] = 2 * odd_scores @ compute_shapley_weights(signs > 0)
            return
        self._surrogate.fit(signs, odd_scores, update_count)
        self.estimates[:, self._players] = finalize_estimates(
            self._surrogate.values, self._surrogate.variances, 2 * odd_scores[0]
        )
