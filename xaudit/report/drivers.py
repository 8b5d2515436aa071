"""What drives the model: one trusted explanation, aggregated over the audited rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xaudit.arrays import FloatArray
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MIN_ROWS
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.report.charts import Axis
from xaudit.report.composite import merge_inputs
from xaudit.report.formatting import describe_output
from xaudit.report.overviews import encode_figure
from xaudit.report.summary import MethodSummary
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation
from xaudit.results.input_columns import get_feature_columns
from xaudit.results.targets import list_targets, select_target

_MAX_FEATURES = 10
_MIN_MAP_ROWS = 20  # the mean of fewer maps may show the outline of one image
_MIN_RANK_CORRELATION = 0.7  # of a feature's input values and contributions, for a direction


@dataclass(frozen=True)
class Driver:
    """One feature's share of the total magnitude, with its confidence interval or NaN."""

    feature: str
    share: float
    low: float = np.nan
    high: float = np.nan
    direction: str = ""


@dataclass(frozen=True)
class Drivers:
    """The features with the largest shares, or else a map.

    Attributes:
        source: The method that they come from; None for the measured effects.
        records: The features, by decreasing share.
        image: For images and series, the map of mean magnitudes as a data URL.
        quantity: The output that the directions refer to.
    """

    source: MethodSummary | None
    records: list[Driver]
    image: str | None = None
    quantity: str = ""

    @property
    def axis(self) -> Axis:
        """The axis of the shares."""
        return Axis.from_values(x for record in self.records for x in (record.share, record.high))


def build_drivers(result: AuditResult, summaries: Sequence[MethodSummary]) -> Drivers | None:
    """Aggregate the best explanation that fails no check, or else the measured effects.

    Args:
        result: The audit.
        summaries: Its methods, best first.

    Returns:
        None if there is no such source, or too few rows to conceal each one.
    """
    if len(result.rows) < MIN_ROWS:
        return None
    candidates = [
        (summary, explanation)
        for summary in summaries
        if summary.outcome in ("pass", "inconclusive")
        and (explanation := result.explanations[summary.method]).kind in ("attribution", "summary")
        # The magnitude of a sensitivity depends on its feature's unit.
        and (
            explanation.meaning != "sensitivity"
            or explanation.data_kind not in ("table", "composite")
        )
        and explanation.flat.any()
    ]
    if not candidates:
        return _build_measured_drivers(result)
    summary, explanation = min(
        candidates, key=lambda pair: (pair[0].outcome != "pass", pair[1].meaning != "contribution")
    )
    if explanation.data_kind in GRID_KINDS:
        is_concealed = len(explanation) >= _MIN_MAP_ROWS
        return Drivers(summary, [], _encode_mean_map(explanation)) if is_concealed else None
    if explanation.words is not None:
        records = _list_word_drivers(explanation)
        return Drivers(summary, records) if records else None
    return _build_table_drivers(summary, merge_inputs(explanation))


def find_common_words(explanation: Explanation) -> set[str]:
    """Return the lower-case words that occur in at least `MIN_ROWS` distinct texts."""
    words = [word for text in set(explanation.words or ()) for word in {*map(str.lower, text)}]
    counts = pd.Series(words, dtype=object).value_counts()
    return set(counts.index[counts >= MIN_ROWS])


def _build_measured_drivers(result: AuditResult) -> Drivers | None:
    for method, scores in result.feature_scores.groupby("method", sort=False):
        if result.explanations[str(method)].data_kind == "table" and scores.measured_share.any():
            top_scores = scores.nlargest(_MAX_FEATURES, "measured_share").itertuples()
            return Drivers(None, [Driver(str(x.feature), x.measured_share) for x in top_scores])
    return None


def _build_table_drivers(summary: MethodSummary, explanation: Explanation) -> Drivers:
    magnitudes = np.abs(explanation.flat)
    directions, quantity = _describe_directions(explanation)
    records = []
    for index in np.argsort(-magnitudes.mean(axis=0), kind="stable")[:_MAX_FEATURES]:
        share = ScoreSample(magnitudes[:, index], None, magnitudes.sum(axis=1)).compute_interval()
        bounds = np.clip([share.low, share.high], 0, 1)
        if explanation.kind == "summary":  # its rows are copies, not a sample
            bounds[:] = np.nan
        name = str(explanation.feature_names[index])
        records.append(Driver(name, share.mean, bounds[0], bounds[1], directions.get(index, "")))
    return Drivers(summary, records, quantity=quantity)


def _describe_directions(explanation: Explanation) -> tuple[dict[int, str], str]:
    """Return each column's direction by feature index, and the output that they refer to."""
    if explanation.meaning != "contribution":
        return {}, ""
    quantity = f"the {describe_output(explanation)}"
    if targets := list_targets(explanation):
        if len(targets) > 1 and explanation.task != "binary":
            return {}, ""
        explanation = select_target(explanation, targets[-1])
        quantity += f" of {explanation.format_target(0, '')}"
    directions = {
        index: _describe_direction(column, explanation.flat[:, index])
        for index, column in get_feature_columns(explanation).items()
        if explanation.flat[:, index].any()
    }
    return directions, quantity


def _describe_direction(inputs: pd.Series, contributions: FloatArray) -> str:
    """Describe the association of a column with its contributions, without naming a value."""
    if not pd.api.types.is_numeric_dtype(inputs):
        return "depends on the category"
    pairs = pd.DataFrame({"input": inputs.astype(float), "contribution": contributions}).dropna()
    correlation = pairs.corr("spearman").iloc[0, 1]
    if len(pairs) < MIN_ROWS or np.isnan(correlation):
        return ""
    if abs(correlation) < _MIN_RANK_CORRELATION:
        return "no consistent direction"
    return "▲ higher values raise it" if correlation > 0 else "▼ higher values lower it"


def _list_word_drivers(explanation: Explanation) -> list[Driver]:
    words = explanation.to_frame()
    totals = words.value.abs().groupby(words.word.str.lower()).sum()
    shares = totals[totals.index.isin(find_common_words(explanation))] / totals.sum()
    return [Driver(str(word), share) for word, share in shares.nlargest(_MAX_FEATURES).items()]


def _encode_mean_map(explanation: Explanation) -> str:
    magnitudes = np.abs(explanation.heat).mean(axis=0)
    if explanation.data_kind == "volume":
        magnitudes = magnitudes.mean(axis=0)
    is_image = explanation.data_kind != "series"
    figure = Figure(figsize=(4.5, 3.5) if is_image else (7, 2.5), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        np.atleast_2d(magnitudes), cmap="Oranges", vmin=0, aspect="equal" if is_image else "auto"
    )
    figure.colorbar(image, label="Mean magnitude")
    if is_image:
        axes.set(xticks=[], yticks=[])
    else:
        axes.set(xlabel="Time step", ylabel="Channel")
        axes.locator_params(integer=True, min_n_ticks=1)
    return encode_figure(figure)
