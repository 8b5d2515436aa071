"""Conversion of an explainer's result to the form that the user receives."""

from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.data.grid.codec import GridCodec
from xaudit.data.text.codec import TextCodec
from xaudit.data.text.prompt_codec import PromptCodec
from xaudit.models.decision_threshold import DECISION_THRESHOLD_SETTING
from xaudit.models.output_spec import CLASS_LABELS_SETTING
from xaudit.results.explanation import Explanation, TransientReference
from xaudit.spooling import concatenate_blocks, is_spooled, iter_block_slices
from xaudit.tasks.task import ExplanationTask


def finalize_explanation(task: ExplanationTask, explanation: Explanation, X: Any) -> Explanation:
    """Put the features in the user's order, and attach the data, predictions and provenance.

    Args:
        task: The task that was explained.
        explanation: The explainer's result, whose scale and targets may differ from the task's.
        X: The rows as the user passed them.

    Returns:
        The explanation to return or save.
    """
    codec = task.codec
    if explanation.has_input_features and explanation.feature_names == codec.feature_mask.names:
        explanation = explanation.reorder_features(codec.user_feature_names)
    fields = _get_feature_fields(task) if explanation.feature_names == task.feature_names else {}
    if isinstance(codec, PromptCodec):
        continuations = codec.get_continuations(task.inputs)
        fields["target_token_ids"] = tuple(item.token_ids for item in continuations)
    settings = dict(explanation.settings)
    settings.pop(CLASS_LABELS_SETTING, None)
    settings.pop(DECISION_THRESHOLD_SETTING, None)
    settings |= task.target_settings
    if task.output_spec.user_labels:
        settings[CLASS_LABELS_SETTING] = task.output_spec.user_labels
    if task.optional_background is not None:
        settings["background"] = "X" if task.background.inputs is task.inputs else "given"
        settings["background_rows"] = len(task.background)
    return replace(
        explanation,
        prediction=_compute_prediction(task, explanation),
        data=codec.decode_like(task.inputs, X),
        settings=settings,
        task=task.output_spec.task,
        scale_name=task.output_spec.describe_scale(explanation.output),
        target_function=TransientReference(task.model.config.target_function),
        **fields,
    )


def has_own_background(explanation: Explanation) -> bool:
    """Return whether an explanation used no background, or exactly the rows that it holds."""
    settings = explanation.settings
    if "background" not in settings:
        return True
    return settings["background"] == "X" and settings["background_rows"] == len(explanation)


def _compute_prediction(task: ExplanationTask, explanation: Explanation) -> np.ndarray:
    if explanation.output != task.output_spec.scale:
        task = replace(task, model=task.model.with_scale(explanation.output))
    labels = task.target_labels
    explained = explanation.target
    if explained is not None and labels is not None and not np.array_equal(explained, labels):
        task = task.with_target(task.output_spec.get_output_indices(explained))
    return task.prediction


def _get_feature_fields(task: ExplanationTask) -> dict[str, Any]:
    """Return the `words`, `regions` or `layout` field, which locates each feature in a row."""
    codec = task.codec
    if codec.kind == "composite":  # a precomputed result may have had its inputs in another order
        return {"layout": codec.layout, "data_kind": codec.kind}
    if isinstance(codec, TextCodec):
        return {"words": tuple(tuple(filter(None, row)) for row in codec.decode_words(task.inputs))}
    if not isinstance(codec, GridCodec) or task.ungrouped_grid:
        return {}
    if is_spooled(task.inputs):
        blocks = map(task.select_rows, iter_block_slices(task.inputs))
        return {
            "regions": concatenate_blocks(_get_feature_fields(block)["regions"] for block in blocks)
        }
    indices = np.arange(task.feature_count, dtype=np.int32)
    indices = np.broadcast_to(indices, (len(task.inputs), task.feature_count))
    return {"regions": task.feature_mask.expand_to_base(indices)[:, codec.position_ids]}
