"""Path-dependent TreeSHAP (Lundberg et al., 2020), from the library that trained the trees."""

from dataclasses import replace

import numpy as np

from xaudit.arrays import iter_slices
from xaudit.errors import InputError
from xaudit.explainers.completeness import MAX_RELATIVE_SUM_ERROR, sums_to_scores
from xaudit.explainers.registry import register_explainer
from xaudit.results.explanation import Explanation, OutputScale
from xaudit.tasks.task import ExplanationTask


@register_explainer("tree_shap", kinds=("table",), uses_background=False, determines_scale=True)
def explain_tree_shap(task: ExplanationTask) -> Explanation:
    """Compute the values that a deployed tree explainer gives without background data.

    Args:
        task: The rows to explain, with a tree model, alone or as a pipeline's last step.

    Returns:
        Each feature's sum over its transformed columns, on the scale on which the trees add up.
    """
    from xaudit.models.estimators.contributions import bind_contributions
    from xaudit.models.estimators.final_estimator import FinalEstimator, suggest_wrapped_model

    final = FinalEstimator.from_model(task.model, "'tree_shap'")
    column_count = len(final.feature_ids)
    batch_size = task.model.get_batch_size(8 * column_count * task.output_spec.output_count)
    values = np.empty((len(task.inputs), task.feature_count))
    base_values = np.empty(len(task.inputs))
    try:
        predict_contributions = bind_contributions(final.estimator)
        for batch in iter_slices(len(task.inputs), batch_size):
            inputs = task.inputs[batch]
            contributions = predict_contributions(final.transform_inputs(inputs))
            contributions = contributions.reshape(len(inputs), -1, column_count + 1)
            if contributions.shape[1] == 1 and task.output_spec.has_complementary_outputs:
                contributions = np.hstack([-contributions, contributions])
            selected = contributions[np.arange(len(inputs)), task.output_indices[batch]]
            values[batch] = final.aggregate_values(selected[:, :-1])
            base_values[batch] = selected[:, -1]
    except InputError:
        raise
    except Exception as error:  # each library has its own exception types
        raise InputError(
            f"'tree_shap' got no contributions for this {type(final.estimator).__name__} from its "
            f"library ({type(error).__name__}: {error}). Use 'shap'."
        ) from error
    explanation = task.build_explanation(
        values, base_values=base_values, error=0, reference="the training rows in each tree node"
    )
    with suggest_wrapped_model(task.model):
        return replace(explanation, output=_find_additive_scale(task, explanation))


def _find_additive_scale(task: ExplanationTask, explanation: Explanation) -> OutputScale:
    """Return the first scale, from the task's, on which every row's values sum to its score."""
    output_spec = task.output_spec
    for scale in dict.fromkeys((output_spec.scale, *output_spec.available_scales)):
        model = task.model.with_scale(scale)
        is_task_scale = model is task.model
        scores = (
            task.prediction if is_task_scale else model.predict_scores(task.inputs, task.target)
        )
        if sums_to_scores(explanation, scores):
            return scale
    raise InputError(
        "The library's 'tree_shap' values and their base value add up to none of the model's "
        f"outputs, as they must within a relative error of {MAX_RELATIVE_SUM_ERROR:g}. Use 'shap'."
    )
