"""Views aggregated over all rows: proxies, loss shares, concepts, neurons and pairs."""

import base64
from dataclasses import dataclass
from io import BytesIO

import pandas as pd
from matplotlib.figure import Figure

from xaudit.auditing.verdicts import MIN_ROWS
from xaudit.report import concept_plot
from xaudit.report.interaction_plot import draw_interactions
from xaudit.report.loss_plot import plot_loss_shares
from xaudit.report.wording import format_term
from xaudit.results.concepts import ConceptExplanation, NeuronExplanation
from xaudit.results.explanation import Explanation
from xaudit.results.global_explanations import LossShares, Proxy


@dataclass(frozen=True)
class Overview:
    """A heading with an optional table and an optional image, as a data URL."""

    text: str
    table: pd.DataFrame | None = None
    image: str | None = None


def build_overview(explanation: Explanation, include_rows: bool = True) -> Overview | None:
    """Build the aggregate view, if the kind has one. Omit input data unless `include_rows`."""
    heading = explanation.heading
    if isinstance(explanation, Proxy):
        if not include_rows:  # the rules contain input values
            return Overview(heading)
        return Overview(f"{heading} {explanation.reading}", explanation.rules)
    if explanation.interaction_values is not None:
        if len(explanation) < MIN_ROWS and not include_rows:  # a mean would reveal its rows
            return None
        return Overview(heading, None, encode_figure(draw_interactions(Figure, explanation)))
    table = None
    if isinstance(explanation, ConceptExplanation):
        columns = ["layer", "target", "score", "low", "high", "p_corrected", "finding"]
        table = explanation.summary.filter(columns).reset_index(names="concept")
        table = table.rename(columns=format_term)
        if explanation.examples and not include_rows:  # the examples are segments of input rows
            return Overview(heading, table)
    figure = plot_overview(explanation)
    return None if figure is None else Overview(heading, table, encode_figure(figure))


def plot_overview(explanation: Explanation) -> Figure | None:
    """Plot loss shares, concepts or neurons over all rows; return None for other kinds."""
    if isinstance(explanation, LossShares):
        return plot_loss_shares(explanation)
    if isinstance(explanation, ConceptExplanation) and len(explanation.summary):
        return concept_plot.plot_concepts(explanation)
    if isinstance(explanation, NeuronExplanation):
        return concept_plot.plot_neurons(explanation)
    return None


def encode_figure(figure: Figure) -> str:
    """Encode `figure` as a PNG data URL."""
    stream = BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"
