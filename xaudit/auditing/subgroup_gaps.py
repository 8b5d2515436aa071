"""The one statement on subgroups, which the notes and the report share."""

from collections.abc import Callable

import pandas as pd

from xaudit.metrics.deletion import deletion_share


def select_significant_gaps(gaps: pd.DataFrame) -> pd.DataFrame:
    """Return the records of a `gaps` table whose confidence interval is above zero."""
    return gaps[gaps.low.astype(float) > 0]


def describe_subgroup_gaps(gaps: pd.DataFrame, format_metric: Callable[[str], str] = str) -> str:
    """Name every score of a `gaps` table that differs significantly; "" if it is empty."""
    if gaps.empty:
        return ""
    significant = select_significant_gaps(gaps)
    if significant.empty:
        return "No score has a statistically significant difference between groups."
    is_fidelity = significant.metric == deletion_share.name
    sentences = [
        f"{gap.method} is less faithful for {gap.lowest} than for {gap.highest}: its deletion "
        f"score is lower by {gap.gap:.2f} (interval {gap.low:.2f} to {gap.high:.2f})."
        for gap in significant[is_fidelity].itertuples()
    ]
    other_scores = "; ".join(
        f"{format_metric(str(metric))} ({', '.join(records.method)})"
        for metric, records in significant[~is_fidelity].groupby("metric", sort=False)
    )
    if other_scores:
        subject = "Other scores" if sentences else "Scores"
        sentences.append(
            f"{subject} with a statistically significant difference between groups: {other_scores}."
        )
    return " ".join(sentences)
