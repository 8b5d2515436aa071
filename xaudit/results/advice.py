"""The sentences of `AuditResult.advice`."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

# The checks of a complete audit. A test keeps this equal to `auditing.checks.CHECKS`.
ALL_CHECKS = ("fidelity", "sparsity", "stability", "data_randomization", "model_randomization")

_USE_BY_MEANING = {
    "contribution": "what each feature contributes",
    "sensitivity": "how the output responds to small changes",
    "importance": "which features matter",
    "proxy": "an interpretable surrogate of the model",
    "summary": "which features matter overall",
    "loss_share": "what each feature adds to the model's performance",
}
_FINDING_TEMPLATES = {
    "pass": "passed {}",
    "inconclusive": "inconclusive on {}",
    "measured": "{} measured, with no limit set",
    "not_run": "{} didn't run",
}


def build_advice(
    verdicts: pd.DataFrame, recommended: pd.DataFrame, settings: Mapping[str, Any]
) -> str:
    """Say which methods to use and to avoid and, if only some checks ran, what those found.

    Args:
        verdicts: The audit's verdicts table.
        recommended: The rows of its ranking to recommend.
        settings: Its settings.
    """
    sentences = []
    for meaning, group in recommended.groupby("meaning", sort=False):
        use = _USE_BY_MEANING.get(str(meaning), f"{meaning}s")
        scope = f" for {use}" if recommended.meaning.nunique() > 1 else ""
        sentences.append(f"Use {' or '.join(group.method)}{scope}.")
    failures = verdicts[verdicts.verdict == "fail"]
    warnings = [
        f"Don't use {method}: it fails {_join_checks(group.check)}."
        for method, group in failures.groupby("method", sort=False)
    ]
    notice = build_notice(verdicts, recommended)
    if not _list_omitted_checks(verdicts):
        return " ".join(filter(None, [*sentences, notice, *warnings]))
    findings = _describe_findings(verdicts[~verdicts.method.isin(failures.method)], settings)
    return " ".join([*sentences, *findings, *warnings, notice])


def build_notice(verdicts: pd.DataFrame, recommended: pd.DataFrame) -> str:
    """Say which checks an audit omitted, or that a complete one recommends no method; else ""."""
    omitted_checks = _list_omitted_checks(verdicts)
    if "fidelity" in omitted_checks:
        return f"Not checked: {_join_checks(omitted_checks)}. A recommendation needs fidelity."
    if omitted_checks:
        return f"Not checked: {_join_checks(omitted_checks)}."
    if recommended.empty:
        return "No method can be recommended: that takes a fidelity pass and no failure."
    return ""


def _list_omitted_checks(verdicts: pd.DataFrame) -> list[str]:
    return [name for name in ALL_CHECKS if name not in set(verdicts.check)]


def _describe_findings(verdicts: pd.DataFrame, settings: Mapping[str, Any]) -> list[str]:
    """Return one sentence for each set of methods that have the same verdicts."""
    outcomes = verdicts.verdict
    if not settings["limits"]:
        is_measured = (verdicts.check == "sparsity") & (outcomes == "inconclusive")
        outcomes = outcomes.mask(is_measured, "measured")
    methods_by_finding: dict[str, list[str]] = {}
    for method, group in verdicts.assign(verdict=outcomes).groupby("method", sort=False):
        finding = "; ".join(
            template.format(_join_checks(group.check[group.verdict == outcome]))
            for outcome, template in _FINDING_TEMPLATES.items()
            if outcome in set(group.verdict)
        )
        methods_by_finding.setdefault(finding, []).append(str(method))
    return [f"{', '.join(methods)}: {finding}." for finding, methods in methods_by_finding.items()]


def _join_checks(names: Iterable[str]) -> str:
    return ", ".join(names).replace("_", " ")
