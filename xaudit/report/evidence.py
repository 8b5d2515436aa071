"""The evidence for each feature and row behind the fidelity verdicts, with its thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from xaudit.auditing.checks.fidelity.tolerances import get_tolerances
from xaudit.report.charts import Axis
from xaudit.report.drivers import find_common_words
from xaudit.report.summary import MethodSummary
from xaudit.results.audit import AuditResult

_MAX_PASSING_FEATURES = 8
_MAX_FLAGGED_FEATURES = 10
_MAX_LISTED_ROWS = 10
_BINS_PER_THRESHOLD = 6
_BIN_COUNT = 3 * _BINS_PER_THRESHOLD + 1  # the last has all larger errors
_SLOPE_AXIS = Axis([-1.0, 0.0, 1.0, 2.0])


@dataclass(frozen=True)
class FeatureChart:
    """The slopes of one method's features.

    Attributes:
        records: Records of `feature_scores`: those that don't pass, then the strongest others.
        feature_count: The number of features that were tested.
        pass_count: The number that pass.
    """

    method: str
    tolerances: Mapping[str, float]
    records: list[dict[Any, Any]]
    feature_count: int
    pass_count: int
    axis: Axis = _SLOPE_AXIS


@dataclass(frozen=True)
class RowHistogram:
    """The distribution of one method's row errors.

    Attributes:
        counts: Rows per bin. The threshold is the upper edge of the first `trusted_bin_count`.
        worst_rows: The (row, error) pairs that are furthest over the threshold.
    """

    method: str
    max_error: float
    counts: list[int]
    worst_rows: list[tuple[int, float]]
    trusted_bin_count: int = _BINS_PER_THRESHOLD

    @property
    def untrusted_count(self) -> int:
        """The number of rows over the threshold."""
        return sum(self.counts[self.trusted_bin_count :])


def build_feature_charts(
    result: AuditResult, summaries: Sequence[MethodSummary], include_rows: bool
) -> list[FeatureChart]:
    """Build one chart per method with feature scores. Rare words need `include_rows`."""
    charts = []
    for method in (summary.method for summary in summaries):
        scores = result.feature_scores[result.feature_scores.method == method]
        if len(scores) and result.explanations[method].words is not None and not include_rows:
            common_words = find_common_words(result.explanations[method])
            is_word = scores.feature.str.startswith(("'", '"'))
            scores = scores[~is_word | scores.feature.isin(list(map(repr, common_words)))]
        if scores.empty:
            continue
        is_pass = scores.verdict == "pass"
        flagged = scores[~is_pass].sort_values("verdict", kind="stable")  # failures first
        shown = [flagged.head(_MAX_FLAGGED_FEATURES), scores[is_pass].head(_MAX_PASSING_FEATURES)]
        records = pd.concat(shown).to_dict("records")
        tolerances = _get_recorded_tolerances(result, method)
        charts.append(FeatureChart(method, tolerances, records, len(scores), is_pass.sum()))
    return charts


def build_row_histograms(
    result: AuditResult, summaries: Sequence[MethodSummary]
) -> list[RowHistogram]:
    """Build one histogram per method whose rows were compared with the measured effects."""
    histograms = []
    for method in (summary.method for summary in summaries):
        scores = result.row_scores[result.row_scores.method == method].dropna(subset="error")
        if scores.empty:
            continue
        max_error = _get_recorded_tolerances(result, method)["max_row_error"]
        # Bins include their upper edge, as the threshold does.
        upper_edges = max_error * (np.arange(1, _BIN_COUNT) / _BINS_PER_THRESHOLD)
        counts = np.bincount(np.searchsorted(upper_edges, scores.error), minlength=_BIN_COUNT)
        worst = scores[scores.error > max_error].nlargest(_MAX_LISTED_ROWS, "error")
        worst_rows = list(zip(worst.row, worst.error, strict=True))
        histograms.append(RowHistogram(method, max_error, counts.tolist(), worst_rows))
    return histograms


def _get_recorded_tolerances(result: AuditResult, method: str) -> Mapping[str, float]:
    explanation = result.explanations[method]
    current = asdict(get_tolerances(explanation.meaning, explanation.data_kind, explanation.layout))
    return result.metadata.get("tolerances", {}).get(method, current)
