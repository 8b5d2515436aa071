"""Plot of each challenger's held-out score against its complexity."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xaudit.errors import InputError
from xaudit.report.wording import format_heading, format_term
from xaudit.results.audit import AuditResult

# The Okabe-Ito palette. The color and marker counts are coprime, so pairs repeat only after 66.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX<>*h"


def plot_challengers(result: AuditResult, ax: Any = None) -> Figure:
    """Plot each challenger's held-out score against its number of leaves, rules or terms.

    The black box is a solid horizontal line; challengers of unknown complexity are dotted lines.

    Args:
        result: An audit with at least one scored challenger.
        ax: The matplotlib axes to draw on. By default, a new figure is created.

    Returns:
        The figure that contains the plot.
    """
    black_box = result.black_box.iloc[0]
    challengers = result.challengers.dropna(subset="score")
    if challengers.empty:
        raise InputError(
            "result has no challengers with a score, but the plot needs at least one. "
            f"{black_box.reason}"
        )
    if ax is None:
        ax = Figure(figsize=(7.5, 4), layout="constrained").subplots()
    tolerance_band = (black_box.score - black_box.tolerance, black_box.score)
    legend_entries = [
        ("black box", ax.axhline(black_box.score, color="black")),
        ("within the tolerance", ax.axhspan(*tolerance_band, color="0.88")),
    ]
    for index, (name, candidates) in enumerate(challengers.groupby("challenger", sort=False)):
        style = {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}
        if candidates.rules.isna().all():
            line = ax.axhline(candidates.score.max(), linestyle=":", **style)
        else:
            (line,) = ax.plot(candidates.rules, candidates.score, **style)
        legend_entries.append((format_term(name), line))
    best = challengers[challengers.best]
    best_marker = ax.scatter(best.rules, best.score, s=170, facecolors="none", edgecolors="black")
    legend_entries.append(("best on the training rows", best_marker))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("Leaves, rules or terms")
    ax.set_ylabel(f"{format_heading(black_box.scorer)}\non {black_box.n:g} held-out rows")
    labels, handles = zip(*legend_entries, strict=True)
    legend = ax.legend(handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # labels are user text, not mathtext
    return ax.figure
