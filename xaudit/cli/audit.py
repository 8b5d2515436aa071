"""The `xaudit audit` command."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import xaudit
from xaudit.auditing.checks import CHECKS
from xaudit.auditing.requirements import parse_requirements
from xaudit.cli.inputs import LoadedInputs, build_explainer, build_training_sources, load_inputs
from xaudit.cli.options import AuditOptions, split_names
from xaudit.cli.results import REPORT_NAME, print_and_check_result, write_audit
from xaudit.cli.terminal import ExitCode, print_text
from xaudit.errors import InputError
from xaudit.execution.cache import lock_output_directory
from xaudit.explainers.registry import EXPLAINERS
from xaudit.formatting import format_list
from xaudit.loaders.attributions import read_attributions
from xaudit.loaders.datasets import DataSource, resolve_path
from xaudit.loaders.models import load_attribute
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import MEANINGS, FrozenMapping
from xaudit.serialization.archive import check_output_directory
from xaudit.validation import build_unknown_error

_MAX_ROWS_WITHOUT_HINT = 500
# These control only output and execution, so they are omitted from settings["command"].
_UNRECORDED_OPTIONS = {
    *("context", "out", "json", "rows", "title", "require", "config"),
    *("workers", "processes", "scheduler"),
}


def run_audit(options: AuditOptions) -> None:
    """Load the inputs, run the audit, save it, and print its verdicts."""
    output_directory = options.out
    if output_directory is not None:
        check_output_directory(output_directory, "audit")
    with redirect_stdout(sys.stderr):  # output from the model must not corrupt the JSON
        sources = {"data": DataSource(options.data, options.label, options.groups)}
        sources |= build_training_sources(options)
        limits = options.get_config_table("limits") | _parse_limits(options.limit)
        inputs = load_inputs(options, sources)
        arguments = _build_arguments(options, inputs, limits)
        with nullcontext() if output_directory is None else _guard_output(output_directory):
            result = _add_provenance(xaudit.audit(inputs.model, **arguments), options, inputs)
            if output_directory is not None:
                write_audit(result, output_directory, options.title, include_rows=options.rows)
    report_path = None if output_directory is None else output_directory / REPORT_NAME
    print_and_check_result(result, report_path, split_names(options.require), as_json=options.json)


@contextmanager
def _guard_output(output_directory: Path) -> Iterator[None]:
    """Lock the output directory, and explain how to resume after an interrupt."""
    with lock_output_directory(output_directory):
        try:
            yield
        except KeyboardInterrupt:
            message = f"Interrupted. The same command resumes from the cache in {output_directory}."
            print_text(message, stderr=True)
            raise typer.Exit(ExitCode.INTERRUPTED) from None


def _build_arguments(
    options: AuditOptions, inputs: LoadedInputs, limits: dict[str, float]
) -> dict[str, Any]:
    """Build the keyword arguments of `xaudit.audit`, and validate `--require` before it runs."""
    methods = _build_methods(options, inputs)
    checks = split_names(options.checks)
    parse_requirements(
        split_names(options.require), methods or EXPLAINERS, checks or CHECKS, limits
    )
    dataset = inputs.datasets["data"]
    training_set = inputs.datasets.get("train")
    row_count = len(dataset.X)
    if options.sample is None and row_count > _MAX_ROWS_WITHOUT_HINT:
        print_text(f"Auditing all {row_count:,} rows. --sample 200 would be faster.", stderr=True)
    return dict(
        X=dataset.X,
        y=dataset.y,
        train=training_set and (training_set.X, training_set.y),
        sample_weight=training_set and training_set.sample_weight,
        methods=methods or None,
        checks=checks or None,
        fit=options.fit and load_attribute(options.fit),
        metrics=split_names(options.metrics) or None,
        limits=limits,
        groups=dataset.groups,
        sample=options.sample,
        rosenfeld=_build_rosenfeld_argument(options),
        out=options.out,
        rows=options.rows,
        processes=options.processes,
        client=options.scheduler,
        early_stopping=options.early_stopping,
        time_budget=options.time_budget,
        time_limit=options.time_limit,
        **inputs.shared_arguments,
        **_drop_unset(
            perturbations=options.perturbations,
            permutations=options.permutations,
            scheme=options.scheme,
            radius=options.radius,
        ),
    )


def _drop_unset(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _build_methods(options: AuditOptions, inputs: LoadedInputs) -> dict[str, Any]:
    """Return the methods by label, or an empty dict for the default methods."""
    method_names = dict.fromkeys(split_names(options.methods))
    if unselected := options.get_config_table("options").keys() - method_names:
        raise InputError(
            f"The config file has options for {format_list(unselected)}, but --methods doesn't "
            "include that. Add it to --methods, or remove its options."
        )
    if options.meaning not in MEANINGS:
        raise build_unknown_error("meaning", options.meaning, MEANINGS)
    entries = [(name.rpartition(":")[2], build_explainer(name, options)) for name in method_names]
    for file_name in options.attributions or ():
        values, notes = read_attributions(file_name, inputs.datasets["data"], inputs.dialect)
        inputs.notes.extend(notes)
        entries.append((Path(file_name).name, xaudit.wrap(values, meaning=options.meaning)))
    if options.attributions and options.target is None:
        inputs.notes.append(
            "A classifier's attributions are assumed to explain each row's predicted class. "
            "If they all explain one class, specify it with --target."
        )
    methods = dict(entries)
    if len(methods) < len(entries):
        raise InputError(
            f"Method names must be distinct, but are {format_list(label for label, _ in entries)}. "
            "Rename the duplicate function or file."
        )
    return methods


def _build_rosenfeld_argument(options: AuditOptions) -> bool | dict[str, Any] | None:
    """Merge the `[rosenfeld]` table with the command-line options, which take precedence."""
    settings = options.get_config_table("rosenfeld") | _drop_unset(
        scorer=options.scorer,
        tolerance=options.tolerance,
        challengers=split_names(options.challengers) or None,
    )
    return settings if settings and options.rosenfeld is not False else options.rosenfeld


def _parse_limits(values: list[str] | None) -> dict[str, float]:
    try:
        pairs = (assignment.split("=") for assignment in split_names(values))
        return {name.strip(): float(limit) for name, limit in pairs}
    except ValueError:
        raise InputError(
            "--limit must have the form METRIC=NUMBER, such as features_needed=5, not "
            f"{format_list(values or ())}."
        ) from None


def _add_provenance(
    result: AuditResult, options: AuditOptions, inputs: LoadedInputs
) -> AuditResult:
    """Add the command's options, the file checksums and the loaders' notes to `result`."""
    command = {
        name: value
        for name, value in vars(options).items()
        if name not in _UNRECORDED_OPTIONS and value is not None
    }
    settings = {**result.settings, "command": command, "files": _compute_checksums(options, inputs)}
    return replace(result, notes=(*result.notes, *inputs.notes), settings=FrozenMapping(settings))


def _compute_checksums(options: AuditOptions, inputs: LoadedInputs) -> dict[str, str]:
    """Compute the SHA-256 of each input file by role, in the format of `sha256sum`."""
    paths = {"model": Path(options.model)}
    for role, dataset in inputs.datasets.items():
        paths[role], _ = resolve_path(dataset.source.name)
    checksums = {}
    for role, path in paths.items():
        if path.is_file():
            with path.open("rb") as stream:
                checksums[role] = hashlib.file_digest(stream, "sha256").hexdigest()
    return checksums
