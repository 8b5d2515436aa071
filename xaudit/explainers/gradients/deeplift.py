"""DeepLIFT (Shrikumar et al. 2017) with the rescale rule."""

from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, iter_slices, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.baselines import get_torch_adapter, resolve_baseline
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.registry import register_explainer
from xaudit.formatting import format_list
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MAX_RELATIVE_ERROR = 0.01


@register_explainer(
    "deeplift", is_default=True, needs_gradients=True, needs_torch=True, uses_baseline=True
)
def explain_deeplift(task: ExplanationTask, baseline: Any = None) -> Explanation:
    """Attribute the score's change from a baseline by DeepLIFT's rescale rule.

    Args:
        task: A task whose model is a torch module.
        baseline: The reference input; see `resolve_baseline`.

    Returns:
        Contributions, with each row's completeness error as their error.
    """
    from xaudit.models.pytorch.rules import apply_rescale_rule, compute_dense_multipliers

    model = get_torch_adapter(task)
    baselines, reference = resolve_baseline(task, baseline)
    check_gradients(task, baselines)
    is_native_output = not (model.applies_activation or model.output_spec.has_single_column)

    def compute_multipliers(batch: slice) -> FloatArray:
        inputs = model.to_tensor(task.inputs[batch])
        references = model.to_tensor(baselines[batch] if len(baselines) > 1 else baselines)
        target = task.target.select_rows(batch)
        if model.dense_layers is not None and is_native_output:
            indices = target.output_indices
            return to_numpy(
                compute_dense_multipliers(model.dense_layers, inputs, references, indices)
            )
        forward = apply_rescale_rule(model.forward, references)
        return to_numpy(model.backpropagate(inputs, target, forward))

    batches = iter_slices(len(task.inputs), model.get_batch_size(task.inputs[0].nbytes) // 2)
    multipliers = np.concatenate(model.map_batches(compute_multipliers, batches))
    values = task.feature_mask.base.aggregate(multipliers * (task.inputs - baselines))
    base_values = task.predict_scores(baselines)
    errors = np.abs(values.sum(axis=1) - (task.prediction - base_values))
    rounding_errors = model.estimate_rounding_error(base_values, task.prediction)
    is_incomplete = errors > _MAX_RELATIVE_ERROR * np.abs(values).sum(axis=1) + rounding_errors
    if is_incomplete.any():
        raise InputError(
            f"In row {format_list(np.flatnonzero(is_incomplete))} DeepLIFT's values don't add up "
            f"to the output's change, by up to {errors[is_incomplete].max():.3g}: the model "
            "branches on its input, or hides operations in compiled code. Use "
            "'integrated_gradients' or 'shap'."
        )
    return task.build_explanation(
        values, base_values=base_values, error=errors[:, None], reference=reference
    )
