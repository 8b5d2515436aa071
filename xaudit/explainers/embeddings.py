"""Gradient methods for text, applied at the token embeddings."""

from collections.abc import Callable

import numpy as np

from xaudit.models.capabilities import HasEmbeddings
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


def explain_embeddings(
    task: ExplanationTask, explainer: Callable[[ExplanationTask], Explanation]
) -> Explanation:
    """Explain each token's offset from the baseline token, and sum the tokens into words.

    Args:
        task: A text task whose model implements `HasEmbeddings`.
        explainer: A gradient method.

    Returns:
        An explanation with values of shape (row_count, word_count).
    """
    model = task.model.require(HasEmbeddings)
    values = np.zeros(task.inputs.shape)
    errors = np.zeros(task.inputs.shape)
    base_values = np.zeros(len(task.inputs))
    for group in model.iter_embedding_groups(task.inputs):
        token_task = ExplanationTask(
            group.model,
            group.embeddings,
            task.target.select_rows(group.row_indices),
            group.model.codec.feature_mask,
            None,
            task.seed,
            relative_tolerance=task.relative_tolerance,
        )
        result = explainer(token_task.with_inputs(group.embeddings, group.outputs))
        values[group.row_indices] = np.einsum("rt,rtw->rw", result.flat, group.word_shares)
        if result.error is not None:
            errors[group.row_indices] = result.error.max(axis=1, keepdims=True)
        if result.base_values is not None:
            base_values[group.row_indices] = result.base_values
    return task.build_explanation(
        values,
        # An embedding gradient has a norm, but no direction in which a word could move.
        "importance" if result.meaning == "sensitivity" else result.meaning,
        base_values=None if result.base_values is None else base_values,
        error=None if result.error is None else errors,
        reference=result.reference and f"every token as {model.get_baseline_token()}",
        settings=result.settings,
    )
