"""Notebook views of results: static HTML without scripts."""

from matplotlib.figure import Figure

from xaudit.report.html import render_template
from xaudit.report.overviews import Overview, build_overview, encode_figure
from xaudit.report.plots import draw_panels
from xaudit.report.summary import summarize_methods
from xaudit.results.advice import build_notice
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation

_MAX_PREVIEW_ROWS = 3


def render_notebook_html(result: AuditResult | Explanation) -> str:
    """Render a result for `_repr_html_`.

    Args:
        result: An audit or an explanation.

    Returns:
        An HTML fragment: an audit's summary, or an explanation's overview or first rows.
    """
    if isinstance(result, AuditResult):
        return render_template(
            "notebook.html",
            result=result,
            summaries=summarize_methods(result),
            notice=build_notice(result.verdicts, result.recommended),
        )
    overview = build_overview(result) or _build_row_preview(result)
    return render_template("notebook.html", overview=overview)


def _build_row_preview(explanation: Explanation) -> Overview:
    row_indices = range(min(len(explanation), _MAX_PREVIEW_ROWS))
    if not row_indices:
        return Overview(explanation.heading)
    # pyplot would retain a figure that it created, and the notebook would display it twice.
    figure = draw_panels(Figure(), {explanation.method: explanation}, row_indices)
    return Overview(explanation.heading, image=encode_figure(figure))
