"""Initial candidates from background rows and random draws, for `minimize_changes`."""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.explainers.counterfactuals.candidates import Candidates, find_lowest_per_group
from xaudit.explainers.counterfactuals.evaluator import CandidateEvaluator
from xaudit.random_state import create_rng

DRAW_COUNT = 512


def propose_from_examples(
    evaluator: CandidateEvaluator,
    row_indices: IntArray,
    examples: dict[int, FloatArray],
    neighbor_count: int,
    count: int,
) -> Candidates:
    """Project each row's nearest examples onto its constraints.

    Args:
        evaluator: The problem's evaluator.
        row_indices: The rows to propose candidates for.
        examples: Background rows that meet the goal, by desired output index.
        neighbor_count: The number of examples to evaluate per row.
        count: The maximum number of candidates per row.

    Returns:
        The nearest projections that reach the goal.
    """
    problem = evaluator.problem
    batches = [Candidates(row_indices[:0], evaluator.start_points[:0])]
    for desired_index, class_examples in examples.items():
        indices = row_indices[problem.desired_indices[row_indices] == desired_index]
        start_points = evaluator.start_points[indices]
        distances = problem.distance.compute_pairwise(start_points, class_examples)
        nearest = np.argsort(distances, kind="stable")[:, :neighbor_count]
        repeated_indices = np.repeat(indices, nearest.shape[1])
        batches.append(evaluator.project(repeated_indices, class_examples[nearest.ravel()]))
    return select_nearest_reached(evaluator, Candidates.concatenate(batches), count)


def propose_at_random(
    evaluator: CandidateEvaluator, row_indices: IntArray, count: int, attempt: int
) -> Candidates:
    """Apply the same random changes to every row, for models whose margin is locally constant.

    Args:
        evaluator: The problem's evaluator.
        row_indices: The rows to propose candidates for.
        count: The maximum number of candidates per row.
        attempt: Selects the random stream.

    Returns:
        The nearest draws that reach the goal.
    """
    rng = create_rng(evaluator.problem.task.seed, "counterfactuals", attempt)
    values, is_changed = sample_changes(evaluator, DRAW_COUNT, rng)
    draws = np.where(is_changed, values, evaluator.start_points[row_indices, None])
    candidates = evaluator.project(
        np.repeat(row_indices, DRAW_COUNT), draws.reshape(-1, values.shape[1])
    )
    return select_nearest_reached(evaluator, candidates, count)


def sample_changes(
    evaluator: CandidateEvaluator, draw_count: int, rng: np.random.Generator
) -> tuple[FloatArray, BoolArray]:
    """Draw values, and the mask of those to apply, each of shape (draw_count, column_count)."""
    background_inputs = evaluator.problem.task.background.inputs
    constraints = evaluator.problem.constraints
    feature_ids = evaluator.feature_ids
    shape = (draw_count, evaluator.feature_count)
    source_rows = rng.integers(len(background_inputs), size=shape)[:, feature_ids]
    values = background_inputs[source_rows, np.arange(len(feature_ids))]
    # Every second draw is uniform over the allowed values instead.
    lows = constraints.search_min
    highs = constraints.search_max
    for index in np.flatnonzero(evaluator.is_interpolable & (lows <= highs)).tolist():
        values[::2, index] = rng.uniform(lows[index], highs[index], draw_count // 2)
    for index, codes in constraints.levels.items():
        if len(codes) and (feature_ids == feature_ids[index]).sum() == 1:
            values[::2, index] = rng.choice(codes, draw_count // 2)
    return values, (rng.random(shape) < 1.2 * rng.random((draw_count, 1)))[:, feature_ids]


def select_nearest_reached(
    evaluator: CandidateEvaluator, candidates: Candidates, count: int
) -> Candidates:
    """Select each row's `count` nearest candidates that reach the goal, strictly met ones first."""
    evaluation = evaluator.evaluate(candidates)
    costs = evaluator.compute_feature_distances(candidates).sum(axis=1)
    costs = np.where(evaluation.is_strictly_met, costs, costs + costs.max(initial=0))
    costs = np.where(evaluation.is_reached, costs, np.inf)
    return candidates.select(find_lowest_per_group(candidates.row_indices, costs, count))
