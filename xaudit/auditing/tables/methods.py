"""The tables of each method's verdicts, scores and costs."""

from collections.abc import Mapping
from dataclasses import astuple
from itertools import combinations

import numpy as np
import pandas as pd

from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.scoring import Measurement
from xaudit.evaluation.case import EvaluationCase
from xaudit.results.audit import FEATURE_SCORE_COLUMNS

INTERVAL_COLUMNS = ["mean", "low", "high", "n"]


def build_verdict_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (label, name, verdict.outcome, verdict.reason)
        for label, result in results.items()
        for name, verdict in result.verdicts.items()
    ]
    return pd.DataFrame(records, columns=["method", "check", "verdict", "reason"])


def build_score_table(
    results: Mapping[str, MethodResult], measurements: Mapping[str, Measurement]
) -> pd.DataFrame:
    records = []
    for label, result in results.items():
        for name, scores in result.scores.items():
            interval = measurements[name].compute_interval(scores.sample)
            records.append((label, name, *astuple(interval), scores.noise_mean, scores.blind_mean))
    return pd.DataFrame(records, columns=["method", "metric", *INTERVAL_COLUMNS, "noise", "blind"])


def build_feature_score_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (
            label,
            score.feature,
            score.measured_share,
            score.explained_share,
            score.slope.mean,
            score.slope.low,
            score.slope.high,
            score.outcome,
        )
        for label, result in results.items()
        if result.effect_scores is not None
        for score in result.effect_scores.features
    ]
    return pd.DataFrame(records, columns=FEATURE_SCORE_COLUMNS)


def build_score_error_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (label, name, reason)
        for label, result in results.items()
        for name, reason in result.score_errors.items()
    ]
    return pd.DataFrame(records, columns=["method", "metric", "reason"])


def build_cost_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (label, result.seconds, result.seconds / len(result.explanation))
        for label, result in results.items()
        if result.explanation is not None
    ]
    return pd.DataFrame(records, columns=["method", "seconds", "seconds_per_row"])


def build_disagreement_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    """Return one minus the mean rank correlation, for each pair of methods."""
    cases = {label: result.case for label, result in results.items() if result.case is not None}
    table = pd.DataFrame(0.0, index=list(cases), columns=list(cases))
    for left, right in combinations(cases, 2):
        disagreement = _compute_disagreement(cases[left], cases[right])
        table.loc[left, right] = table.loc[right, left] = disagreement
    return table


def _compute_disagreement(left: EvaluationCase, right: EvaluationCase) -> float:
    """Compare signed values within a meaning, and magnitudes across meanings."""
    if left.explanation.feature_names != right.explanation.feature_names:
        return np.nan
    similarities = []
    for block_pair in zip(left.iter_spooled_blocks(), right.iter_spooled_blocks(), strict=True):
        values = [case.normalize_units(case.values) for case in block_pair]
        if left.meaning != right.meaning:
            values = [np.abs(signed_values) for signed_values in values]
        similarities.append(block_pair[0].compute_similarity(values[0], values[1]))
    return 1 - np.concatenate(similarities).mean()
