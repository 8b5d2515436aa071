"""Further counterfactuals for the rows that have fewer than were requested."""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different
from xaudit.explainers.counterfactuals.candidates import Candidates, find_lowest_per_group
from xaudit.explainers.counterfactuals.evaluator import CandidateEvaluator
from xaudit.explainers.counterfactuals.minimization import minimize_changes
from xaudit.explainers.counterfactuals.proposals import sample_changes, select_nearest_reached
from xaudit.random_state import create_rng

DRAW_COUNT = 256
MAX_FAILED_ROUNDS = 2  # per row and phase
MAX_ROUNDS = 50  # per phase
MIN_DISTINCT_REDUCTION = 0.05  # of a change, well above the tolerance of its line search


def select_distinct_patterns(evaluator: CandidateEvaluator, candidates: Candidates) -> Candidates:
    """Select the nearest candidate of each row, set of categories and signs of numeric changes."""
    pattern_ids = evaluator.compute_pattern_ids(candidates)
    distances = evaluator.compute_feature_distances(candidates).sum(axis=1)
    return candidates.select(find_lowest_per_group(pattern_ids, distances, 1))


def add_alternatives(
    evaluator: CandidateEvaluator,
    candidates: Candidates,
    examples: dict[int, FloatArray],
    count: int,
) -> Candidates:
    """Search again for rows with too few counterfactuals, excluding the known ones.

    The first phase looks for other patterns of changes. The second also accepts the same pattern
    with another trade-off, in which one change is smaller and another is larger.

    Args:
        evaluator: The problem's evaluator.
        candidates: Minimized counterfactuals, from `select_distinct_patterns`.
        examples: Background rows that meet the goal, by desired output index.
        count: The number of counterfactuals that a row should have.

    Returns:
        `candidates` with those that were found.
    """
    row_count = len(evaluator.start_points)
    for allows_same_pattern in (False, True):
        select_distinct = _select_nondominated if allows_same_pattern else select_distinct_patterns
        failure_counts = np.zeros(row_count, dtype=int)
        counts = np.bincount(candidates.row_indices, minlength=row_count)
        for round_index in range(MAX_ROUNDS):
            is_pending = (counts > 0) & (counts < count) & (failure_counts < MAX_FAILED_ROUNDS)
            if not is_pending.any():
                break
            rng = create_rng(
                evaluator.problem.task.seed, "alternatives", int(allows_same_pattern), round_index
            )
            is_known = is_pending[candidates.row_indices]
            known = candidates.select(is_known)
            draws = _sample_alternatives(evaluator, known, examples, allows_same_pattern, rng)
            found = minimize_changes(evaluator, select_nearest_reached(evaluator, draws, 4 * count))
            distinct = select_distinct(evaluator, Candidates.concatenate([known, found]))
            candidates = Candidates.concatenate([candidates.select(~is_known), distinct])
            previous_counts = counts
            counts = np.bincount(candidates.row_indices, minlength=row_count)
            failure_counts += is_pending & (counts <= previous_counts)
    return candidates


def _sample_alternatives(
    evaluator: CandidateEvaluator,
    known: Candidates,
    examples: dict[int, FloatArray],
    allows_same_pattern: bool,
    rng: np.random.Generator,
) -> Candidates:
    """Draw candidates that `minimize_changes` can't reduce to one of their row's `known` ones.

    A draw that contains a known counterfactual has one of those changes reverted or shortened.
    All rows share the random numbers, so that a row's result doesn't depend on its batch.
    """
    values, is_changed = sample_changes(evaluator, DRAW_COUNT, rng)
    priorities = rng.random((DRAW_COUNT, evaluator.feature_count))[:, evaluator.feature_ids]
    fractions = np.sqrt(rng.random((DRAW_COUNT, 1)))  # mostly near 1, where the goal is still met
    fractions = fractions * allows_same_pattern * evaluator.is_interpolable
    example_quantiles = rng.random(DRAW_COUNT // 2)
    is_integer = evaluator.problem.constraints.is_integer
    batches = []
    row_indices: IntArray = np.unique(known.row_indices)
    for row_index in row_indices:
        start = evaluator.start_points[row_index]
        draws = np.where(is_changed, values, start)
        class_examples = examples[evaluator.problem.desired_indices[row_index]]
        if len(class_examples):
            sources = class_examples[(example_quantiles * len(class_examples)).astype(int)]
            draws[1::2] = np.where(is_changed[1::2] | (priorities[1::2] < 0.5), sources, start)
        for solution in known.values[known.row_indices == row_index]:
            in_solution = is_different(solution, start)
            is_reduced = priorities == (priorities * in_solution).max(axis=1, keepdims=True)
            min_fraction = 1 - MIN_DISTINCT_REDUCTION if allows_same_pattern else 0
            is_reduced &= _contains(evaluator, start, draws, solution, min_fraction)[:, None]
            with np.errstate(invalid="ignore"):  # an infinite value stays unchanged
                changes = fractions * np.nan_to_num(solution - start)
            changes = np.where(is_integer, np.trunc(changes), changes)
            draws = np.where(is_reduced, start + changes, draws)
        batches.append(draws)
    return evaluator.project(row_indices.repeat(DRAW_COUNT), np.concatenate(batches))


def _contains(
    evaluator: CandidateEvaluator,
    start: FloatArray,
    values: FloatArray,
    solution: FloatArray,
    min_fraction: float,
) -> BoolArray:
    """Return whether `values` make each change of `solution`, a number's by over `min_fraction`."""
    with np.errstate(invalid="ignore", divide="ignore"):
        is_far_enough = (values - start) / (solution - start) > min_fraction
    is_made = np.where(evaluator.is_interpolable, is_far_enough, values == solution)
    return np.all(is_made | ~is_different(solution, start), axis=-1)


def _select_nondominated(evaluator: CandidateEvaluator, candidates: Candidates) -> Candidates:
    """Drop each candidate that contains a nearer one of the same pattern."""
    pattern_ids = evaluator.compute_pattern_ids(candidates)
    distances = evaluator.compute_feature_distances(candidates).sum(axis=1)
    selected: dict[int, list[int]] = {}
    row_indices, values = candidates
    for index in np.lexsort((distances, pattern_ids)).tolist():
        nearer = selected.setdefault(pattern_ids[index], [])
        start = evaluator.start_points[row_indices[index]]
        min_fraction = 1 - MIN_DISTINCT_REDUCTION
        if not _contains(evaluator, start, values[index], values[nearer], min_fraction).any():
            nearer.append(index)
    return candidates.select(np.concatenate(list(selected.values())))
