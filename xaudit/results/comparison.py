"""The result of comparing two audits, and the drift gate."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from xaudit.errors import InputError
from xaudit.formatting import format_count, format_list
from xaudit.validation import build_unknown_error

UNCHANGED = "unchanged"
INCONCLUSIVE = "inconclusive"
CHANGES = ("reversed", "vanished", "appeared", "strengthened", "weakened", "reshaped")
EFFECT_COLUMNS = [
    *("method", "feature", "change", "old", "new", "slope", "correlation"),
    *("magnitude", "net_magnitude", "threshold", "noise", "pattern", "paired_by"),
]
REASON_COLUMNS = ["method", "top_k", "n", "changed", "low", "high", "target_changed"]
# An inconclusive change of this fraction of the total magnitude doesn't pass the gate.
MAJOR_MAGNITUDE = 0.12


@dataclass(frozen=True, eq=False, repr=False)
class AuditComparison:
    """The result of `xaudit.compare_audits`. docs/drift.md lists the columns of each table.

    Attributes:
        effects: The signed change of every feature's effect, for each method.
        reasons: The share of the shared rows whose top features changed, for each method.
        not_compared: The methods whose effects couldn't all be compared, with the reason.
        verdicts: The verdicts that differ.
        scores: The mean scores that differ significantly.
        shares: The features whose mean share of a row's total magnitude differs significantly,
            which refit noise can cause.
        settings: The settings that differ.
    """

    effects: pd.DataFrame
    reasons: pd.DataFrame
    not_compared: pd.DataFrame
    verdicts: pd.DataFrame
    scores: pd.DataFrame
    shares: pd.DataFrame
    settings: pd.DataFrame

    @property
    def features(self) -> pd.DataFrame:
        """The effects that changed: the reversed ones first, then by decreasing magnitude."""
        return self.effects[self.effects.change.isin(CHANGES)]

    @property
    def inconclusive(self) -> pd.DataFrame:
        """The effects whose large change can't be distinguished from refit noise."""
        return self.effects[self.effects.change == INCONCLUSIVE]

    def find_failures(self, *conditions: str) -> list[str]:
        """Apply the drift gate.

        Args:
            conditions: Each is a change such as "reversed", or "any", which is the default, or a
                limit such as "reasons=0.3" on the share of rows whose reasons changed.
                "inconclusive" also fails on all that `find_inconclusive` returns.

        Returns:
            One line for each listed change that is established, or is inconclusive and at least
            `MAJOR_MAGNITUDE` of the total magnitude. The gate passes if there is none.

        Raises:
            InputError: If a condition is unknown, or can't be evaluated for any method.
        """
        changes = _parse_changes(conditions)
        suspected = self._select_inconclusive(changes)
        if INCONCLUSIVE not in conditions:
            suspected = suspected[suspected.net_magnitude >= MAJOR_MAGNITUDE]
        failures = self._find_established(conditions)
        failures += map(_format_effect, suspected.itertuples())
        is_complete = ~self.effects.method.isin(self.not_compared.method)
        if changes and not failures and not is_complete.any():
            reasons = " ".join(map(_format_skipped, self.not_compared.itertuples()))
            raise InputError(
                f"The gate needs one method whose effects can be compared, but has none. {reasons}"
            )
        if "reversed" in changes and not failures and self.effects.slope[is_complete].isna().all():
            raise InputError(
                "The gate needs signed effects in the old audit to find a reversal, but "
                f"{format_list(self.effects.method[is_complete].unique())} has none. Audit a "
                "method such as 'shap', or fail only on changes of magnitude, such as 'vanished'."
            )
        return failures

    def find_inconclusive(self, *conditions: str) -> list[str]:
        """List the changes that would fail the gate if they were distinguishable from refit noise.

        Args:
            conditions: As for `find_failures`.

        Returns:
            One line for each such change, including the minor ones that pass the gate.
        """
        suspected = self._select_inconclusive(_parse_changes(conditions))
        return list(map(_format_effect, suspected.itertuples()))

    def decide_gate(self, *conditions: str) -> str:
        """Give the drift gate's verdict.

        Args:
            conditions: As for `find_failures`.

        Returns:
            "pass" if there is no failure, "inconclusive" if none is established, else "fail".
        """
        if not self.find_failures(*conditions):
            return "pass"
        return "fail" if self._find_established(conditions) else INCONCLUSIVE

    def to_html(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the comparison as one self-contained HTML file, which holds no input row.

        Args:
            path: Destination file.
            **options: `title`, and `fail_on`, a list of conditions whose outcome the page states.
        """
        import_module("xaudit.report.drift_page").write_drift_page(self, path, **options)

    def __repr__(self) -> str:
        sections: dict[str, tuple[pd.DataFrame, Callable[[Any], str]]] = {
            "Effects that changed": (self.features, _format_effect),
            "Effects that may have changed, within refit noise": (
                self.inconclusive,
                _format_effect,
            ),
            "Rows whose reasons changed": (self.reasons, _format_reasons),
            "Not compared": (self.not_compared, _format_skipped),
            "Verdicts that changed": (self.verdicts, _format_verdict),
            "Scores that changed significantly": (self.scores, _format_score),
            "Features whose attribution share changed significantly": (self.shares, _format_share),
            "Settings that differ": (self.settings, _format_setting),
        }
        paragraphs = []
        if self.features.empty and len(self.effects):
            paragraphs.append("No effect changed by more than its threshold.")
        for heading, (table, format_record) in sections.items():
            # The tables of differences are listed even if they are empty.
            if len(table) or format_record not in (
                _format_effect,
                _format_reasons,
                _format_skipped,
            ):
                lines = list(map(format_record, table.itertuples())) or ["none"]
                paragraphs.append("\n  ".join([f"{heading}:", *lines]))
        return "\n\n".join(paragraphs)

    def _select_inconclusive(self, changes: set[str]) -> pd.DataFrame:
        return self.inconclusive[self.inconclusive.pattern.isin(changes)]

    def _find_established(self, conditions: Sequence[str]) -> list[str]:
        failed = self.effects[self.effects.change.isin(_parse_changes(conditions))]
        failures = list(map(_format_effect, failed.itertuples()))
        for condition in filter(_is_reason_limit, conditions):
            failures += self._find_reason_failures(condition)
        return failures

    def _find_reason_failures(self, condition: str) -> list[str]:
        limit = pd.to_numeric(condition.removeprefix("reasons="), errors="coerce")
        if not 0 <= limit < 1:
            raise InputError(
                f"The limit in {condition!r} must be a share from 0 to below 1, as in reasons=0.3."
            )
        if self.reasons.empty:
            raise InputError(
                f"{condition!r} needs attributions of rows that both audits have, but there are "
                "too few. Audit both models on the same rows."
            )
        failed = self.reasons[self.reasons.changed > limit]
        return [f"{_format_reasons(row)}; the limit is {limit:.0%}" for row in failed.itertuples()]


def _is_reason_limit(condition: object) -> bool:
    return str(condition).startswith("reasons=")


def _parse_changes(conditions: Sequence[str]) -> set[str]:
    """Return the changes that the conditions name; all of them for "inconclusive" alone."""
    choices = [*CHANGES, "any", INCONCLUSIVE]
    names = [condition for condition in conditions if not _is_reason_limit(condition)]
    for name in names:
        if name not in choices:
            raise build_unknown_error("change to fail on", name, [*choices, "reasons=0.3"])
    if not conditions or "any" in names or set(names) == {INCONCLUSIVE}:
        return set(CHANGES)
    return set(names) - {INCONCLUSIVE}


def _format_effect(row: Any) -> str:
    change = f"{row.change}, possibly {row.pattern}" if row.change == INCONCLUSIVE else row.change
    text = f"{row.method}, {row.feature}: {change}; share {row.old:.0%} → {row.new:.0%}"
    if not np.isfinite(row.correlation):
        return text
    return f"{text}, slope {row.slope:+z.2f}, correlation {row.correlation:+z.2f}"


def _format_reasons(row: Any) -> str:
    text = (
        f"{row.method}: the top {format_count(row.top_k, 'reason')} changed in {row.changed:.0%} "
        f"({row.low:.0%} to {row.high:.0%}) of {format_count(row.n, 'shared row')}"
    )
    return f"{text}, the target in {row.target_changed:.0%}" if row.target_changed else text


def _format_skipped(row: Any) -> str:
    return f"{row.method}: {row.reason}"


def _format_verdict(row: Any) -> str:
    return f"{row.method}, {row.check}: {row.old} → {row.new}. {row.reason}"


def _format_score(row: Any) -> str:
    return f"{row.method}, {row.metric}: {row.old:z.3g} → {row.new:z.3g} ({row.change})"


def _format_share(row: Any) -> str:
    return f"{row.method}, {row.feature}: {row.old:.0%} → {row.new:.0%}"


def _format_setting(row: Any) -> str:
    return f"{row.setting}: {row.old} → {row.new}"
