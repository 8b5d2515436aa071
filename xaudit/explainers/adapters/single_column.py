"""External methods on a binary model with one output column, which they explain as class 1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xaudit.arrays import BoolArray
from xaudit.results.explanation import Explanation
from xaudit.results.interactions import negate_rows
from xaudit.tasks.task import ExplanationTask


def explain_native_output(
    task: ExplanationTask, explain: Callable[[ExplanationTask], Explanation]
) -> Explanation:
    """Run a method that calls the user's model directly, and return values for the task's targets.

    Args:
        task: The rows and targets.
        explain: Explains the model's own output. If that is one column, it gets class 1 as target.
    """
    if not task.output_spec.has_single_column:
        return explain(task)
    explanation = explain(task.with_target(1))
    if explanation.kind != "attribution":
        return explanation
    return replace(switch_class(explanation, task.output_indices == 0), target=task.target_labels)


def switch_class(explanation: Explanation, is_switched: BoolArray) -> Explanation:
    """Convert the rows under a (row_count,) mask to the other of two complementary outputs."""
    values = explanation.flat
    matrices = explanation.interaction_values
    if explanation.meaning != "importance":
        values = np.where(is_switched[:, None], -values, values)
        matrices = negate_rows(matrices, is_switched)
    base_values = explanation.base_values
    if base_values is not None:
        output_sum = int(explanation.output == "probability")
        base_values = np.where(is_switched, output_sum - base_values, base_values)
    values = values.reshape(explanation.values.shape)
    return replace(explanation, values=values, base_values=base_values, interaction_values=matrices)
