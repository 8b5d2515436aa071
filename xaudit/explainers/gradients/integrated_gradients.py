"""Integrated gradients (Sundararajan et al. 2017) by adaptive quadrature."""

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.baselines import (
    encode_reference,
    get_differentiable_model,
    resolve_baseline,
)
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.gradients.backends import select_path_backend
from xaudit.explainers.registry import is_small_model, register_explainer
from xaudit.formatting import format_list
from xaudit.models.capabilities import Differentiable
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

_CURVE_SEGMENT_COUNT = 64
_COARSE_NODE_COUNT = 16
_MIN_SEGMENT_NODES = 8
_MAX_BISECTION_DEPTH = 20
_MAX_SEGMENTS = 64  # per row and depth


@register_explainer(
    "integrated_gradients", is_default=is_small_model, needs_gradients=True, uses_baseline=True
)
def explain_integrated_gradients(
    task: ExplanationTask,
    baseline: Any = None,
    path: Any = None,
    steps: int = 50,
    tolerance: float = 0.005,
) -> Explanation:
    """Integrate the gradient along a path from a baseline to each row.

    Args:
        task: A task with a differentiable model.
        baseline: The start of the path; see `resolve_baseline`.
        path: Rows to pass through, or a function `(baseline, rows, t) -> rows` of arrays; by
            default a straight line.
        steps: The number of quadrature nodes on the path, before bisection.
        tolerance: A segment is bisected while its sum differs from the score's change by more than
            this fraction of the values' total magnitude.

    Returns:
        Contributions, with each row's completeness error as their error.
    """
    check_integer("steps", steps)
    check_positive("tolerance", tolerance)
    node_count = steps
    if task.relative_tolerance:  # segments on which fewer nodes are inaccurate are still bisected
        node_count = min(node_count, _COARSE_NODE_COUNT)
    model = get_differentiable_model(task)
    baselines, reference = resolve_baseline(task, baseline)
    check_gradients(task, baselines)
    waypoints = _compute_waypoints(task, baselines, path)
    waypoints = [task.codec.restore_fixed(waypoint, task.inputs) for waypoint in waypoints]
    vertices = [baselines, *waypoints, task.inputs]
    scores = [task.predict_scores(vertex) for vertex in vertices[:-1]] + [task.prediction]
    if len(vertices) > 2:
        node_count = max(node_count // (len(vertices) - 1), _MIN_SEGMENT_NODES)
    values = np.zeros((len(task.inputs), task.feature_mask.base.feature_count))
    for endpoints, endpoint_scores in zip(pairwise(vertices), pairwise(scores), strict=True):
        values += _integrate_segment(task, endpoints, endpoint_scores, node_count, tolerance)
    errors = np.abs(values.sum(axis=1) - (scores[-1] - scores[0]))
    max_errors = max(0.1, 2 * tolerance) * np.abs(values).sum(axis=1)
    is_incomplete = errors > max_errors + model.estimate_rounding_error(scores[0], scores[-1])
    if is_incomplete.any():
        raise InputError(
            f"In row {format_list(np.flatnonzero(is_incomplete))} the gradients don't add up to "
            f"the output's change, by up to {errors[is_incomplete].max():.3g}: the output jumps "
            "along the path, or the model blocks gradients. Use 'shap'."
        )
    return task.build_explanation(
        values, base_values=scores[0], error=errors[:, None], reference=reference
    )


def _compute_waypoints(task: ExplanationTask, baselines: FloatArray, path: Any) -> list[FloatArray]:
    """Return the path's inner vertices, each of which broadcasts to the shape of the inputs."""
    if path is None:
        return []
    if not callable(path):
        return list(encode_reference(task, path, "path")[:, None])
    starts = np.broadcast_to(baselines, task.inputs.shape)
    return [
        encode_reference(task, path(starts.copy(), task.inputs.copy(), position), "path")
        for position in np.arange(1, _CURVE_SEGMENT_COUNT) / _CURVE_SEGMENT_COUNT
    ]


def _integrate_segment(
    task: ExplanationTask,
    endpoints: tuple[FloatArray, FloatArray],
    endpoint_scores: tuple[FloatArray, FloatArray],
    node_count: int,
    tolerance: float,
) -> FloatArray:
    """Integrate along one line per row with adaptive bisection: (row_count, feature_count)."""
    model = task.model.require(Differentiable)
    backend = select_path_backend(task)
    starts, ends = (np.broadcast_to(endpoint, task.inputs.shape) for endpoint in endpoints)
    start_scores, end_scores = endpoint_scores
    row_count = len(starts)
    row_indices = np.arange(row_count)  # the row of each remaining segment
    totals = np.zeros((row_count, task.feature_mask.base.feature_count))
    for depth in range(_MAX_BISECTION_DEPTH + 1):
        target = task.target.select_rows(row_indices)
        values = to_numpy(
            backend.attribute_paths(starts, ends, target, *_compute_gauss_legendre(node_count))
        )
        errors = np.abs(values.sum(axis=1) - (end_scores - start_scores))
        magnitudes = np.abs(totals).sum(axis=1)
        magnitudes += np.bincount(row_indices, np.abs(values).sum(axis=1), row_count)
        # The segments' errors partly cancel, so each gets more than an equal share of tolerance.
        max_errors = tolerance * magnitudes[row_indices] / (depth + 1)
        if depth == 0:  # the looser tolerance would accumulate over the segments of a bisection
            max_errors = np.maximum(max_errors, task.relative_tolerance / 3 * magnitudes)
        is_bisected = errors > max_errors + model.estimate_rounding_error(start_scores, end_scores)
        is_bisected &= np.bincount(row_indices)[row_indices] < _MAX_SEGMENTS
        is_bisected &= depth < _MAX_BISECTION_DEPTH
        if depth == 0 and not is_bisected.any():
            return values
        np.add.at(totals, row_indices[~is_bisected], values[~is_bisected])
        if not is_bisected.any():
            break
        row_indices, starts, ends, start_scores, end_scores = (
            array[is_bisected] for array in (row_indices, starts, ends, start_scores, end_scores)
        )
        midpoints = (starts + ends) / 2
        midpoint_scores = task.model.predict_scores(midpoints, task.target.select_rows(row_indices))
        starts = np.concatenate([starts, midpoints])
        ends = np.concatenate([midpoints, ends])
        start_scores = np.append(start_scores, midpoint_scores)
        end_scores = np.append(midpoint_scores, end_scores)
        row_indices = np.tile(row_indices, 2)
    return totals


@cache
def _compute_gauss_legendre(node_count: int) -> tuple[FloatArray, FloatArray]:
    """Return the quadrature nodes and weights on [0, 1], each of shape (node_count,)."""
    nodes, weights = np.polynomial.legendre.leggauss(node_count)
    return (nodes + 1) / 2, weights / 2
