"""The terms of linear models and of Explainable Boosting Machines."""

from typing import TYPE_CHECKING

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.adapters.single_column import switch_class
from xaudit.explainers.completeness import sums_to_scores
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

if TYPE_CHECKING:
    from xaudit.models.estimators.final_estimator import FinalEstimator


def read_linear_terms(final: FinalEstimator, task: ExplanationTask) -> Explanation:
    """Multiply each coefficient by its column's distance from the background's mean.

    Without the mean, the reference would be a row of zeros, which a one-hot block never is.
    """
    task = _with_margin_scale(task)
    coefficients = np.atleast_2d(to_numpy(final.estimator.coef_))
    score_indices = _select_score_indices(final, task, len(coefficients))
    background = task.background
    batches = iter_slices(len(background), task.model.get_batch_size(coefficients[0].nbytes))
    total = sum(_transform_to_array(final, background.inputs[batch]).sum(0) for batch in batches)
    offsets = _transform_to_array(final, task.inputs) - total / len(background)
    # One row of coefficients may belong to the last of two outputs.
    mean_scores = task.model.predict_background(background).mean(axis=0)[-len(coefficients) :]
    return _build_explanation(
        final, task, offsets * coefficients[score_indices], mean_scores, reference=background
    )


def read_ebm_terms(final: FinalEstimator, task: ExplanationTask) -> Explanation:
    """Return the scores of `explain_local`, with each interaction divided among its columns."""
    task = _with_margin_scale(task)
    estimator = final.estimator
    terms = np.atleast_3d(estimator.eval_terms(final.transform_inputs(task.inputs)))
    score_indices = _select_score_indices(final, task, terms.shape[2])
    shares = np.zeros((terms.shape[1], len(final.feature_ids)))
    for term_index, column_indices in enumerate(estimator.term_features_):
        shares[term_index, list(column_indices)] = 1 / len(column_indices)
    values = terms[np.arange(len(terms)), :, score_indices] @ shares
    intercepts = np.atleast_1d(estimator.intercept_)
    return _build_explanation(final, task, values, intercepts, reference="the training rows")


def _with_margin_scale(task: ExplanationTask) -> ExplanationTask:
    """Return the task on the scale before the model's link function, if it offers that."""
    from xaudit.models.estimators.links import MARGIN_SCALES

    scale = next(name for name in MARGIN_SCALES if name in task.output_spec.available_scales)
    return task.select_rows(slice(None), model=task.model.with_scale(scale))


def _transform_to_array(final: FinalEstimator, inputs: FloatArray) -> FloatArray:
    return to_numpy(final.transform_inputs(inputs)).astype(float)


def _select_score_indices(
    final: FinalEstimator, task: ExplanationTask, score_count: int
) -> IntArray:
    """Return which of the model's additive scores each row's target is: (row_count,)."""
    output_spec = task.output_spec
    if score_count == output_spec.output_count:
        return task.output_indices
    if score_count == 1 and output_spec.has_complementary_outputs:
        return np.zeros_like(task.output_indices)
    raise InputError(
        f"'intrinsic' needs one additive score per output, but the "
        f"{type(final.estimator).__name__} has {score_count} for {output_spec.output_count} "
        "outputs. Use 'shap'."
    )


def _build_explanation(
    final: FinalEstimator,
    task: ExplanationTask,
    values: FloatArray,
    base_scores: FloatArray,
    reference: object,
) -> Explanation:
    """Sum (row_count, column_count) terms into features, and verify them against the model.

    `base_scores` has one entry per additive score, of which a binary model may have only one.
    """
    base_values = base_scores[_select_score_indices(final, task, len(base_scores))]
    explanation = task.build_explanation(
        final.aggregate_values(values), base_values=base_values, error=0, reference=reference
    )
    if len(base_scores) < task.output_spec.output_count:
        explanation = switch_class(explanation, task.output_indices == 0)
    if not sums_to_scores(explanation, task.prediction):
        raise InputError(
            f"'intrinsic' needs terms that add up to the {task.output_spec.describe_scale()}, but "
            f"those of the {type(final.estimator).__name__} don't. Use 'shap'."
        )
    return explanation
