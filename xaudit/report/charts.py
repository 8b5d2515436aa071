"""Data of the report's charts, with coordinates in percent, for the templates to render."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from xaudit.auditing.checks import CHECKS
from xaudit.formatting import format_count
from xaudit.metrics import METRICS
from xaudit.report.wording import format_heading, format_term
from xaudit.results.audit import AuditResult


@dataclass(frozen=True)
class Axis:
    """A linear axis from its first tick to its last."""

    ticks: list[float]

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Axis:
        """Build an axis with round limits that include zero and every finite value."""
        points = np.array([0, *values], dtype=float)
        points = points[np.isfinite(points)]
        low = points.min()
        high = points.max() if np.ptp(points) > 1e-6 else low + 1
        ticks = MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
        return cls(np.round(ticks, 12).tolist())

    def to_percent(self, value: float) -> float:
        """Convert `value` to a coordinate along the axis, clipped to [0, 100]."""
        fraction = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(100 * float(np.clip(fraction, 0, 1)), 1)


@dataclass(frozen=True)
class IntervalChart:
    """Means with confidence intervals on a common axis."""

    title: str
    description: str
    # Keys: `label`, `mean`, `low`, `high`, and optionally the marks `noise`, `blind` and `floor`.
    records: list[Mapping[str, Any]]
    axis: Axis
    family: str = ""


@dataclass(frozen=True)
class DeletionChart:
    """The two deletion curves of one method, as SVG points."""

    title: str
    axis: Axis
    most_first: list[str]
    least_first: list[str]


def build_score_charts(result: AuditResult) -> list[IntervalChart]:
    """Build one chart per metric, ordered by the check that uses the metric."""
    charts = []
    for metric, scores in result.scores.groupby("metric", sort=False):
        labeled_scores = scores.assign(label=_add_row_counts(scores.method, scores.n))
        chart = _build_interval_chart(
            format_heading(metric), _describe_metric(metric), labeled_scores
        )
        charts.append(replace(chart, family=METRICS[metric].family if metric in METRICS else ""))
    families = list(dict.fromkeys([*CHECKS, *(chart.family for chart in charts)]))
    return sorted(charts, key=lambda chart: families.index(chart.family))


def build_randomization_charts(result: AuditResult) -> list[IntervalChart]:
    """Build one chart per method: similarity to its original values after each randomization."""
    label_scores = result.scores[result.scores.metric == "data_randomization"]
    records = label_scores.assign(label="after permuting labels").to_dict("records")
    for record in result.randomization_curves.to_dict("records"):
        records.append({**record, "label": f"after randomizing to {record['layer']}"})
        if "absolute" in record:  # audits saved by 0.1.0 lack the column
            absolute = {"mean": record["absolute"], "floor": record["absolute_floor"]}
            records.append(
                {"method": record["method"], "label": "the same, ignoring signs", **absolute}
            )
    original = {"label": "before", "mean": 1.0, "low": 1.0, "high": 1.0}
    records_by_method: dict[str, list[Mapping[str, Any]]] = {}
    for record in records:
        without_controls = {key: record.get(key, np.nan) for key in [*original, "floor"]}
        records_by_method.setdefault(record["method"], [original]).append(without_controls)
    axis = Axis([-1.0, 0.0, 1.0])
    return [
        IntervalChart(method, "", method_records, axis)
        for method, method_records in records_by_method.items()
    ]


def build_subgroup_charts(result: AuditResult) -> list[IntervalChart]:
    """Build charts of each method's primary fidelity and stability scores by group."""
    charts = []
    for method, method_scores in result.subgroups.groupby("method", sort=False):
        available = list(dict.fromkeys(method_scores.metric))
        primary = "deletion_share" if "deletion_share" in available else available[0]
        for metric in dict.fromkeys([primary, "nearby_change"]):
            if metric not in available:
                continue
            scores = method_scores[method_scores.metric == metric]
            labels = _add_row_counts(scores.group, scores.n)
            charts.append(
                _build_interval_chart(
                    f"{method}: {format_term(metric)}",
                    _describe_direction(metric),
                    scores.assign(label=labels),
                )
            )
    return charts


def build_deletion_charts(result: AuditResult) -> list[DeletionChart]:
    """Build one chart per method. Methods with the same `meaning` share an axis."""
    curves = result.deletion_curves
    meanings = curves.method.map(
        dict(zip(result.ranking.method, result.ranking.meaning, strict=True))
    )
    charts = []
    for method, curve in curves.groupby("method", sort=False):
        comparable = curves[meanings == meanings[curve.index[0]]]
        axis = Axis.from_values([*comparable.most_first, *comparable.least_first])
        most_first = _format_points(curve.removed, curve.most_first, axis)
        least_first = _format_points(curve.removed, curve.least_first, axis)
        charts.append(DeletionChart(method, axis, most_first, least_first))
    return charts


def _add_row_counts(labels: pd.Series, row_counts: pd.Series) -> list[str]:
    return [
        f"{label} ({format_count(row_count, 'row')})"
        for label, row_count in zip(labels, row_counts, strict=True)
    ]


def _format_points(fractions: pd.Series, drops: pd.Series, axis: Axis) -> list[str]:
    return [
        f"{100 * fraction:.1f},{100 - axis.to_percent(drop):.1f}"
        for fraction, drop in zip(fractions, drops, strict=True)
    ]


def _build_interval_chart(title: str, description: str, scores: pd.DataFrame) -> IntervalChart:
    # An outlying control would compress the methods' intervals, so it is clipped to the axis.
    estimates = scores[["mean", "low", "high"]].to_numpy(float).ravel()
    max_magnitude = 5 * np.abs(estimates[np.isfinite(estimates)]).max(initial=0.2)
    controls = scores.filter(["noise", "blind"]).to_numpy(float).ravel()
    axis = Axis.from_values([*estimates, *controls[np.abs(controls) <= max_magnitude]])
    return IntervalChart(title, description, scores.to_dict("records"), axis)


def _describe_direction(metric: str) -> str:
    return f"{METRICS[metric].better.capitalize()} is better." if metric in METRICS else ""


def _describe_metric(metric: str) -> str:
    docstring = inspect.getdoc(METRICS[metric].function) if metric in METRICS else None
    summary = (docstring or "").partition("\n\n")[0].replace("`", "")
    return f"{summary} {_describe_direction(metric)}".strip()
