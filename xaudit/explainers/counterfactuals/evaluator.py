"""Evaluation of a search's candidates, relative to each row's start point."""

from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.explainers.counterfactuals.candidates import Candidates
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem


class CandidateEvaluation(NamedTuple):
    """How candidates relate to the goal. Each field has shape (candidate_count,).

    Attributes:
        is_strictly_met: Whether the goal is met by more than the model's rounding error.
        is_reached: Whether the goal is strictly met, or a regression's output is past the middle
            of its range, so that a smaller change may fall inside it.
        margin: Signed distance to the boundary of the goal that faces the start point.
    """

    is_strictly_met: BoolArray
    is_reached: BoolArray
    margin: FloatArray


class CandidateEvaluator:
    """Projects, measures and tests the candidates of a table's rows.

    Attributes:
        problem: The problem being solved.
        feature_ids: The feature of each column, of shape (column_count,). A set of dummy columns is
            one feature.
        start_points: The rows projected onto the constraints, of shape (row_count, column_count).
        start_evaluation: The goal's evaluation at `start_points`.
        is_interpolable: Whether a column is numeric and ungrouped, so that a change to it can be
            scaled down; shape (column_count,).
    """

    def __init__(self, problem: CounterfactualProblem) -> None:
        self.problem = problem
        self.feature_ids = problem.constraints.feature_mask.feature_ids
        self.feature_count = problem.constraints.feature_mask.feature_count
        self.start_points = problem.constraints.project(problem.inputs, problem.inputs)
        self.start_evaluation = problem.goal.evaluate(self.start_points, problem.desired_indices)
        is_ungrouped = np.bincount(self.feature_ids)[self.feature_ids] == 1
        self.is_interpolable = ~problem.distance.is_category & is_ungrouped

    def evaluate(self, candidates: Candidates) -> CandidateEvaluation:
        """Call the model on the candidates, and test them against the goal."""
        goal = self.problem.goal
        desired_indices = self.problem.desired_indices[candidates.row_indices]
        output, _, is_strictly_met, margin = goal.evaluate(candidates.values, desired_indices)
        if goal.between is None:
            return CandidateEvaluation(is_strictly_met, is_strictly_met, margin)
        low, high = goal.between
        starts_below = self.start_evaluation.output[candidates.row_indices] < low
        margin = np.where(starts_below, output - low, high - output)
        is_reached = is_strictly_met | (margin > (high - low) / 2)
        return CandidateEvaluation(is_strictly_met, is_reached, margin)

    def project(self, row_indices: IntArray, values: FloatArray) -> Candidates:
        """Project (candidate_count, column_count) values onto the constraints of their rows."""
        problem = self.problem
        projected = problem.constraints.project(problem.inputs[row_indices], values)
        return Candidates(row_indices, projected)

    def compute_feature_distances(self, candidates: Candidates) -> FloatArray:
        """Return the (candidate_count, feature_count) distances from the start points."""
        start_points = self.start_points[candidates.row_indices]
        feature_mask = self.problem.constraints.feature_mask
        return self.problem.distance.compute_per_feature(
            start_points, candidates.values, feature_mask
        )

    def compute_pattern_ids(self, candidates: Candidates) -> IntArray:
        """Return ids that are equal for the same row, categories and signs of numeric changes."""
        row_indices, values = candidates
        with np.errstate(invalid="ignore"):
            signs = np.sign(values - self.start_points[row_indices])
        # Adding 0.0 turns -0.0 into 0.0, so that equal patterns have equal bytes.
        patterns = np.nan_to_num(np.where(self.is_interpolable, signs, values)) + 0.0
        keys = np.ascontiguousarray(np.column_stack([row_indices, patterns]))
        return np.unique(keys.view(f"V{keys.shape[1] * 8}").ravel(), return_inverse=True)[1]
