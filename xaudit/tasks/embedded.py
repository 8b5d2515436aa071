"""A task whose indices are replaced by their embeddings, between which a straight path exists."""

from dataclasses import replace
from typing import Any

from xaudit.arrays import FloatArray
from xaudit.data.table.background import TableBackground
from xaudit.tasks.task import ExplanationTask


def embed_task(task: ExplanationTask, embeds_background: bool = False) -> ExplanationTask:
    """Return the task over embedded rows, with the same features, targets and outputs.

    Args:
        task: A task whose model `embeds_indices`.
        embeds_background: Whether the result needs a background.
    """
    from xaudit.models.pytorch.embedded_indices import EmbeddedAdapter, EmbeddedCodec

    model: Any = task.model
    codec: Any = EmbeddedCodec(model, task.inputs, task.optional_background)
    feature_mask = codec.feature_mask
    if task.feature_mask.is_per_row:
        feature_mask = replace(task.feature_mask, parent=feature_mask)
    background = None
    if embeds_background and task.optional_background is not None:
        background = TableBackground(codec, codec.embed(task.background.inputs))
    embedded_task = replace(
        task,
        model=EmbeddedAdapter.from_adapter(model, codec),
        feature_mask=feature_mask,
        optional_background=background,
        origin=None,
    )
    return embedded_task.with_inputs(codec.embed(task.inputs), task.outputs)


def embed_with_baselines(
    task: ExplanationTask, baselines: FloatArray
) -> tuple[ExplanationTask, FloatArray]:
    """Embed a task and (baseline_count, *input_shape) baselines, if its model `embeds_indices`."""
    if not task.model.embeds_indices:
        return task, baselines
    embedded_task: Any = embed_task(task)
    return embedded_task, embedded_task.codec.embed(baselines)
