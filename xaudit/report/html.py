"""The report: one self-contained HTML file."""

import os
import re
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from xaudit.auditing.checks.fidelity.rows import FAIL_SHARE, PASS_SHARE
from xaudit.auditing.subgroup_gaps import describe_subgroup_gaps, select_significant_gaps
from xaudit.errors import InputError
from xaudit.report import charts
from xaudit.report.challenger_plot import plot_challengers
from xaudit.report.drivers import build_drivers
from xaudit.report.evidence import build_feature_charts, build_row_histograms
from xaudit.report.facts import list_facts, list_notes
from xaudit.report.formatting import format_result_value, format_setting
from xaudit.report.overviews import build_overview, encode_figure
from xaudit.report.picker import build_picker_payload
from xaudit.report.privacy import redact_result
from xaudit.report.summary import BADGES, CHECK_QUESTIONS, list_skipped, summarize_methods
from xaudit.report.wording import (
    format_heading,
    format_term,
    replace_table_identifiers,
    reword_result,
)
from xaudit.results.advice import build_notice
from xaudit.results.audit import AuditResult
from xaudit.serialization.atomic import open_atomic


def write_report(
    result: AuditResult,
    path: str | os.PathLike[str],
    *,
    rows: bool = False,
    title: str = "Explanation audit",
) -> None:
    """Write the HTML report of an audit.

    Args:
        result: The audit.
        path: The file to write; it is replaced atomically.
        rows: Whether to include individual rows, exception messages and the directories of paths.
        title: The page title.
    """
    include_rows = rows
    if Path(path).is_dir():
        raise InputError(
            f"path must be a file, but {path} is a directory. "
            f"Pass a file path, such as {Path(path, 'report.html')}."
        )
    if not include_rows:
        result = redact_result(result)
    result = reword_result(result)
    summaries = summarize_methods(result)
    has_challengers = result.challengers.score.notna().any()
    page = render_template(
        "report.html",
        result=result,
        tables=get_tables(result),
        summaries=summaries,
        facts=list_facts(result),
        notes=list_notes(result),
        drivers=build_drivers(result, summaries),
        feature_charts=build_feature_charts(result, summaries, include_rows),
        row_histograms=build_row_histograms(result, summaries),
        row_limits=(FAIL_SHARE, PASS_SHARE),
        subgroup_statement=describe_subgroup_gaps(result.gaps, format_term),
        significant_gaps=select_significant_gaps(result.gaps),
        notice=build_notice(result.verdicts, result.recommended),
        overviews={
            label: build_overview(explanation, include_rows)
            for label, explanation in result.explanations.items()
        },
        challenger_image=encode_figure(plot_challengers(result)) if has_challengers else None,
        skipped=list_skipped(result),
        title=title,
        include_rows=include_rows,
        picker=build_picker_payload(result) if include_rows and result.explanations else None,
        score_charts=charts.build_score_charts(result),
        deletion_charts=charts.build_deletion_charts(result),
        randomization_charts=charts.build_randomization_charts(result),
        subgroup_charts=charts.build_subgroup_charts(result),
    )
    with open_atomic(Path(path)) as stream:
        stream.write(page.encode("utf-8", "xmlcharrefreplace"))


def render_template(name: str, **context: object) -> str:
    """Render the template `name` from the `templates` directory."""
    return _get_environment().get_template(name).render(**context)


def get_tables(result: AuditResult) -> dict[str, pd.DataFrame]:
    """Get every table of an audit.

    Args:
        result: The audit.

    Returns:
        The tables by field name, with any index labels moved into columns.
    """
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    return {
        name: _reset_labeled_index(value)
        for name, value in values.items()
        if isinstance(value, pd.DataFrame)
    }


def _reset_labeled_index(table: pd.DataFrame) -> pd.DataFrame:
    if table.index.dtype.kind == "i" and table.index.name is None:
        return table
    names = [name or "method" for name in table.index.names]
    return table.reset_index(names=names, allow_duplicates=True)


def _is_present(value: Any) -> bool:
    return not isinstance(value, jinja2.Undefined) and pd.notna(value)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xaudit.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_value": format_result_value,
        "format_setting": format_setting,
        "format_percent": "{:z.0%}".format,
        "format_name": lambda name: str(name).replace("_", " "),
        "format_term": format_term,
        "format_heading": format_heading,
        "format_terms": lambda value: re.sub(
            r"\w+", lambda match: format_term(match[0]), format_setting(value)
        ),
        "replace_identifiers": replace_table_identifiers,
    }
    environment.tests["present"] = _is_present
    environment.globals |= {"BADGES": BADGES, "CHECK_QUESTIONS": CHECK_QUESTIONS}
    return environment
