"""Fidelity of proxies and summaries. See `docs/global.md`."""

from dataclasses import dataclass

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.checks.fidelity.deletion_order import DELETION_SCALE
from xaudit.auditing.scoring import get_scores
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.evaluation import deletion_curves, order_search
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.global_methods import proxy_fit, summary_gap

_MIN_R2 = 0.75
_MIN_GAP_FRACTION = 0.5  # of the gap of the best order that all rows share


@dataclass(frozen=True, eq=False)
class ProxyEvidence(Evidence):
    """A proxy's fit to the model.

    Attributes:
        r2_scores: Each row's term of R², shape (row_count,); NaN for rows in the proxy's fit.
        is_output_constant: Whether the model gives all rows the same output.
    """

    r2_scores: FloatArray
    is_output_constant: bool = False


class ProxyFidelity(Fidelity[ProxyEvidence]):
    """The proxy must reproduce the model's outputs on held-out rows."""

    ranking_metric = proxy_fit
    is_row_separable = False  # R² is relative to the variance over all rows

    def _collect_block(self, case: EvaluationCase) -> ProxyEvidence:
        if not np.ptp(case.context.task.outputs, axis=0).any():
            return ProxyEvidence(np.full(len(case.values), np.nan), is_output_constant=True)
        return ProxyEvidence(get_scores(case, proxy_fit))

    def _apply_rule(self, evidence: ProxyEvidence, alpha: float) -> Verdict:
        if evidence.is_output_constant:
            return Verdict("inconclusive", "The model gives every row the same output.")
        r2 = ScoreSample(evidence.r2_scores).compute_interval(alpha)
        summary = f"Has R² {r2.format('.2f')} for the model's output on {r2.n} held-out rows"
        if r2.n >= self.min_row_count and r2.low > _MIN_R2:
            return Verdict("pass", f"{summary}, over {_MIN_R2}.", r2, _MIN_R2)
        if r2.n >= self.min_row_count and r2.high < _MIN_R2:
            reason = f"{summary}, under {_MIN_R2}. Try a larger or another proxy. Raise size=."
            return Verdict("fail", reason, r2, _MIN_R2)
        reason = f"{summary}; the threshold is {_MIN_R2}. {MORE_ROWS_HINT}"
        return Verdict("inconclusive", reason, r2, _MIN_R2)


@dataclass(frozen=True, eq=False)
class SummaryEvidence(Evidence):
    """Deletion gaps of shape (row_count,), for the summary's order and the best shared order."""

    gaps: FloatArray
    best_gaps: FloatArray


class SummaryFidelity(Fidelity[SummaryEvidence]):
    """No single order is best for every row, so compare with the best order that all share."""

    ranking_metric = summary_gap
    is_row_separable = False  # the best shared order depends on all rows

    def _collect_block(self, case: EvaluationCase) -> SummaryEvidence:
        context = case.context
        gaps = get_scores(case, summary_gap)
        scheme = context.resolve_scheme("importance")
        best_values = order_search.search_best_values(context, "importance", scheme)
        shared_values = np.tile(best_values.mean(axis=0), (len(gaps), 1))
        best_gaps = deletion_curves.compute_gap(context, shared_values, "importance")
        return SummaryEvidence(gaps, best_gaps)

    def _apply_rule(self, evidence: SummaryEvidence, alpha: float) -> Verdict:
        best_gap = ScoreSample(evidence.best_gaps).compute_interval(alpha)
        if best_gap.low <= 0:
            reason = (
                "No single order of the features suits these rows: the best one's deletion gap is "
                f"{best_gap.format('.3g')}, and must exceed 0."
            )
            return Verdict("inconclusive", reason, best_gap, 0)
        margins = evidence.gaps - _MIN_GAP_FRACTION * evidence.best_gaps
        margin = ScoreSample(margins).compute_interval(alpha)
        # The paired margin decides. It is stated as a fraction of the best gap.
        bounds = np.array([margin.mean, margin.low, margin.high]) / best_gap.mean
        mean, low, high = bounds + _MIN_GAP_FRACTION
        score = Interval(mean, low, high, margin.n)
        summary = f"Its deletion score is {score.format('.2f')} {DELETION_SCALE} for all rows"
        reason = f"{summary}; the threshold is {_MIN_GAP_FRACTION}."
        if margin.low > 0:
            return Verdict("pass", reason, margin, 0)
        if margin.high < 0:
            return Verdict("fail", reason, margin, 0)
        return Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", margin, 0)
