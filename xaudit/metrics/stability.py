"""Stability of an explanation under a new seed, and across neighbors of the same class."""

from functools import partial
from math import inf

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, safe_divide
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import (
    compute_masked_mean,
    compute_norm,
    compute_relative_change,
    find_top_features,
)
from xaudit.metrics.classification import predict_row_classes
from xaudit.metrics.registry import metric
from xaudit.models.capabilities import HasActivations
from xaudit.validation import check_integer

stability_metric = partial(metric, "stability", "lower", bounds=(0, inf), cost="explains again")


@stability_metric(name="seed_change", bounds=(0, 2**0.5), is_default=True)
def seed_change(case: EvaluationCase) -> FloatArray:
    """The relative change of the values under a different random seed; about 1 if unrelated."""
    return compute_relative_change(
        case.normalize_units(case.values), case.normalize_units(case.explain_with_new_seed())
    )


@stability_metric(name="nearby_change", bounds=(0, 2**0.5), is_default=True)
def nearby_change(case: EvaluationCase) -> FloatArray:
    """The mean relative change of the values under input perturbations; about 1 if unrelated."""
    values = case.normalize_units(case.values)
    changes = [
        compute_relative_change(values, case.normalize_units(neighbor_values))
        for neighbor_values in case.explain_neighbors().swapaxes(0, 1)
    ]
    return compute_masked_mean(np.transpose(changes), _find_valid_neighbors(case))


@stability_metric(name="average_sensitivity")
def average_sensitivity(case: EvaluationCase) -> FloatArray:
    """The mean change of the values under input perturbations, relative to their norm."""
    return compute_masked_mean(_compute_value_changes(case), _find_valid_neighbors(case))


@stability_metric(name="max_sensitivity")
def max_sensitivity(case: EvaluationCase) -> FloatArray:
    """The maximum change of the values under input perturbations, relative to their norm."""
    return _compute_neighbor_max(case, _compute_value_changes(case))


@stability_metric(name="local_lipschitz")
def local_lipschitz(case: EvaluationCase) -> FloatArray:
    """The maximum ratio of the change in the values to the change in the standardized input."""
    values = case.normalize_units(case.values)
    distances = compute_norm(case.normalize_units(case.explain_neighbors()) - values[:, None])
    ratios = safe_divide(distances, _compute_input_distances(case.context))
    return _compute_neighbor_max(case, ratios)


@stability_metric(name="relative_input_stability")
def relative_input_stability(case: EvaluationCase) -> FloatArray:
    """The maximum ratio of the relative changes in the values and in the standardized input."""
    task = case.context.task
    input_norms = compute_norm(task.background.standardize(task.inputs))
    input_changes = safe_divide(_compute_input_distances(case.context), input_norms[:, None])
    return _compute_max_ratio(case, input_changes)


@stability_metric(name="relative_output_stability")
def relative_output_stability(case: EvaluationCase) -> FloatArray:
    """The maximum ratio of the relative changes in the values and in the model's outputs."""
    _, neighbor_outputs, _ = case.context.get_neighbors()
    output_changes = _compute_relative_distances(case.context.task.outputs, neighbor_outputs)
    return _compute_max_ratio(case, output_changes)


@stability_metric(name="relative_representation_stability")
def relative_representation_stability(case: EvaluationCase, layer: str | None = None) -> FloatArray:
    """The maximum ratio of the relative changes in the values and in a hidden layer's activations.

    Args:
        layer: The name of a layer of the torch model; by default the last hidden one.
    """
    task = case.context.task
    model = task.model.require(HasActivations)
    neighbors, _, _ = case.context.get_neighbors()
    neighbor_activations = model.get_activations(neighbors.reshape(-1, *neighbors.shape[2:]), layer)
    activation_changes = _compute_relative_distances(
        model.get_activations(task.inputs, layer),
        neighbor_activations.reshape(*neighbors.shape[:2], -1),
    )
    return _compute_max_ratio(case, activation_changes)


@metric("stability", "higher", name="consistency", bounds=(0, 1), is_row_separable=False)
def consistency(case: EvaluationCase, k: float = 0.25, nearest: int | None = None) -> FloatArray:
    """The probability that another row with a matching explanation has the same predicted class.

    Args:
        k: Explanations match if their top k features and signs are equal. It is a feature count
            if an integer, else a fraction of the features.
        nearest: If set, a row instead matches this many nearest neighbors by their values.
    """
    from sklearn.neighbors import NearestNeighbors

    task = case.context.task
    values = case.normalize_units(case.values)
    classes = predict_row_classes(task)
    if nearest is not None:
        check_integer("nearest", nearest)
        if nearest >= len(values):
            raise NotApplicableError(
                f"nearest must be less than the row count, {len(values)}, not {nearest}."
            )
        _, neighbor_indices = NearestNeighbors(n_neighbors=nearest).fit(values).kneighbors()
        return (classes[neighbor_indices] == classes[:, None]).mean(axis=1)
    top_signs = np.sign(values) * find_top_features(values, k, case.lengths)
    group_ids = np.unique(top_signs, axis=0, return_inverse=True)[1].ravel()
    joint_ids = group_ids * task.output_spec.output_count + classes
    return safe_divide(np.bincount(joint_ids)[joint_ids] - 1, np.bincount(group_ids)[group_ids] - 1)


def _compute_relative_distances(vectors: FloatArray, neighbor_vectors: FloatArray) -> FloatArray:
    """Return the distances to neighbors over each row's norm; shape (row_count, neighbor_count)."""
    distances = compute_norm(neighbor_vectors - vectors[:, None])
    return safe_divide(distances, compute_norm(vectors)[:, None])


def _compute_value_changes(case: EvaluationCase) -> FloatArray:
    """Return the values' relative distances to neighbors; shape (row_count, neighbor_count)."""
    return _compute_relative_distances(
        case.normalize_units(case.values), case.normalize_units(case.explain_neighbors())
    )


@memoize
def _compute_input_distances(context: EvaluationContext) -> FloatArray:
    """Return the standardized distances to neighbors; shape (row_count, neighbor_count)."""
    background = context.task.background
    neighbors, _, _ = context.get_neighbors()
    distances = [
        compute_norm(background.compute_displacement(context.task.inputs, batch) / background.scale)
        for batch in neighbors.swapaxes(0, 1)
    ]
    return np.transpose(distances)


def _find_valid_neighbors(case: EvaluationCase) -> BoolArray:
    """Mark the neighbors that differ from their row and have its predicted class."""
    _, _, has_same_class = case.context.get_neighbors()
    return has_same_class & (_compute_input_distances(case.context) > 0)


def _compute_neighbor_max(case: EvaluationCase, scores: FloatArray) -> FloatArray:
    """Return the maximum of (row_count, neighbor_count) scores over valid neighbors, or NaN."""
    return np.fmax.reduce(np.where(_find_valid_neighbors(case), scores, np.nan), axis=1)


def _compute_max_ratio(case: EvaluationCase, reference_changes: FloatArray) -> FloatArray:
    """Return the maximum over valid neighbors of the values' change over `reference_changes`."""
    return _compute_neighbor_max(case, safe_divide(_compute_value_changes(case), reference_changes))
