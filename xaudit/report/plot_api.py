"""`xaudit.plot`: validation of its arguments, and the selection of a plot."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.report import feature_plots
from xaudit.report.composite import merge_inputs
from xaudit.report.curve_plots import CURVE_KINDS, plot_curves
from xaudit.report.interaction_plot import draw_interactions
from xaudit.report.overviews import plot_overview
from xaudit.report.panels import DEFAULT_MAX_BARS
from xaudit.report.plots import LITERAL_TEXT_PARAMS, draw_grid, draw_panels
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation
from xaudit.results.targets import is_antisymmetric, select_target
from xaudit.validation import build_unknown_error, check_integer

_MAX_PANELS = 100
_MAX_GRID_COLUMNS = 3
# The optional arguments that each kind uses, besides `top`.
_KIND_ARGUMENTS: dict[str | None, tuple[str, ...]] = {
    None: ("rows",),
    "importance": ("rows", "target"),
    "beeswarm": ("rows", "target"),
    "waterfall": ("rows", "target"),
    "dependence": ("rows", "target", "feature"),
    "interactions": ("rows", "target"),
    **dict.fromkeys(CURVE_KINDS, ()),
}


def plot(
    explanations: Explanation | AuditResult | Sequence[Explanation] | Mapping[str, Explanation],
    rows: int | Iterable[int] | None = None,
    *,
    kind: str | None = None,
    top: int = DEFAULT_MAX_BARS,
    feature: Any = None,
    target: Any = None,
) -> Figure:
    """Plot single rows of explanations, a view of all their rows, or an audit's curves.

    Args:
        explanations: One explanation, several of the same rows to show side by side, or an audit.
        rows: One or more row indices. For an audit, indices into X, as in its tables. The default
            is the first row for a plot of single rows, and otherwise all rows.
        kind: "importance", "beeswarm", "waterfall", "dependence" or "interactions"; for an audit
            also "deletion" or "randomization". By default each row is bars, a heat map, highlighted
            words or a shaded series, and a single concept or neuron explanation is aggregated.
        top: The maximum number of features to show.
        feature: The column of a dependence plot. By default, that with the largest values.
        target: The class to show where rows explain different ones, as for `Explanation.to_shap`.

    Returns:
        A matplotlib figure.

    Raises:
        InputError: If an argument is invalid, or `kind` doesn't apply to the explanations.
    """
    check_integer("top", top)
    _check_kind(kind, rows=rows, feature=feature, target=target)
    if kind in CURVE_KINDS:
        if not isinstance(explanations, AuditResult):
            raise InputError(
                f"kind={kind!r} needs an audit, but explanations has type "
                f"{type(explanations).__name__}. Pass the result of xaudit.audit."
            )
        with rc_context(LITERAL_TEXT_PARAMS):
            return plot_curves(explanations, kind)
    labeled = _label_explanations(explanations)
    if kind is None and rows is None and isinstance(explanations, Explanation):
        overview = plot_overview(explanations)
        if overview is not None:
            return overview
    if kind is not None:
        labeled = {label: merge_inputs(explanation) for label, explanation in labeled.items()}
    available = list(range(len(next(iter(labeled.values())))))
    if isinstance(explanations, AuditResult):
        available = explanations.rows.row.tolist()
    if rows is None and kind not in (None, "waterfall"):
        return _plot_many_rows(labeled, kind, top, feature, target)
    requested = _resolve_rows(rows, available)
    indices_by_label = {row_label: index for index, row_label in enumerate(available)}
    row_indices = [indices_by_label[row_label] for row_label in requested]
    if kind is None:
        return _plot_panels(labeled, row_indices, requested, top)
    if kind == "waterfall":
        row = _select_one_row(_get_only_explanation(labeled, kind), row_indices, target)
        return feature_plots.plot_waterfall(row, requested[0], top)
    selected = {label: explanation[row_indices] for label, explanation in labeled.items()}
    return _plot_many_rows(selected, kind, top, feature, target)


def _check_kind(kind: str | None, **arguments: Any) -> None:
    """Raise `InputError` if `kind` is unknown, or doesn't use an argument that isn't None."""
    if kind not in list(_KIND_ARGUMENTS):
        raise build_unknown_error("kind", kind, filter(None, _KIND_ARGUMENTS))
    for name, value in arguments.items():
        if value is not None and name not in _KIND_ARGUMENTS[kind]:
            kinds = [other for other, names in _KIND_ARGUMENTS.items() if name in names]
            raise InputError(
                f"{name} doesn't apply to kind={kind!r}, only to {format_list(kinds)}. Omit it."
            )


def _plot_panels(
    labeled: dict[str, Explanation], row_indices: list[int], row_labels: list[int], max_bars: int
) -> Figure:
    from matplotlib import pyplot

    panel_count = len(row_indices) * len(labeled)
    if panel_count > _MAX_PANELS:
        raise InputError(
            f"rows and explanations select {panel_count} panels, but a figure has at most "
            f"{_MAX_PANELS} panels. Pass fewer rows."
        )
    return draw_panels(pyplot.figure(), labeled, row_indices, max_bars, row_labels)


def _plot_many_rows(
    labeled: dict[str, Explanation], kind: str, max_features: int, feature: Any, target: Any
) -> Figure:
    from matplotlib import pyplot

    if kind == "importance":
        charts = feature_plots.build_importance_charts(labeled, max_features, target)
        return draw_grid(pyplot.figure(), charts, min(len(charts), _MAX_GRID_COLUMNS))
    if kind == "interactions":  # of several methods, only one may have pairs
        labeled = {k: v for k, v in labeled.items() if v.interaction_values is not None} or labeled
    explanation = _get_only_explanation(labeled, kind)
    if kind == "interactions":
        return draw_interactions(pyplot.figure, explanation, max_features, target)
    if kind == "beeswarm":
        return feature_plots.plot_beeswarm(explanation, max_features, target)
    return feature_plots.plot_dependence(explanation, feature, target)


def _get_only_explanation(labeled: dict[str, Explanation], kind: str) -> Explanation:
    label, explanation = next(iter(labeled.items()))
    if len(labeled) > 1:
        raise InputError(
            f"kind={kind!r} shows one explanation, but explanations has {len(labeled)}. "
            f"Pass one, such as result.explanations[{label!r}]."
        )
    return explanation


def _select_one_row(explanation: Explanation, row_indices: list[int], target: Any) -> Explanation:
    if len(row_indices) > 1:
        raise InputError(
            f"kind='waterfall' shows one row, but rows selects {len(row_indices)}. Pass one index."
        )
    if target is not None and is_antisymmetric(explanation):
        explanation = select_target(explanation, target)
    return select_target(explanation[row_indices], target)


def _label_explanations(explanations: Any) -> dict[str, Explanation]:
    """Validate the `explanations` argument of `plot` and key it by panel title."""
    if isinstance(explanations, AuditResult):
        explanations = explanations.explanations
    if isinstance(explanations, Mapping):
        items = list(explanations.values())
        labels = list(map(str, explanations))
    else:
        items = list(explanations) if isinstance(explanations, list | tuple) else [explanations]
        methods = [getattr(item, "method", "") for item in items]
        labels = [
            f"{method} ({number})" if methods.count(method) > 1 else method
            for number, method in enumerate(methods, start=1)
        ]
    invalid_types = [type(item).__name__ for item in items if not isinstance(item, Explanation)]
    if invalid_types or not items:
        actual = f"a value of type {invalid_types[0]}" if invalid_types else "no explanation"
        raise InputError(
            f"explanations contains {actual}, but plot takes Explanation objects. "
            "Pass one, a list or dict of them, or an audit that has one."
        )
    row_counts = {len(item) for item in items}
    if len(row_counts) > 1:
        raise InputError(
            f"explanations have different row counts ({format_list(row_counts)}), but a "
            "side-by-side plot needs equal counts. Pass explanations of the same rows."
        )
    return dict(zip(labels, items, strict=True))


def _resolve_rows(selection: int | Iterable[int] | None, available: list[int]) -> list[int]:
    """Validate the `rows` argument of `plot` and convert it to a non-empty list."""
    if selection is None:
        requested = available[:1]
    else:
        requested = list(selection) if isinstance(selection, Iterable) else [selection]
    unknown = [row_label for row_label in requested if row_label not in available]
    if unknown or not requested:
        actual = f"contains {format_list(unknown)}" if unknown else "selects no row"
        raise InputError(
            f"rows {actual}, but the explained rows are {format_list(available) or 'none'}. "
            "Pass one or more explained rows."
        )
    return requested
