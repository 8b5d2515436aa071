"""Conditional Shapley values: removed features are drawn given the kept ones."""

from dataclasses import replace
from functools import partial

import numpy as np

from xaudit.data.background import CONDITIONAL_SCHEME
from xaudit.data.reference import Reference
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import (
    DEFAULT_SAMPLE_COUNT,
    DEFAULT_TOLERANCE,
    average_over_background,
    check_sampling_options,
)
from xaudit.explainers.shapley.game_solvers import compute_exact_values
from xaudit.explainers.shapley.model_sampling import build_permutation_sampler
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MAX_ENUMERATED_INPUTS = 2**14  # for one explained row; about the cost of sampling
_MIN_BLOCK_ROWS = 24


def _is_sampled(task: ExplanationTask, exact: bool | None = None, **options: object) -> bool:
    if exact is None:
        return 2**task.feature_count * len(task.background) > _MAX_ENUMERATED_INPUTS
    return not exact


def _resolve_reference(task: ExplanationTask, **options: object) -> Reference:
    return Reference.from_scheme(task.background, CONDITIONAL_SCHEME)


@register_explainer(
    "conditional_shap",
    kinds=("table",),
    resolve_reference=_resolve_reference,
    is_sampled=_is_sampled,
    min_block_rows=_MIN_BLOCK_ROWS,
)
def compute_conditional_values(
    task: ExplanationTask,
    exact: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int = DEFAULT_SAMPLE_COUNT,
) -> Explanation:
    """Compute Shapley values that share credit between correlated features.

    Args:
        task: The rows to explain. The dependence between columns is fitted to its background.
        exact: True evaluates all coalitions, False samples them, and None chooses by cost.
        tolerance: The relative standard error at which a row's sampling stops.
        samples: The limit on each row's antithetic permutations.

    Returns:
        Contributions that sum to the prediction minus the background's mean output.
    """
    check_sampling_options(tolerance, samples)
    background = task.background
    if _is_sampled(task, exact):
        build_sampler = partial(build_permutation_sampler, scheme=CONDITIONAL_SCHEME)
        explanation = average_over_background(task, build_sampler, tolerance, samples)
    else:
        game = task.build_background_game(np.arange(len(background)), CONDITIONAL_SCHEME)
        explanation = task.build_explanation(
            compute_exact_values(game), base_values=task.mean_background_score, error=0
        )
    return replace(explanation, reference=f"{background}, given the kept features")
