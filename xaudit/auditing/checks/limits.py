"""A user's limit on a metric, as a check."""

from dataclasses import dataclass

from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.scoring import Measurement, score_block
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.row_blocks import RowBlock


@dataclass(frozen=True, eq=False)
class LimitEvidence(Evidence):
    scores: ScoreSample


class LimitCheck(Check[LimitEvidence]):
    """Compare a metric's mean with a limit. It belongs to the check of the metric's family."""

    def __init__(self, measurement: Measurement, limit: float) -> None:
        self.name = measurement.metric.family
        self.measurement = measurement
        self.limit = limit

    def get_row_blocks(self, case: EvaluationCase) -> list[RowBlock]:
        return self.measurement.get_row_blocks(case)

    def _collect_block(self, case: EvaluationCase) -> LimitEvidence:
        return LimitEvidence(score_block(case, self.measurement))

    def _apply_rule(self, evidence: LimitEvidence, alpha: float) -> Verdict:
        metric = self.measurement.metric
        limit = self.limit
        interval = evidence.scores.compute_interval(alpha)
        is_above = interval.low >= limit
        is_below = interval.high <= limit
        is_higher_better = metric.better == "higher"
        bound = f"the {'lower' if is_higher_better else 'upper'} limit of {limit:g}"
        summary = f"{metric.name} is {self.measurement.clip_interval(interval).format('.3g')}"
        if is_above if is_higher_better else is_below:
            return Verdict("pass", f"{summary}, within {bound}.", interval, limit)
        if is_below if is_higher_better else is_above:
            return Verdict("fail", f"{summary}, past {bound}.", interval, limit)
        reason = f"{summary}, near {bound}. {MORE_ROWS_HINT}"
        return Verdict("inconclusive", reason, interval, limit)
