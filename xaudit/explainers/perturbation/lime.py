"""LIME for tables (Ribeiro et al. 2016), with and without bins."""

from dataclasses import replace
from functools import partial
from math import sqrt

import numpy as np

from xaudit.data.table.background import TableBackground, ValueDomain
from xaudit.data.table.discretizer import Discretizer
from xaudit.explainers.perturbation.index_columns import find_index_columns
from xaudit.explainers.perturbation.lime_binned import fit_binned_lime
from xaudit.explainers.perturbation.lime_unbinned import fit_unbinned_lime
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import average_repeated_runs
from xaudit.models.capabilities import Differentiable
from xaudit.results.explanation import INDEX_SETTING, INTERCEPT_SETTING, Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive


@register_explainer("lime", kinds=("table",), is_default=True, min_block_rows=256, is_sampled=True)
def explain_lime(
    task: ExplanationTask,
    binned: bool = True,
    samples: int | None = None,
    kernel_width: float | None = None,
    tolerance: float | None = None,
) -> Explanation:
    """Fit a locally weighted linear surrogate around each row.

    Args:
        task: A table task with a background.
        binned: Whether the surrogate's features indicate membership in the row's bins.
        samples: The number of samples per round; the default grows with the feature count.
        kernel_width: The width of the Gaussian kernel; by default 0.75 * sqrt(feature_count).
        tolerance: If set, a row gets further rounds of samples until its error is under this
            fraction of its values' magnitude.

    Returns:
        The contribution of each of the row's bins if `binned`, and otherwise sensitivities per
        unit of each feature, or the effect of keeping a category or an index; with standard errors.
    """
    sample_count = samples
    if sample_count is None:
        sample_count = max(3000 if binned else 5000, 10 * task.feature_count)
    check_integer("samples", sample_count, minimum=task.feature_count + 2)
    if kernel_width is None:
        kernel_width = 0.75 * sqrt(task.feature_count)
    check_positive("kernel_width", kernel_width)
    background = task.background
    assert isinstance(background, TableBackground)
    value_domain: ValueDomain = "real" if task.model.supports(Differentiable) else "integer"
    is_index = find_index_columns(task.model, background)
    is_index_feature = background.feature_mask.aggregate(is_index) > 0
    if binned:
        fit_surrogates = partial(fit_binned_lime, discretizer=Discretizer(background, is_index))
    else:
        fit_surrogates = partial(fit_unbinned_lime, background=background, is_index=is_index)
    explain_once = partial(
        fit_surrogates,
        sample_count=sample_count,
        kernel_width=kernel_width,
        value_domain=value_domain,
    )
    if tolerance is None:
        explanation = explain_once(task)
    else:
        feature_scales = np.where(binned | is_index_feature, 1, background.scale)
        explanation = average_repeated_runs(task, explain_once, tolerance, feature_scales)
    settings = {"samples": sample_count, "kernel_width": kernel_width, INTERCEPT_SETTING: binned}
    if not binned and (is_index & ~background.codec.is_category).any():
        settings[INDEX_SETTING] = True
    return replace(explanation, settings=settings)
