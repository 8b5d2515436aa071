"""The provably nearest counterfactual (Karimi, Barthe, Balle and Valera 2020)."""

from typing import Any

import numpy as np

from xaudit.counterfactuals.milp.solver import DEFAULT_TIMEOUT_SECONDS, MilpSolver, Proof
from xaudit.execution.threads import map_in_threads
from xaudit.explainers.counterfactuals.candidates import Candidates
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
)
from xaudit.explainers.counterfactuals.search import search_nearest
from xaudit.results.guarantees import ProvenCounterfactuals
from xaudit.tasks.task import ExplanationTask


@register_counterfactual_method("mace", kinds=("table",))
def explain_mace(
    task: ExplanationTask, seconds: float = DEFAULT_TIMEOUT_SECONDS, **problem_options: Any
) -> ProvenCounterfactuals:
    """Solve a mixed-integer program for each row's nearest counterfactual.

    Args:
        task: The rows to explain, with a linear model, trees or a ReLU network.
        seconds: The solver's timeout per row.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        At most one counterfactual per row, with a lower bound on the distance of any other.
    """
    problem = CounterfactualProblem.from_task(task, **problem_options)
    solver = MilpSolver(task, problem.goal, problem.constraints, problem.distance, seconds)
    # The search's result prunes most of the program, and is the answer after a timeout.
    incumbents = search_nearest(task, problem_options)
    requests = zip(problem.inputs, problem.desired_indices, incumbents, strict=True)
    proofs = map_in_threads(lambda request: solver.find_nearest(*request), requests, workers=1)
    row_indices = np.flatnonzero([proof.nearest is not None for proof in proofs])
    values = np.array([proofs[index].nearest for index in row_indices])
    explanation = problem.build_explanation(
        Candidates(row_indices, values.reshape(len(row_indices), problem.inputs.shape[1]))
    )
    return ProvenCounterfactuals(
        **vars(explanation),
        bounds=np.array([proof.lower_bound for proof in proofs]),
        proofs=tuple(map(_get_proof_status, proofs, explanation.found, strict=True)),
    )


def _get_proof_status(proof: Proof, is_found: bool) -> str:
    """Return a row's entry of `proofs`, given whether its result passed the final validation."""
    if proof.is_complete and is_found == (proof.nearest is not None):
        return "none exists" if proof.nearest is None else "optimal"
    return "out of time" if proof.timed_out else "bound only"
