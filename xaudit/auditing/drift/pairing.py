"""Pairing of two explanations' values: by row where they share rows, else by feature value."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray
from xaudit.errors import NotApplicableError
from xaudit.results.explanation import INTERCEPT_SETTING, Explanation
from xaudit.results.input_columns import get_feature_columns, get_input_table
from xaudit.results.targets import is_antisymmetric, list_targets, orient_to_target

MIN_ROWS = 10
_MIN_SHARED_ROWS = 100  # or half of the smaller audit's rows, if that is fewer
_MAX_BINS = 10
_ROWS_PER_BIN = 20
_MIN_BIN_ROWS = 2
_MIN_BIN_COVERAGE = 0.5
_RELATIVE_ROUNDING = 1e-10
_MAX_BACKGROUND_DEVIATIONS = 8  # a rare value's error has a heavy tail
_MAX_CONTRAST_RATIO = 2  # of a bin's coefficient to its contribution to the output


@dataclass(frozen=True)
class PairedEffect:
    """One feature's old and new values, at the same inputs and toward the same targets.

    Attributes:
        old: Shape (pair_count,); NaN at an input that only one explanation covers.
        new: Shape (pair_count,), with NaN at the same indices.
        error: The standard error of their difference that sampling causes.
        has_direction: False if the values are paired by rank, which compares only magnitudes.
        model_fraction: The part of the change that is the model's, not the background's.
    """

    old: FloatArray
    new: FloatArray
    error: float = 0
    has_direction: bool = True
    model_fraction: float = 1


@dataclass(frozen=True)
class _FeatureSample:
    """One feature's value, error, target id and input in each row of one explanation."""

    values: FloatArray
    error: float
    target_ids: IntArray
    inputs: pd.Series | None


def match_rows(old: Explanation, new: Explanation) -> tuple[IntArray, IntArray]:
    """Find the rows that are equal in all shared columns, in any order.

    Returns:
        Their indices in `old` and in `new`, both of shape (shared_row_count,).
    """
    tables = [get_input_table(old), get_input_table(new)]
    names = [name for name in tables[0].columns if name in tables[1].columns]
    if not names:
        return np.zeros(0, int), np.zeros(0, int)
    pooled = pd.concat([table[names] for table in tables], ignore_index=True)
    codes = np.column_stack([pd.factorize(pooled[name])[0] for name in names])
    row_ids = pd.Series(np.unique(codes, axis=0, return_inverse=True)[1])
    # The nth duplicate of a row is matched with its nth duplicate.
    keys = [
        ids + len(row_ids) * ids.groupby(ids).cumcount()
        for ids in (row_ids[: len(old)], row_ids[len(old) :])
    ]
    _, old_indices, new_indices = np.intersect1d(*keys, return_indices=True)
    return old_indices, new_indices


def pair_effects(
    old: Explanation,
    new: Explanation,
    shared_rows: tuple[IntArray, IntArray],
    *,
    has_same_background: bool,
    background_row_count: float,
) -> tuple[str, dict[Any, PairedEffect]]:
    """Pair the values of each feature. A feature that one explanation lacks has zeros there.

    Args:
        old: An explanation of a table.
        new: An explanation with the same meaning and scale.
        shared_rows: The result of `match_rows`.
        has_same_background: If False, contributions are centered, because another background
            shifts them by a constant.
        background_row_count: The row count of the smaller background.

    Returns:
        "rows" or "feature values", for what was paired, and the effects by feature name.

    Raises:
        NotApplicableError: If fewer than `MIN_ROWS` rows explain a target that both have, or
            if there is no effect to compare.
    """
    targets = list_targets(old, new)
    if len(targets) == 2 and is_antisymmetric(old) and is_antisymmetric(new):
        old, new = (orient_to_target(item, targets[-1]) for item in (old, new))
    old_ids, new_ids = (_get_target_ids(item, targets) for item in (old, new))
    old_indices, new_indices = shared_rows
    has_same_target = old_ids[old_indices] == new_ids[new_indices]
    min_shared_count = np.clip(min(len(old), len(new)) / 2, MIN_ROWS, _MIN_SHARED_ROWS)
    is_paired_by_row = has_same_target.sum() >= min_shared_count
    if is_paired_by_row:
        old_indices, new_indices = old_indices[has_same_target], new_indices[has_same_target]
    else:
        old_indices = np.flatnonzero(np.isin(old_ids, new_ids))
        new_indices = np.flatnonzero(np.isin(new_ids, old_ids))
    if (row_count := min(len(old_indices), len(new_indices))) < MIN_ROWS:
        raise NotApplicableError(
            f"Only {row_count} rows explain a target that both audits have, but {MIN_ROWS} are "
            "needed. Audit more rows, with the same target."
        )
    names = list(dict.fromkeys(old.feature_names + new.feature_names))
    is_centered = old.meaning == "contribution" and not has_same_background
    old_samples = _split_features(old[old_indices], old_ids[old_indices], names)
    new_samples = _split_features(new[new_indices], new_ids[new_indices], names)
    pair = _pair_by_row if is_paired_by_row else _pair_by_input
    effects = {name: pair(old_samples[name], new_samples[name], is_centered) for name in names}
    if not any(np.nan_to_num([effect.old, effect.new]).any() for effect in effects.values()):
        raise NotApplicableError(
            "No feature has an effect in either audit: all values are zero, or constant with "
            "different backgrounds. Audit rows that differ, with another method if necessary."
        )
    if is_centered and (old.settings.get(INTERCEPT_SETTING) or new.settings.get(INTERCEPT_SETTING)):
        output_changes = None
        if is_paired_by_row and old.prediction is not None and new.prediction is not None:
            output_changes = _center_values(
                new.prediction[new_indices] - old.prediction[old_indices], old_ids[old_indices]
            )
        effects = {
            name: _add_background_noise(effect, background_row_count, output_changes)
            for name, effect in effects.items()
        }
    return "rows" if is_paired_by_row else "feature values", effects


def compute_feature_scales(explanation: Explanation) -> FloatArray:
    """Return standard deviations for sensitivities, so that no column's unit dominates; else 1."""
    scales = np.ones(len(explanation.feature_names))
    if explanation.meaning == "sensitivity":
        for index, column in get_feature_columns(explanation).items():
            scales[index] = pd.to_numeric(column, errors="coerce").astype(float).std()
    return np.nan_to_num(scales, nan=1)


def _add_background_noise(
    effect: PairedEffect, background_row_count: float, output_changes: FloatArray | None
) -> PairedEffect:
    """Account for binned LIME's bins and samples, which it takes from the background.

    Another background rescales its values, most of all those of a rare value. A change that it
    could explain counts only as far as the model's outputs changed with it.

    Args:
        effect: One feature's centered values.
        background_row_count: The row count of the smaller background.
        output_changes: The new minus the old model's centered outputs, of shape (pair_count,);
            None if the values aren't paired by row.
    """
    variance = np.nanvar(np.abs([effect.old, effect.new]), axis=1).sum() / background_row_count
    effect = replace(effect, error=np.sqrt(effect.error**2 + variance))
    differences = effect.new - effect.old
    max_distance = _MAX_BACKGROUND_DEVIATIONS * np.sqrt(variance)
    if output_changes is None or not 0 < np.abs(differences).mean() < max_distance:
        return effect
    slope = output_changes @ differences / (differences @ differences)
    return replace(effect, model_fraction=np.clip(_MAX_CONTRAST_RATIO * slope, 0, 1))


def _get_target_ids(explanation: Explanation, targets: list[Any]) -> IntArray:
    if explanation.kind == "summary":  # its values don't depend on the row
        return np.zeros(len(explanation), int)
    if explanation.target is None:
        return np.full(len(explanation), len(targets))
    return pd.Index(targets, dtype=object).get_indexer(explanation.target.tolist())


def _split_features(
    explanation: Explanation, target_ids: IntArray, names: list[Any]
) -> dict[Any, _FeatureSample]:
    scales = compute_feature_scales(explanation)
    values = explanation.flat * scales
    errors = np.zeros(values.shape) if explanation.error is None else np.abs(explanation.error)
    errors = errors.mean(axis=0) * scales
    columns = get_feature_columns(explanation)
    absent = _FeatureSample(np.zeros(len(explanation)), 0, target_ids, None)
    return dict.fromkeys(names, absent) | {
        name: _FeatureSample(values[:, index], errors[index], target_ids, columns.get(index))
        for index, name in enumerate(explanation.feature_names)
    }


def _center_values(values: FloatArray, group_ids: IntArray) -> FloatArray:
    sums, counts = np.bincount(group_ids, values), np.bincount(group_ids)
    centered = values - sums[group_ids] / counts[group_ids]
    return np.where(np.abs(centered) > _RELATIVE_ROUNDING * np.abs(values), centered, 0)


def _pair_by_row(old: _FeatureSample, new: _FeatureSample, is_centered: bool) -> PairedEffect:
    old_values, new_values = (
        _center_values(sample.values, sample.target_ids) if is_centered else sample.values
        for sample in (old, new)
    )
    return PairedEffect(old_values, new_values, np.hypot(old.error, new.error))


def _pair_by_input(old: _FeatureSample, new: _FeatureSample, is_centered: bool) -> PairedEffect:
    """Pair the mean values in bins of the feature's input, with one pair for each pooled row."""
    if old.inputs is None or new.inputs is None:
        return _pair_by_rank(old, new, is_centered)
    target_ids = np.concatenate([old.target_ids, new.target_ids])
    input_bins = _bin_inputs(old.inputs, new.inputs)
    bin_ids = np.unique(target_ids * (input_bins.max() + 1) + input_bins, return_inverse=True)[1]
    bin_ids_by_side = np.split(bin_ids, [len(old.values)])
    counts = np.array([np.bincount(ids, minlength=bin_ids.max() + 1) for ids in bin_ids_by_side])
    is_shared = counts.min(axis=0) >= _MIN_BIN_ROWS
    if (counts[:, is_shared].sum(axis=1) < _MIN_BIN_COVERAGE * counts.sum(axis=1)).any():
        return _pair_by_rank(old, new, is_centered)
    is_covered = is_shared[bin_ids]
    covered_bin_ids = bin_ids[is_covered]
    curves = np.full((2, len(bin_ids)), np.nan)
    variances = np.zeros(len(covered_bin_ids))
    for curve, sample, ids, side_counts in zip(
        curves, (old, new), bin_ids_by_side, counts, strict=True
    ):
        bin_counts = side_counts[covered_bin_ids]
        sums = np.bincount(ids, sample.values)
        squares = np.bincount(ids, _center_values(sample.values, ids) ** 2)
        means = sums[covered_bin_ids] / bin_counts
        curve[is_covered] = _center_values(means, target_ids[is_covered]) if is_centered else means
        variances += squares[covered_bin_ids] / (bin_counts * (bin_counts - 1))
    error = np.hypot(np.sqrt(variances).mean(), np.hypot(old.error, new.error))
    return PairedEffect(curves[0], curves[1], error)


def _bin_inputs(old: pd.Series, new: pd.Series) -> IntArray:
    """Give each pooled row its category or its quantile bin, and 0 if its input is missing."""
    pooled = pd.concat([old, new], ignore_index=True)
    bin_count = int(np.clip(min(len(old), len(new)) // _ROWS_PER_BIN, 3, _MAX_BINS))
    if pooled.dtype.kind in "iufmM" and pooled.nunique() > bin_count:
        # Ties have their mean rank, so a frequent value doesn't share a bin with all rare ones.
        pooled = np.ceil(pooled.rank(pct=True) * bin_count)
    return pd.factorize(pooled)[0] + 1


def _pair_by_rank(old: _FeatureSample, new: _FeatureSample, is_centered: bool) -> PairedEffect:
    """Pair the quantiles of the magnitudes, for a feature whose inputs can't be matched."""
    magnitudes = [
        np.abs(_center_values(sample.values, sample.target_ids) if is_centered else sample.values)
        for sample in (old, new)
    ]
    pair_count = len(old.values) + len(new.values)
    levels = (np.arange(pair_count) + 0.5) / pair_count
    variance = sum(side.var() / len(side) for side in magnitudes) + old.error**2 + new.error**2
    old_quantiles, new_quantiles = (np.quantile(side, levels) for side in magnitudes)
    return PairedEffect(old_quantiles, new_quantiles, np.sqrt(variance), has_direction=False)
