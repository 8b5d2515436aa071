"""SLIM: integer points for a few conditions, which minimize 0-1 loss by integer programming."""

from dataclasses import dataclass

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.table.codec import TableCodec
from xaudit.errors import NotApplicableError
from xaudit.interpretable.conditions import Rule, build_equality_rules, build_quantile_conditions
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates.selection import select_terms
from xaudit.surrogates.terms import Indicators, TermSum

_MAX_POINTS = 5
_MAX_CONDITIONS = 8
_EXTRA_CANDIDATE_COUNT = 1  # conditions that the solver receives beyond those that it may use
_MAX_SOLVER_NODES = 200  # unlike a time limit, a node limit is deterministic


@dataclass(frozen=True, eq=False)
class _PointTotal:
    """The term that sums the points of the rules that a row matches."""

    indicators: Indicators
    points: FloatArray

    @property
    def column_indices(self) -> set[int]:
        return self.indicators.column_indices

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        return self.indicators.compute_basis(inputs) @ self.points[:, None]

    def format_basis(self, codec: TableCodec) -> list[str]:
        return ["× the total of the points"]


class ScoreCard(TermSum):
    """A total of points, and a weight and an intercept that map it to the outputs.

    Args:
        training_set: The data to fit the weight and the intercept to.
        rules: The candidate rules. Those with zero points are dropped.
        points: Each rule's points, of shape (len(rules),).
    """

    def __init__(self, training_set: TrainingSet, rules: list[Rule], points: FloatArray) -> None:
        self.scored_rules = [
            (rule, int(value)) for rule, value in zip(rules, points, strict=True) if value
        ]
        indicators = Indicators(tuple(rule for rule, _ in self.scored_rules))
        total = _PointTotal(indicators, points[points != 0])
        super().__init__(training_set, [total] if self.scored_rules else [])
        self.instructions = (
            f"Total the points of the conditions that a row meets. {self.instructions}"
        )

    def format_rules(self) -> list[tuple[str, FloatArray]]:
        point_rules = [
            (f"{points:+d} if {rule.format_text(self.codec)}", np.full(2, np.nan))
            for rule, points in self.scored_rules
        ]
        return point_rules + super().format_rules()

    @property
    def rule_count(self) -> int:
        return max(len(self.scored_rules), 1)


def fit_score_card(training_set: TrainingSet, max_conditions: int) -> ScoreCard:
    """Fit a score card of at most `max_conditions` conditions, from a stepwise shortlist."""
    output_count = training_set.targets.shape[1]
    if output_count != 2:
        actual = "is a regression" if output_count == 1 else f"has {output_count} classes"
        raise NotApplicableError(
            f"A score card needs two classes, but the model {actual}. Use a sparse linear model "
            "instead."
        )
    if max_conditions > _MAX_CONDITIONS:
        raise NotApplicableError(
            f"size is {max_conditions}, but a score card has at most {_MAX_CONDITIONS} conditions. "
            "Pass a smaller size."
        )
    candidates: list[Rule] = []
    for column_index in training_set.screen_columns():
        candidates += build_equality_rules(training_set, column_index)
        if not training_set.codec.is_category[column_index]:
            deciles = build_quantile_conditions(training_set, column_index, 10)
            candidates += [Rule((~condition,)) for condition in deciles]
    terms = [Indicators((rule,)) for rule in candidates]
    shortlist = select_terms(training_set, terms, max_conditions + _EXTRA_CANDIDATE_COUNT)
    rules = [term.rules[0] for term in shortlist]
    if not rules:
        return ScoreCard(training_set, [], np.zeros(0))
    matches = Indicators(tuple(rules)).compute_basis(training_set.inputs)
    points = optimize_points(matches, training_set.targets.argmax(axis=1), max_conditions)
    return ScoreCard(training_set, rules, points[:-1])


def optimize_points(matches: FloatArray, labels: IntArray, max_conditions: int) -> FloatArray:
    """Find the points with the fewest errors when a positive total predicts class 1.

    Ties are broken by the number of conditions, then by the magnitude of the points.

    Args:
        matches: 1 where a row satisfies a condition, else 0; shape (row_count, condition_count).
        labels: 0 or 1, of shape (row_count,).
        max_conditions: Maximum number of conditions with nonzero points.

    Returns:
        Each condition's points, then the intercept; shape (condition_count + 1,).
    """
    from scipy.optimize import Bounds, LinearConstraint, milp

    patterns, pattern_indices = np.unique(matches, axis=0, return_inverse=True)
    pattern_count, condition_count = patterns.shape
    # Rows with one pattern get one prediction, so only the margin of their majority class matters.
    net_votes = np.bincount(pattern_indices.ravel(), 2 * labels - 1)
    signs = np.where(net_votes > 0, 1, -1)
    max_total = _MAX_POINTS * max_conditions
    # The variables are, in order: the points, the intercept, whether each pattern is
    # misclassified, whether each condition is used, and the magnitude of each condition's points.
    block_lengths = [condition_count, 1, pattern_count, condition_count, condition_count]
    identity = np.eye(condition_count)
    zeros = np.zeros_like(identity)
    padding = np.zeros((condition_count, 1 + pattern_count))
    margins = signs[:, None] * np.column_stack([patterns, np.ones(pattern_count)])
    big_m = np.diag(max_total + _MAX_POINTS * patterns.sum(axis=1).clip(max=max_conditions) + 1)
    error_matrix = np.hstack([margins, big_m, np.zeros((pattern_count, 2 * condition_count))])
    magnitude_matrix = np.block(
        [[identity, padding, zeros, identity], [-identity, padding, zeros, identity]]
    )
    usage_matrix = np.hstack([zeros, padding, _MAX_POINTS * identity, -identity])
    usage_cost = 0.5 / (max_conditions + 1)
    tie_break_costs = np.repeat([usage_cost, usage_cost / max_total], condition_count)
    result = milp(
        np.r_[np.zeros(condition_count + 1), np.abs(net_votes), tie_break_costs],
        constraints=[
            LinearConstraint(error_matrix, signs > 0),
            LinearConstraint(magnitude_matrix, 0),
            LinearConstraint(usage_matrix, 0),
            LinearConstraint(np.repeat([0.0, 0, 0, 1, 0], block_lengths), ub=max_conditions),
        ],
        integrality=np.repeat([1, 1, 1, 1, 0], block_lengths),
        bounds=Bounds(
            np.repeat([-_MAX_POINTS, -max_total, 0, 0, 0], block_lengths),
            np.repeat([_MAX_POINTS, max_total, 1, 1, _MAX_POINTS], block_lengths),
        ),
        options={"node_limit": _MAX_SOLVER_NODES},
    )
    if result.x is None:
        raise NotApplicableError(f"The solver found no score card: {result.message}")
    return result.x[: condition_count + 1].round()
