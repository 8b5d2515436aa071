"""Deletion curves of a pixel map over patches or superpixels."""

from dataclasses import replace
from functools import partial

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.grid.codec import GRID_KINDS, GridCodec
from xaudit.errors import NotApplicableError
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.registry import metric
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

region_metric = partial(metric, "fidelity", "higher", kinds=GRID_KINDS)


@region_metric(name="region_perturbation")
def region_perturbation(
    case: EvaluationCase, size: int | None = None, scheme: str | None = None
) -> FloatArray:
    """The mean drop in output as patches are removed, most relevant first (Samek et al. 2017).

    Args:
        size: The side length of a patch, in pixels or time steps; None for the default.
        scheme: The removal scheme; None for the default.
    """
    return _compute_mean_drop(case, _get_patch_context(case.context, size), scheme)


@region_metric(name="irof", bounds=(-np.inf, 1))
def irof(case: EvaluationCase, count: int | None = None, scheme: str = "mean") -> FloatArray:
    """The mean relative drop in probability as superpixels are removed, most relevant first.

    This is the iterative removal of features of Rieger and Hansen (2020).

    Args:
        count: The number of superpixels; None for the default.
        scheme: The removal scheme.
    """
    region_context = _get_superpixel_context(case.context, count)
    return _compute_mean_drop(case, region_context, scheme) / region_context.task.prediction


def _compute_mean_drop(
    case: EvaluationCase, region_context: EvaluationContext, scheme: str | None
) -> FloatArray:
    """Return the (row_count,) areas over the deletion curve of the context's regions."""
    values = case.values if case.meaning == "contribution" else np.abs(case.values)
    region_mask = region_context.task.feature_mask
    if region_mask is not case.context.task.feature_mask:
        values = region_mask.average_base(values)
    drops = deletion_curves.compute_curves(
        region_context, values, "contribution", scheme, curve_count=1
    )
    return deletion_curves.compute_area(region_context, drops[0])


@memoize
def _get_patch_context(context: EvaluationContext, patch_size: int | None) -> EvaluationContext:
    codec = _get_ungrouped_codec(context.task, "size", patch_size)
    if codec is None:
        return context
    feature_mask = codec.build_tiles(context.shape[0], patch_size)
    return context.with_task(context.task.select_rows(slice(None), feature_mask=feature_mask))


@memoize
def _get_superpixel_context(
    context: EvaluationContext, region_count: int | None
) -> EvaluationContext:
    task = context.task
    if "probability" not in task.output_spec.available_scales:
        raise NotApplicableError(
            "irof is relative to a probability, but the model has none, as for a regression. "
            "Use region_perturbation."
        )
    codec = _get_ungrouped_codec(task, "count", region_count)
    feature_mask = task.feature_mask if codec is None else codec.segment(task.inputs, region_count)
    model = task.model.with_scale("probability")
    return context.with_task(replace(task, model=model, feature_mask=feature_mask))


def _get_ungrouped_codec(
    task: ExplanationTask, option_name: str, option_value: int | None
) -> GridCodec | None:
    """Validate the region option; return the codec, or None if the features are already regions."""
    if option_value is not None:
        check_integer(option_name, option_value)
        if task.ungrouped_grid is None:
            raise NotApplicableError(
                f"{option_name}={option_value} groups single pixels or time steps, but the "
                f"features are already regions. Omit {option_name}=."
            )
    return task.ungrouped_grid
