"""Reduction of a counterfactual's changes to the minimum that still meets the goal."""

import numpy as np

from xaudit.arrays import BoolArray, IntArray
from xaudit.explainers.counterfactuals.candidates import Candidates, find_lowest_per_group
from xaudit.explainers.counterfactuals.evaluator import CandidateEvaluator

# The tested positions within a bracket. The last detects in one step that a change is minimal.
BRACKET_POSITIONS = np.array([0, 0.12, 0.3, 0.5, 0.7, 0.88, 0.996])
RELATIVE_TOLERANCE = 0.005  # of a change
MAX_LINE_SEARCH_STEPS = 12
MAX_PASSES = 3


def minimize_changes(evaluator: CandidateEvaluator, candidates: Candidates) -> Candidates:
    """Revert and shorten changes, those with the least margin per unit of distance first.

    Args:
        evaluator: The problem's evaluator.
        candidates: Candidates that reach the goal.

    Returns:
        The reduced candidates that strictly meet the goal.
    """
    candidates = Candidates(candidates.row_indices, candidates.values.copy())
    is_met, _, margins = evaluator.evaluate(candidates)
    distances = evaluator.compute_feature_distances(candidates)
    indices, feature_ids = np.nonzero(distances)
    repeated = candidates.select(indices)  # one copy per changed feature
    is_feature = np.arange(evaluator.feature_count) == feature_ids[:, None]
    reverted = _revert_features(evaluator, repeated, is_feature)
    margin_losses = margins[indices] - evaluator.evaluate(reverted).margin
    efficiencies = np.full(distances.shape, np.inf)
    efficiencies[indices, feature_ids] = margin_losses / distances[indices, feature_ids]
    ranks = np.argsort(np.argsort(efficiencies, axis=1, kind="stable"), axis=1)

    # One model call finds the longest prefix of that order that can be reverted.
    change_ranks = ranks[indices, feature_ids]
    reverted = _revert_features(evaluator, repeated, ranks[indices] <= change_ranks[:, None])
    costs = np.where(evaluator.evaluate(reverted).is_strictly_met, -change_ranks, np.inf)
    longest = find_lowest_per_group(indices, costs, 1)
    candidates.values[indices[longest]] = reverted.values[longest]
    is_met[indices[longest]] = True

    pending = np.arange(len(candidates.values))
    for _ in range(MAX_PASSES):  # reverting one change can make an earlier one unnecessary
        batch = candidates.select(pending)
        counts_before = (evaluator.compute_feature_distances(batch) > 0).sum(axis=1)
        is_met[pending] = _shorten_changes(evaluator, batch, is_met[pending], ranks[pending])
        candidates.values[pending] = batch.values
        counts_after = (evaluator.compute_feature_distances(batch) > 0).sum(axis=1)
        pending = pending[(counts_after < counts_before) & (counts_after > 1)]
    return candidates.select(is_met)


def _revert_features(
    evaluator: CandidateEvaluator, candidates: Candidates, is_reverted: BoolArray
) -> Candidates:
    """Reset the features in a (candidate_count, feature_count) mask to their start values."""
    start_points = evaluator.start_points[candidates.row_indices]
    values = np.where(is_reverted[:, evaluator.feature_ids], start_points, candidates.values)
    return Candidates(candidates.row_indices, values)


def _shorten_changes(
    evaluator: CandidateEvaluator, candidates: Candidates, is_met: BoolArray, ranks: IntArray
) -> BoolArray:
    """Line-search each changed feature in rank order, in place, and return the updated `is_met`.

    The candidates share model calls, but each advances to its next feature independently.
    """
    row_indices, values = candidates
    start_points = evaluator.start_points[row_indices]
    is_integer = evaluator.problem.constraints.is_integer
    position_count = len(BRACKET_POSITIONS)
    with np.errstate(invalid="ignore"):  # an infinite value stays unchanged
        changes = np.nan_to_num(values - start_points)
    pending_ranks = np.where(evaluator.compute_feature_distances(candidates) > 0, ranks, np.inf)
    # The bracket, as fractions of the current feature's change.
    low = np.zeros(len(values))
    high = np.ones(len(values))
    step_counts = np.zeros(len(values), dtype=int)
    while True:
        active = np.flatnonzero(pending_ranks.min(axis=1, initial=np.inf) < np.inf)
        if not len(active):
            return is_met
        feature_ids = pending_ranks[active].argmin(axis=1)
        in_feature = (evaluator.feature_ids == feature_ids[:, None])[:, None]
        fractions = low[active, None] + (high - low)[active, None] * BRACKET_POSITIONS
        interpolated = start_points[active, None] + fractions[..., None] * changes[active, None]
        interpolated = np.where(evaluator.is_interpolable, interpolated, start_points[active, None])
        points = np.where(in_feature, interpolated, values[active, None])
        point_rows = np.repeat(row_indices[active], position_count)
        projected = evaluator.project(point_rows, points.reshape(len(point_rows), -1)).values
        points = np.where(in_feature, projected.reshape(points.shape), points)

        # Integers and categories give duplicate points, which are evaluated only once.
        point_keys = np.where(in_feature, np.nan_to_num(points), 0)
        current_keys = np.where(in_feature, np.nan_to_num(values[active, None]), 0)
        is_current = (point_keys == current_keys).all(axis=2)
        is_new = ~is_current
        is_new[:, 0] &= step_counts[active] == 0
        is_new[:, 1:] &= (point_keys[:, 1:] != point_keys[:, :-1]).any(axis=2)
        evaluation = evaluator.evaluate(Candidates(point_rows[is_new.ravel()], points[is_new]))
        is_point_met = is_current & is_met[active, None]
        is_point_met[is_new] = evaluation.is_strictly_met
        is_point_reached = is_current.copy()
        is_point_reached[is_new] = evaluation.is_reached

        is_acceptable = np.where(is_met[active, None], is_point_met, is_point_reached)
        first = np.where(is_acceptable.any(axis=1), is_acceptable.argmax(axis=1), position_count)
        updated = np.flatnonzero(first < position_count)
        values[active[updated]] = points[updated, first[updated]]
        is_met[active[updated]] = is_point_met[updated, first[updated]]
        edges = np.column_stack([fractions, high[active]])
        low[active] = edges[np.arange(len(active)), (first - 1).clip(min=0)]
        high[active] = edges[np.arange(len(active)), first]
        step_counts[active] += 1

        widths = (high - low)[active]
        is_searched = in_feature[:, 0] & evaluator.is_interpolable
        magnitudes = np.where(is_searched, np.abs(changes[active]), 0)
        has_converged = (widths[:, None] * magnitudes <= np.where(is_integer, 1, 0)).all(axis=1)
        has_converged |= (widths <= RELATIVE_TOLERANCE * high[active]) & is_met[active]
        # A change drawn from a very wide range needs more steps to reach its order of magnitude.
        max_steps = np.where(high[active] > 0.01, MAX_LINE_SEARCH_STEPS, 5 * MAX_LINE_SEARCH_STEPS)
        is_finished = has_converged | ~is_new.any(axis=1) | (step_counts[active] >= max_steps)
        finished = active[is_finished]
        pending_ranks[finished, feature_ids[is_finished]] = np.inf
        low[finished] = 0
        high[finished] = 1
        step_counts[finished] = 0
