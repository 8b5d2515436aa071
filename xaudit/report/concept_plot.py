"""Plots of concept and neuron explanations, aggregated over all rows."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from xaudit.arrays import FloatArray
from xaudit.report.formatting import describe_output
from xaudit.report.panels import NEGATIVE_RGB, POSITIVE_RGB
from xaudit.results.concepts import ConceptExplanation, NeuronExplanation

_POSITIVE_COLOR = tuple(np.divide(POSITIVE_RGB, 255))
_NEGATIVE_COLOR = tuple(np.divide(NEGATIVE_RGB, 255))
_NEUTRAL_COLOR = "0.55"
_LITERAL_TEXT = {"parse_math": False, "usetex": False}  # names may contain dollar signs


def plot_concepts(explanation: ConceptExplanation, most: int = 16) -> Figure:
    """Plot concept scores with confidence intervals, in order of increasing p-value.

    Args:
        explanation: The concept explanation. Examples of discovered image concepts are shown
            beside their scores.
        most: The maximum number of scores to plot.

    Returns:
        A figure that is not registered with pyplot.
    """
    max_score_count = most
    summary = explanation.summary
    records = list(summary.sort_values("p_value", kind="stable").head(max_score_count).itertuples())
    has_images = bool(explanation.examples) and explanation.data_kind == "image"
    figsize = (10 if has_images else 7, 1.1 + 0.65 * len(records))
    figure = Figure(figsize=figsize, layout="constrained")
    axes = figure.subplots(1, 2 if has_images else 1, sharey=True, squeeze=False)[0]
    labels = []
    for index, record in enumerate(records):
        color: Any = _NEUTRAL_COLOR
        if record.significant:
            color = _POSITIVE_COLOR if record.sensitivity > 0 else _NEGATIVE_COLOR
        face_color = color if record.significant else "white"
        axes[0].plot([record.low, record.high], [index, index], color=color, linewidth=2)
        axes[0].plot(
            record.score, index, "o", color=color, markerfacecolor=face_color, markersize=8
        )
        name = str(record.Index)
        if summary.layer.nunique() > 1:
            name += f" @ {record.layer}"
        if summary.target.nunique() > 1:
            name += f", class {record.target}"
        labels.append(f"{name}\n{_format_test_result(record)}")
        if has_images:
            examples = explanation.examples[explanation.concepts.index(record.Index)]
            _draw_examples(axes[1], replace(explanation, data=examples).signal, index)
    axes[0].axvline(0.5, color=_NEUTRAL_COLOR, linewidth=0.8, linestyle=":")
    axes[0].set_yticks(range(len(records)), labels, **_LITERAL_TEXT)
    axes[0].set(xlim=(-0.04, 1.04), ylim=(len(records) - 0.5, -0.5))
    axes[0].set_xlabel("Fraction of rows whose output the concept increases")
    axes[0].set_title(f"{len(records)} of {len(summary)} scores; filled: statistically significant")
    axes[0].spines[["top", "right"]].set_visible(False)
    return figure


def plot_neurons(explanation: NeuronExplanation, most: int = 16) -> Figure:
    """Plot the distribution over rows of the values of the units with the largest mean magnitude.

    Args:
        explanation: The neuron explanation.
        most: The maximum number of units to plot.

    Returns:
        A figure that is not registered with pyplot.
    """
    max_unit_count = most
    values = explanation.flat
    unit_indices = np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:max_unit_count]
    labels = [explanation.feature_names[index] for index in unit_indices]
    figure = Figure(figsize=(7, 1.1 + 0.3 * len(labels)), layout="constrained")
    axes = figure.subplots()
    for rank, unit_values in enumerate(values.T[unit_indices]):
        colors = np.where(unit_values[:, None] > 0, _POSITIVE_COLOR, _NEGATIVE_COLOR)
        y = np.full(len(unit_values), rank)
        axes.scatter(unit_values, y, s=14, c=colors, alpha=0.5, linewidths=0)
    axes.axvline(0, color=_NEUTRAL_COLOR, linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, **_LITERAL_TEXT)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_xlabel(f"Contribution to the {describe_output(explanation)}")
    axes.set_title(f"{len(labels)} of {values.shape[1]} units, one point per row")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _format_test_result(record: Any) -> str:
    if np.isnan(record.p_value):
        return "not tested"
    return f"p = {record.p_corrected:.2g}" if record.separable else "not separable"


def _draw_examples(axes: Any, images: FloatArray, y: int) -> None:
    """Draw `images` of shape (example_count, channels, height, width) in a strip at `y`."""
    images = np.moveaxis(images, 1, -1) if images.shape[1] == 3 else images.mean(axis=1)
    images = (images - images.min()) / (np.ptp(images) or 1)
    for index, image in enumerate(images):
        extent = (index, index + 0.92, y + 0.46, y - 0.46)
        axes.imshow(image, cmap="gray", vmin=0, vmax=1, extent=extent, aspect="auto")
    axes.set(xlim=(0, len(images)), title="Most typical examples")
    axes.axis("off")
