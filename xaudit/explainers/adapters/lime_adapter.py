"""The lime package's explainers for tables, images and texts, and their results."""

from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from io import StringIO
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.text.codec import TextCodec
from xaudit.errors import InputError
from xaudit.explainers.adapters.arrays import predict_on_all_scales, to_feature_values
from xaudit.formatting import format_list
from xaudit.results.explanation import INTERCEPT_SETTING, Explanation, Meaning, OutputScale
from xaudit.tasks.task import ExplanationTask


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain each row with a lime explainer, passing `options` to `explain_instance`."""
    _check_data_kind(explainer, task)
    model = task.model
    codec = task.codec
    is_regression = task.output_spec.is_regression
    mode = getattr(explainer, "mode", "classification")
    if codec.kind == "table" and (mode == "regression") != is_regression:
        expected_mode = "regression" if is_regression else "classification"
        raise InputError(
            f"The lime explainer has mode={mode!r}, unlike the model. Build it with "
            f"mode={expected_mode!r}."
        )
    if isinstance(codec, TextCodec):
        codec.check_single_texts("The lime package")
    if not is_regression and "probability" in task.output_spec.available_scales:
        model = model.with_scale("probability")

    def predict_samples(samples: Any, output_index: int) -> FloatArray:
        if codec.kind == "image":  # lime repeats a single channel three times
            channel_count = task.inputs.shape[1]
            samples = np.moveaxis(samples, -1, 1).astype(task.inputs.dtype)[:, :channel_count]
        outputs = model.predict(codec.encode(samples) if codec.kind == "text" else samples)
        return outputs[:, [output_index]] if mode == "regression" else outputs

    instances = codec.decode(task.inputs) if codec.kind == "text" else task.inputs.copy()
    if codec.kind == "image":  # lime takes channels last, and defaults to the likeliest classes
        instances = np.moveaxis(instances, 1, -1).astype(float)
        if instances.shape[-1] == 1:
            instances = instances[..., 0]
        options = {"top_labels": None, **options}
    with redirect_stderr(StringIO()):  # lime prints a progress bar per image
        results = [
            explainer.explain_instance(
                instance,
                partial(predict_samples, output_index=index),
                labels=(int(index),),
                **options,
            )
            for instance, index in zip(instances, task.output_indices, strict=True)
        ]
    feature_scales = explainer.scaler.scale_ if codec.kind == "table" else None
    explanation = _build_explanation(results, task, feature_scales)
    return replace(explanation, output=model.output_spec.scale)


def convert_result(result: Any, task: ExplanationTask) -> Explanation:
    """Convert one lime result per row to an explanation of the task."""
    results = list(result) if isinstance(result, list | tuple) else [result]
    if len(results) != len(task.inputs):
        raise InputError(
            f"There are {len(results)} lime results for {len(task.inputs)} rows of X. Pass one "
            "result per row of X."
        )
    return _build_explanation(results, task, None)


def _check_data_kind(instance: Any, task: ExplanationTask) -> None:
    """Raise an `InputError` unless a lime explainer or result is for the task's data kind."""
    class_name = type(instance).__name__
    class_names = f"{class_name} {type(getattr(instance, 'domain_mapper', None)).__name__}"
    data_kind = next((kind for kind in ("text", "image") if kind.title() in class_names), "table")
    if data_kind != task.codec.kind:
        raise InputError(
            f"This lime {class_name} is for {data_kind} data, but X is {task.codec.kind} data. "
            "Use lime's explainer for that kind of data, or the built-in 'lime'."
        )
    if data_kind == "table":
        task.codec.check_numeric("The lime package")


def _build_explanation(
    results: list[Any], task: ExplanationTask, feature_scales: FloatArray | None
) -> Explanation:
    """Combine one result per row. `feature_scales` defaults to the background's."""
    _check_data_kind(results[0], task)
    data_kind = task.codec.kind
    values = np.zeros(task.inputs.shape)
    intercepts = np.zeros(len(results))
    for row_index, result in enumerate(results):
        weights, intercepts[row_index] = _get_target_weights(result, task, row_index)
        if data_kind == "table":
            values[row_index, list(weights)] = list(weights.values())
        elif data_kind == "image":
            values[row_index] = _expand_to_pixels(result.segments, weights) / task.inputs.shape[1]
        else:
            indexed_string = result.domain_mapper.indexed_string
            values[row_index] = _expand_to_words(indexed_string, weights, task, row_index)
    meaning: Meaning = "contribution"
    names = None
    if data_kind == "table":
        domain_mapper = results[0].domain_mapper
        names = [name.partition("=")[0] for name in map(str, domain_mapper.feature_names)]
        if domain_mapper.discretized_feature_names is None:
            meaning = "sensitivity"
            # lime's coefficients are per standard deviation.
            values /= task.background.scale if feature_scales is None else feature_scales
    explanation = task.build_explanation(
        to_feature_values(values, task, meaning, names),
        meaning,
        base_values=intercepts if meaning == "contribution" else None,
        reference="lime's perturbed samples",
        settings={INTERCEPT_SETTING: True},
    )
    return replace(explanation, output=_infer_scale(results[0], task))


def _infer_scale(first_result: Any, task: ExplanationTask) -> OutputScale:
    """Return the scale on which the first row's outputs are closest to those that lime stored."""
    if task.codec.kind == "image":  # the image explainer stores none, and expects probabilities
        return task.output_spec.available_scales[-1]
    stored = getattr(first_result, "predict_proba", getattr(first_result, "predicted_value", 0))
    outputs = predict_on_all_scales(task)
    return min(outputs, key=lambda scale: np.abs(outputs[scale][0] - np.ravel(stored)).max())


def _get_target_weights(
    result: Any, task: ExplanationTask, row_index: int
) -> tuple[dict[int, float], float]:
    """Return the weight of each of lime's features and the intercept, for the row's target."""
    output_index = task.output_indices[row_index]
    # For a regression, lime stores the weights under label 1, and their negatives under 0.
    label = 1 if getattr(result, "mode", "") == "regression" else output_index
    if label in result.local_exp:
        return dict(result.local_exp[label]), result.intercept[label]
    other_label = 1 - label
    if task.output_spec.has_complementary_outputs and other_label in result.local_exp:
        weights = {feature: -weight for feature, weight in result.local_exp[other_label]}
        return weights, 1 - result.intercept[other_label]
    raise InputError(
        f"lime explained class number {format_list(result.local_exp)} in row {row_index}, not the "
        f"target, {output_index}. Call explain_instance with top_labels=1, or pass target=."
    )


def _expand_to_pixels(segments: IntArray, weights: dict[int, float]) -> FloatArray:
    """Divide each segment's weight evenly over its pixels, in the shape of `segments`."""
    areas = np.bincount(segments.ravel()).clip(min=1)
    return (np.array([weights.get(segment, 0) for segment in range(len(areas))]) / areas)[segments]


def _expand_to_words(
    indexed_string: Any, weights: dict[int, float], task: ExplanationTask, row_index: int
) -> FloatArray:
    """Divide lime's single weight for a repeated word evenly over its occurrences."""
    codec = task.codec
    assert isinstance(codec, TextCodec)
    if indexed_string.raw_string() != codec.decode(task.inputs[[row_index]])[0]:
        raise InputError(
            f"lime's result {row_index} is for another text than row {row_index} of X. Pass the "
            "texts that lime explained, in the same order."
        )
    spans = []
    span_values = []
    for feature, weight in weights.items():
        starts = np.atleast_1d(indexed_string.string_position(feature))
        spans += [(start, start + len(indexed_string.word(feature))) for start in starts]
        span_values += [weight / len(starts)] * len(starts)
    return codec.aggregate_spans(task.inputs[row_index], spans, span_values)
