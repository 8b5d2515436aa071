"""Validation and conversion of the dict that a model's `explain_predictions` returns."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.adapters.arrays import predict_on_all_scales, reorder_columns
from xaudit.explainers.adapters.base_values import convert_base_values
from xaudit.explainers.adapters.single_column import switch_class
from xaudit.explainers.completeness import sums_to_scores
from xaudit.formatting import format_list
from xaudit.models.output_spec import BINARY_OUTPUT_HINT
from xaudit.models.outputs import PROBABILITY_TOLERANCE, call_user_function
from xaudit.results.explanation import MEANINGS, Explanation, Meaning, OutputScale
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error

if TYPE_CHECKING:
    from xaudit.models.estimators.final_estimator import FinalEstimator

METHOD_NAME = "explain_predictions"

_REQUIRED_KEYS = ("values", "meaning", "scale")
_KEYS = (*_REQUIRED_KEYS, "base_values")
_SCALES = ("logit", "probability", "raw")


def read_explanation(
    explain_inputs: Callable[[FloatArray], Any], final: FinalEstimator | None, task: ExplanationTask
) -> Explanation:
    """Call a model's `explain_predictions`, and convert the result.

    Args:
        explain_inputs: Calls that method for encoded rows.
        final: The last step, if the method belongs to it; None if it reads the columns of X.
        task: The rows and targets.

    Returns:
        The values of the task's features and targets, on the declared scale.
    """
    result = call_user_function(explain_inputs, task.inputs)
    _check_keys(result)
    meaning = result["meaning"]
    model = task.model.with_scale(_resolve_scale(result["scale"], task))
    task = task.select_rows(slice(None), model=model)
    column_count = task.inputs.shape[1] if final is None else len(final.feature_ids)
    values = _convert_values(result["values"], meaning, task, column_count)
    if isinstance(result["values"], pd.DataFrame):
        expected_names = task.codec.element_names
        if final is not None and final.transformers:
            expected_names = getattr(final.estimator, "feature_names_in_", ())
        values = reorder_columns(values, tuple(result["values"].columns), expected_names)
    has_output_axis = values.ndim == 3
    if has_output_axis:
        values = task.target.compute_scores(values)
    base_values = result.get("base_values")
    if base_values is not None:
        base_values = convert_base_values(base_values, task, has_output_axis)
    explanation = task.build_explanation(
        _aggregate_columns(values, meaning, task, final), meaning, base_values=base_values
    )
    is_second_class = not has_output_axis and task.output_spec.has_complementary_outputs
    if base_values is not None:
        _check_declared_output(explanation, task.with_target(1) if is_second_class else task)
    return switch_class(explanation, task.output_indices == 0) if is_second_class else explanation


def _check_keys(result: Any) -> None:
    if not isinstance(result, Mapping):
        raise InputError(
            f"{METHOD_NAME} returned a {type(result).__name__}, but must return a dict with the "
            f"keys {format_list(_REQUIRED_KEYS)}."
        )
    for key in result:
        if key not in _KEYS:
            raise build_unknown_error(f"key in the result of {METHOD_NAME}:", key, _KEYS)
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in result]:
        raise InputError(
            f"The result of {METHOD_NAME} lacks {format_list(missing_keys)}. Return all of "
            f"{format_list(_REQUIRED_KEYS)}."
        )
    for key, choices in {"meaning": MEANINGS, "scale": _SCALES}.items():
        if result[key] not in choices:
            raise build_unknown_error(
                f"{key} in the result of {METHOD_NAME}:", result[key], choices
            )
    if result.get("base_values") is not None and result["meaning"] != "contribution":
        raise InputError(
            f"{METHOD_NAME} returned base_values with the meaning {result['meaning']!r}, but only "
            "contributions add up from a base value. Leave out base_values."
        )


def _resolve_scale(declared: str, task: ExplanationTask) -> OutputScale:
    """Return the model's output scale that `declared` names, or raise if it has none."""
    output_spec = task.output_spec
    scale: OutputScale = "probability" if declared == "probability" else "raw"
    if output_spec.is_regression and declared != "raw":
        remedy = f"Declare 'raw'. {BINARY_OUTPUT_HINT}"
    elif scale in output_spec.available_scales:
        return scale
    elif scale == "raw":
        remedy = "Give an estimator a decision_function, or return logits from a module."
    else:
        remedy = "Give the estimator a predict_proba."
    raise InputError(
        f"{METHOD_NAME} declares the scale {declared!r}, but this {output_spec.task} model "
        f"returns only its {output_spec.describe_scale(output_spec.available_scales[0])}. {remedy}"
    )


def _convert_values(
    returned: Any, meaning: Meaning, task: ExplanationTask, column_count: int
) -> FloatArray:
    """Validate values, and return them as (row_count, column_count), or with an output axis."""
    try:
        values = to_numpy(returned).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{METHOD_NAME} returned values that aren't an array of numbers ({error})."
        ) from error
    shape = (len(task.inputs), column_count)
    shapes: list[tuple[int, ...]] = [(*shape, task.output_spec.output_count)]
    if meaning == "importance" or _has_one_score(task):
        shapes.append(shape)
    if values.shape not in shapes:
        raise InputError(
            f"{METHOD_NAME} returned values of shape {values.shape}, but "
            f"{' or '.join(map(str, shapes))} is expected. Return one value per row and column, "
            "with a last axis over the outputs if the model has several independent ones."
        )
    if meaning == "importance" and (values < 0).any():
        raise InputError(
            f"{METHOD_NAME} returned importances as low as {values.min():.3g}, but none may be "
            "negative. Declare signed values as 'contribution' or 'sensitivity'."
        )
    return values


def _has_one_score(task: ExplanationTask) -> bool:
    """Return whether the last output determines all outputs, which two free logits don't."""
    output_spec = task.output_spec
    if not output_spec.has_complementary_outputs:
        return output_spec.output_count == 1
    expected_sum = int(output_spec.scale == "probability")
    return np.allclose(task.outputs.sum(axis=1), expected_sum, atol=PROBABILITY_TOLERANCE)


def _aggregate_columns(
    values: FloatArray, meaning: Meaning, task: ExplanationTask, final: FinalEstimator | None
) -> FloatArray:
    """Convert (row_count, column_count) values to (row_count, feature_count)."""
    if final is None or not final.transformers:
        is_gradient = meaning == "sensitivity"
        aggregate = task.codec.aggregate_gradients if is_gradient else task.feature_mask.aggregate
        return aggregate(values)
    if meaning == "sensitivity":
        raise InputError(
            f"{METHOD_NAME} returned sensitivities per unit of the columns that the pipeline's "
            f"{type(final.transformers[-1]).__name__} outputs, but units of X are expected. Pass "
            "the last step as the model, with the transformed rows."
        )
    return final.aggregate_values(values)


def _check_declared_output(explanation: Explanation, task: ExplanationTask) -> None:
    """Refuse contributions that add up to another scale or class than they are declared for.

    Those that add up to no output are an inexact explanation, which the fidelity check measures.
    """
    if sums_to_scores(explanation, task.prediction):
        return
    output_spec = task.output_spec
    for scale, outputs in predict_on_all_scales(task).items():
        description = output_spec.describe_scale(scale)
        candidates = {description: outputs}
        if output_spec.has_complementary_outputs:
            candidates[f"{description} of the other class"] = outputs[:, ::-1]
        for name, candidate in candidates.items():
            if sums_to_scores(explanation, task.target.compute_scores(candidate)):
                raise InputError(
                    f"The values and base_values of {METHOD_NAME} add up to the {name}, but must "
                    f"add up to the declared {output_spec.describe_scale()}. Declare their scale, "
                    "and explain a binary model's second class."
                )
