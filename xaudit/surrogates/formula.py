"""Symbolic regression: a sum of functions of one column, and of products of two of them."""

from collections.abc import Iterator
from itertools import combinations
from math import ceil

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.interpretable.training_set import TrainingSet
from xaudit.surrogates.additive import build_linear_terms
from xaudit.surrogates.selection import select_terms
from xaudit.surrogates.terms import Factor, Indicators, Product, Term, TermSum

_MAX_COLUMNS = 12
_MAX_SEARCH_ROWS = 2000
_RATES = np.r_[
    np.outer(10.0 ** np.arange(-9, 7), [1, 1.5, 2, 3, 4, 5, 7]).ravel(), np.pi, 2 * np.pi
]
# Bounds on a rate times its column's standard deviation.
_MIN_SCALED_RATE = 0.25
_MAX_SCALED_RATE = 3.5
_MAX_EXPONENT = 20
_OPERATION_PENALTY = 1e-4  # as a fraction of the target variance


def fit_formula(training_set: TrainingSet, max_terms: int) -> TermSum:
    """Fit a formula of at most `max_terms` terms.

    Products are candidates only in a second pass. In the first they would approximate sums, and
    stepwise selection would rarely replace them.
    """
    factors = [
        factor
        for column_index in training_set.screen_columns(_MAX_COLUMNS)
        if training_set.background.column_std[column_index] > 0
        for factor in _iter_factors(training_set, column_index)
    ]
    linear_terms = build_linear_terms(training_set, training_set.screen_columns())
    terms: list[Term] = [term for term in linear_terms if isinstance(term, Indicators)]
    terms += [Product((factor,)) for factor in factors]
    row_count = len(training_set.inputs)
    subset = training_set.select_rows(np.arange(0, row_count, ceil(row_count / _MAX_SEARCH_ROWS)))
    selected = select_terms(subset, terms, max_terms, _compute_penalties(terms))

    pair_factors = [factor for factor in factors if factor.function in ("identity", "inverse")]
    pair_factors += [term.factors[0] for term in selected if isinstance(term, Product)]
    terms += [
        Product((first, second))
        for first, second in combinations(dict.fromkeys(pair_factors), 2)
        if first.column_index != second.column_index
    ]
    selected = select_terms(subset, terms, max_terms, _compute_penalties(terms), selected)
    return TermSum(training_set, selected)


def _compute_penalties(terms: list[Term]) -> FloatArray:
    """Return each term's complexity penalty, of shape (term_count,)."""
    return _OPERATION_PENALTY * np.array([_count_operations(term) for term in terms])


def _count_operations(term: Term) -> int:
    """Count a term's multiplications of factors, functions, and rates other than ±1."""
    if not isinstance(term, Product):
        return 0
    function_count = sum(factor.function != "identity" for factor in term.factors)
    rate_count = sum(abs(factor.rate) != 1 for factor in term.factors)
    return len(term.factors) - 1 + function_count + rate_count


def _iter_factors(training_set: TrainingSet, column_index: int) -> Iterator[Factor]:
    """Yield the functions and rates that suit a numeric column's range."""
    values = training_set.impute_column(column_index)
    median = training_set.medians[column_index]
    yield Factor(column_index, median)
    if len(np.unique(values)) < 3 or training_set.codec.columns[column_index].kind == "date":
        return
    functions = ["square", "cube", "Abs" if values.min() < 0 else "sqrt"]
    if values.min() > 0:
        functions += ["log", "inverse"]
    yield from (Factor(column_index, median, function) for function in functions)
    scaled_rates = _RATES * training_set.background.column_std[column_index]
    is_large_enough = (scaled_rates >= _MIN_SCALED_RATE) | (_RATES == 1)
    for rate in _RATES[is_large_enough & (scaled_rates <= _MAX_SCALED_RATE)].tolist():
        for function in ("sin", "cos", "tanh"):
            yield Factor(column_index, median, function, rate)
        if rate * np.abs(values).max() <= _MAX_EXPONENT:
            yield from (Factor(column_index, median, "exp", sign * rate) for sign in (1, -1))
