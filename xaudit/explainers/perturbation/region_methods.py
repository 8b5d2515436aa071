"""SHAP, LIME and occlusion for images, series and text."""

from functools import partial
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.explainers.fixed_inputs import explain_by_fixed_values
from xaudit.explainers.perturbation.regions import (
    build_segment_mask,
    build_tile_mask,
    explain_by_regions,
    resolve_fill_reference,
)
from xaudit.explainers.perturbation.ridge import fit_ridge
from xaudit.explainers.registry import is_small_model, register_explainer, register_variant
from xaudit.explainers.sampling import DEFAULT_TOLERANCE, get_default_sample_count
from xaudit.explainers.shapley.kernel_shap import compute_kernel_shap
from xaudit.explainers.shapley.values import compute_shapley_values
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.random_state import create_rng
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

_KINDS = (*GRID_KINDS, "text", "composite")
_MAX_EXACT_EVALUATIONS = 1024  # per explained row
_LIME_SAMPLES_PER_FEATURE = 10
_MIN_LIME_SAMPLES = 200


def _has_no_gradients(model: ModelAdapter) -> bool:
    return not model.supports(Differentiable)


def _is_occlusion_default(model: ModelAdapter) -> bool:
    return model.codec.kind == "text" or not model.is_large


@register_variant(
    "shap",
    _KINDS,
    is_default=_has_no_gradients,
    is_sampled=True,
    resolve_reference=partial(resolve_fill_reference, averages_background=True),
)
def explain_region_shap(
    task: ExplanationTask,
    regions: int | None = None,
    fill: Any = None,
    exact: bool | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int | None = None,
) -> Explanation:
    """Compute the Shapley values of regions, windows or words.

    Args:
        task: An image, series or text task.
        regions: The approximate number of regions, if the features are pixels or time steps.
        fill: What replaces a removed region; by default each background row in turn.
        exact: Whether to enumerate all coalitions; by default, if there are few.
        tolerance: Sampling stops at an error under this fraction of the values' magnitude.
        samples: The limit on model calls, in antithetic permutations; by default 32, or enough
            to use a small background in full.

    Returns:
        Contributions with standard errors.
    """

    def compute_values(subtask: ExplanationTask) -> Explanation:
        is_cheap = 2**subtask.feature_count * len(subtask.background) <= _MAX_EXACT_EVALUATIONS
        is_exact = is_cheap if exact is None else exact
        sample_count = get_default_sample_count(subtask) if samples is None else samples
        return compute_shapley_values(subtask, is_exact, tolerance, sample_count)

    explain_subtask = partial(explain_by_fixed_values, explain=compute_values)
    region_mask = build_segment_mask(task, regions)
    return explain_by_regions(task, region_mask, fill, explain_subtask, averages_background=True)


@register_variant(
    "kernel_shap",
    _KINDS,
    is_external=True,
    is_sampled=True,
    resolve_reference=resolve_fill_reference,
)
def explain_region_kernel_shap(
    task: ExplanationTask, regions: int | None = None, fill: Any = None, samples: int | None = None
) -> Explanation:
    """Run Kernel SHAP on regions, windows or words, with `samples` coalitions per row."""
    explain_subtask = partial(compute_kernel_shap, samples=samples)
    region_mask = build_segment_mask(task, regions)
    return explain_by_regions(task, region_mask, fill, explain_subtask, uses_threads=False)


@register_variant(
    "lime",
    _KINDS,
    is_default=is_small_model,
    is_sampled=True,
    resolve_reference=resolve_fill_reference,
)
def explain_region_lime(
    task: ExplanationTask,
    regions: int | None = None,
    fill: Any = None,
    samples: int | None = None,
    kernel_width: float = 0.25,
) -> Explanation:
    """Run LIME on regions, windows or words, with the lime package's masks and cosine kernel.

    Args:
        task: An image, series or text task.
        regions: The approximate number of regions, if the features are pixels or time steps.
        fill: What replaces a removed region.
        samples: The number of coalitions; by default ten per region, and at least 200.
        kernel_width: The width of the Gaussian kernel on the cosine distance.

    Returns:
        Contributions with standard errors.
    """
    check_positive("kernel_width", kernel_width)
    explain_subtask = partial(_fit_lime, sample_count=samples, kernel_width=kernel_width)
    return explain_by_regions(task, build_segment_mask(task, regions), fill, explain_subtask)


@register_explainer(
    "occlusion",
    kinds=_KINDS,
    is_default=_is_occlusion_default,
    resolve_reference=resolve_fill_reference,
)
def explain_occlusion(
    task: ExplanationTask, size: int | None = None, fill: Any = None
) -> Explanation:
    """Measure the score's decrease when each word, patch or window is removed (Zeiler 2014).

    Args:
        task: An image, series or text task.
        size: The side of a patch or length of a window, if the features are pixels or time steps.
        fill: What replaces a removed region.

    Returns:
        Contributions without sampling error.
    """
    return explain_by_regions(task, build_tile_mask(task, size), fill, _occlude_features)


def _occlude_features(task: ExplanationTask) -> Explanation:
    scores = _evaluate_coalitions(task, ~np.eye(task.feature_count, dtype=bool))
    return task.build_explanation(task.prediction[:, None] - scores, error=0)


def _fit_lime(task: ExplanationTask, sample_count: int | None, kernel_width: float) -> Explanation:
    feature_count = task.feature_count
    if sample_count is None:
        sample_count = max(_MIN_LIME_SAMPLES, _LIME_SAMPLES_PER_FEATURE * feature_count)
    check_integer("samples", sample_count, minimum=feature_count + 2)
    rng = create_rng(task.seed, "lime")
    uniform_samples = rng.random((sample_count, feature_count))
    if task.codec.kind == "text":  # the number of removed words is uniformly distributed
        removal_counts = rng.integers(1, feature_count + 1, (sample_count, 1))
        coalitions = np.argsort(uniform_samples) >= removal_counts
    else:
        coalitions = uniform_samples < 0.5
    coalitions[0] = True
    packed = np.packbits(coalitions, axis=1)
    keys = packed.view(f"V{packed.shape[1]}").ravel()
    _, unique_indices, inverse_indices = np.unique(keys, return_index=True, return_inverse=True)
    scores = _evaluate_coalitions(task, coalitions[unique_indices])[:, inverse_indices]
    squared_distances = (1 - np.sqrt(coalitions.mean(axis=1))) ** 2
    fits = np.array(
        [fit_ridge(coalitions.T, response, squared_distances, kernel_width) for response in scores]
    )
    return task.build_explanation(
        fits[:, 0, :-1], base_values=fits[:, 0, -1], error=fits[:, 1, :-1]
    )


def _evaluate_coalitions(task: ExplanationTask, coalitions: BoolArray) -> FloatArray:
    """Return (row_count, coalition_count) scores against the subtask's single baseline."""
    return task.build_game(task.background.inputs[:1]).evaluate_coalitions(coalitions)[:, 0]
