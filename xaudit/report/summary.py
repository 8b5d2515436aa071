"""An audit's recommendations and verdict grid, for the report and the notebook view."""

from dataclasses import dataclass

import pandas as pd

from xaudit.auditing.requirements import has_pass_threshold
from xaudit.report.wording import format_term
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation

# A symbol and a label for each outcome, so that no information is conveyed by color alone.
BADGES = {
    "pass": ("✓", "pass"),
    "fail": ("✕", "fail"),
    "inconclusive": ("?", "inconclusive"),
    "not_run": ("–", "not run"),
}
CHECK_QUESTIONS = {
    "fidelity": "Does it identify the features that the model uses?",
    "sparsity": "Is it concentrated on a few features?",
    "stability": "Is it stable under small perturbations?",
    "data_randomization": "Does it depend on the training labels?",
    "model_randomization": "Does it depend on the model's parameters?",
}
# The outcome of each recommendation, best first.
_HEADLINE_OUTCOMES = {
    "Use": "pass",
    "Passes fidelity": "pass",
    "Inconclusive": "inconclusive",
    "Don't use": "fail",
    "Not run": "not_run",
}
_CHECK_PHRASES = {
    "pass": {
        "fidelity": "identifies the features that the model uses",
        "sparsity": "meets the sparsity limit",
        "stability": "is stable under small perturbations",
        "data_randomization": "depends on the training labels",
        "model_randomization": "depends on the model's parameters",
    },
    "fail": {
        "fidelity": "doesn't reflect the model's behavior",
        "sparsity": "doesn't meet the sparsity limit",
        "stability": "is unstable under small perturbations",
        "data_randomization": "stays similar for a model trained on permuted labels",
        "model_randomization": "stays similar for a model with randomized parameters",
    },
}
# Replacements for the fidelity phrase, by kind of explanation.
_FIDELITY_PHRASES = {
    "pass": {
        "counterfactual": "gives valid counterfactuals",
        "rule": "gives precise rules",
        "proxy": "approximates the model closely",
    },
    "fail": {
        "counterfactual": "doesn't reliably give valid counterfactuals",
        "rule": "gives imprecise rules",
        "proxy": "doesn't approximate the model closely",
    },
}


@dataclass(frozen=True)
class CheckSummary:
    """The outcome of one check for one method."""

    outcome: str  # a key of BADGES
    reason: str
    has_threshold: bool  # if not, it is inconclusive and counts neither way


@dataclass(frozen=True)
class MethodSummary:
    """The recommendation for one method, and its check outcomes by check name."""

    method: str
    headline: str  # a key of _HEADLINE_OUTCOMES
    reason: str
    checks: dict[str, CheckSummary]
    meaning: str  # methods are ranked only against methods with the same meaning

    @property
    def outcome(self) -> str:
        """The key of BADGES that styles the headline."""
        return _HEADLINE_OUTCOMES[self.headline]


def summarize_methods(result: AuditResult) -> list[MethodSummary]:
    """Summarize every method of an audit, best first."""
    limits = result.settings["limits"]
    checks_by_method: dict[str, dict[str, CheckSummary]] = {}
    for record in result.verdicts.itertuples():
        has_threshold = record.verdict != "inconclusive" or has_pass_threshold(record.check, limits)
        checks = checks_by_method.setdefault(record.method, {})
        checks[record.check] = CheckSummary(record.verdict, record.reason, has_threshold)
    meanings = dict(zip(result.ranking.method, result.ranking.meaning, strict=True))
    recommended = set(result.recommended.method)
    summaries = []
    for method in dict.fromkeys([*meanings, *checks_by_method]):
        if method not in checks_by_method:
            continue
        checks = checks_by_method[method]
        explanation = result.explanations.get(method)
        headline, reason = _build_recommendation(checks, explanation, method in recommended)
        summaries.append(MethodSummary(method, headline, reason, checks, meanings.get(method, "")))
    return sorted(summaries, key=lambda summary: list(_HEADLINE_OUTCOMES).index(summary.headline))


def list_skipped(result: AuditResult) -> list[tuple[str, str, str]]:
    """List the checks and metrics that did not run as (names, methods, reason), one per reason."""
    verdicts = result.verdicts
    details = result.rosenfeld_details
    black_box = result.black_box
    unrequested = [check for check in CHECK_QUESTIONS if check not in set(verdicts.check)]
    unmeasured = details[details.value.isna() & ~details.metric.isin(["D", "composite"])]
    records = [
        *((check, "", "Not requested.") for check in unrequested),
        *verdicts.loc[verdicts.verdict == "not_run", ["check", "method", "reason"]].to_numpy(),
        *result.not_scored[["metric", "method", "reason"]].to_numpy(),
        *(("D", "", reason) for reason in black_box.reason[black_box.verdict == "not_run"]),
        *unmeasured[["metric", "method", "note"]].to_numpy(),
    ]
    table = pd.DataFrame(map(tuple, records), columns=["name", "method", "reason"])
    return [
        (
            ", ".join(map(format_term, group["name"].unique())),
            ", ".join(filter(None, group.method.unique())),
            reason,
        )
        for reason, group in table.groupby("reason", sort=False)
    ]


def _build_recommendation(
    checks: dict[str, CheckSummary], explanation: Explanation | None, is_recommended: bool
) -> tuple[str, str]:
    """Build the headline and the reason for one method."""
    if explanation is None:
        return "Not run", next(iter(checks.values())).reason
    if _filter_checks(checks, "fail"):
        return "Don't use", _describe_checks(checks, "fail", explanation.kind)
    if "fidelity" in checks and checks["fidelity"].outcome != "pass":
        reason = f"It fails no check, but has no fidelity pass. {checks['fidelity'].reason}"
        return "Inconclusive", reason.rstrip()
    caveats = "".join(
        f" {label}: {', '.join(_filter_checks(checks, outcome)).replace('_', ' ')}."
        for label, outcome in [("Inconclusive", "inconclusive"), ("Not run", "not_run")]
        if _filter_checks(checks, outcome)
    )
    if "fidelity" not in checks:
        findings = "It fails no check."
        if _filter_checks(checks, "pass"):
            findings = _describe_checks(checks, "pass", explanation.kind)
        return "Inconclusive", f"{findings}{caveats} Fidelity wasn't checked."
    if is_recommended:
        return "Use", _describe_checks(checks, "pass", explanation.kind) + caveats
    return "Passes fidelity", f"It fails no check, but scores lower on fidelity.{caveats}"


def _filter_checks(checks: dict[str, CheckSummary], outcome: str) -> list[str]:
    return [
        name for name, check in checks.items() if check.outcome == outcome and check.has_threshold
    ]


def _describe_checks(checks: dict[str, CheckSummary], outcome: str, kind: str) -> str:
    """Describe the checks with `outcome`, "pass" or "fail", in one sentence."""
    phrases = _CHECK_PHRASES[outcome]
    if kind in _FIDELITY_PHRASES[outcome]:
        phrases = phrases | {"fidelity": _FIDELITY_PHRASES[outcome][kind]}
    verb = "passes" if outcome == "pass" else "fails"
    names = _filter_checks(checks, outcome)
    *leading, last = (phrases.get(name, f"{verb} {name}") for name in names)
    return f"It {', '.join(leading)} and {last}." if leading else f"It {last}."
