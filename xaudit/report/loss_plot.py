"""The plot of SAGE values with their confidence intervals."""

from matplotlib.figure import Figure

from xaudit.report.panels import DEFAULT_MAX_BARS, NEGATIVE_RGB, POSITIVE_RGB
from xaudit.results.global_explanations import LossShares


def plot_loss_shares(explanation: LossShares) -> Figure:
    """Plot the values of largest magnitude as bars, with 95% intervals."""
    table = explanation.summary
    table = table[table.value.abs().rank(ascending=False, method="first") <= DEFAULT_MAX_BARS]
    figure = Figure(figsize=(6.5, 1.2 + 0.3 * len(table)), layout="constrained")
    axes = figure.subplots()
    colors = [
        [channel / 255 for channel in (NEGATIVE_RGB if value < 0 else POSITIVE_RGB)]
        for value in table.value
    ]
    y = range(len(table))
    axes.barh(y, table.value, xerr=table.high - table.value, color=colors)
    axes.set_yticks(y, list(map(str, table.index)), parse_math=False)
    axes.axvline(0, color="0.3", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel(f"Reduction of the {explanation.loss_name}, with its 95% interval")
    return figure
