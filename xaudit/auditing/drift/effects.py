"""The changes of each method's effects and reasons between two audits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from xaudit.arrays import BoolArray, IntArray
from xaudit.auditing.drift.classification import classify_changes
from xaudit.auditing.drift.pairing import (
    MIN_ROWS,
    compute_feature_scales,
    match_rows,
    pair_effects,
)
from xaudit.auditing.statistics import ALPHA
from xaudit.errors import NotApplicableError
from xaudit.formatting import format_list
from xaudit.results.comparison import (
    CHANGES,
    EFFECT_COLUMNS,
    INCONCLUSIVE,
    REASON_COLUMNS,
    UNCHANGED,
)
from xaudit.results.explanation import Explanation

_RELATIVE_ROUNDING = 1e-6
_MAX_NOISE_RATIO = 2  # of the new audit's deviations to the old one's


def compare_explanations(
    old: Mapping[str, Explanation],
    new: Mapping[str, Explanation],
    *,
    has_same_background: bool,
    background_row_count: float = np.inf,
    noise_tables: Sequence[pd.DataFrame] = (),
    top_k: int = 4,
    min_change: float | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Compare the explanations that have the same label.

    Args:
        old: The earlier explanations, by label.
        new: The later explanations, by label.
        has_same_background: Whether both were computed with one background.
        background_row_count: The row count of the smaller background.
        noise_tables: The `refit_noise` of the old audit and of the new one.
        top_k: As for `compare_audits`.
        min_change: As for `compare_audits`.

    Returns:
        The `effects`, `reasons` and `not_compared` tables of an `AuditComparison`.
    """
    effect_records = []
    reason_records = []
    skipped_records = []
    alpha = ALPHA / max(len(old.keys() & new.keys()), 1)
    for label in dict.fromkeys([*old, *new]):
        try:
            _check_comparable(old.get(label), new.get(label))
            pair = old[label], new[label]
            shared_rows = match_rows(*pair)
            has_values = any(explanation.flat.any() for explanation in pair)
            if len(shared_rows[0]) >= MIN_ROWS and has_values and pair[0].kind != "summary":
                reason_records.append((label, *_compare_reasons(*pair, shared_rows, top_k)))
            pairing, effects = pair_effects(
                *pair,
                shared_rows,
                has_same_background=has_same_background,
                background_row_count=background_row_count,
            )
        except NotApplicableError as error:
            skipped_records.append((label, str(error)))
            continue
        noise = _combine_noise(noise_tables, label)
        changes = classify_changes(effects, pair[0].meaning, min_change, noise, alpha)
        changes = changes.assign(method=label, paired_by=pairing)
        if pair[0].meaning == "importance":  # it has no sign
            changes = changes.assign(slope=np.nan, correlation=np.nan)
        effect_records += changes.to_dict("records")
        is_undecided = ~changes.has_direction & ~changes.change.isin(CHANGES)
        if is_undecided.any() and pair[0].meaning != "importance":
            reason = (
                f"The direction of {format_list(changes.feature[is_undecided])} is unknown: "
                "the audits share neither rows nor the values of a column. Audit the same rows."
            )
            skipped_records.append((label, reason))
    priorities = {"reversed": -1, INCONCLUSIVE: 1, UNCHANGED: 2}
    effect_records.sort(key=lambda row: (priorities.get(row["change"], 0), -row["magnitude"]))
    return (
        pd.DataFrame(effect_records, columns=EFFECT_COLUMNS),
        pd.DataFrame(reason_records, columns=REASON_COLUMNS),
        pd.DataFrame(skipped_records, columns=["method", "reason"]),
    )


def _combine_noise(noise_tables: Sequence[pd.DataFrame], label: str) -> pd.DataFrame | None:
    """Return the deviations of a difference by feature. One audit's may stand for both."""
    tables = [table[table.method == label] for table in noise_tables]
    tables = [table.drop(columns="method").set_index("feature") for table in tables if len(table)]
    if not tables:
        return None
    if len(tables) == 2:  # a much noisier new model must not raise its own thresholds
        old_noise, new_noise = (
            np.sqrt((table[["scale", "shape"]] ** 2).mean().sum()) for table in tables
        )
        if new_noise > _MAX_NOISE_RATIO * old_noise:
            tables[1] *= _MAX_NOISE_RATIO * old_noise / new_noise
    return (2 * (pd.concat(tables) ** 2).groupby("feature", sort=False).mean()) ** 0.5


def _check_comparable(old: Explanation | None, new: Explanation | None) -> None:
    """Raise `NotApplicableError` unless both attribute the same output to a table's features."""
    if old is None or new is None:
        side = "old" if old is None else "new"
        raise NotApplicableError(f"The {side} audit has no explanation with this label.")
    for explanation in (old, new):
        if explanation.data_kind != "table":
            raise NotApplicableError(f"Its data kind is {explanation.data_kind!r}, not 'table'.")
        if explanation.kind not in ("attribution", "proxy", "summary"):
            raise NotApplicableError(f"Its kind is {explanation.kind!r}, not an attribution.")
    for name in ("meaning", "output", "task", "scale_name"):
        old_value, new_value = getattr(old, name), getattr(new, name)
        if old_value != new_value and None not in (old_value, new_value):
            raise NotApplicableError(
                f"Its {name.replace('_', ' ')} is {old_value!r} in the old audit, but "
                f"{new_value!r} in the new one. Audit both models with the same method and output."
            )


def _compare_reasons(
    old: Explanation, new: Explanation, shared_rows: tuple[IntArray, IntArray], top_k: int
) -> tuple[Any, ...]:
    """Return the entries of `REASON_COLUMNS` after the method, with a Clopper-Pearson interval."""
    old_indices, new_indices = shared_rows
    names = list(dict.fromkeys(old.feature_names + new.feature_names))
    old_reasons = _find_reasons(old, names, top_k)[old_indices]
    new_reasons = _find_reasons(new, names, top_k)[new_indices]
    row_count = len(old_indices)
    has_other_target = np.zeros(row_count, dtype=bool)
    if old.target is not None and new.target is not None:
        has_other_target = old.target[old_indices].astype(object) != new.target[new_indices]
    count = ((old_reasons != new_reasons).any(axis=1) | has_other_target).sum()
    low = betaincinv(count, row_count - count + 1, ALPHA / 2) if count else 0.0
    high = betaincinv(count + 1, row_count - count, 1 - ALPHA / 2) if count < row_count else 1.0
    return top_k, row_count, count / row_count, low, high, has_other_target.mean()


def _find_reasons(explanation: Explanation, names: list[Any], top_k: int) -> BoolArray:
    """Mark each row's `top_k` largest positive values, in shape (row_count, len(names))."""
    values = explanation.flat * compute_feature_scales(explanation)
    indices = pd.Index(explanation.feature_names, dtype=object).get_indexer(names)
    values = np.pad(values, [(0, 0), (0, 1)])[:, indices]
    tolerances = _RELATIVE_ROUNDING * np.abs(values).max(axis=1, keepdims=True)
    # Features that tie with the last reason all count, so that rounding doesn't select one.
    cutoffs = np.sort(values, axis=1)[:, -min(top_k, len(names)), None]
    return (values >= cutoffs - tolerances) & (values > tolerances)
