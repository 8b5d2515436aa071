"""`xaudit.compare_audits`: the differences between two audits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from xaudit.arrays import FloatArray
from xaudit.auditing.drift.effects import compare_explanations
from xaudit.auditing.drift.pairing import compute_feature_scales
from xaudit.auditing.statistics import ALPHA, ScoreSample
from xaudit.errors import InputError
from xaudit.metrics import METRICS
from xaudit.results.audit import AuditResult
from xaudit.results.comparison import AuditComparison
from xaudit.results.explanation import Explanation
from xaudit.validation import check_integer, check_positive

_MIN_RELATIVE_SCORE_CHANGE = 0.01
_MIN_SHARE_CHANGE = 0.02  # of a row's total magnitude
_ROUNDING_TOLERANCE = 1e-6
_FAMILY_ALPHA = ALPHA / 2  # for the scores, and again for the shares


def compare_audits(
    old: AuditResult, new: AuditResult, *, top_k: int = 4, min_change: float | None = None
) -> AuditComparison:
    """Find what changed between two audits, such as those before and after retraining.

    Args:
        old: The earlier audit.
        new: The later audit, at best of the same rows. Methods are matched by label.
        top_k: The number of features that are a row's reasons.
        min_change: The smallest change of an effect to report, as a fraction of the total
            magnitude of all features. By default it is set above the estimated refit noise.

    Returns:
        The changed effects, reasons, verdicts, scores and settings; see `docs/drift.md`.

    Raises:
        InputError: If an argument is invalid.
    """
    for name, audit in {"old": old, "new": new}.items():
        if not isinstance(audit, AuditResult):
            raise InputError(
                f"{name} has type {type(audit).__name__}, but an AuditResult is expected. "
                "Pass the result of xaudit.audit, or of xaudit.load for a saved audit."
            )
    check_integer("top_k", top_k)
    if min_change is not None:
        check_positive("min_change", min_change)
    effects, reasons, not_compared = compare_explanations(
        old.explanations,
        new.explanations,
        has_same_background=_has_same_fingerprint(old, new, "background"),
        background_row_count=min(
            audit.settings.get("background_rows") or np.inf for audit in (old, new)
        ),
        noise_tables=[old.refit_noise, new.refit_noise],
        top_k=top_k,
        min_change=min_change,
    )
    return AuditComparison(
        effects=effects,
        reasons=reasons,
        not_compared=not_compared,
        verdicts=_compare_verdicts(old, new),
        scores=_compare_scores(old, new),
        shares=_compare_shares(old, new),
        settings=_compare_settings(old, new),
    )


def _has_same_fingerprint(old: AuditResult, new: AuditResult, name: str) -> bool:
    old_fingerprint, new_fingerprint = (
        audit.settings.get("fingerprints", {}).get(name) for audit in (old, new)
    )
    return old_fingerprint is not None and old_fingerprint == new_fingerprint


def _compare_verdicts(old: AuditResult, new: AuditResult) -> pd.DataFrame:
    merged = old.verdicts.merge(new.verdicts, "outer", ["method", "check"], suffixes=("_old", ""))
    merged = merged.assign(
        old=merged.verdict_old.fillna("absent"),
        new=merged.verdict.fillna("absent"),
        reason=merged.reason.fillna(""),
    )
    return merged.loc[merged.old != merged.new, ["method", "check", "old", "new", "reason"]]


def _compare_scores(old: AuditResult, new: AuditResult) -> pd.DataFrame:
    merged = old.scores.merge(new.scores, on=["method", "metric"], suffixes=("_old", "_new"))
    records = []
    for score in merged[(merged.n_old > 1) & (merged.n_new > 1)].itertuples():
        change = score.mean_new - score.mean_old
        # The intervals' facing half-widths add in quadrature, corrected for the number of scores.
        half_widths = (score.mean_old - score.low_old, score.high_new - score.mean_new)
        if change > 0:
            half_widths = (score.high_old - score.mean_old, score.mean_new - score.low_new)
        levels = 1 - np.array([_FAMILY_ALPHA / len(merged), ALPHA]) / 2
        corrected_t, nominal_t = stdtrit(min(score.n_old, score.n_new) - 1, levels)
        margin = np.hypot(*half_widths) * corrected_t / nominal_t
        min_change = _MIN_RELATIVE_SCORE_CHANGE * abs(score.mean_old)
        if _is_unitless(score.metric):
            min_change = max(min_change, _ROUNDING_TOLERANCE)
        if abs(change) > margin and abs(change) > min_change:
            direction = _describe_direction(score.metric, change)
            records.append((score.method, score.metric, score.mean_old, score.mean_new, direction))
    return pd.DataFrame(records, columns=["method", "metric", "old", "new", "change"])


def _is_unitless(metric_name: str) -> bool:
    metric = METRICS.get(metric_name)
    return metric is not None and bool(metric.relative_to or np.isfinite(metric.bounds).any())


def _describe_direction(metric_name: str, change: float) -> str:
    direction = "higher" if change > 0 else "lower"
    if not _is_unitless(metric_name):  # it scales with the output, so neither direction is better
        return direction
    return "better" if METRICS[metric_name].better == direction else "worse"


def _compare_shares(old: AuditResult, new: AuditResult) -> pd.DataFrame:
    is_paired = _has_same_fingerprint(old, new, "rows")
    pairs = {
        label: (explanation, new.explanations[label])
        for label, explanation in old.explanations.items()
        if _has_table_rows(explanation) and _has_table_rows(new.explanations.get(label))
    }
    records = []
    for label, (old_explanation, new_explanation) in pairs.items():
        names = list(dict.fromkeys(old_explanation.feature_names + new_explanation.feature_names))
        old_shares, old_errors = _compute_shares(old_explanation, names)
        new_shares, new_errors = _compute_shares(new_explanation, names)
        old_means = old_shares.mean(axis=0)
        new_means = new_shares.mean(axis=0)
        alpha = _FAMILY_ALPHA / (len(names) * len(pairs))
        # Rows may share their sampling errors, so those don't average out.
        min_changes = np.maximum(_MIN_SHARE_CHANGE, 2 * np.hypot(old_errors, new_errors))
        for index in np.flatnonzero(np.abs(new_means - old_means) > min_changes):
            old_sample = ScoreSample(old_shares[:, index])
            new_sample = ScoreSample(new_shares[:, index])
            if is_paired:
                change = (new_sample - old_sample).compute_interval(alpha)
            else:
                change = new_sample.compute_difference(old_sample, alpha)
            if change.low > 0 or change.high < 0:
                records.append((label, str(names[index]), old_means[index], new_means[index]))
    records.sort(key=lambda record: -abs(record[3] - record[2]))
    return pd.DataFrame(records, columns=["method", "feature", "old", "new"])


def _has_table_rows(explanation: Explanation | None) -> bool:
    return explanation is not None and explanation.data_kind == "table" and len(explanation) > 1


def _compute_shares(explanation: Explanation, names: list[Any]) -> tuple[FloatArray, FloatArray]:
    """Return each named feature's share of a row's total magnitude; zero if it is absent.

    Returns:
        Shares of shape (row_count, len(names)), and their mean errors of shape (len(names),).
    """
    scales = compute_feature_scales(explanation)
    magnitudes = np.abs(explanation.flat) * scales
    totals = np.maximum(magnitudes.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    errors = np.zeros(magnitudes.shape) if explanation.error is None else np.abs(explanation.error)
    index_by_name = {name: index for index, name in enumerate(explanation.feature_names)}
    indices = [index_by_name.get(name, -1) for name in names]
    shares = np.pad(magnitudes / totals, [(0, 0), (0, 1)])[:, indices]
    return shares, np.append((errors * scales).mean(axis=0) / totals.mean(), 0)[indices]


def _compare_settings(old: AuditResult, new: AuditResult) -> pd.DataFrame:
    old_settings = _flatten_settings(old.settings)
    new_settings = _flatten_settings(new.settings)
    records = [
        (name, old_settings.get(name, "absent"), new_settings.get(name, "absent"))
        for name in old_settings | new_settings
        if old_settings.get(name) != new_settings.get(name)
    ]
    return pd.DataFrame(records, columns=["setting", "old", "new"])


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flattened: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping):
            flattened |= _flatten_settings(value, f"{prefix}{name}.")
        else:
            flattened[f"{prefix}{name}"] = str(value)
    return flattened
