"""Greedy and beam search over single-feature changes, for initial candidates."""

from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different
from xaudit.explainers.counterfactuals.candidates import Candidates, find_lowest_per_group
from xaudit.explainers.counterfactuals.evaluator import CandidateEvaluator
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem

SPARSITY_PENALTY = 6.0  # the cost of one more changed feature, in units of distance
MAX_LEVELS = 40
MAX_DEPTH = 8
BEAM_WIDTH = 4
BRANCHING_FACTOR = 24


class Moves(NamedTuple):
    """Single-feature changes. Move m copies the columns of `feature_ids[m]` from `values[m]`.

    Attributes:
        feature_ids: Shape (move_count,).
        values: Shape (move_count, column_count).
    """

    feature_ids: IntArray
    values: FloatArray

    @classmethod
    def from_problem(cls, problem: CounterfactualProblem) -> Moves:
        """List the frequent values of each category or group, and quantiles of each number."""
        constraints = problem.constraints
        background_inputs = problem.task.background.inputs
        feature_ids = []
        blocks = []
        for feature_id in range(constraints.feature_mask.feature_count):
            indices = np.flatnonzero(constraints.feature_mask.feature_ids == feature_id)
            index = indices[0]
            if len(indices) > 1:
                values, counts = np.unique(
                    background_inputs[:, indices], axis=0, return_counts=True
                )
                values = values[np.argsort(-counts, kind="stable")[:MAX_LEVELS]]
            elif index in constraints.levels:
                values = constraints.levels[index][:MAX_LEVELS]
            else:
                bounds = (constraints.search_min[index], constraints.search_max[index])
                values = _compute_quantile_grid(background_inputs[:, index], *bounds)
            block = np.zeros((len(values), background_inputs.shape[1]))
            block[:, indices] = values.reshape(len(values), len(indices))
            feature_ids += [feature_id] * len(block)
            blocks.append(block)
        return cls(np.array(feature_ids, dtype=int), np.concatenate(blocks))


class LocalSearch:
    """Evaluates every move for some rows, and combines the moves that increase the margin.

    Args:
        evaluator: The problem's evaluator.
        moves: The moves to evaluate.
        row_indices: The rows to search for, in increasing order.
    """

    def __init__(self, evaluator: CandidateEvaluator, moves: Moves, row_indices: IntArray) -> None:
        self._evaluator = evaluator
        move_rows = np.repeat(row_indices, len(moves.feature_ids))
        move_indices = np.tile(np.arange(len(moves.feature_ids)), len(row_indices))
        in_feature = evaluator.feature_ids == moves.feature_ids[move_indices, None]
        start_points = evaluator.start_points[move_rows]
        values = np.where(in_feature, moves.values[move_indices], start_points)
        neighbors = evaluator.project(move_rows, values)
        is_changed = is_different(neighbors.values, start_points).any(axis=1)
        self._neighbors = neighbors.select(is_changed)
        self._moved_features = moves.feature_ids[move_indices[is_changed]]
        self._evaluation = evaluator.evaluate(self._neighbors)
        start_margins = evaluator.start_evaluation.margin[self._neighbors.row_indices]
        self._gains = self._evaluation.margin - start_margins
        self._distances = evaluator.compute_feature_distances(self._neighbors).sum(axis=1)

    def search_greedily(self) -> Candidates:
        """Accumulate moves by margin gain per distance, which is optimal for a linear model."""
        evaluator = self._evaluator
        neighbors = self._neighbors
        feature_count = evaluator.feature_count
        # Of a feature's moves that are nearly as efficient as its best, take the largest gain.
        efficiencies = np.where(self._gains > 0, self._gains / self._distances, 0)
        keys = neighbors.row_indices * feature_count + self._moved_features
        group_ids = np.unique(keys, return_inverse=True)[1]
        max_efficiencies = np.zeros(len(group_ids))
        np.maximum.at(max_efficiencies, group_ids, efficiencies)
        is_efficient = efficiencies > 0.8 * max_efficiencies[group_ids]
        selected = find_lowest_per_group(group_ids, np.where(is_efficient, -self._gains, np.inf), 1)
        order = find_lowest_per_group(
            neighbors.row_indices[selected], -efficiencies[selected], feature_count
        )
        selected = selected[order]
        row_indices, values = neighbors.select(selected)
        depths = np.arange(len(row_indices)) - np.searchsorted(row_indices, row_indices)
        for depth in range(1, depths.max(initial=0) + 1):
            indices = np.flatnonzero(depths == depth)
            in_feature = evaluator.feature_ids == self._moved_features[selected[indices], None]
            values[indices] = np.where(in_feature, values[indices], values[indices - 1])
        candidates = Candidates(row_indices, values)
        costs = np.where(evaluator.evaluate(candidates).is_reached, depths, np.inf)
        return candidates.select(find_lowest_per_group(row_indices, costs, 1))

    def search_beam(self, count: int) -> Candidates:
        """Return up to `count + 2` low-cost candidates per row that change few features."""
        evaluator = self._evaluator
        candidates = self._neighbors
        evaluation = self._evaluation
        by_efficiency = _compute_cost_per_gain(
            self._distances + SPARSITY_PENALTY, self._gains, evaluation.is_reached
        )
        by_gain = np.where(evaluation.is_reached, np.inf, -self._gains)
        branch_indices = np.union1d(
            find_lowest_per_group(candidates.row_indices, by_efficiency, BRANCHING_FACTOR * 2 // 3),
            find_lowest_per_group(candidates.row_indices, by_gain, BRANCHING_FACTOR // 2),
        )
        interpolable_features = evaluator.feature_ids[evaluator.is_interpolable]
        solutions = []
        solution_costs = []
        solution_counts = np.zeros(len(evaluator.start_points), dtype=int)
        for depth in range(1, MAX_DEPTH + 1):
            row_indices = candidates.row_indices
            is_met, is_reached, margins = evaluation
            distances = evaluator.compute_feature_distances(candidates)
            gains = margins - evaluator.start_evaluation.margin[row_indices]
            costs = distances.sum(axis=1) + SPARSITY_PENALTY * (distances > 0).sum(axis=1)
            pattern_ids = evaluator.compute_pattern_ids(candidates)
            # Numeric changes that overshoot will be shortened, roughly in proportion.
            overshoots = np.divide(margins, gains, out=np.zeros(len(gains)), where=gains > 0)
            numeric_distances = distances[:, interpolable_features].sum(axis=1)
            savings = overshoots.clip(0, 1) * numeric_distances
            final_costs = costs - savings + np.where(is_met, 0, SPARSITY_PENALTY)
            is_solution = is_met | (is_reached & (numeric_distances > 0))
            best = find_lowest_per_group(pattern_ids, np.where(is_solution, final_costs, np.inf), 1)
            solutions.append(candidates.select(best))
            solution_costs.append(final_costs[best])
            solution_counts += np.bincount(row_indices[best], minlength=len(solution_counts))
            is_closed = is_reached | ((solution_counts[row_indices] > count) & (depth > 1))
            by_efficiency = _compute_cost_per_gain(costs, gains, is_closed)
            beam: list[int] = []
            for keys in (by_efficiency, np.where(is_closed, np.inf, -gains)):
                best = find_lowest_per_group(pattern_ids, np.where(gains > 0, keys, np.inf), 1)
                best = np.setdiff1d(best, beam)
                order = find_lowest_per_group(row_indices[best], keys[best], BEAM_WIDTH // 2)
                beam += best[order].tolist()
            if not beam or depth == MAX_DEPTH:
                break
            candidates = self._expand_beam(candidates.select(np.array(beam)), branch_indices)
            evaluation = evaluator.evaluate(candidates)
        candidates = Candidates.concatenate(solutions)
        costs = np.concatenate(solution_costs)
        return candidates.select(find_lowest_per_group(candidates.row_indices, costs, count + 2))

    def _expand_beam(self, beam: Candidates, branch_indices: IntArray) -> Candidates:
        """Apply to each candidate the moves of its row's neighbors at `branch_indices`."""
        is_same_row = beam.row_indices[:, None] == self._neighbors.row_indices[branch_indices]
        parent_indices, positions = np.nonzero(is_same_row)
        neighbor_indices = branch_indices[positions]
        parents = beam.select(parent_indices)
        in_feature = self._evaluator.feature_ids == self._moved_features[neighbor_indices, None]
        values = np.where(in_feature, self._neighbors.values[neighbor_indices], parents.values)
        is_new = is_different(values, parents.values).any(axis=1)
        return Candidates(parents.row_indices, values).select(is_new)


def _compute_quantile_grid(values: FloatArray, low: float, high: float) -> FloatArray:
    """Return the bounds and some quantiles; of the distinct values too, in case most are equal."""
    if low > high:
        return np.empty(0)
    values = values[(values >= low) & (values <= high)]
    if not len(values):
        return np.unique(np.linspace(low, high, 5))
    quantiles = np.quantile(values, [0.1, 0.3, 0.5, 0.7, 0.9], method="nearest")
    extra_levels = np.linspace(0, 1, 8 - len(np.unique(quantiles)))[1:-1]
    distinct_quantiles = np.quantile(np.unique(values), extra_levels, method="nearest")
    return np.unique([low, high, *quantiles, *distinct_quantiles])


def _compute_cost_per_gain(
    costs: FloatArray, gains: FloatArray, is_excluded: BoolArray
) -> FloatArray:
    """Return `costs / gains`; infinite where excluded or where the gain isn't positive."""
    is_included = (gains > 0) & ~is_excluded
    return np.divide(costs, gains, out=np.full(len(costs), np.inf), where=is_included)
