"""The inputs of the linear and tree routes, verified against the model for each task."""

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.capabilities import find_linear_weights, find_tree_ensemble
from xaudit.models.verification import VerificationSet
from xaudit.tasks.task import ExplanationTask


class RouteMismatchError(Exception):
    """The weights or trees that were read differ from the model on a task's inputs."""


def encode_for_weights(task: ExplanationTask) -> tuple[FloatArray, FloatArray]:
    """Convert the task's rows and background to the columns that the weights multiply.

    Args:
        task: A task whose model has linear weights.

    Returns:
        The rows, of shape (row_count, column_count), and the background, of shape
        (background_count, column_count).

    Raises:
        RouteMismatchError: If the weights differ from the model on one of them.
    """
    weights = find_linear_weights(task.model)
    assert weights is not None
    # A linear function has no branches, so a misread column shows without mixtures.
    verification_set = _build_verification_set(task, slice(None), has_mixtures=False)
    try:
        transformed = task.model.preprocessing_split.transform(verification_set.inputs)
    except (TypeError, ValueError) as error:
        raise RouteMismatchError from error
    if not verification_set.matches_weights(weights, transformed):
        raise RouteMismatchError
    return transformed[: len(task.inputs)], transformed[len(task.inputs) :]


def encode_for_trees(
    task: ExplanationTask, background_indices: IntArray | slice = slice(None)
) -> tuple[FloatArray, FloatArray, IntArray]:
    """Convert the task's rows and baselines to the columns that the trees split on.

    Args:
        task: A task whose model has a tree ensemble.
        background_indices: The background rows to use as baselines.

    Returns:
        The rows, of shape (row_count, column_count); the baselines, of shape
        (baseline_count, column_count); and each node's feature id, of shape (node_count,).

    Raises:
        RouteMismatchError: If the trees differ from the model on a row, a baseline or a mixture.
    """
    split = task.model.preprocessing_split
    ensemble = find_tree_ensemble(task.model, is_probed=False)
    assert ensemble is not None
    verification_set = _build_verification_set(task, background_indices, has_mixtures=True)
    try:
        matrix = ensemble.to_matrix(split.transform(verification_set.inputs))
        matrix = np.ascontiguousarray(matrix, dtype=float)
    except (TypeError, ValueError) as error:
        raise RouteMismatchError from error
    if not verification_set.matches_trees(ensemble, matrix):
        raise RouteMismatchError
    inputs, baselines = np.split(matrix, [len(task.inputs)])
    feature_ids = split.get_feature_ids(task.feature_mask).astype(np.int32)
    return inputs, baselines, feature_ids[ensemble.nodes.column]


def _build_verification_set(
    task: ExplanationTask, background_indices: IntArray | slice, has_mixtures: bool
) -> VerificationSet:
    baselines = task.background.inputs[background_indices]

    def predict_all(mixtures: FloatArray) -> FloatArray:
        background_outputs, outputs = task.model.predict_with_background(task.background, mixtures)
        return np.concatenate([task.outputs, background_outputs[background_indices], outputs])

    return VerificationSet(task.model, task.inputs, baselines, predict_all, has_mixtures)
