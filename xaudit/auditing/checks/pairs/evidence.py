"""The squared distance of a method's pairs from the interactions measured on the model."""

from dataclasses import dataclass

import numpy as np

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.magnitudes import compute_base_offsets
from xaudit.auditing.checks.fidelity.rows import RowEvidence
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.effect_comparison import get_effect_comparison, get_method_reference
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.pair_case import get_pair_squares
from xaudit.evaluation.pair_effects import HALF_DRAW_COUNT, measure_pair_effects, select_pairs
from xaudit.results.interactions import format_pairs, get_index_name, get_pair_values, list_pairs

NEGLIGIBLE_SHARE = 0.05**2  # of the values' squared norm; pairs below it are immaterial

_MIN_ROW_TOLERANCES = 3  # a row's interactions count as at least this many times its tolerance


@dataclass(frozen=True, eq=False)
class PairEvidence(Evidence):
    """Unbiased estimates of squares, of shape (row_count, pair_count + 1), with weighted rows.

    The last column is the sum over the pairs that aren't named.

    Attributes:
        errors: Of the difference between the method's value and the measured one.
        measured: Of the measured interaction.
        stated: Of the method's value.
        tolerances: The squared error that is immaterial, shape (row_count,).
        rows: Each row's squared error, relative to its own measured interactions.
        names: The pairs.
        pool_ids: Each row's pool, if rows share random samples.
        base_offsets: The result of `compute_base_offsets`.
        is_path_dependent: Whether the pairs were found to be those of the trees' own game.
    """

    errors: FloatArray
    measured: FloatArray
    stated: FloatArray
    tolerances: FloatArray
    rows: RowEvidence
    names: tuple[str, ...]
    pool_ids: IntArray | None = None
    base_offsets: FloatArray | None = None
    is_path_dependent: bool = False

    def compute_interval(self, scores: FloatArray, alpha: float) -> Interval:
        """Return the interval of the mean of (row_count,) scores."""
        return ScoreSample(scores, self.pool_ids).compute_interval(alpha)

    def compute_share(self, squares: FloatArray, alpha: float) -> Interval:
        """Return the ratio of (row_count,) squares to those of all measured interactions."""
        totals = self.measured.sum(axis=1) + self.tolerances
        return ScoreSample(squares, self.pool_ids, totals).compute_interval(alpha).clip(0, np.inf)


@memoize
def get_pair_evidence(case: EvaluationCase) -> PairEvidence:
    """Return the evidence of one row block."""
    squares, pairs = _measure_squares(case, HALF_DRAW_COUNT)
    tolerances = _compute_tolerances(case)
    # Rows with large values would dominate. The weights are independent of the measurement.
    comparison = get_effect_comparison(case)
    row_squares = ((comparison.scale * case.values) ** 2).sum(axis=1) + comparison.min_norms**2
    row_squares += (_scale_pair_values(case) ** 2).sum(axis=1)
    row_weights = safe_divide(np.ones(1), row_squares + row_squares.mean(), 1)
    errors, measured, stated = row_weights[:, None] * squares
    return PairEvidence(
        errors,
        measured,
        stated,
        row_weights * tolerances,
        RowEvidence.from_errors(_compute_row_errors(squares, tolerances), case.context),
        tuple(format_pairs(case.explanation.feature_names, pairs)),
        case.pool_ids,
        compute_base_offsets(case),
    )


def remeasure_row_errors(
    case: EvaluationCase, errors: FloatArray, max_error: float, half_draw_count: int
) -> FloatArray:
    """Return a block's (row_count,) `errors`, with those over `max_error` measured again."""
    row_indices = np.flatnonzero(errors > max_error)
    errors = errors.copy()
    if len(row_indices):
        squares, _ = _measure_squares(case, half_draw_count, row_indices)
        errors[row_indices] = _compute_row_errors(squares, _compute_tolerances(case)[row_indices])
    return errors


def _compute_tolerances(case: EvaluationCase) -> FloatArray:
    """Return the squared error of each row's pairs that is immaterial, shape (row_count,)."""
    comparison = get_effect_comparison(case)
    value_squares = ((comparison.scale * case.values) ** 2).sum(axis=1)
    return NEGLIGIBLE_SHARE * np.maximum(value_squares, comparison.min_norms**2)


def _compute_row_errors(squares: FloatArray, tolerances: FloatArray) -> FloatArray:
    errors, measured, _ = squares.sum(axis=2)
    return safe_divide(errors, np.maximum(measured, _MIN_ROW_TOLERANCES * tolerances), 0)


def _scale_pair_values(case: EvaluationCase) -> FloatArray:
    """Return the method's (row_count, pair_count) values, in the units of the measured effects."""
    matrices = case.explanation.interaction_values
    assert matrices is not None
    pair_values = get_pair_values(matrices, list_pairs(matrices.shape[1]))
    return get_effect_comparison(case).scale * pair_values


def _measure_squares(
    case: EvaluationCase, half_draw_count: int, row_indices: IntArray | None = None
) -> tuple[FloatArray, IntArray]:
    """Measure all rows of a block, or those of `row_indices`.

    Returns:
        The unweighted `errors`, `measured` and `stated` of `PairEvidence`, stacked; and the named
        pairs, of shape (pair_count, 2).
    """
    context = case.context.with_reference(get_method_reference(case))
    pair_values = _scale_pair_values(case)
    if row_indices is not None:
        context = context.select_subset(row_indices)
        pair_values = pair_values[row_indices]
    first_block = case.root.select_rows(case.root.context.row_blocks[0])
    screening_context = first_block.context.with_reference(get_method_reference(first_block))
    shared, sampled, weights = select_pairs(context, get_pair_squares(case.root), screening_context)
    pairs = list_pairs(context.shape[1])
    indices = np.hstack([np.broadcast_to(shared, (len(sampled), len(shared))), sampled])
    index_name = get_index_name(case.explanation.settings)
    halves = measure_pair_effects(
        context, context.task, pairs[indices], index_name, half_draw_count
    )
    stated = np.take_along_axis(pair_values, indices, axis=1)
    squares = np.array([(stated - halves).prod(axis=0), halves.prod(axis=0), stated**2])
    other_squares = (weights * squares[..., len(shared) :]).sum(axis=2)
    return np.dstack([squares[..., : len(shared)], other_squares]), pairs[shared]
