"""The share of the model's variation that no sum of single features' effects shows."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import cache_on_disk

_MAX_ROW_COUNT = 200
_MAX_DRAW_COUNT = 8
_MIN_DRAW_COUNT = 2
_MAX_DRAWS_TIMES_FEATURES = 512


@cache_on_disk
def measure_interaction_squares(context: EvaluationContext) -> tuple[FloatArray, FloatArray]:
    """Measure the terms of Friedman and Popescu's H² over all features, on a sample of the rows.

    Returns:
        For each sampled row, unbiased estimates of two squares: the part of its score that the sum
        of the features' partial dependences misses, and its distance from the background's mean.
    """
    row_count, feature_count = context.shape
    rng = context.create_rng("interaction share")
    task = context.task.select_rows(rng.permutation(row_count)[:_MAX_ROW_COUNT])
    draw_count = min(_MAX_DRAWS_TIMES_FEATURES // feature_count, _MAX_DRAW_COUNT)
    draw_count = max(draw_count, _MIN_DRAW_COUNT)
    draws = rng.integers(len(task.background), size=(len(task.inputs), draw_count))
    baselines = task.background.select_baselines(draws)
    scores = task.build_game(baselines, context.executor.remote_map).evaluate_coalitions(
        np.eye(feature_count + 1, feature_count, -1, dtype=bool)
    )
    single_effects = scores[..., 1:] - scores[..., :1]
    residuals = task.prediction[:, None] - scores[..., 0] - single_effects.sum(axis=2)
    squares = residuals.mean(axis=1) ** 2 - residuals.var(axis=1, ddof=1) / draw_count
    return squares, (task.prediction - task.mean_background_score) ** 2
