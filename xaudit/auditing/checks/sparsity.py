"""The sparsity check. No sparsity suits every use, so it only reports a count of features."""

from dataclasses import dataclass
from typing import ClassVar

from xaudit.arrays import FloatArray, IntArray
from xaudit.auditing.checks.base import CALIBRATED_LOOK_ROWS, Check
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.scoring import get_scores
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.counterfactuals import features_changed
from xaudit.metrics.registry import Metric
from xaudit.metrics.rules import rule_length
from xaudit.metrics.sparsity import features_needed


@dataclass(frozen=True, eq=False)
class SparsityEvidence(Evidence):
    """Feature counts of shape (row_count,).

    Attributes:
        used_counts: Features that the explanation uses; NaN for a row with no valid result.
        feature_counts: Features that the row has.
    """

    used_counts: FloatArray
    feature_counts: IntArray


class Sparsity(Check[SparsityEvidence]):
    """Report how many features hold 90% of the total magnitude.

    Attributes:
        metric: Counts the features that a row's explanation uses.
        reason_template: The sentence that reports the count.
    """

    name = "sparsity"
    has_pass_threshold = False
    min_row_count = 0
    first_row_count = CALIBRATED_LOOK_ROWS
    metric: ClassVar[Metric] = features_needed
    reason_template: ClassVar[str] = "{count} hold 90% of the total magnitude."

    def _collect_block(self, case: EvaluationCase) -> SparsityEvidence:
        return SparsityEvidence(get_scores(case, self.metric), case.lengths)

    def _apply_rule(self, evidence: SparsityEvidence, alpha: float) -> Verdict:
        used_count = ScoreSample(evidence.used_counts).compute_interval(alpha)
        if not used_count.n:
            return Verdict("inconclusive", "There is no valid result to count changes in.")
        count = f"{used_count.format('.1f')} of {evidence.feature_counts.mean():.0f} features"
        summary = self.reason_template.format(count=count)
        return Verdict("inconclusive", f"{summary} No limit is set. Pass limits= to judge it.")


class CounterfactualSparsity(Sparsity):
    """Report how many features a counterfactual changes."""

    metric = features_changed
    reason_template = "A result changes {count}."


class RuleSparsity(Sparsity):
    """Report how many features a rule has conditions on."""

    metric = rule_length
    reason_template = "A rule names {count}."
