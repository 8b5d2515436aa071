"""Requiring checks to pass, in a test or a build."""

from collections.abc import Collection, Iterable
from itertools import product

import pandas as pd

from xaudit.auditing.checks import CHECKS, get_check
from xaudit.errors import InputError
from xaudit.formatting import format_count, format_list
from xaudit.metrics import METRICS
from xaudit.results.audit import AuditResult
from xaudit.validation import build_unknown_error


def assert_passes(result: AuditResult, *required: str) -> None:
    """Assert that the required checks of an audit pass.

    Args:
        result: The audit.
        required: Each is a check that every method must pass, or `"method:check"`. The check
            `all`, which is the default, stands for each check that has a pass threshold.

    Raises:
        AssertionError: If a required verdict isn't `pass`. The message lists the reasons.
        InputError: If no audit with these methods, checks and limits could meet a requirement.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    unmet = find_unmet_requirements(result, required or ["all"])
    if len(unmet):
        raise AssertionError(format_unmet_requirements(unmet))


def find_unmet_requirements(result: AuditResult, required: Iterable[str]) -> pd.DataFrame:
    """Return the rows of `result.verdicts` that are required and aren't `pass`."""
    verdicts = result.verdicts
    pairs = parse_requirements(
        required, verdicts.method.unique(), verdicts.check.unique(), result.settings["limits"]
    )
    is_required = [pair in pairs for pair in zip(verdicts.method, verdicts.check, strict=True)]
    return verdicts[(verdicts.verdict != "pass") & pd.array(is_required, dtype=bool)]


def format_unmet_requirements(unmet: pd.DataFrame) -> str:
    """Format the table that `find_unmet_requirements` returns, one verdict per line."""
    lines = [
        f"  {row.method}, {row.check}: {row.verdict}. {row.reason}" for row in unmet.itertuples()
    ]
    return "\n".join([f"{format_count(len(lines), 'required check')} didn't pass:", *lines])


def parse_requirements(
    required: Iterable[str],
    methods: Collection[str],
    checks: Collection[str],
    limits: Collection[str],
) -> set[tuple[str, str]]:
    """Expand requirements into (method, check) pairs.

    Args:
        required: As for `assert_passes`.
        methods: The audit's method labels.
        checks: The audit's check names.
        limits: The names of the metrics that have a limit.

    Raises:
        InputError: If no audit with these methods, checks and limits could meet a requirement.
    """
    passable_checks = [name for name in checks if has_pass_threshold(name, limits)]
    known_names = dict.fromkeys([*CHECKS, *checks, "all"])
    pairs: set[tuple[str, str]] = set()
    for requirement in required:
        if not isinstance(requirement, str):
            raise InputError(
                f"A requirement must be a string such as 'shap:fidelity', not {requirement!r}."
            )
        method, separator, check = requirement.rpartition(":")
        if separator and method not in methods:
            raise build_unknown_error("method to require", method, methods)
        if check not in known_names:
            raise build_unknown_error("check to require", check, known_names)
        if check != "all" and check not in checks:
            raise InputError(
                f"{check} is required, but the audit's checks are {format_list(checks)}."
            )
        if not len(checks):
            raise InputError("The audit ran no checks, so none can be required.")
        if not passable_checks or check not in (*passable_checks, "all"):
            name = next(iter(checks)) if check == "all" else check
            raise InputError(
                f"{name} has no pass threshold, so it can't pass without a limit. Audit with "
                "--limit features_needed=5, or limits={'features_needed': 5}."
            )
        required_methods = [method] if separator else methods
        pairs.update(product(required_methods, passable_checks if check == "all" else [check]))
    return pairs


def has_pass_threshold(check: str, limits: Collection[str]) -> bool:
    """Return whether a check can pass, given the names of the metrics that have a limit."""
    if check not in CHECKS or get_check(check).has_pass_threshold:
        return True
    # A limit on a plugin's metric that isn't loaded here may belong to this check, so it counts.
    return any(name not in METRICS or METRICS[name].family == check for name in limits)
