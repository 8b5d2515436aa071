"""matplotlib rendering of panels."""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from xaudit.report.formatting import format_result_value
from xaudit.report.panels import (
    DEFAULT_MAX_BARS,
    HEAT_MAP_OPACITY,
    NEGATIVE_RGB,
    POSITIVE_RGB,
    BarChart,
    HeatMap,
    HighlightedText,
    PanelBody,
    PlainText,
    SeriesChart,
    iter_panels,
)
from xaudit.results.explanation import Explanation

_MAX_LINE_LENGTH = 48  # characters
_LINE_HEIGHT = 0.24  # inches
LITERAL_TEXT_PARAMS: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}


def draw_panels(
    figure: Figure,
    explanations: Mapping[str, Explanation],
    row_indices: Sequence[int],
    max_bars: int = DEFAULT_MAX_BARS,
    row_labels: Sequence[int] | None = None,
) -> Figure:
    """Draw a grid of panels with one column per method, or up to three for a single method.

    Args:
        figure: An empty figure, which is resized to fit the grid.
        explanations: Explanations of the same rows, by panel title.
        row_indices: Indices of the rows to draw, into the explanations.
        max_bars: The maximum number of features in a bar chart.
        row_labels: The row number shown for each of `row_indices`; by default the index itself.

    Returns:
        `figure`.
    """
    panels_by_row = iter_panels(explanations, row_indices, max_bars)
    subplots = [
        (f"{panel.title}, row {label}\n{_wrap_text(panel.caption)}", panel.body)
        for label, panels in zip(row_labels or row_indices, panels_by_row, strict=True)
        for panel in panels
    ]
    panels_per_row = len(subplots) // len(row_indices)
    grid_columns = panels_per_row if panels_per_row > 1 else min(len(subplots), 3)
    return draw_grid(figure, subplots, grid_columns)


def draw_grid(
    figure: Figure, subplots: Sequence[tuple[str, PanelBody]], grid_columns: int
) -> Figure:
    """Draw (title, body) pairs row by row on an empty figure, and resize it to fit them."""
    grid_rows = math.ceil(len(subplots) / grid_columns)
    width, height = np.max([_measure_body(body) for _, body in subplots], axis=0)
    figure.set_size_inches(width * grid_columns, (height + 0.6) * grid_rows)
    figure.set_layout_engine("constrained")
    with rc_context(LITERAL_TEXT_PARAMS):
        for index, (title, body) in enumerate(subplots, start=1):
            axes = figure.add_subplot(grid_rows, grid_columns, index)
            axes.set_title(title, loc="left", fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
            axes.tick_params(labelsize=8)
            _RENDERERS[type(body)](axes, body)
    return figure


def _measure_body(body: PanelBody) -> tuple[float, float]:
    """Compute the width and height of `body` in inches."""
    match body:
        case BarChart(labels):
            label_length = min(max(map(len, labels)), _MAX_LINE_LENGTH)
            line_count = sum(math.ceil(len(label) / _MAX_LINE_LENGTH) for label in labels)
            return 3.3 + 0.065 * label_length, 0.3 + _LINE_HEIGHT * line_count
        case HeatMap(image):
            return 4.1, 3.3 * min(image.height / image.width, 1.5)
        case SeriesChart(signal):
            return 4.2, 1 + 0.8 * len(signal)
        case HighlightedText():
            _, line_count = _lay_out_words(body)
        case PlainText():
            line_count = _wrap_lines(body).count("\n") + 1
    return 4.2, _LINE_HEIGHT * (line_count + 0.5)


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _MAX_LINE_LENGTH, subsequent_indent=indent)


def _wrap_lines(body: PlainText) -> str:
    return "\n".join(_wrap_text(line, indent="    ") for line in body.lines)


def _get_color(value: float, alpha: float = 1) -> tuple[float, ...]:
    return (*(np.array(NEGATIVE_RGB if value < 0 else POSITIVE_RGB) / 255), alpha)


def _draw_bar_chart(axes: Axes, body: BarChart) -> None:
    y = range(len(body.values))
    bars = axes.barh(y, body.values, color=[_get_color(value) for value in body.values])
    axes.bar_label(bars, list(map(format_result_value, body.values)), padding=2, fontsize=7)
    axes.set_yticks(y, [_wrap_text(label) for label in body.labels], parse_math=False)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.25, y=0.02)
    axes.locator_params(axis="x", nbins=4)
    axes.invert_yaxis()


def _draw_heat_map(axes: Axes, body: HeatMap) -> None:
    axes.imshow(np.asarray(body.image))
    axes.set_axis_off()
    colors = [_get_color(-1, HEAT_MAP_OPACITY), _get_color(-1, 0), _get_color(1, 0)]
    colors.append(_get_color(1, HEAT_MAP_OPACITY))
    color_map = LinearSegmentedColormap.from_list(
        "signed", list(zip((0, 0.5, 0.5, 1), colors, strict=True))
    )
    ticks = [-body.saturation, 0, body.saturation]
    color_axes = axes.inset_axes((1.04, 0, 0.05, 1), facecolor="0.7")  # the mean backdrop
    color_bar = Colorbar(color_axes, cmap=color_map, norm=Normalize(ticks[0], ticks[-1]))
    color_bar.set_ticks(ticks, labels=list(map(format_result_value, ticks)), fontsize=8)


def _draw_series_chart(axes: Axes, body: SeriesChart) -> None:
    """Draw each channel in a separate band, with its values shaded around the band's center."""
    max_magnitude = np.abs(body.values).max() or 1
    steps = np.arange(body.signal.shape[1])
    edges = np.append(steps, len(steps)) - 0.5
    for band, (signal, values) in enumerate(zip(body.signal, body.values, strict=True)):
        for sign in (1, -1):
            y = 0.45 * np.where(values * sign > 0, values, 0) / max_magnitude - band
            axes.stairs(y, edges, baseline=-band, fill=True, color=_get_color(sign, 0.6))
        low = np.nanmin(signal)
        normalized = (signal - low) / (np.nanmax(signal) - low or 1)
        axes.plot(steps, 0.8 * (normalized - 0.5) - band, "k", linewidth=1)
    axes.set_yticks(-np.arange(len(body.labels)), body.labels)
    axes.set_ylim(0.5 - len(body.labels), 0.5)
    axes.set_xlabel("step", fontsize=8)


def _lay_out_words(body: HighlightedText) -> tuple[list[tuple[int, int, str, float]], int]:
    """Compute each word's (line, column, text, value) in a monospace font, and the line count."""
    words = []
    line = 0
    column = 0
    for segment, value in zip(body.segments, body.values, strict=True):
        for token in re.findall(rf"\s+|\S{{1,{_MAX_LINE_LENGTH}}}", segment):
            if "\n" in token or column + len(token) > _MAX_LINE_LENGTH:
                line += 1
                column = 0
            if not token.isspace():
                words.append((line, column, token, value))
            column += len(token) if column or not token.isspace() else 0
    return words, line + 1


def _draw_highlighted_text(axes: Axes, body: HighlightedText) -> None:
    words, _ = _lay_out_words(body)
    max_magnitude = np.abs(body.values).max(initial=0) or 1
    for line, column, text, value in words:
        face_color = _get_color(value, 0.6 * abs(value) / max_magnitude)
        box = {"facecolor": face_color, "pad": 1.5, "linewidth": 0}
        if value < -0.1 * max_magnitude:
            box |= {"edgecolor": _get_color(value), "linestyle": "--", "linewidth": 0.8}
        # Offsets are in points, so that word spacing is independent of the dimensions of the axes.
        offset = (column * 0.602 * 9, -(line + 0.7) * _LINE_HEIGHT * 72)
        axes.annotate(
            text,
            (0, 1),
            offset,
            xycoords="axes fraction",
            textcoords="offset points",
            in_layout=False,
            family="monospace",
            fontsize=9,
            bbox=box,
            zorder=abs(value),
        )
    axes.set_axis_off()


def _draw_plain_text(axes: Axes, body: PlainText) -> None:
    axes.text(0, 1, _wrap_lines(body), va="top", fontsize=9, linespacing=1.6)
    axes.set_axis_off()


_RENDERERS: dict[type, Callable[..., None]] = {
    BarChart: _draw_bar_chart,
    HeatMap: _draw_heat_map,
    SeriesChart: _draw_series_chart,
    HighlightedText: _draw_highlighted_text,
    PlainText: _draw_plain_text,
}
