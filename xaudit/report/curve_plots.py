"""The deletion and randomization curves of an audit."""

import math
from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from xaudit.errors import InputError
from xaudit.report.panels import NEGATIVE_RGB, POSITIVE_RGB
from xaudit.results.audit import AuditResult

_BLUE, _ORANGE = (f"#{bytes(rgb).hex()}" for rgb in (NEGATIVE_RGB, POSITIVE_RGB))
_MAX_GRID_COLUMNS = 3


def plot_curves(result: AuditResult, kind: str) -> Figure:
    """Plot one panel for each method that has a curve of this kind, a key of `CURVE_KINDS`."""
    from matplotlib import pyplot

    check, draw_curve = CURVE_KINDS[kind]
    curves = getattr(result, f"{kind}_curves").groupby("method", sort=False)
    if not len(curves):
        raise InputError(
            f"kind={kind!r} needs {kind}_curves, but the audit has none. Audit an attribution "
            f"method with the check {check!r}, and see its verdict if that was not run."
        )
    grid_columns = min(len(curves), _MAX_GRID_COLUMNS)
    grid_rows = math.ceil(len(curves) / grid_columns)
    figure = pyplot.figure(figsize=(0.5 + 4 * grid_columns, 3.6 * grid_rows), layout="constrained")
    for index, (method, curve) in enumerate(curves, start=1):
        first_axes = next(iter(figure.axes), None)
        axes = figure.add_subplot(grid_rows, grid_columns, index, sharey=first_axes)
        axes.set_title(method, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.axhline(0, color="0.8", linewidth=0.8)
        draw_curve(axes, curve)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def _draw_deletion_curve(axes: Axes, curve: pd.DataFrame) -> None:
    axes.plot(curve.removed, curve.most_first, color=_BLUE, label="Highest attribution first")
    axes.plot(curve.removed, curve.least_first, "--", color=_ORANGE, label="Lowest first")
    axes.fill_between(curve.removed, curve.most_first, curve.least_first, color=_BLUE, alpha=0.1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Features removed", ylabel="Mean drop in the output")


def _draw_randomization_curve(axes: Axes, curve: pd.DataFrame) -> None:
    stages = range(1, len(curve) + 1)
    axes.plot([0, *stages], [1, *curve["mean"]], "o-", color=_BLUE, label="Signed, 95% interval")
    axes.vlines(stages, curve.low, curve.high, color=_BLUE)
    if "absolute" in curve:  # audits saved by 0.1.0 lack these columns
        axes.plot(stages, curve.floor, "_", color=_BLUE, markersize=18, label="Signed floor")
        axes.plot([0, *stages], [1, *curve.absolute], "s--", color=_ORANGE, label="Absolute")
        axes.plot(stages, curve.absolute_floor, "x", color=_ORANGE, label="Absolute floor")
    labels = ["none", *curve.layer]
    axes.set_xticks([0, *stages], labels, rotation=30, ha="right", parse_math=False)
    axes.set(xlabel="Randomized from the output down to", ylabel="Similarity to the original")


# For each kind, the check that measures the curves and the function that draws one.
CURVE_KINDS: dict[str, tuple[str, Callable[[Axes, pd.DataFrame], None]]] = {
    "deletion": ("fidelity", _draw_deletion_curve),
    "randomization": ("model_randomization", _draw_randomization_curve),
}
