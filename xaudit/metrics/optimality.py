"""Distance of a method's counterfactuals relative to the provably nearest one."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.counterfactuals.milp.solver import DEFAULT_TIMEOUT_SECONDS, MilpSolver
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.counterfactuals import evaluate_counterfactuals
from xaudit.metrics.registry import metric


@metric(
    "fidelity",
    "lower",
    name="optimality_gap",
    bounds=(0, 1),
    kinds=("table",),
    explains=("counterfactual",),
)
def optimality_gap(case: EvaluationCase, seconds: float = DEFAULT_TIMEOUT_SECONDS) -> FloatArray:
    """The fraction of the nearest valid counterfactual's distance that exceeds the optimum.

    A row without a valid counterfactual scores 1 if one exists, and otherwise 0.

    Args:
        seconds: The solver's timeout for each row. A row that is unresolved by then scores NaN.
    """
    evaluated = evaluate_counterfactuals(case)
    task = case.context.task
    solver = MilpSolver(task, evaluated.goal, evaluated.constraints, evaluated.distance, seconds)
    desired_indices = task.output_indices
    if case.explanation.target is not None:
        desired_indices = task.output_spec.get_output_indices(case.explanation.target)
    gaps = np.full(len(task.inputs), np.nan)
    for row_index in np.flatnonzero(evaluated.needs_counterfactual).tolist():
        candidates = evaluated.select_valid(row_index)
        proof = solver.find_nearest(task.inputs[row_index], desired_indices[row_index], candidates)
        if not len(candidates) and proof.nearest is not None:
            gaps[row_index] = 1
        elif proof.is_complete:
            distances = evaluated.distance(task.inputs[row_index], candidates)
            gaps[row_index] = 1 - proof.distance / distances.min() if len(candidates) else 0
    return gaps
