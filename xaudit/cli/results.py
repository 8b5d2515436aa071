"""Loading, saving and printing of audit results."""

import json
import re
from pathlib import Path

import pandas as pd
import typer

from xaudit.auditing.requirements import find_unmet_requirements, format_unmet_requirements
from xaudit.cli.terminal import ExitCode, print_json, print_text, replace_keywords_with_options
from xaudit.errors import InputError
from xaudit.results.audit import AuditResult
from xaudit.serialization.archive import load, save
from xaudit.serialization.atomic import open_atomic

REPORT_NAME = "report.html"
_REPORT_OPTIONS_NAME = "report.json"


def load_audit(path: Path) -> AuditResult:
    """Load a saved audit, and reject a saved explanation."""
    result = load(path)
    if not isinstance(result, AuditResult):
        raise InputError(
            f"{path} contains an explanation, not an audit. Pass the --out of xaudit audit."
        )
    return result


def write_audit(
    result: AuditResult, output_directory: Path, title: str, *, include_rows: bool
) -> None:
    """Write the archive, the tables as CSV files and the HTML report."""
    from xaudit.report.html import get_tables

    if not include_rows:
        result = result.omit_training_rows()
    save(result, output_directory)
    for name, table in get_tables(result).items():
        write_csv(table, output_directory / "tables" / f"{name}.csv")
    write_directory_report(result, output_directory, title, include_rows=include_rows)


def write_directory_report(
    result: AuditResult, directory: Path, title: str, *, include_rows: bool
) -> None:
    """Write the report of an audit's directory, and record `include_rows` for later reports."""
    with open_atomic(directory / _REPORT_OPTIONS_NAME) as stream:
        stream.write(json.dumps({"rows": include_rows}).encode())
    result.to_html(directory / REPORT_NAME, rows=include_rows, title=title)


def read_rows_choice(directory: Path) -> bool:
    """Return whether the directory's last report included rows; False if that isn't recorded."""
    try:
        return json.loads((directory / _REPORT_OPTIONS_NAME).read_bytes())["rows"] is True
    except OSError, ValueError, LookupError, TypeError:
        return False


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file that is safe to open in a spreadsheet application."""
    escaped = table.astype(object).map(_escape_formula)
    escaped.columns = list(map(_escape_formula, table.columns))
    with open_atomic(path) as stream:
        # Excel detects UTF-8 only by the byte-order mark.
        stream.write(escaped.to_csv(index=False).encode("utf-8-sig", "backslashreplace"))


def _escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet application would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell) else cell


def print_and_check_result(
    result: AuditResult, report_path: Path | None, requirements: list[str], *, as_json: bool
) -> None:
    """Print an audit, and exit with code 1 if it doesn't meet `requirements`."""
    from xaudit.report.html import get_tables

    unmet = find_unmet_requirements(result, requirements)
    if as_json:
        print_json(
            {
                "advice": result.advice,
                "unmet": unmet,
                "report": report_path,
                **get_tables(result),
                "notes": result.notes,
                "settings": result.settings,
            }
        )
    else:
        footer = f"Report: {report_path}" if report_path else "Add --out DIRECTORY for a report."
        print_text(f"{replace_keywords_with_options(result)}\n\n{footer}")
    if len(unmet):
        print_text(replace_keywords_with_options(format_unmet_requirements(unmet)), stderr=True)
        raise typer.Exit(ExitCode.UNMET_REQUIREMENT)
