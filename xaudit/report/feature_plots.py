"""The importance, beeswarm, waterfall and dependence plots. shap draws the last three."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from xaudit.errors import InputError
from xaudit.formatting import format_count
from xaudit.random_state import fork_global_rng
from xaudit.report.formatting import describe_output
from xaudit.report.panels import BarChart
from xaudit.results.explanation import SUMMARY_KINDS, Explanation
from xaudit.results.input_columns import get_feature_columns
from xaudit.results.targets import list_targets, select_target
from xaudit.validation import build_unknown_error

_RELATIVE_ROUNDING = 1e-4


def build_importance_charts(
    explanations: Mapping[str, Explanation], max_bars: int, target: Any
) -> list[tuple[str, BarChart]]:
    """Build each method's title and bars of mean magnitudes, with its largest features first."""
    charts = []
    for label, explanation in explanations.items():
        _check_shared_features(explanation, "importance")
        if target is not None:
            explanation = select_target(explanation, target)
        magnitudes = np.abs(explanation.flat).mean(axis=0)
        indices = np.argsort(-magnitudes, kind="stable")[:max_bars]
        names = [str(explanation.feature_names[index]) for index in indices]
        heading = f"{label}, mean magnitude over {format_count(len(explanation), 'row')}"
        title = f"{heading}\n{describe_values(explanation)}"
        if explanation.kind == "loss_share":  # a negative share isn't important
            title = f"{label}, share of the {explanation.output_description}"
            magnitudes = explanation.flat[0]
        charts.append((title, BarChart(names, magnitudes[indices])))
    return charts


def plot_beeswarm(explanation: Explanation, max_features: int, target: Any) -> Figure:
    """Plot each row's value for the largest features, colored by the feature's input."""
    import shap

    _check_shared_features(explanation, "beeswarm")
    explanation = select_target(explanation, target)
    converted = _convert_for_plot(explanation)
    feature_count = min(max_features, len(explanation.feature_names))
    with _open_shap_figure() as figure:
        axes = figure.add_subplot()
        shap.plots.beeswarm(
            converted,
            max_display=feature_count,
            ax=axes,
            plot_size=None,
            show=False,
            group_remaining_features=False,
            color_bar_label="Feature value; gray if text or missing",
        )
        axes.set_xlabel(_escape_math(describe_values(explanation)))
        figure.set_size_inches(8, max(0.4 * feature_count + 1.5, 4))
    return figure


def plot_dependence(explanation: Explanation, feature: Any, target: Any) -> Figure:
    """Plot one feature's values against its inputs; by default the largest feature's."""
    import shap

    _check_shared_features(explanation, "dependence")
    explanation = select_target(explanation, target)
    names = explanation.feature_names
    columns = get_feature_columns(explanation)
    if not columns:
        raise InputError(
            f"kind='dependence' needs a feature that is one column of a table, but "
            f"{explanation.method} has none. Use kind='importance'."
        )
    indices_by_name = {names[index]: index for index in columns}
    if feature is None:
        magnitudes = np.abs(explanation.flat).mean(axis=0)
        feature = names[max(columns, key=magnitudes.__getitem__)]
    if feature not in list(indices_by_name):
        raise build_unknown_error("column for feature", feature, indices_by_name)
    index = indices_by_name[feature]
    column = replace(
        explanation,
        values=explanation.flat[:, [index]],
        feature_names=(feature,),
        error=None,
        interaction_values=None,
        data=columns[index].to_frame(),
    )
    converted = _convert_for_plot(column)[:, 0]
    with _open_shap_figure() as figure:
        axes = figure.add_subplot()
        shap.plots.scatter(converted, hist=converted.data.dtype != object, ax=axes, show=False)
        axes.set_ylabel(_escape_math(describe_values(explanation)), fontsize=11)
        figure.set_size_inches(6.5, 5)
    return figure


def plot_waterfall(row: Explanation, row_label: int, max_features: int) -> Figure:
    """Plot one row's contributions, from the base value to the prediction."""
    import shap

    if row.meaning != "contribution" or (row.prediction is None and row.base_values is None):
        raise InputError(
            f"kind='waterfall' needs contributions with a prediction or base values, but "
            f"{row.method} gives {row.meaning} values. Leave out kind to plot them as bars."
        )
    if row.words is not None:
        words = row.words[0]
        row = replace(row, values=row.flat[:, : len(words)], feature_names=words)
    converted = _convert_for_plot(row)[0]
    title = f"{row.method}, row {row_label}. {describe_values(row)}"
    total = converted.base_values + converted.values.sum()
    tolerance = _RELATIVE_ROUNDING * np.abs(converted.values).sum()
    if row.base_values is None:
        title += "\nThe method has no base value, so the plot starts at the output minus the sum"
    elif row.prediction is not None and abs(total - row.prediction[0]) > tolerance:
        title += f"\nThe values add up to {total:.4g}, but the output is {row.prediction[0]:.4g}"
    with _open_shap_figure() as figure:
        shap.plots.waterfall(converted, max_display=max_features + 1, show=False)
        figure.suptitle(_escape_math(title), fontsize=11)
        figure.set_figheight(figure.get_figheight() + 0.7)
    return figure


@contextmanager
def _open_shap_figure() -> Iterator[Figure]:
    """Open a current figure, and restore the random state and interactive mode that shap alters."""
    from matplotlib import pyplot

    text_params: Any = {"text.parse_math": True, "text.usetex": False}
    figure = pyplot.figure(layout="constrained")
    with fork_global_rng(0), pyplot.ioff(), rc_context(text_params):
        yield figure


def _check_shared_features(explanation: Explanation, kind: str) -> None:
    if explanation.lengths is not None and explanation.has_input_features:
        raise InputError(
            f"kind={kind!r} needs features that all rows share, but those of {explanation.method} "
            "are each row's own words or superpixels. Leave out kind to plot single rows."
        )
    if not len(explanation):
        raise InputError(f"{explanation.method} has no rows, but kind={kind!r} needs at least one.")


def _convert_for_plot(explanation: Explanation) -> Any:
    """Convert to shap's type with one column per feature, and escape the user's text."""
    import shap

    converted = replace(explanation, values=explanation.flat).to_shap()
    data = converted.data
    if data is not None and data.dtype == object:
        data = np.frompyfunc(_escape_math, 1, 1)(data)
    names = list(map(_escape_math, converted.feature_names))
    return shap.Explanation(converted.values, converted.base_values, data, feature_names=names)


def _escape_math(value: Any) -> Any:
    return value.replace("$", r"\$") if isinstance(value, str) else value


def describe_values(explanation: Explanation) -> str:
    """Describe the values, as in "Contribution to the log-odds of class 1"."""
    preposition = "to" if explanation.meaning == "contribution" else "for"
    text = f"{explanation.meaning.capitalize()} {preposition} the {describe_output(explanation)}"
    target_count = len(list_targets(explanation))
    if target_count == 0 or explanation.kind in SUMMARY_KINDS:
        return text
    subject = explanation.format_target(0, "") if target_count == 1 else "each row's target"
    return f"{text} of {subject}"
