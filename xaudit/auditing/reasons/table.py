"""The table of reason codes, and its summary."""

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray
from xaudit.auditing.reasons.ranks import NO_REASON, ReasonRanking
from xaudit.auditing.statistics import ALPHA, compute_share_interval
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.formatting import format_values
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.tasks.task import ExplanationTask

MIN_STABLE_SURVIVAL = 0.8


def build_reason_table(
    task: ExplanationTask,
    ranking: ReasonRanking,
    predicted_labels: np.ndarray | None,
    survival: FloatArray | None,
    deployed_ids: IntArray | None,
) -> pd.DataFrame:
    """Build one record for each rank at which the ranking or the deployed explainer has a reason.

    Args:
        task: The ranked rows.
        ranking: Their reasons.
        predicted_labels: Their predicted classes, of shape (row_count,), if the model has classes.
        survival: Each reason's survival rate, of shape (row_count, top_k), if it was measured.
        deployed_ids: The deployed explainer's reasons, of the same shape, if there is one.
    """
    assert task.origin is not None
    has_reason = ranking.reason_ids != NO_REASON
    has_record = has_reason if deployed_ids is None else has_reason | (deployed_ids != NO_REASON)
    row_indices, ranks = np.nonzero(has_record)
    feature_ids = ranking.reason_ids[has_record]
    is_reason = has_reason[has_record]
    names = pd.Series([*task.feature_names, None], dtype=object).to_numpy()  # `NO_REASON` is last
    columns = {
        "row": task.origin[0][row_indices],
        "rank": ranks + 1,
        "feature": names[feature_ids],
        "value": _decode_values(task, row_indices, feature_ids),
        "contribution": np.where(is_reason, ranking.values[row_indices, feature_ids], np.nan),
        "certified": ranking.is_certified[has_record],
        "error_bound": np.where(is_reason, ranking.margins[row_indices, feature_ids], np.nan),
    }
    if (target_labels := task.target_labels) is not None:
        columns["target"] = target_labels[row_indices]
    if predicted_labels is not None:
        columns["predicted"] = predicted_labels[row_indices]
    if survival is not None:
        columns["survival"] = np.where(is_reason, survival[has_record], np.nan)
    if deployed_ids is not None:
        is_match, is_decided = ranking.compare_reasons(deployed_ids)
        columns["deployed_feature"] = names[deployed_ids[has_record]]
        columns["deployed_match"] = is_match[row_indices]
        columns["match_certified"] = is_decided[row_indices]
    return pd.DataFrame(columns)


def summarize_reason_codes(codes: pd.DataFrame) -> pd.DataFrame:
    """Summarize reason codes: how many are certified, survive retraining and are deployed right.

    Args:
        codes: A result of `compute_reason_codes`, or a selection of its records.

    Returns:
        The columns `count`, `total`, `share`, `low` and `high`, indexed by statistic. `certified`
        counts the certified reasons, and `stable` those that survive at least 80% of the refits.
        `deployed_mismatch` counts the rows whose deployed set of reasons differs; only it has a
        95% interval, which also covers either outcome of each uncertified comparison.
    """
    required_names = ["row", "contribution", "certified"]
    if not isinstance(codes, pd.DataFrame) or not set(required_names) <= set(codes.columns):
        raise InputError(
            f"codes is a {type(codes).__name__} without the columns {format_list(required_names)}. "
            "Pass a result of compute_reason_codes."
        )
    reasons = codes[codes["contribution"].notna()]
    records = {"certified": _count_flags(reasons["certified"])}
    if "survival" in codes:
        records["stable"] = _count_flags(reasons["survival"] >= MIN_STABLE_SURVIVAL)
    if "deployed_match" in codes:
        rows = codes.drop_duplicates("row")
        is_mismatch = ~rows["deployed_match"].to_numpy(bool)
        is_decided = rows["match_certified"].to_numpy(bool)
        record = records["deployed_mismatch"] = _count_flags(is_mismatch)
        if len(rows):
            record["low"] = compute_share_interval(is_mismatch & is_decided, ALPHA / 2).low
            record["high"] = compute_share_interval(is_mismatch | ~is_decided, ALPHA / 2).high
    summary = pd.DataFrame(list(records.values()), list(records))
    return summary.rename_axis("statistic")


def _count_flags(flags: np.ndarray | pd.Series) -> dict[str, float]:
    count = int(flags.sum())
    share = count / len(flags) if len(flags) else np.nan
    return {"count": count, "total": len(flags), "share": share, "low": np.nan, "high": np.nan}


def _decode_values(
    task: ExplanationTask, row_indices: IntArray, feature_ids: IntArray
) -> np.ndarray:
    """Return each record's feature value; for a group of columns, text that names each of them."""
    codec = task.codec
    assert isinstance(codec, TableCodec)
    values = np.full(len(row_indices), None, dtype=object)
    for feature_id in np.unique(feature_ids[feature_ids != NO_REASON]):
        record_indices = np.flatnonzero(feature_ids == feature_id)
        members = [
            (codec.columns[index], task.inputs[row_indices[record_indices], index])
            for index in np.flatnonzero(task.feature_mask.feature_ids == feature_id)
        ]
        if len(members) == 1:
            column, encoded = members[0]
            values[record_indices] = np.asarray(column.decode(encoded), dtype=object)
        else:
            texts = [
                [f"{column.name} = {text}" for text in format_values(column, encoded)]
                for column, encoded in members
            ]
            values[record_indices] = list(map("; ".join, zip(*texts, strict=True)))
    return values
