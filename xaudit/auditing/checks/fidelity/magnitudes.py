"""The rules for the mean error of the values, for their sums, and for real against mixed rows."""

from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.effect_comparison import RELATIVE_ROUNDING, get_method_reference
from xaudit.evaluation.similarity import compute_norm

_MIN_BASE_OFFSET = 0.25  # in standard deviations; 100 sampled rows rarely differ by that much
_MAX_BASE_SPREAD = 1e-3
_MAX_SQUARED_ERROR = 0.03
_MAX_SUM_ERROR = 0.15
_MIN_REAL_ROW_COSINE = 0.78
_MAX_DECOY_SLOPE = 0.35  # of the mixed rows' scores on the real ones; 0.5 for an additive model
_MIN_MIXED_SIGNAL = 0.01  # of the real rows' mean square; it defines the cosine of a constant


@dataclass(frozen=True, eq=False)
class SumEvidence(Evidence):
    """How far each row's values are from its score. Arrays have shape (row_count,).

    Attributes:
        errors: |sum of values + base value - score|.
        changes: The larger of |score - base value| and the norm of the values.
        pool_ids: Each row's pool, if rows share random samples.
    """

    errors: FloatArray
    changes: FloatArray
    pool_ids: IntArray | None = None


@dataclass(frozen=True, eq=False)
class RealRowEvidence(Evidence):
    """The fields of `MeasuredEffects` with these names, of shape (row_count, 2)."""

    real_changes: FloatArray
    mixed_changes: FloatArray


def collect_sum_evidence(case: EvaluationCase) -> SumEvidence | None:
    """Collect the evidence of one row block; None unless the values have base values."""
    explanation = case.explanation
    if explanation.base_values is None or case.meaning != "contribution":
        return None
    predictions = case.context.predictions
    changes = predictions - explanation.base_values
    errors = np.abs(case.values.sum(axis=1) - changes)
    if np.ptp(predictions) == 0:  # `changes` may then be only the base value's rounding error
        errors[errors <= RELATIVE_ROUNDING * np.abs(predictions)] = 0
    return SumEvidence(
        errors, np.maximum(np.abs(changes), compute_norm(case.values)), case.pool_ids
    )


def compute_base_offsets(case: EvaluationCase) -> FloatArray | None:
    """Return the base values' distances from the background's mean, in its standard deviations.

    Returns:
        Shape (row_count,). None unless the method is judged against the background by default,
        and has one base value per target, as one that averages over other rows does.
    """
    task = case.context.task
    base_values = case.explanation.base_values
    is_default = (
        case.context.reference is None and get_method_reference(case).scheme == "background"
    )
    if base_values is None or not is_default:
        return None
    deviations = task.model.predict_background(task.background).std(axis=0)[task.output_indices]
    offsets = safe_divide(np.abs(base_values - task.mean_background_score), deviations, 0)
    spreads = [np.ptp(offsets[task.output_indices == index]) for index in set(task.output_indices)]
    return offsets if max(spreads) < _MAX_BASE_SPREAD else None


def defer_to_own_reference(verdict: Verdict, base_offsets: FloatArray | None) -> Verdict:
    """Make a failure inconclusive if the base value shows that the method has another reference."""
    if verdict.outcome != "fail" or base_offsets is None or base_offsets.mean() < _MIN_BASE_OFFSET:
        return verdict
    reason = (
        f"{verdict.reason} But its base value is {base_offsets.mean():.1f} standard deviations "
        "from the background's mean, so it compares with other rows. Give it the same background."
    )
    return Verdict("inconclusive", reason)


def decide_mean_error(errors: ScoreSample, limit: float, reference: str, alpha: float) -> Verdict:
    """Decide whether the values' mean distance from the measured effects is under `limit`."""
    error = _clip_at_zero(errors.compute_interval(alpha))
    summary = f"Its values miss the effects measured {reference} by {error.format('.0%')}"
    return _decide_limit(error, limit, summary)


def decide_squared_error(squared_errors: ScoreSample, alpha: float) -> Verdict:
    """Decide on the distance from effects that have no band, which their noise would hide."""
    error = _clip_at_zero(squared_errors.compute_interval(alpha))
    summary = f"Its squared error is {error.format('.1%')} of the squared effects"
    return _decide_limit(error, _MAX_SQUARED_ERROR, summary)


def decide_sums(evidence: SumEvidence, alpha: float) -> Verdict:
    """Decide whether the values and the base value sum to the score."""
    if not evidence.changes.any():
        return Verdict("pass", "")
    sample = ScoreSample(evidence.errors, evidence.pool_ids, evidence.changes)
    error = _clip_at_zero(sample.compute_interval(alpha))
    summary = f"With the base value, they miss the prediction by {error.format('.0%')}"
    return _decide_limit(error, _MAX_SUM_ERROR, summary)


def decide_real_rows(evidence: RealRowEvidence, alpha: float) -> Verdict:
    """Decide whether the model's scores on synthesized rows follow its scores on real ones.

    If they don't, no test on synthesized rows says anything about the real ones. The statistic is
    the cosine over the rows; products of independent halves remove the sampling noise from it.
    """
    real = evidence.real_changes
    mixed = evidence.mixed_changes
    products = (real * mixed[:, ::-1]).mean(axis=1)
    real_squares = real.prod(axis=1)
    mixed_squares = mixed.prod(axis=1) + _MIN_MIXED_SIGNAL * real_squares
    if ScoreSample(real_squares).compute_interval().low <= 0:
        return Verdict("pass", "")  # the scores don't differ measurably from the reference's
    real_square = real_squares.mean()
    mixed_square = max(mixed_squares.mean(), _MIN_MIXED_SIGNAL * real_square)
    norm = np.sqrt(real_square * mixed_square)
    cosine = products.mean() / norm
    influences = products / norm - cosine / 2 * (
        real_squares / real_square + mixed_squares / mixed_square
    )
    interval = ScoreSample(cosine + influences - influences.mean()).compute_interval(alpha)
    if cosine >= _MIN_REAL_ROW_COSINE:
        return Verdict("pass", "", interval, _MIN_REAL_ROW_COSINE)
    reason = (
        "The model behaves differently on real rows than on the mixed rows that explanations are "
        f"made and tested on: the cosine similarity of its scores is {interval.format('.2f')}, "
        f"and needs {_MIN_REAL_ROW_COSINE}."
    )
    if products.mean() > _MAX_DECOY_SLOPE * real_square:
        hint = "It extrapolates there. Group correlated columns with features=."
        return Verdict("inconclusive", f"{reason} {hint}")
    if interval.high < _MIN_REAL_ROW_COSINE:
        return Verdict("fail", reason, interval, _MIN_REAL_ROW_COSINE)
    return Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", interval, _MIN_REAL_ROW_COSINE)


def _decide_limit(error: Interval, limit: float, summary: str) -> Verdict:
    reason = f"{summary}; the limit is {limit:.0%}."
    if error.high < limit:
        return Verdict("pass", reason, error, limit)
    if error.low > limit:
        return Verdict("fail", reason, error, limit)
    return Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", error, limit)


def _clip_at_zero(interval: Interval) -> Interval:
    return replace(interval, low=max(interval.low, 0))
