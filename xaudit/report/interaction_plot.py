"""The plot of interaction values: a matrix of the features, beside the strongest pairs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.formatting import format_count
from xaudit.report.feature_plots import describe_values
from xaudit.report.panels import DEFAULT_MAX_BARS
from xaudit.report.plots import LITERAL_TEXT_PARAMS
from xaudit.results.explanation import Explanation
from xaudit.results.interactions import build_matrices, format_pairs, get_pair_values, list_pairs
from xaudit.results.targets import select_target


def draw_interactions(
    create_figure: Callable[..., Figure],
    explanation: Explanation,
    max_features: int = DEFAULT_MAX_BARS,
    target: Any = None,
) -> Figure:
    """Draw each pair's mean magnitude over the rows, or the signed values of a single row.

    Args:
        create_figure: `pyplot.figure`, or `Figure` for one that pyplot doesn't manage.
        explanation: An explanation with interaction values.
        max_features: The number of features in the matrix, and of pairs in the bar chart.
        target: The class to show; by default each row's own.
    """
    if target is not None:
        explanation = select_target(explanation, target)
    if explanation.interaction_values is None or not len(explanation):
        raise InputError(
            f"kind='interactions' needs rows with interaction values, but {explanation.method} has "
            "none. Explain with 'shap_interactions'."
        )
    names = [str(name) for name in explanation.feature_names]
    pairs = list_pairs(len(names))
    values = get_pair_values(explanation.interaction_values, pairs)
    is_signed = len(values) == 1
    summary = values[0] if is_signed else np.abs(values).mean(axis=0)
    order = np.argsort(-np.abs(summary), kind="stable")
    features = list(dict.fromkeys(pairs[order].ravel()))[: max(max_features, 2)]
    [matrix] = build_matrices(np.full((1, len(names)), np.nan), 2 * summary[None])
    top_indices = order[:max_features]
    statistic = (
        "one row" if is_signed else f"mean magnitude over {format_count(len(values), 'row')}"
    )
    with rc_context(LITERAL_TEXT_PARAMS):
        height = max(0.3 * len(features) + 2.2, 4)
        figure = create_figure(figsize=(2 * height + 1.5, height), layout="constrained")
        matrix_axes, bar_axes = figure.subplots(1, 2, width_ratios=[3, 2])
        labels = [names[index] for index in features]
        colors = _draw_matrix(matrix_axes, matrix[np.ix_(features, features)], labels, is_signed)
        positions = -np.arange(len(top_indices))
        bar_axes.barh(
            positions, summary[top_indices], color=colors(summary[top_indices]), ec="gray"
        )
        bar_axes.set_yticks(positions, format_pairs(names, pairs[top_indices]))
        bar_axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(f"{explanation.method}, pairs, {statistic}\n{describe_values(explanation)}")
    return figure


def _draw_matrix(
    axes: Axes, matrix: FloatArray, labels: list[str], is_signed: bool
) -> Callable[[FloatArray], Any]:
    """Draw the matrix with a color bar, and return the mapping from values to its colors."""
    limit = np.nanmax(np.abs(matrix)) or 1
    color_map = "coolwarm" if is_signed else "Oranges"
    image = axes.imshow(matrix, cmap=color_map, vmin=-limit if is_signed else 0, vmax=limit)
    axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(labels)), labels)
    axes.figure.colorbar(image, shrink=0.8)
    return image.to_rgba
