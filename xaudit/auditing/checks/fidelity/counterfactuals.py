"""Fidelity of counterfactuals: validity, and closeness against the nearest background row."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.scoring import get_scores
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.explainers.counterfactuals.nearest_row import explain_nearest_row
from xaudit.metrics.counterfactuals import closeness, coverage, evaluate_counterfactuals, proximity
from xaudit.results.counterfactuals import Counterfactuals


@dataclass(frozen=True, eq=False)
class CounterfactualScores(Evidence):
    """The metrics of these names, shape (row_count,). They are NaN where a row meets the goal."""

    coverage: FloatArray
    closeness: FloatArray
    proximity: FloatArray


@dataclass(frozen=True, eq=False)
class CounterfactualEvidence(Evidence):
    """A method's counterfactuals, tested on the audited model. Arrays have shape (row_count,).

    Attributes:
        result_counts: Number of counterfactuals of each row.
        miss_counts: Number of those that miss the goal.
        violation_counts: Number of those that break a constraint.
        needs_counterfactual: Whether the unchanged row misses the goal or breaks a constraint.
        scores: The method's scores.
        control_scores: The nearest background row's scores; None if any result is invalid.
        pool_ids: Each row's pool, if rows share random samples.
    """

    result_counts: IntArray
    miss_counts: IntArray
    violation_counts: IntArray
    needs_counterfactual: BoolArray
    scores: CounterfactualScores
    control_scores: CounterfactualScores | None
    pool_ids: IntArray | None = None


class CounterfactualFidelity(Fidelity[CounterfactualEvidence]):
    """Every result must be valid, and results must be closer than the nearest background row."""

    ranking_metric = closeness

    def _collect_block(self, case: EvaluationCase) -> CounterfactualEvidence:
        results = evaluate_counterfactuals(case)
        row_indices = results.row_indices
        row_count = len(case.values)
        is_valid = results.is_valid.all()
        return CounterfactualEvidence(
            result_counts=np.bincount(row_indices, minlength=row_count),
            miss_counts=np.bincount(row_indices[~results.is_met], minlength=row_count),
            violation_counts=np.bincount(row_indices[~results.is_allowed], minlength=row_count),
            needs_counterfactual=results.needs_counterfactual,
            scores=_collect_scores(case),
            control_scores=_collect_scores(_build_control_case(case)) if is_valid else None,
            pool_ids=case.pool_ids,
        )

    def _apply_rule(self, evidence: CounterfactualEvidence, alpha: float) -> Verdict:
        # A counterfactual is advice to a person, so a single invalid one fails the check.
        fault_counts = {
            "miss the goal": evidence.miss_counts.sum(),
            "break a constraint": evidence.violation_counts.sum(),
        }
        faults = [f"{count} {fault}" for fault, count in fault_counts.items() if count]
        if faults:
            result_count = evidence.result_counts.sum()
            reason = f"Of {result_count} results, {' and '.join(faults)}; none is allowed to."
            return Verdict("fail", reason)
        if (eligible_count := evidence.needs_counterfactual.sum()) < self.min_row_count:
            reason = (
                f"Too few rows miss the goal as they are: {eligible_count}, where "
                f"{self.min_row_count} are needed. Audit other rows."
            )
            return Verdict("inconclusive", reason)
        assert evidence.control_scores is not None
        return _compare_with_control(
            evidence.scores, evidence.control_scores, evidence.pool_ids, alpha
        )


def _compare_with_control(
    scores: CounterfactualScores,
    control_scores: CounterfactualScores,
    pool_ids: IntArray | None,
    alpha: float,
) -> Verdict:
    method_coverage = np.nanmean(scores.coverage)
    control_coverage = np.nanmean(control_scores.coverage)
    if not method_coverage and not control_coverage:
        return Verdict("inconclusive", "Finds none, and there may be none. Loosen the constraints.")
    summary = f"Finds valid results for {method_coverage:.0%} of rows{_format_distance(scores)}"
    control = f"the nearest real row ({control_coverage:.0%}{_format_distance(control_scores)})"
    advantage, coverage_advantage = (
        ScoreSample(differences, pool_ids).compute_interval(alpha)
        for differences in (
            scores.closeness - control_scores.closeness,
            scores.coverage - control_scores.coverage,
        )
    )
    closeness_text = f"Its gain in closeness is {advantage.format('.2g')}; the threshold is 0."
    coverage_text = (
        f"Its gain in coverage is {coverage_advantage.format('.0%')}; the threshold is 0%."
    )
    if advantage.high < 0:
        return Verdict("fail", f"{summary}: worse than {control}. {closeness_text}", advantage, 0)
    if coverage_advantage.high < 0:
        reason = f"{summary}: fewer than {control}. {coverage_text}"
        return Verdict("fail", reason, coverage_advantage, 0)
    if advantage.low > 0 and method_coverage >= control_coverage:
        return Verdict("pass", f"{summary}, and beats {control}. {closeness_text}", advantage, 0)
    # A tie doesn't fail: in a dense background, the nearest row may be the optimum.
    hint = MORE_ROWS_HINT if advantage.high > 0 else "There may be no closer result."
    summary += f", but its advantage over {control} isn't statistically significant."
    if advantage.low > 0:
        return Verdict("inconclusive", f"{summary} {coverage_text} {hint}", coverage_advantage, 0)
    return Verdict("inconclusive", f"{summary} {closeness_text} {hint}", advantage, 0)


def _collect_scores(case: EvaluationCase) -> CounterfactualScores:
    return CounterfactualScores(
        get_scores(case, coverage), get_scores(case, closeness), get_scores(case, proximity)
    )


def _build_control_case(case: EvaluationCase) -> EvaluationCase:
    """Find the nearest background row under the same goal and constraints."""
    explanation = cast(Counterfactuals, case.explanation)
    task = case.context.task
    if explanation.target is not None:
        task = task.with_target(task.output_spec.get_output_indices(explanation.target))
    control = explain_nearest_row(
        task,
        probability=explanation.probability,
        between=explanation.between,
        **explanation.constraints,
    )
    return EvaluationCase(control, case.context)


def _format_distance(scores: CounterfactualScores) -> str:
    distance = ScoreSample(scores.proximity).compute_interval()
    return f" at a distance of {distance.mean:.3g}" if distance.n else ""
