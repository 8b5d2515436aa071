"""The `xaudit diff` command."""

from pathlib import Path

import typer

from xaudit.auditing.drift.comparison import compare_audits
from xaudit.cli.options import split_names
from xaudit.cli.results import load_audit
from xaudit.cli.terminal import ExitCode, print_json, print_text, replace_keywords_with_options
from xaudit.errors import InputError

_PAGE_NAME = "diff.html"
_HEADINGS = {
    "fail": "The drift gate failed:",
    "inconclusive": (
        "The drift gate is inconclusive, because refit noise could explain these changes. Train on "
        "more rows, or set the change that you accept with --min-change:"
    ),
    "pass": (
        "The drift gate passed, but can't tell these minor changes from refit noise. To fail on "
        "them, add inconclusive to --fail-on:"
    ),
}


def run_diff(
    old_directory: Path,
    new_directory: Path,
    fail_on: list[str] | None,
    output_path: Path | None,
    *,
    top_k: int,
    min_change: float | None,
    as_json: bool,
) -> None:
    """Print the differences between two saved audits; exit with code 1 unless the gate passes."""
    conditions = split_names(fail_on)
    if fail_on and not conditions:
        raise InputError("--fail-on is empty, but must name a change, such as any.")
    comparison = compare_audits(
        load_audit(old_directory), load_audit(new_directory), top_k=top_k, min_change=min_change
    )
    verdict = comparison.decide_gate(*conditions) if conditions else None
    failures = comparison.find_failures(*conditions) if conditions else []
    inconclusive = comparison.find_inconclusive(*conditions) if conditions else []
    if output_path is not None:
        if output_path.suffix.lower() not in (".html", ".htm"):
            output_path /= _PAGE_NAME
        comparison.to_html(output_path, fail_on=conditions)
    if as_json:
        tables = {"features": comparison.features, **vars(comparison)}
        gate = {"verdict": verdict, "failures": failures, "inconclusive": inconclusive}
        print_json({**tables, **gate, "page": output_path})
    else:
        footer = f"\n\nPage: {output_path}" if output_path else ""
        print_text(replace_keywords_with_options(comparison) + footer)
    if verdict is not None and (failures or inconclusive):
        print_text("\n  ".join([_HEADINGS[verdict], *(failures or inconclusive)]), stderr=True)
    if failures:
        raise typer.Exit(ExitCode.UNMET_REQUIREMENT)
