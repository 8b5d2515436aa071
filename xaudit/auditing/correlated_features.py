"""The correlated features for which conditional and independent removal disagree."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, sum_by_id
from xaudit.data.background import CONDITIONAL_SCHEME
from xaudit.data.table.background import TableBackground
from xaudit.evaluation.context import EvaluationContext
from xaudit.explainers.shapley.game_solvers import build_game_sampler
from xaudit.formatting import format_list
from xaudit.tasks.task import ExplanationTask

METADATA_KEY = "correlated_features"

_MAX_FEATURES = 100
_MIN_BACKGROUND_ROWS = 50
_MAX_BACKGROUND_ROWS = 1000
_ROW_COUNT = 16
_DRAW_COUNT = 12
_MIN_CORRELATION = 0.6  # the mean over a group's pairs
_MIN_DIFFERENCE = 0.25  # relative to the norm of the values, as is the next
_MIN_GROUP_DIFFERENCE = 0.15


def find_removal_disagreement(context: EvaluationContext) -> dict[str, Any] | None:
    """Compare Shapley values under both schemes on a few rows, if any features are correlated.

    Returns:
        The relative `difference` of the values, the `groups` of feature names between which
        credit moves, and an argument for `features` that joins them. None if they agree.
    """
    task = context.task
    if task.codec.kind != "table" or not 1 < task.feature_count <= _MAX_FEATURES:
        return None
    if len(task.background) < _MIN_BACKGROUND_ROWS or task.model.config.change_messages:
        return None
    rng = context.create_rng("correlated features")
    background_indices = rng.permutation(len(task.background))[:_MAX_BACKGROUND_ROWS]
    task = replace(task, optional_background=task.background.select_rows(background_indices))
    with suppress(Exception):  # the model may reject a draw, which mustn't end the audit
        if groups := _cluster_features(task):
            task = task.select_rows(rng.permutation(len(task.inputs))[:_ROW_COUNT])
            return _compare_schemes(task, groups, context)
    return None


def describe_removal_disagreement(metadata: Mapping[str, Any]) -> list[str]:
    """Return the note on the result of `find_removal_disagreement`, if `metadata` has one."""
    if (disagreement := metadata.get(METADATA_KEY)) is None:
        return []
    groups = "; ".join(format_list(names) for names in disagreement["groups"])
    return [
        "Features are correlated, so credit depends on how they are removed: Shapley values differ "
        f"by about {disagreement['difference']:.0%} when removed features are drawn given the kept "
        f"ones. Consider each of these groups as one feature: {groups}. "
        f'Pass features=result.metadata["{METADATA_KEY}"]["features"].'
    ]


def _cluster_features(task: ExplanationTask) -> list[IntArray]:
    """Return the feature indices of each cluster of correlated features, by average linkage."""
    background = task.background
    assert isinstance(background, TableBackground)
    sampler = background.conditional_sampler
    feature_ids = task.feature_mask.feature_ids[sampler.column_indices]
    # Entry (i, j) is the share of feature i's variance that single latents of feature j explain.
    r2 = np.zeros((task.feature_count, len(feature_ids)))
    np.maximum.at(r2, feature_ids, sampler.correlations**2)
    weights = sampler.variances / np.bincount(feature_ids, sampler.variances)[feature_ids]
    r2 = sum_by_id(r2 * weights, feature_ids, task.feature_count)
    distances = 1 - np.sqrt(np.maximum(r2, r2.T).clip(max=1))
    for block in background.dummy_blocks:
        ids = task.feature_mask.feature_ids[block.column_indices]
        distances[np.ix_(ids, ids)] = 0
    distances = distances[np.triu_indices(task.feature_count, 1)]
    if distances.min() > 1 - _MIN_CORRELATION:
        return []
    from scipy.cluster.hierarchy import fcluster, linkage

    cluster_ids = fcluster(linkage(distances, "average"), 1 - _MIN_CORRELATION, "distance")
    clusters = [np.flatnonzero(cluster_ids == cluster_id) for cluster_id in np.unique(cluster_ids)]
    return [cluster for cluster in clusters if len(cluster) > 1]


def _compare_schemes(
    task: ExplanationTask, groups: list[IntArray], context: EvaluationContext
) -> dict[str, Any] | None:
    independent, conditional = (
        _sample_values(task, scheme, context) for scheme in ("background", CONDITIONAL_SCHEME)
    )
    squared_norm = _estimate_squared_norm(independent)
    differences = conditional - independent
    difference = _estimate_squared_norm(differences)
    if not squared_norm > 0 or difference < _MIN_DIFFERENCE**2 * squared_norm:
        return None
    # A group removes the part of the difference that sums to zero over its members.
    moved = [
        _estimate_squared_norm(members - members.mean(axis=-1, keepdims=True))
        for members in (differences[..., group] for group in groups)
    ]
    order = np.argsort(moved)[::-1]
    groups = [groups[i] for i in order if moved[i] >= _MIN_GROUP_DIFFERENCE**2 * squared_norm]
    if not groups:
        return None
    return {
        "difference": (difference / squared_norm) ** 0.5,
        "groups": [[task.feature_names[index] for index in group] for group in groups],
        "features": _build_features_argument(task, groups),
    }


def _sample_values(task: ExplanationTask, scheme: str, context: EvaluationContext) -> FloatArray:
    """Return (row_count, draw_count, feature_count) samples, with the same draws for any scheme."""
    rng = context.create_rng("correlated features", "draws")
    background_indices = rng.integers(len(task.background), size=(len(task.inputs), _DRAW_COUNT))
    game = task.build_game(task.background.select_baselines(background_indices, scheme))
    background_outputs = task.model.predict_background(task.background)
    empty_scores = background_outputs[background_indices, task.output_indices[:, None]]
    sampler = build_game_sampler(game, task.prediction, empty_scores)
    return sampler(np.arange(len(task.inputs)), np.arange(_DRAW_COUNT), rng)


def _estimate_squared_norm(samples: FloatArray) -> float:
    """Estimate the squared norm of the mean over the draws, without its sampling variance."""
    return float((samples.mean(axis=1) ** 2 - samples.var(axis=1, ddof=1) / _DRAW_COUNT).sum())


def _build_features_argument(task: ExplanationTask, groups: list[IntArray]) -> dict[Any, list[Any]]:
    """Map each group's name to its columns. The user's own groups are kept or merged."""
    names = task.feature_names
    new_names = {
        index: " + ".join(str(names[i]) for i in group) for group in groups for index in group
    }
    columns_by_name: dict[Any, list[Any]] = {}
    for column, index in zip(task.codec.element_names, task.feature_mask.feature_ids, strict=True):
        columns_by_name.setdefault(new_names.get(index, names[index]), []).append(column)
    return {name: columns for name, columns in columns_by_name.items() if columns != [name]}
