"""Output curves as features are removed in an explanation's order.

A contribution is tested by the output's drop when features are removed, and an importance by the
magnitude of that drop. A sensitivity is tested on small perturbations: it predicts the effect of
each feature's displacement, and the displacements are applied in that order.
"""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.errors import NotApplicableError
from xaudit.evaluation.memoization import cache_on_disk, memoize
from xaudit.evaluation.removal import RemovalContext
from xaudit.evaluation.similarity import compute_ranks
from xaudit.games.base import Game
from xaudit.results.explanation import Meaning

DRAW_COUNT = 16
# For scores that are read row by row, where sampling noise doesn't average out over the rows.
PRECISE_DRAW_COUNT = 256

_MAX_STEPS = 16
_ROW_BATCH_SIZE = 16_384
_MAX_SINGLETONS = 4096


def get_removal_counts(context: RemovalContext) -> IntArray:
    """Return the number of removed features at each step, symmetric about one half."""
    feature_count = context.shape[1]
    if feature_count < 2:
        raise NotApplicableError(
            f"X has {feature_count} feature, but testing a removal order needs at least 2."
        )
    first_half = np.linspace(0, feature_count / 2, _MAX_STEPS // 2 + 1).round().astype(int)
    return np.union1d(first_half, feature_count - first_half)


def build_singleton_masks(context: RemovalContext) -> BoolArray:
    """Return one mask for each feature, shape (feature_count, feature_count)."""
    feature_count = context.shape[1]
    if context.data_kind != "table" and feature_count > _MAX_SINGLETONS:
        raise NotApplicableError(
            f"It removes each of {feature_count:,} features in turn; the limit is "
            f"{_MAX_SINGLETONS:,}. Pass features='patches' or 'windows'."
        )
    return np.eye(feature_count, dtype=bool)


def rank_features(
    context: RemovalContext, game: Game, values: FloatArray, meaning: Meaning
) -> IntArray:
    """Rank the features by their predicted effect. Ties are broken at random.

    Args:
        context: The context that `game` is from.
        game: Its displacements turn sensitivities into effects.
        values: Shape (row_count, feature_count).
        meaning: The meaning of `values`.

    Returns:
        Ranks of shape (row_count, draw_count or 1, feature_count); zero for the most relevant.
    """
    effects = values[:, None]
    if meaning == "sensitivity":
        effects = effects * context.get_displacements(game)
    elif meaning == "importance":
        effects = np.abs(effects)
    effects = np.where(context.get_padding_mask()[:, None], -np.inf, effects)
    permutations, inverse_permutations = _get_tie_permutations(context)
    permuted_ranks = compute_ranks(np.take_along_axis(effects, permutations, axis=-1))
    return np.take_along_axis(permuted_ranks, inverse_permutations, axis=-1)


def rescale_ranks(context: RemovalContext, ranks: IntArray) -> IntArray:
    """Scale ranks to the longest row, so that a step removes the same fraction of every row."""
    feature_count = context.shape[1]
    lengths = context.get_lengths()
    if lengths.min() == feature_count:
        return ranks
    rescaled = (ranks + 0.5) * feature_count // lengths[:, None, None]
    return rescaled.astype(int).clip(max=feature_count - 1)


def compute_mean_drops(
    outputs: FloatArray, predictions: FloatArray, meaning: Meaning
) -> FloatArray:
    """Average the drop from the prediction over the draws.

    Args:
        outputs: Target scores of shape (row_count, draw_count, coalition_count).
        predictions: Shape (row_count,).
        meaning: For "importance", the magnitudes of the drops are averaged.

    Returns:
        Mean drops of shape (row_count, coalition_count).
    """
    drops = predictions[:, None, None] - outputs
    return (np.abs(drops) if meaning == "importance" else drops).mean(axis=1)


@cache_on_disk
def compute_curves(
    context: RemovalContext,
    values: FloatArray,
    meaning: Meaning,
    scheme: str | None = None,
    curve_count: int = 2,
    draw_count: int = DRAW_COUNT,
) -> FloatArray:
    """Compute the mean drops when the most relevant features go first, and when the least do.

    Args:
        context: The rows and their games.
        values: Shape (row_count, feature_count).
        meaning: The meaning of `values`.
        scheme: A removal scheme; None for the default.
        curve_count: 1 for only the curve with the most relevant features first.
        draw_count: The maximum number of baselines per row.

    Returns:
        Drops of shape (curve_count, row_count, step_count).
    """
    removal_counts = get_removal_counts(context)
    scheme = context.resolve_scheme(meaning, scheme)
    game = context.get_game(scheme, draw_count)
    predictions = context.predictions
    most_first = rank_features(context, game, values, meaning)
    least_first = (context.get_lengths()[:, None, None] - 1 - most_first).clip(min=0)
    curves = np.zeros((curve_count, len(values), len(removal_counts)))
    for curve, ranks in zip(curves, [most_first, least_first], strict=False):
        ranks = rescale_ranks(context, ranks)
        for batch in iter_slices(len(values), _ROW_BATCH_SIZE):
            batch_game = game.select_rows(batch)
            outputs = batch_game.evaluate_removal_order(ranks[batch], removal_counts[1:-1])
            curve[batch, 1:-1] = compute_mean_drops(outputs, predictions[batch], meaning)
    empty_scores = _evaluate_empty_coalition(context, scheme, draw_count)
    curves[:, :, -1:] = compute_mean_drops(empty_scores, predictions, meaning)
    return curves


def compute_area(context: RemovalContext, curves: FloatArray) -> FloatArray:
    """Integrate (..., step_count) curves over the fraction of features removed."""
    step_widths = np.diff(get_removal_counts(context)) / context.shape[1]
    return (curves[..., 1:] + curves[..., :-1]) / 2 @ step_widths


def compute_gap(
    context: RemovalContext,
    values: FloatArray,
    meaning: Meaning,
    scheme: str | None = None,
    draw_count: int = DRAW_COUNT,
) -> FloatArray:
    """Return the area between the two curves of `compute_curves`, shape (row_count,).

    Its expected value for a random order is zero.
    """
    most_first, least_first = compute_curves(context, values, meaning, scheme, 2, draw_count)
    return compute_area(context, most_first - least_first)


@memoize
def _get_tie_permutations(context: RemovalContext) -> tuple[IntArray, IntArray]:
    """Return random permutations and their inverses, each (row_count, 1, feature_count)."""
    permutations = np.argsort(context.create_rng("ties").random(context.shape), axis=1)[:, None]
    return permutations, np.argsort(permutations, axis=-1)


@memoize
def _evaluate_empty_coalition(context: RemovalContext, scheme: str, draw_count: int) -> FloatArray:
    empty_coalition = np.zeros((1, context.shape[1]), dtype=bool)
    return context.get_game(scheme, draw_count).evaluate_coalitions(empty_coalition)
