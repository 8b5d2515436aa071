"""Interventional Shapley values, by the cheapest route that suits the model."""

from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray, sum_by_id
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import (
    DEFAULT_SAMPLE_COUNT,
    DEFAULT_TOLERANCE,
)
from xaudit.explainers.shapley.game_solvers import compute_exact_values
from xaudit.explainers.shapley.model_sampling import estimate_shapley_values
from xaudit.explainers.shapley.verified_inputs import (
    RouteMismatchError,
    encode_for_trees,
    encode_for_weights,
)
from xaudit.models.capabilities import find_linear_weights, find_tree_ensemble
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MAX_ENUMERATED_INPUTS = 2**16  # model inputs for one explained row
# Work is tree nodes times background rows. Exact values are fast up to this total,
_MAX_ENSEMBLE_WORK = 2**31
# and no slower than sampled ones up to this work per tree.
_MAX_TREE_WORK = 2**25
# The linear and tree routes prepare the background once for all rows of a block.
_MIN_BLOCK_ROWS_BY_ROUTE = {"linear": 1024, "trees": 1024, "sampled trees": 128}
_MIN_BLOCK_ROWS = 24


def _select_route(task: ExplanationTask, exact: bool | None, is_probed: bool = True) -> str:
    """Select a route. One that reads the model's structure verifies it on the task's rows."""
    if exact is False:
        return "sampled"
    if find_linear_weights(task.model) is not None:
        return "linear"
    if (ensemble := find_tree_ensemble(task.model, is_probed)) is not None:
        max_work = max(_MAX_ENSEMBLE_WORK, _MAX_TREE_WORK * len(ensemble.roots))
        is_cheap = len(ensemble.nodes.left) * len(task.background) <= max_work
        return "trees" if exact or is_cheap else "sampled trees"
    return _select_general_route(task, exact)


def _select_general_route(task: ExplanationTask, exact: bool | None) -> str:
    baseline_count = sum(len(inputs) for _, inputs in task.background.weighted_subsets)
    is_cheap = 2**task.feature_count * baseline_count <= _MAX_ENUMERATED_INPUTS
    return "all coalitions" if exact or is_cheap else "sampled"


def _is_sampled(task: ExplanationTask, exact: bool | None = None, **options: object) -> bool:
    route = _select_route(task, exact)
    try:
        if route == "linear":
            encode_for_weights(task)
        elif route == "trees":
            encode_for_trees(task)
    except RouteMismatchError:
        route = _select_general_route(task, exact)
    return route.startswith("sampled")


def _get_min_block_rows(task: ExplanationTask, exact: bool | None = None, **options: object) -> int:
    return _MIN_BLOCK_ROWS_BY_ROUTE.get(_select_route(task, exact), _MIN_BLOCK_ROWS)


@register_explainer(
    "shap", is_default=True, min_block_rows=_get_min_block_rows, is_sampled=_is_sampled
)
def compute_shapley_values(
    task: ExplanationTask,
    exact: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int = DEFAULT_SAMPLE_COUNT,
) -> Explanation:
    """Compute interventional Shapley values against the background.

    Args:
        task: The rows to explain.
        exact: True forces an exact route, False forbids one, and None chooses by cost.
        tolerance: The relative standard error at which a row's sampling stops.
        samples: The limit on each row's model calls, in antithetic permutations of
            2 * (feature_count - 1) calls.

    Returns:
        Contributions, with the route in `settings["route"]`.
    """
    if exact is False:
        task = task.select_rows(slice(None), is_black_box=True)
    try:
        route = _select_route(task, exact, is_probed=False)
        return _explain_by_route(task, route, tolerance, samples)
    except RouteMismatchError:
        return _explain_by_route(task, _select_general_route(task, exact), tolerance, samples)


def _explain_by_route(
    task: ExplanationTask, route: str, tolerance: float, samples: int
) -> Explanation:
    if route == "sampled":
        explanation = estimate_shapley_values(task, tolerance, samples)
    elif route == "sampled trees":
        from xaudit.explainers.shapley.tree_sampling import estimate_tree_values

        explanation = estimate_tree_values(task, tolerance, samples)
    else:
        explanation = task.build_explanation(
            _solve_exactly(task, route),
            base_values=task.mean_background_score,
            error=0,
            reference=task.background,
        )
    return replace(explanation, settings={"route": route})


def _solve_exactly(task: ExplanationTask, route: str) -> FloatArray:
    if route == "linear":
        return compute_linear_values(task)
    if route == "trees":
        from xaudit.explainers.shapley.tree_exact import ExactTreeSolver

        return ExactTreeSolver(task).compute_values()
    subsets = task.background.weighted_subsets
    return np.sum(
        [weight * compute_exact_values(task.build_game(inputs)) for weight, inputs in subsets],
        axis=0,
    )


def compute_linear_values(task: ExplanationTask) -> FloatArray:
    """Compute the (row_count, feature_count) values of a model that has linear weights."""
    split = task.model.preprocessing_split
    weights = find_linear_weights(task.model)
    assert weights is not None
    inputs, baselines = encode_for_weights(task)
    column_values = (inputs - baselines.mean(axis=0)) * weights.T[task.output_indices]
    return sum_by_id(column_values, split.get_feature_ids(task.feature_mask), task.feature_count)
