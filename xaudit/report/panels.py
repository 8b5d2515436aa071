"""Panels: the content shown for one row of one explanation, in plots and in the row picker.

`picker.js` reads the class names and field names of these dataclasses.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.formatting import format_count
from xaudit.report.composite import split_inputs
from xaudit.report.formatting import describe_output, format_input_value
from xaudit.results.explanation import Explanation
from xaudit.results.input_columns import get_feature_columns

# Okabe-Ito vermilion and blue. Negative values are also hatched or drawn in the other direction.
POSITIVE_RGB = (213, 94, 0)
NEGATIVE_RGB = (0, 114, 178)
DEFAULT_MAX_BARS = 10
HEAT_MAP_OPACITY = 0.85

_HATCH_RGB = (160, 205, 230)
_ROW_BATCH_SIZE = 500
_MAX_IMAGE_SIDE = 256
_MAX_CHANNELS = 6


@dataclass
class BarChart:
    labels: list[str]
    values: FloatArray


@dataclass
class HighlightedText:
    """A text split into words and the separators between them, which have the value zero."""

    segments: list[str]
    values: FloatArray


@dataclass
class HeatMap:
    image: Image.Image
    saturation: float  # the magnitude at which the colors are strongest


@dataclass
class SeriesChart:
    signal: FloatArray  # (channel_count, step_count)
    values: FloatArray  # (channel_count, step_count)
    labels: list[str]


@dataclass
class PlainText:
    lines: list[str]


type PanelBody = BarChart | HighlightedText | HeatMap | SeriesChart | PlainText
type _BodyBuilder = Callable[[Explanation, int], PanelBody]


@dataclass
class Panel:
    title: str
    caption: str
    body: PanelBody


def iter_panels(
    explanations: Mapping[str, Explanation],
    row_indices: Iterable[int],
    max_bars: int = DEFAULT_MAX_BARS,
) -> Iterator[list[Panel]]:
    """Yield, for each row, one panel per method. Bar charts of the same features are aligned."""
    explanations = split_inputs(explanations)
    indices = np.array(list(row_indices), dtype=int)
    builders = {label: _get_body_builder(explanations[label]) for label in explanations}
    bar_groups: dict[tuple[Any, ...], dict[str, Explanation]] = {}
    for label, explanation in explanations.items():
        if builders[label] is None:
            bar_groups.setdefault(explanation.feature_names, {})[label] = explanation
    for batch in iter_slices(len(indices), _ROW_BATCH_SIZE):
        bar_charts: dict[str, list[BarChart]] = {}
        for group in bar_groups.values():
            bar_charts |= _build_bar_charts(group, indices[batch], max_bars)
        for offset, row_index in enumerate(indices[batch].tolist()):
            panels = []
            for label, explanation in explanations.items():
                builder = builders[label]
                body = builder(explanation, row_index) if builder else bar_charts[label][offset]
                panels.append(Panel(label, _format_caption(explanation, row_index), body))
            yield panels


def _get_body_builder(explanation: Explanation) -> _BodyBuilder | None:
    """Get the builder of one row's body, or None for bar charts, which are built in batches."""
    if explanation.kind in ("counterfactual", "rule"):
        return _build_plain_text
    if not explanation.has_input_features or explanation.data is None:
        return None
    builders: dict[str, _BodyBuilder] = {
        "image": _build_heat_map,
        "volume": _build_heat_map,
        "text": _build_highlighted_text,
        "series": _build_series_chart,
    }
    return builders.get(explanation.data_kind)


def _format_caption(explanation: Explanation, row_index: int) -> str:
    if explanation.kind == "counterfactual":
        return "Changes that would alter the prediction"
    if explanation.kind == "rule":
        return "A rule"
    if explanation.kind == "loss_share":
        return f"Share of the {explanation.output_description}, over all rows"
    preposition = "to" if explanation.meaning == "contribution" else "for"
    subject = explanation.format_target(row_index, "the output")
    caption = f"{explanation.meaning.capitalize()} {preposition} {subject}"
    if explanation.data_kind == "volume" and _get_body_builder(explanation) is _build_heat_map:
        caption = f"Slice {_select_slice(explanation[row_index])}. {caption}"
    if explanation.prediction is None:
        return caption
    return f"{caption}, {describe_output(explanation)} {explanation.prediction[row_index]:.4g}"


def _build_bar_charts(
    explanations: dict[str, Explanation], row_indices: IntArray, max_bars: int
) -> dict[str, list[BarChart]]:
    """Build one chart per method and row; all methods show the same features in the same order."""
    values_by_label = {label: explanations[label].flat[row_indices] for label in explanations}
    magnitudes = np.abs(list(values_by_label.values()))  # (method_count, row_count, feature_count)
    relative = magnitudes / np.maximum(magnitudes.max(axis=2, keepdims=True), np.finfo(float).tiny)
    priorities = relative.max(axis=0) + relative.mean(axis=0)
    feature_indices = np.argsort(-priorities, kind="stable")[:, :max_bars]
    first_method_magnitudes = np.take_along_axis(magnitudes[0], feature_indices, axis=1)
    bar_order = np.argsort(-first_method_magnitudes, kind="stable")
    feature_indices = np.take_along_axis(feature_indices, bar_order, axis=1)
    bar_labels = _format_bar_labels(next(iter(explanations.values())), row_indices, feature_indices)
    omitted_count = magnitudes.shape[2] - feature_indices.shape[1]
    charts = {}
    for label, values in values_by_label.items():
        bar_values = np.take_along_axis(values, feature_indices, axis=1)
        remainder_labels = []
        # Only contributions are additive, so only they get a bar for the omitted features.
        if omitted_count and explanations[label].meaning == "contribution":
            omitted_values = values.copy()
            np.put_along_axis(omitted_values, feature_indices, 0, axis=1)
            bar_values = np.column_stack([bar_values, omitted_values.sum(axis=1)])
            remainder_labels = [format_count(omitted_count, "other")]
        charts[label] = [
            BarChart(row_labels + remainder_labels, row_values)
            for row_labels, row_values in zip(bar_labels, bar_values, strict=True)
        ]
    return charts


def _format_bar_labels(
    explanation: Explanation, row_indices: IntArray, feature_indices: IntArray
) -> list[list[str]]:
    """Format a label for each of `feature_indices`, of shape (row_count, bar_count)."""
    names = [str(name) for name in explanation.feature_names]
    columns = {
        index: column.to_list()
        for index, column in get_feature_columns(explanation[row_indices]).items()
    }
    return [
        [
            f"{names[j]} = {format_input_value(columns[j][i])}" if j in columns else names[j]
            for j in row_features
        ]
        for i, row_features in enumerate(feature_indices.tolist())
    ]


def _build_plain_text(explanation: Explanation, row_index: int) -> PlainText:
    text = explanation.format_row(row_index)
    return PlainText([line.strip() for line in (text[:1].upper() + text[1:]).splitlines()])


def _build_highlighted_text(explanation: Explanation, row_index: int) -> HighlightedText:
    assert explanation.words is not None
    row = next(iter(explanation[row_index].data))
    text = "\n".join(row) if isinstance(row, tuple) else str(row)
    padded_values = explanation.flat[row_index]
    segments: list[tuple[str, float]] = []
    end = 0
    for word, value in zip(explanation.words[row_index], padded_values, strict=False):
        start = text.index(word, end)
        segments += [(text[end:start], 0), (word, value)]
        end = start + len(word)
    segments = [(segment, value) for segment, value in [*segments, (text[end:], 0)] if segment]
    values = np.array([value for _, value in segments], float)
    return HighlightedText([segment for segment, _ in segments], values)


def _build_series_chart(explanation: Explanation, row_index: int) -> SeriesChart:
    row = explanation[row_index]
    signal = row.signal[0]
    values = row.heat[0]
    channels = np.sort(np.argsort(-np.abs(values).sum(axis=1), kind="stable")[:_MAX_CHANNELS])
    labels = [f"channel {channel}" if len(signal) > 1 else "" for channel in channels]
    return SeriesChart(signal[channels], values[channels], labels)


def _build_heat_map(explanation: Explanation, row_index: int) -> HeatMap:
    """Overlay the values on a low-contrast grayscale image, so that only they have color."""
    row = explanation[row_index]
    gray = row.signal[0].mean(axis=0)
    values = row.heat[0]
    if explanation.data_kind == "volume":
        depth_index = _select_slice(row)
        gray = gray[depth_index]
        values = values[depth_index]
    gray = _resize_image(gray - gray.min())
    values = _resize_image(values)
    magnitudes = np.abs(values)
    # Saturate at a quantile, since a few outlying pixels would make all others transparent.
    saturation = np.quantile(magnitudes, 0.995) or magnitudes.max() or 1
    opacity = HEAT_MAP_OPACITY * np.minimum(magnitudes / saturation, 1)
    backdrop = 110 + 135 * gray / (gray.max() or 1)
    overlay = np.where(values[..., None] < 0, NEGATIVE_RGB, POSITIVE_RGB)
    overlay[(values < 0) & (np.indices(values.shape).sum(axis=0) % 8 < 2)] = _HATCH_RGB
    blended = (backdrop * (1 - opacity))[..., None] + overlay * opacity[..., None]
    return HeatMap(Image.fromarray(blended.astype(np.uint8)), float(saturation))


def _select_slice(row: Explanation) -> int:
    """Return the depth index with the largest total magnitude; among ties, the middle one."""
    totals = np.abs(row.heat[0]).sum(axis=(1, 2))
    indices = np.flatnonzero(totals == totals.max())
    return int(indices[len(indices) // 2])


def _resize_image(pixels: FloatArray) -> FloatArray:
    """Resize `pixels` of shape (height, width) so that the longer side is `_MAX_IMAGE_SIDE`."""
    longer_side = max(pixels.shape)
    height, width = (max(1, round(side * _MAX_IMAGE_SIDE / longer_side)) for side in pixels.shape)
    image = Image.fromarray(pixels.astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BOX))
