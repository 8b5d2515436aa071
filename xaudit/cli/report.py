"""The `xaudit report` command."""

from pathlib import Path

from xaudit.cli.results import (
    REPORT_NAME,
    load_audit,
    print_and_check_result,
    read_rows_choice,
    write_directory_report,
)
from xaudit.errors import InputError


def run_report(
    audit_path: Path,
    report_path: Path | None,
    requirements: list[str],
    *,
    include_rows: bool | None,
    title: str,
    as_json: bool,
) -> None:
    """Write the report of a saved audit, by default in its directory, and print its verdicts."""
    result = load_audit(audit_path)
    directory = audit_path if audit_path.is_dir() else audit_path.parent
    if include_rows is None:
        include_rows = read_rows_choice(directory)
    if report_path is None or report_path.resolve() == (directory / REPORT_NAME).resolve():
        report_path = directory / REPORT_NAME
        write_directory_report(result, directory, title, include_rows=include_rows)
    elif report_path.suffix.lower() in (".html", ".htm"):
        result.to_html(report_path, rows=include_rows, title=title)
    else:
        raise InputError(f"--to must be the path of an .html file, not {report_path}.")
    print_and_check_result(result, report_path, requirements, as_json=as_json)
