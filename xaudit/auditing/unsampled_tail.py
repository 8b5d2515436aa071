"""The effect on a mean score of extreme rows that the background has and the audited rows lack.

A score in the output's unit can owe much of its mean to rows so rare that most samples have none.
The sample's own moments don't reveal them, but the model's outputs on the background do.
"""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize

_MAX_BACKGROUND_ROWS = 2000
_MAX_BACKGROUND_RATIO = 20  # background rows to predict for each audited row


def estimate_unsampled_tail(context: EvaluationContext, scores: FloatArray) -> float:
    """Estimate how far background rows that are beyond all audited rows would shift a mean score.

    Their scores are extrapolated by a regression on the output's distance from its mean.

    Args:
        context: The audited rows and their background.
        scores: Shape (row_count,), in the output's unit.

    Returns:
        The signed shift; 0 if no background row has a more extreme output than every audited row.
    """
    if len(scores) >= _MAX_BACKGROUND_ROWS or context.is_row_block:
        return 0
    distances, background_distances = _compute_output_distances(context)
    deviations = distances - distances.mean()
    if deviations.std() <= 1e-6 * distances.max():  # equal distances determine no slope
        return 0
    slope = deviations @ scores / (deviations @ deviations)
    is_beyond = background_distances > distances.max()
    return float(slope * np.mean(is_beyond * (background_distances - distances.mean())))


@memoize
def _compute_output_distances(context: EvaluationContext) -> tuple[FloatArray, FloatArray]:
    """Return the audited and background rows' largest deviations from the mean output."""
    task = context.task
    max_count = min(_MAX_BACKGROUND_RATIO * len(task.inputs), _MAX_BACKGROUND_ROWS)
    if len(task.background) <= max_count:
        background_outputs = task.model.predict_background(task.background)
    else:
        indices = context.create_rng("tail").choice(len(task.background), max_count, replace=False)
        background_outputs = task.model.predict(task.background.inputs[indices])
    mean_outputs = background_outputs.mean(axis=0)
    return (
        np.abs(task.outputs - mean_outputs).max(axis=1),
        np.abs(background_outputs - mean_outputs).max(axis=1),
    )
