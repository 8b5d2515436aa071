"""The commands. Each imports its implementation when it runs, so that `--help` is fast."""

import inspect
import sys
from collections.abc import Callable
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

import xaudit
from xaudit.cli.options import (
    DEFAULT_TITLE,
    AuditOptions,
    ConfigOption,
    ExplainOptions,
    JsonOption,
    ReasonsOptions,
    RequireOption,
    TitleOption,
    build_option,
    split_names,
)
from xaudit.cli.terminal import exit_on_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_AUDIT_DIRECTORY_HELP = "The directory of a saved audit."


def _expand_options[T](command: Callable[[T], None]) -> Callable[..., None]:
    """Present the fields of the dataclass parameter `options` to typer as separate parameters."""
    options_type = get_type_hints(command)["options"]

    def call_command(**values: Any) -> None:
        command(options_type(**values))

    # The help lists the options of the command before the inherited ones.
    parameters = inspect.signature(options_type).parameters
    names = dict.fromkeys(
        name for base in options_type.__mro__ for name in inspect.get_annotations(base)
    )
    signature = inspect.Signature([parameters[name] for name in names])
    call_command.__signature__ = signature  # type: ignore[attr-defined]
    call_command.__annotations__ = get_type_hints(options_type, include_extras=True)
    call_command.__doc__ = command.__doc__
    return call_command


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"xaudit {xaudit.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Find out which explanations of a model can be trusted.

    Exits 0 when finished, 1 when a required check doesn't pass, and 2 on invalid input.
    """
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # already the default for stderr


@app.command("audit")
@_expand_options
@exit_on_error()
def audit_command(options: AuditOptions) -> None:
    """Check which explanations of a model can be trusted, and write a report."""
    from xaudit.cli.audit import run_audit

    run_audit(options)


@app.command("explain")
@_expand_options
@exit_on_error()
def explain_command(options: ExplainOptions) -> None:
    """Explain a model's output for rows of data."""
    from xaudit.cli.explain import run_explain

    run_explain(options)


@app.command("reasons")
@_expand_options
@exit_on_error()
def reasons_command(options: ReasonsOptions) -> None:
    """List each row's top reasons for a class, and whether their ranks are certified."""
    from xaudit.cli.reasons import run_reasons

    run_reasons(options)


@app.command("report")
@exit_on_error()
def report_command(
    directory: Annotated[Path, typer.Argument(help=_AUDIT_DIRECTORY_HELP)],
    to: Annotated[Path | None, build_option("Default: DIRECTORY/report.html.", "FILE")] = None,
    rows: Annotated[
        bool | None,
        build_option("Include individual rows. Default: the last choice for DIRECTORY."),
    ] = None,
    title: TitleOption = DEFAULT_TITLE,
    require: RequireOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Write the report of a saved audit, and print its verdicts."""
    from xaudit.cli.report import run_report

    run_report(directory, to, split_names(require), include_rows=rows, title=title, as_json=json)


@app.command("diff")
@exit_on_error()
def diff_command(
    old: Annotated[Path, typer.Argument(help=_AUDIT_DIRECTORY_HELP)],
    new: Annotated[Path, typer.Argument(help=_AUDIT_DIRECTORY_HELP)],
    fail_on: Annotated[
        list[str] | None,
        build_option(
            "Exit 1 on these changes of an effect: reversed, vanished, appeared, strengthened, "
            "weakened, reshaped or any. A major one counts even within refit noise; inconclusive "
            "adds the minor ones. reasons=0.3 limits the share of rows with other reasons.",
            "CHANGES",
        ),
    ] = None,
    out: Annotated[
        Path | None, build_option("An .html file or a directory for a page.", "PATH")
    ] = None,
    top_k: Annotated[int, build_option("The number of reasons per row. Default: 4.", "N")] = 4,
    min_change: Annotated[
        float | None,
        build_option(
            "The smallest change to report, as a share of all effects. Default: above refit noise.",
            "SHARE",
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show what changed between two saved audits, and fail on drift."""
    from xaudit.cli.diff import run_diff

    run_diff(old, new, fail_on, out, top_k=top_k, min_change=min_change, as_json=json)


@app.command("list")
@exit_on_error()
def list_command(json: JsonOption = False) -> None:
    """List the methods, checks and metrics."""
    from xaudit.cli.catalog import print_catalog

    print_catalog(as_json=json)


@app.command("demo")
@exit_on_error()
def demo_command(
    out: Annotated[Path, build_option("Default: xaudit-demo.", "DIRECTORY")] = Path("xaudit-demo"),
    json: JsonOption = False,
) -> None:
    """Audit a random forest on scikit-learn's breast cancer data."""
    from xaudit.cli.demo import run_demo

    run_demo(out, as_json=json)
