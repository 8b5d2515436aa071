"""The tables of single rows and of subgroups of rows."""

from collections.abc import Mapping
from dataclasses import astuple
from math import comb

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, IntArray
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.scoring import Measurement
from xaudit.auditing.statistics import ALPHA
from xaudit.auditing.tables.methods import INTERVAL_COLUMNS
from xaudit.evaluation.context import EvaluationContext
from xaudit.metrics.registry import compute_row_shares
from xaudit.results.audit import ROW_SCORE_COLUMNS
from xaudit.spooling import iter_selected_blocks, map_blocks

_WORST_ROW_COUNT = 5
_MAX_REFERENCE_ROWS = 2000
_OUTLIER_FACTOR = 1.5  # times the 99th percentile of nearest-neighbor distances in the background


def build_worst_row_table(
    results: Mapping[str, MethodResult], row_indices: IntArray
) -> pd.DataFrame:
    """List the rows furthest below the best order. `row_indices` gives their indices in X."""
    records = []
    for label, result in results.items():
        shares = result.diagnostics.deletion_shares
        if shares is None or shares.denominator is None:
            continue
        gaps = shares.scores
        best_gaps = shares.denominator
        scored_indices = row_indices[result.scored_rows["deletion_share"]]
        for index in np.argsort(gaps - best_gaps, kind="stable")[:_WORST_ROW_COUNT]:
            records.append((label, scored_indices[index], gaps[index], best_gaps[index]))
    return pd.DataFrame(records, columns=["method", "row", "deletion_gap", "best"])


def build_row_score_table(
    results: Mapping[str, MethodResult],
    measurements: Mapping[str, Measurement],
    row_indices: IntArray,
) -> pd.DataFrame:
    """List the rows that were scored, with their errors and the metrics that don't compare rows."""
    tables = []
    for label, result in results.items():
        if result.explanation is None:
            continue
        table = pd.DataFrame(
            {"method": label, "row": row_indices, "error": np.nan, "trusted": False}
        )
        if result.effect_scores is not None:
            table.loc[result.effect_rows, "error"] = result.effect_scores.row_errors
            table["trusted"] = table.error <= result.effect_scores.max_error
        for name, scores in result.scores.items():
            sample = scores.sample
            if measurements[name].metric.is_row_separable and len(sample) == len(
                result.scored_rows[name]
            ):
                values = sample.scores.reshape(len(sample), -1).mean(axis=1)
                if sample.denominator is not None:  # the row's own, not the mean of all rows
                    values = compute_row_shares(values, sample.denominator)
                table.loc[result.scored_rows[name], name] = values
        tables.append(
            table.dropna(how="all", subset=table.columns.drop(["method", "row", "trusted"]))
        )
    return (
        pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=ROW_SCORE_COLUMNS)
    )


def find_outlier_rows(context: EvaluationContext) -> BoolArray:
    """Return whether each row is far from the background, relative to the background's spacing."""
    from sklearn.neighbors import NearestNeighbors

    background = context.task.background
    indices = context.create_rng("reference").permutation(len(background))[:_MAX_REFERENCE_ROWS]
    # Repeats, as in a weighted background, would make the spacing zero.
    blocks = map(background.standardize, iter_selected_blocks(background.inputs, indices))
    reference_rows = {hash(row.tobytes()): row for block in blocks for row in block}
    if len(reference_rows) < 2:
        return np.zeros(context.shape[0], dtype=bool)
    search = NearestNeighbors(n_neighbors=1, algorithm="brute")
    search.fit(np.array(list(reference_rows.values())))
    typical_distance = np.quantile(search.kneighbors()[0], 0.99)
    distances = map_blocks(
        lambda inputs: search.kneighbors(background.standardize(inputs))[0][:, 0],
        context.task.inputs,
    )
    return distances > _OUTLIER_FACTOR * typical_distance + 1e-6


def build_subgroup_tables(
    results: Mapping[str, MethodResult], measurements: Mapping[str, Measurement], groups: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compare the subgroups on every score.

    Args:
        results: The result of each method, by label.
        measurements: The scored metrics, by name.
        groups: Each row's group label, shape (row_count,); empty without groups.

    Returns:
        The table of each group's scores, and that of the highest group minus the lowest.
    """
    masks = {str(group): groups == group for group in np.unique(groups)}
    score_records = []
    gap_records = []
    for label, result in results.items():
        for name, scores in result.scores.items():
            scored_rows = result.scored_rows[name]
            samples = {
                group: scores.sample.select_rows(mask[scored_rows]) for group, mask in masks.items()
            }
            means = {}
            for group, sample in samples.items():
                interval = measurements[name].compute_interval(sample)
                score_records.append((label, name, group, *astuple(interval)))
                if interval.n > 1:
                    means[group] = interval.mean
            if len(means) > 1:
                lowest, *_, highest = sorted(means, key=means.__getitem__)
                # The most distant pair was selected, so all pairs share the error rate.
                alpha = ALPHA / comb(len(means), 2)
                gap = samples[highest].compute_difference(samples[lowest], alpha)
                gap_records.append((label, name, highest, lowest, gap.mean, gap.low, gap.high))
    gap_columns = ["method", "metric", "highest", "lowest", "gap", "low", "high"]
    return (
        pd.DataFrame(score_records, columns=["method", "metric", "group", *INTERVAL_COLUMNS]),
        pd.DataFrame(gap_records, columns=gap_columns),
    )
