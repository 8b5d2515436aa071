"""Fidelity of rules: their precision on samples that the method hasn't seen."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.scoring import get_scores
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.rules import compute_baseline_precision, rule_coverage, rule_precision
from xaudit.results.rules import Rules

_MAX_SHORTFALL = 0.1  # of the measured precision below the claimed one


@dataclass(frozen=True, eq=False)
class RuleEvidence(Evidence):
    """Scores of each row's rule, shape (row_count,).

    Attributes:
        precision: As measured on new samples.
        claimed_precision: As the method reports it; 1 if it reports none.
        baseline_precision: Of the empty rule.
        coverage: The fraction of the background that the rule applies to.
    """

    precision: FloatArray
    claimed_precision: FloatArray
    baseline_precision: FloatArray
    coverage: FloatArray


class RuleFidelity(Fidelity[RuleEvidence]):
    """The precision must be near the claimed precision, and above that of the empty rule."""

    ranking_metric = rule_precision

    def _collect_block(self, case: EvaluationCase) -> RuleEvidence:
        claimed_precision = cast(Rules, case.explanation).claimed_precision
        return RuleEvidence(
            get_scores(case, rule_precision),
            np.ones(len(case.values)) if claimed_precision is None else claimed_precision,
            compute_baseline_precision(case),
            get_scores(case, rule_coverage),
        )

    def _apply_rule(self, evidence: RuleEvidence, alpha: float) -> Verdict:
        precision = evidence.precision
        shortfall = ScoreSample(evidence.claimed_precision - precision).compute_interval(alpha)
        gain = ScoreSample(precision - evidence.baseline_precision).compute_interval(alpha)
        summary = (
            f"Precision is {precision.mean():.0%} on fresh samples, covering "
            f"{evidence.coverage.mean():.0%}. It is {shortfall.format('.0%')} under the claim of "
            f"{evidence.claimed_precision.mean():.0%}, and the limit is {_MAX_SHORTFALL:.0%}"
        )
        if shortfall.low > _MAX_SHORTFALL:
            return Verdict("fail", f"{summary}.", shortfall, _MAX_SHORTFALL)
        summary += f". Its gain over no rule is {gain.format('.0%')}, and must exceed 0%."
        is_shortfall_weakest = _MAX_SHORTFALL - shortfall.high <= gain.low
        interval, threshold = (shortfall, _MAX_SHORTFALL) if is_shortfall_weakest else (gain, 0)
        if shortfall.high < _MAX_SHORTFALL and gain.low > 0:
            return Verdict("pass", summary, interval, threshold)
        reason = f"{summary} More rows, of every class, would decide it."
        return Verdict("inconclusive", reason, interval, threshold)
