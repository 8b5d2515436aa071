"""Fidelity of pairs: their squared error in total, for each pair and in each row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xaudit.auditing.checks.base import CALIBRATED_LOOK_ROWS, Check
from xaudit.auditing.checks.fidelity.magnitudes import defer_to_own_reference
from xaudit.auditing.checks.fidelity.rows import decide_rows
from xaudit.auditing.checks.pairs.evidence import (
    PairEvidence,
    get_pair_evidence,
    remeasure_row_errors,
)
from xaudit.auditing.checks.pairs.path_dependence import has_path_dependent_pairs
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict, select_worst
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.row_blocks import RowBlock

# Limits on the squared error, relative to the measured interactions' squared norm. Zeros have 1,
# and halved values 0.25.
_PASS_ERROR = 0.2
_FAIL_ERROR = 0.75  # also the limit for a single row
# Limits on one pair's squared error: a fraction of its own square, and one of all pairs' squares.
_PAIR_FAIL_LIMITS = (0.6, 0.02)
_PAIR_PASS_LIMITS = (0.8, 0.05)
# Few draws can miss the rare background rows that make up most of a row's interactions.
_REMEASURED_HALF_DRAW_COUNTS = (128, 512, 4096)


class PairFidelity(Check[PairEvidence]):
    """The pairs must be near the interactions that are measured on the model."""

    name = "fidelity"
    first_row_count = CALIBRATED_LOOK_ROWS
    refines_failures = True

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: PairEvidence,
        alpha: float,
    ) -> PairEvidence:
        """Measure badly explained rows again, and test whether failing pairs are path-dependent."""
        block_cases = [case.select_rows(block) for block in row_blocks]
        errors = [get_pair_evidence(block).rows.errors for block in block_cases]
        mean_outcome = _decide_means(evidence, alpha).outcome
        for half_draw_count in _REMEASURED_HALF_DRAW_COUNTS:
            row_outcome = decide_rows(evidence.rows, _FAIL_ERROR, alpha).outcome
            if mean_outcome != "fail" and row_outcome != "pass":
                errors = [
                    remeasure_row_errors(block, block_errors, _FAIL_ERROR, half_draw_count)
                    for block, block_errors in zip(block_cases, errors, strict=True)
                ]
                rows = replace(evidence.rows, errors=np.concatenate(errors))
                evidence = replace(evidence, rows=rows)
            is_failure = self.decide(evidence, alpha).outcome == "fail"
            if is_failure and all(map(has_path_dependent_pairs, block_cases)):
                return replace(evidence, is_path_dependent=True)
            if half_draw_count >= len(case.context.task.background):
                break
        return evidence

    def _collect_block(self, case: EvaluationCase) -> PairEvidence:
        return get_pair_evidence(case)

    def _apply_rule(self, evidence: PairEvidence, alpha: float) -> Verdict:
        verdict = _decide_means(evidence, alpha)
        rows = decide_rows(evidence.rows, _FAIL_ERROR, alpha)
        verdict = select_worst([verdict, replace(rows, reason=f"On its pairs: {rows.reason}")])
        if verdict.outcome == "fail" and evidence.is_path_dependent:
            reason = (
                f"{verdict.reason} But they equal path-dependent TreeSHAP's, which removes "
                "features by the training rows in each tree node. Use 'shap_interactions' for "
                "interactions against the background."
            )
            return Verdict("inconclusive", reason)
        return defer_to_own_reference(verdict, evidence.base_offsets)


def _decide_means(evidence: PairEvidence, alpha: float) -> Verdict:
    return select_worst([_decide_total(evidence, alpha), *_decide_pairs(evidence, alpha)])


def _decide_total(evidence: PairEvidence, alpha: float) -> Verdict:
    errors = evidence.errors.sum(axis=1)
    measured = evidence.measured.sum(axis=1)
    tolerances = evidence.tolerances
    reason = "Neither the model nor its pairs show a material interaction."
    if max(measured.mean(), errors.mean()) > tolerances.mean():
        error = evidence.compute_share(errors, alpha)
        reason = (
            f"Its pairs' squared error is {error.format('.0%')} of the measured interactions; a "
            f"pass needs under {_PASS_ERROR:.0%}, and zeros give 100%."
        )
    fail_limits = max(_FAIL_ERROR * measured, 2 * tolerances, key=np.mean)
    fail_excess = evidence.compute_interval(errors - fail_limits, alpha)
    pass_excess = evidence.compute_interval(errors - _PASS_ERROR * measured - tolerances, alpha)
    if fail_excess.low > 0:
        return Verdict("fail", reason, fail_excess, 0)
    if pass_excess.high <= 0:
        return Verdict("pass", reason, pass_excess, 0)
    if pass_excess.low > 0 > fail_excess.high:
        return Verdict("inconclusive", f"{reason} They show the interactions only roughly.")
    return Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", pass_excess, 0)


def _decide_pairs(evidence: PairEvidence, alpha: float) -> list[Verdict]:
    """Return the verdicts of the named pairs that don't pass, the largest error first."""
    totals = evidence.measured.sum(axis=1)
    verdicts = []
    for index in np.argsort(-evidence.errors[:, :-1].mean(axis=0), kind="stable"):
        measured = evidence.measured[:, index]
        stated = evidence.stated[:, index]
        squares = max(measured, stated, key=np.mean)
        fail_excesses, pass_excesses = (
            evidence.errors[:, index] - own * squares - overall * totals - evidence.tolerances
            for own, overall in (_PAIR_FAIL_LIMITS, _PAIR_PASS_LIMITS)
        )
        excess = evidence.compute_interval(fail_excesses, alpha / len(evidence.names))
        measured_share, stated_share, error = (
            evidence.compute_share(squares, alpha)
            for squares in (measured, stated, evidence.errors[:, index])
        )
        # Heavy tails of the measured squares widen the excess, but not a small error's share.
        is_small = error.high <= _PAIR_PASS_LIMITS[1]
        is_within_limit = is_small or evidence.compute_interval(pass_excesses, alpha).high <= 0
        if excess.mean <= 0 and is_within_limit:
            continue
        reason = (
            f"{evidence.names[index]} has {measured_share.mean:.0%} of the measured interactions' "
            f"squares. On that scale its values have {stated_share.mean:.0%}, and their error "
            f"{error.format('.0%')}."
        )
        if excess.low > 0:
            verdicts.append(Verdict("fail", reason, excess, 0))
        else:
            verdicts.append(Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", excess, 0))
    return verdicts
