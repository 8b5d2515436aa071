"""A check's verdict on a method with interaction values is the worse of two: values and pairs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.pairs.evidence import NEGLIGIBLE_SHARE
from xaudit.auditing.checks.pairs.fidelity import PairFidelity
from xaudit.auditing.checks.pairs.randomization import (
    PairDataRandomization,
    PairModelRandomization,
)
from xaudit.auditing.checks.pairs.stability import PairStability
from xaudit.auditing.looks import iter_looks
from xaudit.auditing.verdicts import BUDGET_REASON, Verdict, select_worst
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.pair_case import get_pair_squares

_CHECKS: list[Check[Any]] = [
    PairFidelity(),
    PairStability(),
    PairDataRandomization(),
    PairModelRandomization(),
]
_CHECKS_BY_NAME = {check.name: check for check in _CHECKS}


def add_pair_verdict(
    verdict: Verdict,
    name: str,
    case: EvaluationCase,
    alpha: float,
    early_stopping: bool,
    has_time: Callable[[], bool] = lambda: True,
) -> Verdict:
    """Combine a check's verdict on the values with that on any pairs.

    Args:
        verdict: The verdict on the values.
        name: The check's name.
        case: The explanation of all rows.
        alpha: The error rate that the pairs' verdict may use.
        early_stopping: False to decide once, on all rows.
        has_time: Returns whether the time budget allows another look.
    """
    has_rule = name in _CHECKS_BY_NAME and case.explanation.interaction_values is not None
    if not has_rule or verdict.outcome in ("fail", "not_run"):
        return verdict

    def run_pair_check(check: Check[Any]) -> Verdict:
        looks = iter_looks(check, case, alpha, early_stopping)
        while has_time():
            if (last := next(looks)).is_final:
                return last.verdict
        return Verdict("inconclusive", BUDGET_REASON)

    value_square = (case.values**2).sum(axis=1).mean()
    if name == "fidelity":
        pair_verdict = _decide_symmetry(case, value_square) or run_pair_check(PairFidelity())
    elif get_pair_squares(case).sum() <= NEGLIGIBLE_SHARE * value_square:
        if run_pair_check(PairFidelity()).outcome == "pass":
            return verdict  # the model has no interaction to judge them on
        reason = "Its pairs are nearly zero, but the model's may not be, so they give no test."
        pair_verdict = Verdict("inconclusive", reason)
    elif name != "stability" and case.values.shape[1] == 2:
        pair_verdict = Verdict("inconclusive", "Its one pair has no pattern to compare.")
    else:
        pair_verdict = run_pair_check(_CHECKS_BY_NAME[name])
        pair_verdict = replace(pair_verdict, reason=f"On its pairs: {pair_verdict.reason}")
    worst = select_worst([verdict, pair_verdict])
    if verdict.outcome != pair_verdict.outcome or verdict.reason == BUDGET_REASON:
        return worst
    return replace(worst, reason=f"{verdict.reason} {pair_verdict.reason}")


def _decide_symmetry(case: EvaluationCase, value_square: float) -> Verdict | None:
    """Fail a material difference between a pair's two entries; other rules see only their sum."""
    matrices = case.explanation.interaction_values
    assert matrices is not None
    asymmetries = np.array([((matrix - matrix.T) ** 2).sum() for matrix in matrices])
    row_squares = np.maximum((case.values**2).sum(axis=1), value_square)
    if (asymmetries <= NEGLIGIBLE_SHARE * row_squares).all():
        return None
    reason = "Its interaction values aren't symmetric: a pair's two entries must be equal."
    return Verdict("fail", reason)
