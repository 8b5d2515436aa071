"""A batched search for any model and mixed columns: propose, minimize, select a diverse subset."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.errors import InputError
from xaudit.explainers.counterfactuals.alternatives import (
    add_alternatives,
    select_distinct_patterns,
)
from xaudit.explainers.counterfactuals.candidates import Candidates
from xaudit.explainers.counterfactuals.evaluator import CandidateEvaluator
from xaudit.explainers.counterfactuals.fast_route import build_fast_problem
from xaudit.explainers.counterfactuals.local_search import SPARSITY_PENALTY, LocalSearch, Moves
from xaudit.explainers.counterfactuals.minimization import minimize_changes
from xaudit.explainers.counterfactuals.problem import (
    MAX_REFERENCE_ROWS,
    CounterfactualProblem,
    register_counterfactual_method,
)
from xaudit.explainers.counterfactuals.proposals import propose_at_random, propose_from_examples
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

DEFAULT_COUNT = 4
MAX_COUNTERFACTUALS = 50
MAX_RANDOM_ATTEMPTS = 4
MAX_ROW_BATCH_SIZE = 256
PLAUSIBILITY_WEIGHT = 0.25  # relative to the distance
DIVERSITY_WEIGHT = 1.0


@register_counterfactual_method("counterfactual", kinds=("table",))
def explain_counterfactual(
    task: ExplanationTask, count: int = DEFAULT_COUNT, **problem_options: Any
) -> Counterfactuals:
    """Search for near, sparse and diverse counterfactuals.

    Args:
        task: The rows to explain.
        count: The number of counterfactuals per row; fewer if the search finds no other that is
            distinct and has no redundant change.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        Each row's counterfactuals, the nearest first.
    """
    check_integer("count", count)
    if count > MAX_COUNTERFACTUALS:
        raise InputError(
            f"count is {count}, but the limit is {MAX_COUNTERFACTUALS} per row. Pass a lower count."
        )
    problem = CounterfactualProblem.from_task(task, **problem_options)
    return _search_counterfactuals(problem, count, min_count=count)


def _search_counterfactuals(
    problem: CounterfactualProblem, count: int, min_count: int
) -> Counterfactuals:
    """Return up to `count` results per row, and search again for a row with under `min_count`."""
    if (fast_problem := build_fast_problem(problem)) is not None:
        candidates = _search_candidates(fast_problem, count, min_count)
        explanation = problem.build_explanation(candidates)  # the model itself validates them
        if sum(map(len, explanation.valid)) == len(candidates.row_indices):
            return explanation
    return problem.build_explanation(_search_candidates(problem, count, min_count))


def _search_candidates(problem: CounterfactualProblem, count: int, min_count: int) -> Candidates:
    task = problem.task
    outputs = problem.reference_outputs
    if outputs is None:
        outputs = problem.goal.predict(problem.reference_inputs)
    if (outputs == 0).any():
        # A tree ensemble's probability of zero is just below its resolution, not at -inf log-odds.
        min_probability = outputs[outputs > 0].min(initial=1) / 2
        problem = replace(problem, goal=replace(problem.goal, min_probability=min_probability))
    goal = problem.goal
    examples = goal.select_satisfying(problem.reference_inputs, problem.desired_indices, outputs)
    evaluator = CandidateEvaluator(problem)
    moves = Moves.from_problem(problem)

    @cache
    def select_all_examples() -> dict[int, FloatArray]:
        return goal.select_satisfying(task.background.inputs, problem.desired_indices)

    def search_batch(row_indices: IntArray) -> Candidates:
        local_search = LocalSearch(evaluator, moves, row_indices)
        proposals = [
            local_search.search_beam(count),
            local_search.search_greedily(),
            propose_from_examples(evaluator, row_indices, examples, neighbor_count=4, count=1),
        ]
        candidates = minimize_changes(evaluator, Candidates.concatenate(proposals))
        for attempt in range(MAX_RANDOM_ATTEMPTS):
            unsolved = np.setdiff1d(row_indices, candidates.row_indices)
            if not len(unsolved):
                break
            proposals = [propose_at_random(evaluator, unsolved, 2 * count, attempt)]
            if attempt == 0:
                proposals.append(
                    propose_from_examples(
                        evaluator, unsolved, select_all_examples(), MAX_REFERENCE_ROWS, count
                    )
                )
            minimized = minimize_changes(evaluator, Candidates.concatenate(proposals))
            candidates = Candidates.concatenate([candidates, minimized])
        candidates = select_distinct_patterns(evaluator, candidates)
        candidates = add_alternatives(evaluator, candidates, examples, min_count)
        return _select_diverse(evaluator, candidates, examples, count)

    is_met = evaluator.start_evaluation.is_met
    solved = Candidates(np.flatnonzero(is_met), evaluator.start_points[is_met])
    pending = np.flatnonzero(~is_met)
    row_bytes = max(len(moves.feature_ids), MAX_REFERENCE_ROWS // 4) * problem.inputs[0].nbytes * 4
    batch_size = min(MAX_ROW_BATCH_SIZE, int(task.model.config.memory_mb * 2**20) // row_bytes)
    batches = [pending[batch] for batch in iter_slices(len(pending), batch_size)]
    results = task.model.map_batches(search_batch, batches)
    return Candidates.concatenate([solved, *results])


def search_nearest(task: ExplanationTask, problem_options: dict[str, Any]) -> list[FloatArray]:
    """Return each row's nearest search result, of shape (1, column_count) or (0, column_count)."""
    problem = CounterfactualProblem.from_task(task, **problem_options)
    explanation = _search_counterfactuals(problem, DEFAULT_COUNT, min_count=1)
    return [
        task.codec.encode(data)[:1] if is_found else task.inputs[:0]
        for data, is_found in zip(explanation.counterfactuals, explanation.found, strict=True)
    ]


def _select_diverse(
    evaluator: CandidateEvaluator,
    candidates: Candidates,
    examples: dict[int, FloatArray],
    count: int,
) -> Candidates:
    """Select each row's nearest candidate, then others greedily, as in Mothilal et al. (2020).

    The objective is the distance minus the log-determinant of 1 / (1 + pairwise distance), plus
    penalties for changed features and for the distance to the nearest of `examples`.
    """
    problem = evaluator.problem
    row_indices, values = candidates
    feature_distances = evaluator.compute_feature_distances(candidates)
    distances = feature_distances.sum(axis=1)
    costs = distances + SPARSITY_PENALTY * (feature_distances > 0).sum(axis=1)
    for desired_index, class_examples in examples.items():
        in_class = problem.desired_indices[row_indices] == desired_index
        implausibility = problem.distance.compute_nearest(values[in_class], class_examples)
        costs[in_class] += PLAUSIBILITY_WEIGHT * np.nan_to_num(implausibility)
    selected_indices = []
    for row_index in np.unique(row_indices):
        indices = np.flatnonzero(row_indices == row_index)
        kernel = 1 / (1 + problem.distance(values[indices, None], values[indices]))
        selected = [int(distances[indices].argmin())]
        while len(selected) < min(count, len(indices)):
            remaining = [index for index in range(len(indices)) if index not in selected]
            subsets = np.array([[*selected, index] for index in remaining])
            diversity = np.linalg.slogdet(kernel[subsets[:, :, None], subsets[:, None]])[1]
            objective = costs[indices[remaining]] - DIVERSITY_WEIGHT * diversity
            selected.append(remaining[np.argmin(objective)])
        selected_indices += indices[selected].tolist()
    return candidates.select(np.array(selected_indices, dtype=int))
