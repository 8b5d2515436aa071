"""The search for the removal order with the largest deletion gap, which fidelity is relative to."""

from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray, iter_slices, safe_divide
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import GridCodec
from xaudit.evaluation.context import PERTURBATION_SCHEME, EvaluationContext
from xaudit.evaluation.deletion_curves import build_singleton_masks, compute_gap, compute_mean_drops
from xaudit.evaluation.memoization import cache_on_disk, memoize
from xaudit.evaluation.removal import RemovalContext
from xaudit.evaluation.similarity import compute_ranks
from xaudit.games.base import Game
from xaudit.games.input import InputGame
from xaudit.models.capabilities import Differentiable
from xaudit.results.explanation import Meaning
from xaudit.tasks.embedded import embed_with_baselines
from xaudit.tasks.task import ExplanationTask

_MAX_DRAWS = 32
_GREEDY_ROUND_COUNT = 2
_MAX_GREEDY_GRID_FEATURES = 64  # pixels or time steps that are tried one by one
_MAX_BATCH_ELEMENTS = 2**23
_GRADIENT_ROUND_COUNT = 4
_GRADIENT_STEP_COUNT = 8


@memoize
def compute_best_gap(context: RemovalContext, meaning: Meaning, scheme: str) -> FloatArray:
    """Return the deletion gaps of `search_best_values`, shape (row_count,)."""
    return compute_gap(context, search_best_values(context, meaning, scheme), meaning, scheme)


@memoize
@cache_on_disk
def search_best_values(
    context: RemovalContext, meaning: Meaning, scheme: str, max_table_draws: int = _MAX_DRAWS
) -> FloatArray:
    """Search for the values with the largest deletion gap.

    The search has its own draws, so it can't overfit the draws that score it.

    Args:
        context: The rows and their games.
        meaning: The meaning of the values.
        scheme: The removal scheme.
        max_table_draws: The maximum number of baselines per row of a table.

    Returns:
        Values of shape (row_count, feature_count).
    """
    draw_count = _MAX_DRAWS
    if context.data_kind == "table":  # the cost is quadratic in the feature count
        draw_count = int(np.clip(4096 // context.shape[1], 4, max_table_draws))
    game = context.get_game(scheme, draw_count, "search")
    if isinstance(context, EvaluationContext) and _is_large_grid(context):
        if context.task.model.supports(Differentiable):
            return _search_by_gradients(context, game, meaning)
        if scheme != PERTURBATION_SCHEME and (regions := _segment_inputs(context.task)):
            return _search_regions(context, regions, game, meaning)
    if meaning == "sensitivity":
        return _fit_sensitivities(context, game)
    return _search_greedily(context, game, meaning)


def _is_large_grid(context: EvaluationContext) -> bool:
    codec = context.task.codec
    has_tiles = isinstance(codec, CompositeCodec) and not codec.region_mask.is_identity
    is_grid = has_tiles or isinstance(codec, GridCodec)
    return is_grid and context.shape[1] > _MAX_GREEDY_GRID_FEATURES


def _fit_sensitivities(context: RemovalContext, game: Game) -> FloatArray:
    """Regress the drop when each feature alone is displaced on its displacement."""
    displacements = context.get_displacements(game)
    outputs = game.evaluate_coalitions(~build_singleton_masks(context))
    drops = context.predictions[:, None, None] - outputs
    return safe_divide((drops * displacements).sum(axis=1), (displacements**2).sum(axis=1), 0)


def _segment_inputs(task: ExplanationTask) -> FeatureMask | None:
    """Group single pixels or time steps into few enough regions for a greedy search."""
    if task.ungrouped_grid is not None:
        return task.ungrouped_grid.segment(task.inputs, _MAX_GREEDY_GRID_FEATURES)
    return task.tiled_inputs


def _search_regions(
    context: EvaluationContext, regions: FeatureMask, game: InputGame, meaning: Meaning
) -> FloatArray:
    """Order a few regions greedily, and give each pixel or time step its region's value."""
    task = context.task.select_rows(slice(None), feature_mask=regions)
    values = _search_greedily(context.with_task(task), task.build_game(game.baselines), meaning)
    return regions.expand_to_base(values)


def _search_greedily(context: RemovalContext, game: Game, meaning: Meaning) -> FloatArray:
    values = np.zeros(context.shape)
    lengths = context.get_lengths()
    predictions = context.predictions
    for length in np.unique(lengths):
        group_indices = np.flatnonzero(lengths == length)
        batch_size = _MAX_BATCH_ELEMENTS // (length * max(context.shape[1], _MAX_DRAWS))
        for batch in iter_slices(len(group_indices), batch_size):
            row_indices = group_indices[batch]
            values[row_indices, :length] = _order_features(
                game.select_rows(row_indices), predictions[row_indices], meaning, length
            )
    return values


def _order_features(
    game: Game, predictions: FloatArray, meaning: Meaning, length: int
) -> FloatArray:
    """Return (row_count, length) values that rank features by how much they widen the gap.

    Each round fixes more features at both ends of the order, and sorts the others again.
    """
    row_count, _, feature_count = game.shape
    order = np.tile(np.arange(length), (row_count, 1))
    for round_index in range(_GREEDY_ROUND_COUNT):
        fixed_count = round_index * length // (2 * _GREEDY_ROUND_COUNT)
        candidates = order[:, fixed_count : length - fixed_count]  # a view
        is_fixed_at_top = np.argsort(order, axis=1)[:, None] < fixed_count
        is_top = is_fixed_at_top | (candidates[..., None] == np.arange(length))
        is_top = np.pad(is_top, [(0, 0), (0, 0), (0, feature_count - length)])[:, None]
        gains = compute_mean_drops(game.evaluate_coalitions(~is_top), predictions, meaning)
        gains -= compute_mean_drops(game.evaluate_coalitions(is_top), predictions, meaning)
        candidates[:] = np.take_along_axis(candidates, np.argsort(-gains, axis=1), axis=1)
    return length - np.argsort(order, axis=1).astype(float)


def _search_by_gradients(
    context: EvaluationContext, game: InputGame, meaning: Meaning
) -> FloatArray:
    """Order many features by a first-order estimate of what each adds to the gap.

    Each round adds the gradients along both curves of the order so far.
    """
    task = context.task
    if task.model.embeds_indices:
        task, baseline_values = embed_with_baselines(task, game.baselines.values)
        game = task.build_game(replace(game.baselines, values=baseline_values))
    if meaning == "sensitivity":
        gradients = task.model.require(Differentiable).compute_gradients(task.inputs, task.target)
        return task.feature_mask.aggregate_base(task.codec.aggregate_gradients(gradients))
    predictions = context.predictions
    point_count = 2 * _GRADIENT_STEP_COUNT

    def search_row(row_index: int) -> FloatArray:
        row_game = game.select_rows(np.array([row_index]))
        rng = context.create_rng("slopes", row_index)
        prediction = predictions[row_index] if meaning == "importance" else None
        draws = np.resize(game.baselines.indices[row_index], (_GRADIENT_ROUND_COUNT, point_count))
        gains = np.zeros(task.feature_count)
        for baseline_indices in draws:
            ranks = compute_ranks(gains + 1e-30 * rng.random(task.feature_count))
            fractions = (np.arange(_GRADIENT_STEP_COUNT) + rng.random()) / _GRADIENT_STEP_COUNT
            is_top = ranks < task.feature_count * fractions[:, None]
            coalitions = np.concatenate([is_top, ~is_top])
            gains += row_game.sum_linear_effects(baseline_indices, coalitions, prediction)
        return compute_ranks(-gains).astype(float)

    return np.array(task.model.map_batches(search_row, range(len(task.inputs))))
