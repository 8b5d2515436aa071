"""Pairwise interventional Shapley interaction values, by the cheapest route for the model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray, iter_slices
from xaudit.errors import InputError
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import DEFAULT_TOLERANCE, check_sampling_options
from xaudit.explainers.shapley.pair_solvers import enumerate_pair_values, estimate_pair_values
from xaudit.explainers.shapley.values import compute_linear_values, compute_shapley_values
from xaudit.explainers.shapley.verified_inputs import (
    RouteMismatchError,
    encode_for_trees,
    encode_for_weights,
)
from xaudit.models.capabilities import find_linear_weights, find_tree_ensemble
from xaudit.results.explanation import Explanation
from xaudit.results.interactions import build_interaction_values, build_matrices
from xaudit.tasks.task import ExplanationTask

_MAX_VALUE_COUNT = 2**26  # 512 MiB
_MAX_SAMPLED_FEATURES = 200
_MAX_ENUMERATED_FEATURES = 16
_MAX_ENUMERATED_INPUTS = 2**17  # model inputs for one explained row
_MAX_BATCH_VALUES = 2**22
_DEFAULT_SAMPLE_COUNT = 256
_MIN_BLOCK_ROWS = 1024  # the exact routes prepare the background once for all rows of a block


def _solve_by_route[Result](
    task: ExplanationTask, exact: bool | None, solve: Callable[[ExplanationTask, str], Result]
) -> Result:
    """Call `solve` with the cheapest route, and with a general one after a `RouteMismatchError`."""
    if exact is not False:
        with suppress(RouteMismatchError):
            if find_linear_weights(task.model) is not None:
                return solve(task, "linear")
            if find_tree_ensemble(task.model, is_probed=False) is not None:
                return solve(task, "trees")
    return solve(task, _select_general_route(task, exact))


def _verify_route(task: ExplanationTask, route: str) -> str:
    """Return `route`, unless the weights or trees that it reads differ from the model."""
    if route == "linear":
        encode_for_weights(task)
    elif route == "trees":
        encode_for_trees(task)
    return route


def _select_general_route(task: ExplanationTask, exact: bool | None) -> str:
    feature_count = task.feature_count
    if exact is None:
        baseline_count = sum(len(inputs) for _, inputs in task.background.weighted_subsets)
        is_cheap = 2**feature_count * baseline_count <= _MAX_ENUMERATED_INPUTS
        exact = is_cheap and feature_count <= _MAX_ENUMERATED_FEATURES
    limit = _MAX_ENUMERATED_FEATURES if exact else _MAX_SAMPLED_FEATURES
    if feature_count > limit:
        work = "exact=True evaluates all coalitions" if exact else "sampling evaluates every pair"
        raise InputError(
            f"X has {feature_count:,} features, but for this model and output {work}, which is "
            f"limited to {limit} features. Group columns with features="
            + (", or leave out exact=True." if exact else ", or use 'shap'.")
        )
    return "all coalitions" if exact else "sampled"


def _check_shape(task: ExplanationTask) -> None:
    row_count = len(task.inputs)
    feature_count = task.feature_count
    if feature_count < 2:
        raise InputError("X has 1 feature, but an interaction needs at least 2. Use 'shap'.")
    max_rows = _MAX_VALUE_COUNT // feature_count**2
    if row_count > max_rows:
        raise InputError(
            f"X has {row_count:,} rows and {feature_count:,} features, which give "
            f"{row_count * feature_count**2:,} interaction values, but the limit is "
            f"{_MAX_VALUE_COUNT:,}. Pass at most {max_rows:,} rows at a time, or group columns "
            "with features=."
        )


def _is_sampled(task: ExplanationTask, exact: bool | None = None, **options: object) -> bool:
    return _solve_by_route(task, exact, _verify_route) == "sampled"


def _get_min_block_rows(task: ExplanationTask, **options: object) -> int:
    _check_shape(task)  # each block alone may be within the limit
    return _MIN_BLOCK_ROWS


@register_explainer(
    "shap_interactions",
    kinds=("table",),
    min_block_rows=_get_min_block_rows,
    is_sampled=_is_sampled,
)
def compute_interaction_values(
    task: ExplanationTask,
    exact: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int = _DEFAULT_SAMPLE_COUNT,
) -> Explanation:
    """Divide interventional Shapley values into main effects and pairwise interactions.

    Args:
        task: The rows to explain.
        exact: True forces an exact route, False forbids one, and None chooses by cost.
        tolerance: The relative standard error of the pairs at which a row's sampling stops.
        samples: The limit on each row's samples, of about feature_count² model calls each.

    Returns:
        Contributions with `interaction_values`, and the route in `settings["route"]`.
    """
    _check_shape(task)
    check_sampling_options(tolerance, samples)
    if exact is False:
        task = task.select_rows(slice(None), is_black_box=True)

    def solve(task: ExplanationTask, route: str) -> Explanation:
        if route == "sampled":
            return _estimate_values(task, exact, tolerance, samples)
        return _solve_exactly(task, route)

    return _solve_by_route(task, exact, solve)


def _estimate_values(
    task: ExplanationTask, exact: bool | None, tolerance: float, samples: int
) -> Explanation:
    shapley = compute_shapley_values(task, exact, tolerance)
    assert shapley.error is not None
    tolerance = max(tolerance, task.relative_tolerance)
    pairs = estimate_pair_values(task, shapley.values, tolerance, samples)
    return replace(
        shapley,
        interaction_values=build_interaction_values(shapley.values, pairs.values),
        interaction_error=build_matrices(
            np.hypot(shapley.error, pairs.sum_errors / 2), pairs.errors
        ),
        settings={"route": "sampled"},
    )


def _solve_exactly(task: ExplanationTask, route: str) -> Explanation:
    """Solve batches of rows, so that only the result's memory grows with their number."""
    shape = (len(task.inputs), task.feature_count, task.feature_count)
    values = np.empty(shape[:2])
    matrices = np.empty(shape)
    for batch in iter_slices(len(values), _MAX_BATCH_VALUES // task.feature_count**2):
        is_whole = batch == slice(0, len(values))
        values[batch], pair_values = _solve_rows(
            task if is_whole else task.select_rows(batch), route
        )
        matrices[batch] = build_interaction_values(values[batch], pair_values)
    errors = np.zeros(shape)
    matrices.flags.writeable = errors.flags.writeable = False  # the explanation then copies neither
    explanation = task.build_explanation(
        values,
        base_values=task.mean_background_score,
        error=0,
        reference=task.background,
        settings={"route": route},
    )
    return replace(explanation, interaction_values=matrices, interaction_error=errors)


def _solve_rows(task: ExplanationTask, route: str) -> tuple[FloatArray, FloatArray]:
    """Return the (row_count, feature_count) values and the (row_count, pair_count) indices."""
    if route == "all coalitions":
        return enumerate_pair_values(task)
    pair_count = task.feature_count * (task.feature_count - 1) // 2
    if route == "linear":
        return compute_linear_values(task), np.zeros((len(task.inputs), pair_count))
    from xaudit.explainers.shapley.tree_exact import ExactTreeSolver

    values, pair_values = np.hsplit(
        ExactTreeSolver(task, pair_count).compute_values(), [task.feature_count]
    )
    return values, pair_values
