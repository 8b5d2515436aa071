"""Scoring a case and its controls on a metric, one row block at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.auditing.controls import get_control_cases
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.unsampled_tail import estimate_unsampled_tail
from xaudit.errors import InputError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.metrics.registry import Metric


@dataclass(frozen=True, eq=False)
class MetricScores:
    """One method's scores on one metric.

    Attributes:
        sample: The per-row scores.
        noise_mean: The noise control's mean score; NaN where the metric doesn't apply to it.
        blind_mean: The same for the first model-blind control.
    """

    sample: ScoreSample
    noise_mean: float
    blind_mean: float


@dataclass(frozen=True, eq=False)
class Measurement:
    """A metric with its options."""

    metric: Metric
    options: Mapping[str, Any] = field(default_factory=dict)

    def get_row_blocks(self, case: EvaluationCase) -> list[RowBlock]:
        """Return the blocks in which to score `case`. A comparison's `other` covers all rows."""
        return case.get_row_blocks(
            is_row_separable=self.metric.is_row_separable and not self.metric.is_comparison,
            reexplains=self.metric.cost in ("explains again", "retrains"),
        )

    def collect_sample(self, case: EvaluationCase) -> ScoreSample:
        """Score every row of `case`."""
        return self._score_blocks([case.select_rows(block) for block in self.get_row_blocks(case)])

    def collect_scores(self, case: EvaluationCase) -> MetricScores:
        """Score `case` and its controls, in the same row blocks."""
        sample = self.collect_sample(case)
        if not case.has_input_features:
            return MetricScores(sample, np.nan, np.nan)
        controls_by_block = [
            get_control_cases(case.context.select_rows(block), case.meaning).values()
            for block in self.get_row_blocks(case)
        ]
        noise_blocks, blind_blocks, *_ = zip(*controls_by_block, strict=True)
        return MetricScores(
            sample, self._score_control(noise_blocks), self._score_control(blind_blocks)
        )

    def compute_interval(self, sample: ScoreSample) -> Interval:
        """Return the interval of the mean score, clipped to the metric's bounds."""
        return self.clip_interval(sample.compute_interval())

    def clip_interval(self, interval: Interval) -> Interval:
        """Clip an interval of the mean score to the metric's bounds."""
        minimum, maximum = self.metric.bounds
        return replace(interval, low=max(interval.low, minimum), high=min(interval.high, maximum))

    def _score_blocks(self, block_cases: Sequence[EvaluationCase]) -> ScoreSample:
        return ScoreSample.concatenate([score_block(case, self) for case in block_cases])

    def _score_control(self, block_cases: Sequence[EvaluationCase]) -> float:
        try:
            return self._score_blocks(block_cases).compute_interval().mean
        except InputError:
            return np.nan


@memoize
def get_scores(case: EvaluationCase, metric: Metric) -> FloatArray:
    """Return the scores under default options, computed once for checks, ranking and tables."""
    return metric.evaluate(case)


@memoize
def score_block(case: EvaluationCase, measurement: Measurement) -> ScoreSample:
    """Score the case of one row block."""
    metric = measurement.metric
    options = measurement.options
    if metric.score_repeats is not None:
        scores = metric.score_repeats(case, **options)
    else:
        scores = metric.evaluate(case, **options) if options else get_scores(case, metric)
    scales_with_output = metric.scales_with_output and case.meaning != "sensitivity"
    return ScoreSample(
        scores,
        case.context.get_pool_ids() if metric.pooled else case.pool_ids,
        metric.relative_to(case, **options) if metric.relative_to else None,
        estimate_unsampled_tail(case.context, scores) if scales_with_output else 0,
    )


def get_sample(case: EvaluationCase, metric: Metric) -> ScoreSample:
    """Return the scores of one row block under default options, with their pool ids."""
    return score_block(case, Measurement(metric))
