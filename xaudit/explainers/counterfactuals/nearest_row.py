"""The nearest background row that meets the goal: the control for counterfactual methods."""

from typing import Any

import numpy as np

from xaudit.explainers.counterfactuals.candidates import Candidates, flatten_rows
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
)
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer


@register_counterfactual_method("nearest_row", kinds=("table", "image", "series"))
def explain_nearest_row(
    task: ExplanationTask, count: int = 1, **problem_options: Any
) -> Counterfactuals:
    """Select the nearest background rows that meet the goal and the constraints.

    Args:
        task: The rows to explain.
        count: The maximum number of counterfactuals per row.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        Each row's counterfactuals, the nearest first.
    """
    check_integer("count", count)
    problem = CounterfactualProblem.from_task(task, **problem_options)
    background_inputs = flatten_rows(task.background.inputs)
    examples = problem.goal.select_satisfying(background_inputs, problem.desired_indices)
    batches = []
    for row_index, row in enumerate(problem.inputs):
        values = examples[problem.desired_indices[row_index]]
        if problem.is_satisfied[row_index]:
            values = row[None]
        if problem.constraint_options:
            values = values[~problem.constraints.find_violations(row, values).any(axis=1)]
        distances = problem.distance.compute_pairwise(row[None], values)[0]
        nearest = np.argsort(distances, kind="stable")[:count]
        batches.append(Candidates(np.full(len(nearest), row_index), values[nearest]))
    return problem.build_explanation(Candidates.concatenate(batches))
