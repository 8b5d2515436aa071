"""Averaging over a background while some inputs keep each row's own values."""

from collections.abc import Callable

import numpy as np

from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


def explain_by_fixed_values(
    task: ExplanationTask, explain: Callable[[ExplanationTask], Explanation]
) -> Explanation:
    """Explain each group of rows with equal fixed inputs, against a background with those values.

    Args:
        task: A task with a background. Without fixed inputs, it is explained as it is.
        explain: A method that takes the background's outputs for those of the empty coalition.

    Returns:
        The explanation of all rows, in their order.
    """
    codec = task.codec
    if codec.is_fixed is None:
        return explain(task)
    background = task.background
    group_ids = np.unique(task.inputs[:, codec.is_fixed], axis=0, return_inverse=True)[1].ravel()
    row_order = np.argsort(group_ids, kind="stable")
    explanations = []
    for row_indices in np.split(row_order, np.bincount(group_ids).cumsum()[:-1]):
        inputs = codec.restore_fixed(background.inputs, task.inputs[row_indices[0]])
        conditioned = type(background)(background.codec, inputs, background.feature_mask)
        explanations.append(explain(task.select_rows(row_indices, optional_background=conditioned)))
    return Explanation.concatenate(explanations)[np.argsort(row_order)]
