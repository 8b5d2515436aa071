"""The page of a comparison of two audits."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from xaudit.report.html import render_template
from xaudit.report.wording import format_term
from xaudit.results.comparison import MAJOR_MAGNITUDE, UNCHANGED, AuditComparison
from xaudit.serialization.atomic import open_atomic

_MAX_UNCHANGED_FEATURES = 10
# Any other setting may hold a path or input values, so the page only names it.
_SHOWN_SETTINGS = (
    r"(seed|task|output|checks|metrics|sample|model|background_rows|perturbations|permutations"
    r"|radius|decision_threshold|(limits|versions|fingerprints|files)\.\w+)"
)


def write_drift_page(
    comparison: AuditComparison,
    path: str | os.PathLike[str],
    *,
    title: str = "Comparison of two audits",
    fail_on: Sequence[str] = (),
) -> None:
    """Write a comparison as HTML, without input rows or paths.

    Args:
        comparison: The result of `compare_audits`.
        path: The file to write; it is replaced atomically.
        title: The page title.
        fail_on: Conditions of the drift gate, whose outcome the page then states.
    """
    conditions = [fail_on] if isinstance(fail_on, str) else list(fail_on)
    effects = comparison.effects
    unchanged = effects[effects.change == UNCHANGED].sort_values("old", ascending=False)
    page = render_template(
        "drift.html",
        title=title,
        comparison=comparison,
        conditions=conditions,
        verdict=comparison.decide_gate(*conditions) if conditions else None,
        suspected_count=len(comparison.find_inconclusive(*conditions)),
        major_magnitude=MAJOR_MAGNITUDE,
        unchanged=unchanged.groupby("method").head(_MAX_UNCHANGED_FEATURES),
        unchanged_count=len(unchanged),
        max_share=max([*effects.old, *effects.new, 0.01]),
        tables={
            # A reason may quote an error message, with a path or an input value in it.
            "Verdicts that changed": comparison.verdicts.drop(columns="reason"),
            "Scores that changed significantly": comparison.scores,
            "Settings that differ": _redact_settings(comparison.settings),
        },
    )
    with open_atomic(Path(path)) as stream:
        stream.write(page.encode("utf-8", "xmlcharrefreplace"))


def _redact_settings(settings: pd.DataFrame) -> pd.DataFrame:
    is_shown = settings.setting.astype(str).str.fullmatch(_SHOWN_SETTINGS)
    sections = dict.fromkeys(name.partition(".")[0] for name in settings.setting[~is_shown])
    records = [*settings[is_shown].to_numpy(), *((name, *["not shown"] * 2) for name in sections)]
    table = pd.DataFrame(records, columns=settings.columns)
    is_list = table.setting.isin(["checks", "metrics"])
    table.loc[is_list, ["old", "new"]] = table.loc[is_list, ["old", "new"]].map(_format_name_list)
    return table


def _format_name_list(text: str) -> str:
    """Convert the `repr` of a list of identifiers to the report's terms."""
    return ", ".join(map(format_term, re.findall(r"\w+", text)))
