"""The test of whether a failure is due to background rows that the measured effects missed."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from xaudit.auditing.checks.fidelity.features import name_features
from xaudit.auditing.verdicts import Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.effect_comparison import get_effect_comparison
from xaudit.evaluation.effects import REMEASURED_DRAW_FACTOR
from xaudit.evaluation.similarity import compute_norm

_REMEASURED_ROW_COUNT = 5
_MAX_ERROR_RATIO = 0.25


def are_effects_undersampled(
    case: EvaluationCase, max_error: float, failed_features: Collection[object]
) -> bool:
    """Return whether a table's worst rows exceed `max_error`, and more draws remove most of that.

    The error of wrong values grows instead, because more draws narrow the band. The same must hold
    on the worst rows of each of `failed_features`, whose error can be small in the others.
    """
    comparison = get_effect_comparison(case)
    draws_rows = comparison.context.resolve_scheme(case.meaning) == "background"
    if case.data_kind != "table" or not draws_rows or not comparison.has_units:
        return False
    residuals = comparison.compute_residuals()
    if np.median(np.sort(compute_norm(residuals))[-_REMEASURED_ROW_COUNT:]) <= max_error:
        return False

    def is_error_removed(feature_indices: list[int]) -> bool:
        errors = compute_norm(residuals[:, feature_indices])
        row_indices = np.argsort(-errors, kind="stable")[:_REMEASURED_ROW_COUNT]
        remeasured = comparison.remeasure_residuals(row_indices, case.meaning)[:, feature_indices]
        return bool(
            np.median(compute_norm(remeasured) - _MAX_ERROR_RATIO * errors[row_indices]) <= 0
        )

    names = name_features(comparison)[0]
    return is_error_removed(list(range(len(names)))) and all(
        is_error_removed([index]) for index, name in enumerate(names) if name in failed_features
    )


def defer_undersampled_failure(verdict: Verdict) -> Verdict:
    """Make a failure inconclusive, for values on which `are_effects_undersampled` is true."""
    if verdict.outcome != "fail":
        return verdict
    reason = (
        f"{verdict.reason} But its worst rows agree with effects from {REMEASURED_DRAW_FACTOR} "
        "times the draws, so a few background rows hold much of those. Use a background in which "
        "such rows are more frequent, or absent."
    )
    return replace(verdict, outcome="inconclusive", reason=reason)
