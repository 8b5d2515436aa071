"""Shapley values with confidence intervals, refined only for the features with undecided ranks.

Each feature is estimated separately, so its baselines can be stratified by its own value, which
causes most of the variance. Each look adds a larger sample to the earlier ones. Alpha is divided
among the looks and the features, so a row's intervals hold together wherever its sampling stops.
"""

from math import ceil, log

import numpy as np
from scipy.special import stdtrit

from xaudit.arrays import FloatArray, IntArray, iter_slices, safe_divide
from xaudit.auditing.reasons.ranks import ReasonRanking
from xaudit.auditing.statistics import ALPHA
from xaudit.games.base import Game
from xaudit.random_state import create_rng
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

DEFAULT_MAX_DRAWS = 32_768

_FIRST_DRAW_COUNT = 64
_GROWTH_FACTOR = 3
_ROW_BATCH_SIZE = 64
_MOMENT_COUNT = 5


def sample_shapley_ranking(task: ExplanationTask, top_k: int, max_draws: int) -> ReasonRanking:
    """Sample interventional Shapley values until each row's top ranks are certified.

    Args:
        task: The rows of a table. A row's result doesn't depend on the other rows.
        top_k: The number of ranks to certify.
        max_draws: The draws of one feature in the last look. Each takes four model evaluations.
    """
    check_integer("samples", max_draws, minimum=2)
    sampler = _FeatureSampler(task, _schedule_looks(max_draws))
    batches = iter_slices(len(task.inputs), _ROW_BATCH_SIZE)
    estimates = task.model.map_batches(lambda batch: sampler.refine_rows(batch, top_k), batches)
    values, margins = np.concatenate(estimates, axis=1)
    return ReasonRanking(values, margins, top_k)


def _schedule_looks(max_draws: int) -> IntArray:
    """Return the draw count of each look, in geometric progression up to `max_draws`."""
    first_count = min(_FIRST_DRAW_COUNT, max_draws)
    look_count = 1 + round(log(max_draws / first_count, _GROWTH_FACTOR))
    return np.geomspace(max_draws, first_count, look_count)[::-1].round().astype(int)


class _FeatureSampler:
    """Estimates one feature's Shapley value from two independent draws in each stratum."""

    def __init__(self, task: ExplanationTask, draw_counts: IntArray) -> None:
        background = task.background
        outputs = task.model.predict_background(background)
        self._seed = task.seed
        self._draw_counts = draw_counts
        self._game: Game = task.build_game(background.inputs)
        # A later look gets more of alpha, because a narrower interval saves more draws there.
        alpha_shares = np.sqrt(draw_counts) / np.sqrt(draw_counts).sum()
        self._tail_probabilities = ALPHA * alpha_shares / (2 * task.feature_count)
        # The root mean square difference between a row's score and a baseline's.
        self._effect_scales = np.hypot(
            task.prediction - task.mean_background_score, outputs.std(axis=0)[task.output_indices]
        )
        self._baseline_orders = []
        self._cumulative_densities = []
        for feature_id in range(task.feature_count):
            columns = background.inputs[:, task.feature_mask.feature_ids == feature_id]
            order = np.lexsort([outputs[:, -1], *columns.T])
            # Outliers and rare categories get narrow strata, so that none is missed.
            rarities = np.abs(background.standardized_inputs[order, feature_id])
            densities = 1 + rarities / (rarities.mean() or 1)
            self._baseline_orders.append(order)
            self._cumulative_densities.append(np.append(0, densities.cumsum() / densities.sum()))

    def refine_rows(self, batch: slice, top_k: int) -> FloatArray:
        """Return the values and margins of these rows; shape (2, row_count, feature_count)."""
        game = self._game.select_rows(batch)
        row_count, _, feature_count = game.shape
        shape = (row_count, feature_count)
        moments = np.zeros((_MOMENT_COUNT, *shape))
        look_counts = np.zeros(shape, dtype=int)
        is_active = np.ones(shape, dtype=bool)
        while is_active.any():
            keys = np.column_stack([np.nonzero(is_active)[1], look_counts[is_active]])
            for feature_id, look_index in np.unique(keys, axis=0).tolist():
                is_due = is_active[:, feature_id] & (look_counts[:, feature_id] == look_index)
                row_indices = np.flatnonzero(is_due)
                draw_count = self._draw_counts[look_index]
                sample = self._sample_draws(game, row_indices, feature_id, draw_count)
                moments[:, row_indices, feature_id] += _compute_moments(*sample)
            look_counts += is_active
            values, margins = _estimate_intervals(
                moments, self._effect_scales[batch, None], self._tail_probabilities[look_counts - 1]
            )
            is_active = ReasonRanking(values, margins, top_k).find_undecided_features()
            is_active &= look_counts < len(self._draw_counts)
            # Narrowing the widest intervals first often makes the others' samples unnecessary.
            widest_margins = np.where(is_active, margins, 0).max(axis=1, keepdims=True)
            is_active &= margins > widest_margins / 2
        return np.stack([values, margins])

    def _sample_draws(
        self, game: Game, row_indices: IntArray, feature_id: int, draw_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return contributions of shape (row_count, 2, stratum_count), and the strata's weights."""
        rng = create_rng(self._seed, "reason codes", feature_id, draw_count)
        order = self._baseline_orders[feature_id]
        boundaries = _split_strata(self._cumulative_densities[feature_id], ceil(draw_count / 2))
        widths = np.diff(boundaries)
        positions = boundaries[:-1] + widths * rng.random((2, len(widths)))
        baseline_indices = order[positions.astype(int).clip(max=len(order) - 1).ravel()]
        # A uniform inclusion probability gives the coalitions their Shapley weights. Each is paired
        # with its complement, which is exact for pairwise interactions.
        probabilities = rng.random((len(baseline_indices), 1))
        is_member = rng.random((len(baseline_indices), game.shape[2])) < probabilities
        coalitions = np.stack([is_member, ~is_member] * 2, axis=1)
        coalitions[..., feature_id] = True, True, False, False
        subgame = game.select_draws(baseline_indices).select_rows(row_indices)
        scores = subgame.evaluate_coalitions(coalitions)
        draws = (scores[..., :2] - scores[..., 2:]).mean(axis=2)
        return draws.reshape(len(row_indices), 2, -1), widths / len(order)


def _split_strata(cumulative_densities: FloatArray, stratum_count: int) -> FloatArray:
    """Return the boundaries of about `stratum_count` strata, in units of sorted baselines.

    A stratum holds whole baselines or a part of one. With enough strata, every baseline is drawn.
    """
    baseline_count = len(cumulative_densities) - 1
    if 2 * stratum_count >= baseline_count:
        repeat_count = max(1, round(stratum_count / baseline_count))
        return np.arange(baseline_count * repeat_count + 1) / repeat_count
    quantiles = np.linspace(0, 1, stratum_count + 1)
    return np.unique(np.interp(quantiles, cumulative_densities, range(baseline_count + 1)).round())


def _compute_moments(draws: FloatArray, weights: FloatArray) -> FloatArray:
    """Summarize one look by terms that add over looks.

    Args:
        draws: Shape (row_count, 2, stratum_count).
        weights: The strata's probabilities, of shape (stratum_count,).

    Returns:
        The stratum count, the look's weight, and its weighted mean, variance and sum of squared
        stratum variances; shape (5, row_count).
    """
    # Finer strata reduce the variance too, so a look's weight grows faster than its draw count.
    look_weight = len(weights) ** 1.5
    variances = (look_weight * weights * (draws[:, 0] - draws[:, 1]) / 2) ** 2
    means = look_weight * draws.mean(axis=1) @ weights
    terms = len(weights), look_weight, means, variances.sum(axis=1), (variances**2).sum(axis=1)
    return np.stack(np.broadcast_arrays(*terms))


def _estimate_intervals(
    moments: FloatArray, effect_scales: FloatArray, tail_probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the means and the half-widths of their Student intervals; (row_count, feature_count).

    Args:
        moments: Sums of `_compute_moments`, of shape (5, row_count, feature_count).
        effect_scales: The magnitude of an effect that no draw may have met; (row_count, 1).
        tail_probabilities: The probability of missing each true mean on one side.
    """
    stratum_counts, weights, means, variances, squared_variances = moments
    variances = variances + (weights * effect_scales / (2 * stratum_counts)) ** 2
    # Satterthwaite's estimate, corrected for one degree of freedom per stratum. It is low where a
    # few strata dominate, which widens the interval for heavy-tailed contributions.
    ratios = safe_divide(variances**2, squared_variances, np.inf)
    degrees_of_freedom = np.clip(3 * ratios - 2, 1, stratum_counts)
    margins = -stdtrit(degrees_of_freedom, tail_probabilities) * np.sqrt(variances)
    return means / weights, margins / weights
