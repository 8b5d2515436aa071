"""Sparse linear models, RuleFit and generalized additive models."""

from itertools import combinations, pairwise, product
from math import ceil

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.interpretable.conditions import (
    Rule,
    build_equality_rules,
    build_quantile_conditions,
    round_within,
)
from xaudit.interpretable.training_set import TrainingSet
from xaudit.random_state import create_rng
from xaudit.surrogates.selection import select_terms
from xaudit.surrogates.terms import Factor, Indicators, LinearSpline, Product, Term, TermSum
from xaudit.surrogates.tree_rules import RuleExtractor

_TREE_COUNT = 40
_MAX_TREE_LEAVES = 4
_MIN_LEAF_ROWS = 5
_LEARNING_RATE = 0.2
_MAX_INTERACTING_COLUMNS = 8


def fit_sparse_linear(training_set: TrainingSet, max_terms: int) -> TermSum:
    """Fit a linear or logistic model of at most `max_terms` terms."""
    terms = build_linear_terms(training_set, training_set.screen_columns())
    return _fit_selected_terms(training_set, terms, max_terms)


def fit_rulefit(training_set: TrainingSet, max_terms: int) -> TermSum:
    """Fit at most `max_terms` linear terms and rules from the nodes of boosted trees."""
    extractor = RuleExtractor(training_set)
    rng = create_rng(training_set.seed, "rulefit")
    residuals = training_set.targets - training_set.targets.mean(axis=0)
    rules = []
    for _ in range(_TREE_COUNT):
        row_indices = rng.permutation(len(residuals))[: ceil(len(residuals) / 2)]
        nodes = extractor.extract_nodes(
            row_indices, residuals[row_indices], _MAX_TREE_LEAVES, _MIN_LEAF_ROWS
        )
        for rule, is_leaf in nodes[1:]:
            rules.append(rule)
            if is_leaf:
                matches = rule.match_rows(training_set.inputs)
                residuals[matches] -= _LEARNING_RATE * residuals[matches].mean(axis=0)
    terms = build_linear_terms(training_set, training_set.screen_columns())
    terms += [Indicators((rule,)) for rule in dict.fromkeys(rules)]
    return _fit_selected_terms(training_set, terms, max_terms)


def fit_additive(training_set: TrainingSet, max_columns: int) -> TermSum:
    """Fit a shape function for each of the `max_columns` most important columns."""
    column_indices = training_set.screen_columns(max_columns)
    return TermSum(training_set, build_shape_functions(training_set, column_indices))


def fit_sparse_additive(training_set: TrainingSet, max_terms: int) -> TermSum:
    """Fit at most `max_terms` shape functions."""
    terms = build_shape_functions(training_set, training_set.screen_columns())
    return _fit_selected_terms(training_set, terms, max_terms)


def fit_additive_pairs(training_set: TrainingSet, max_terms: int) -> TermSum:
    """Fit at most `max_terms` shape functions and binned interactions of two columns."""
    bin_count = int(np.clip((len(training_set.inputs) / 150) ** 0.5, 2, 6))
    bins_by_column = [
        _build_bin_rules(training_set, column_index, bin_count)
        for column_index in training_set.screen_columns(_MAX_INTERACTING_COLUMNS)
    ]
    terms = build_shape_functions(training_set, training_set.screen_columns())
    for bin_pair in combinations(filter(None, bins_by_column), 2):
        grid = (Rule(first.conditions + second.conditions) for first, second in product(*bin_pair))
        terms.append(Indicators(tuple(grid)))
    return _fit_selected_terms(training_set, terms, max_terms)


def build_linear_terms(training_set: TrainingSet, column_indices: list[int]) -> list[Term]:
    """Build a term for each numeric column, frequent level and missing-value indicator."""
    terms: list[Term] = []
    for column_index in column_indices:
        terms += [Indicators((rule,)) for rule in build_equality_rules(training_set, column_index)]
        if not training_set.codec.is_category[column_index]:
            terms.append(Product((Factor(column_index, training_set.medians[column_index]),)))
    return terms


def _fit_selected_terms(training_set: TrainingSet, terms: list[Term], max_terms: int) -> TermSum:
    """Select at most `max_terms` of `terms`, and fit their weights."""
    return TermSum(training_set, select_terms(training_set, terms, max_terms))


def build_shape_functions(
    training_set: TrainingSet, column_indices: list[int], min_knot_count: int = 4
) -> list[Term]:
    """Build each column's indicators of levels and missing values, and its spline if numeric."""
    terms: list[Term] = []
    for column_index in column_indices:
        if rules := build_equality_rules(training_set, column_index):
            terms.append(Indicators(tuple(rules)))
        if training_set.background.column_std[column_index] > 0:
            terms.append(build_spline(training_set, column_index, min_knot_count))
    return terms


def build_spline(training_set: TrainingSet, column_index: int, min_knot_count: int) -> Term:
    """Build a numeric column's spline, which has more knots for more rows."""
    knot_count = int(np.clip(len(training_set.inputs) ** 0.5 / 7, min_knot_count, 14))
    knots = _compute_knots(training_set, column_index, knot_count)
    return LinearSpline(column_index, knots, training_set.medians[column_index])


def _compute_knots(training_set: TrainingSet, column_index: int, knot_count: int) -> FloatArray:
    """Return increasing knots near a column's quantiles, rounded for display."""
    values = training_set.background.get_finite_values(column_index)
    knots = np.unique(np.quantile(values, np.linspace(0.002, 0.998, knot_count), method="nearest"))
    if len(knots) < 2:
        return values[[0, -1]]
    if training_set.codec.columns[column_index].kind == "date":
        return knots
    tolerance = np.diff(knots).min() / 10
    return np.array([round_within(knot, tolerance) for knot in knots])


def _build_bin_rules(training_set: TrainingSet, column_index: int, bin_count: int) -> list[Rule]:
    """Build a rule for each quantile bin or frequent level of a column."""
    if training_set.codec.is_category[column_index]:
        return build_equality_rules(training_set, column_index)[: bin_count + 2]
    edges = build_quantile_conditions(training_set, column_index, bin_count)
    if not edges:
        return []
    inner_bins = [Rule((~low, high)) for low, high in pairwise(edges)]
    return [Rule((edges[0],)), *inner_bins, Rule((~edges[-1],))]
