"""Attention rollout (Abnar and Zuidema 2020)."""

import numpy as np

from xaudit.errors import InputError
from xaudit.explainers.baselines import get_torch_adapter
from xaudit.explainers.registry import register_explainer
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


@register_explainer(
    "attention_rollout",
    kinds=("image", "series", "text"),
    needs_gradients=True,
    needs_torch=True,
    uses_background=False,
)
def explain_attention_rollout(task: ExplanationTask, head_fusion: str = "mean") -> Explanation:
    """Compute each token's share of the attention that reaches the output through all layers.

    Args:
        task: A task whose model is a torch transformer.
        head_fusion: The reduction over a layer's heads: "mean", "max" or "min".

    Returns:
        Non-negative importances, which don't depend on the target.
    """
    from xaudit.models.pytorch.attention import compute_attention_rollout
    from xaudit.models.pytorch.continuations import EmbeddingScorer

    model = get_torch_adapter(task)
    if isinstance(model.module, EmbeddingScorer):
        raise InputError(
            "'attention_rollout' has no target, so it can't explain the continuation of a "
            "generative language model. Use method 'lrp' or 'shap'."
        )
    values = compute_attention_rollout(model, task.inputs, head_fusion)
    if task.codec.kind != "text":
        element_values = np.broadcast_to(values / task.inputs.shape[1], task.inputs.shape)
        values = task.feature_mask.base.aggregate(element_values)
    return task.build_explanation(values, "importance", error=0)
