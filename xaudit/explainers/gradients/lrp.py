"""Layer-wise relevance propagation (Bach et al. 2015), with AttnLRP (Achtibat et al. 2024)."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.explainers.baselines import get_torch_adapter
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.registry import register_explainer
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


@register_explainer("lrp", needs_gradients=True, needs_torch=True, uses_background=False)
def explain_lrp(
    task: ExplanationTask,
    composite: str | None = None,
    epsilon: float = 1e-6,
    gamma: float = 0.25,
    bounds: tuple[float, float] | None = None,
) -> Explanation:
    """Propagate the target score back to the input, by one rule per operation.

    Args:
        task: A task whose model is a torch module.
        composite: The rules for layers with weights. By default "epsilon_gamma" for images,
            volumes and series, and otherwise "epsilon".
        epsilon: The stabilizer of the epsilon rule.
        gamma: The additional weight that the gamma rule gives to supporting contributions.
        bounds: The minimum and maximum of the first layer's input, for the box rule.

    Returns:
        Contributions. Biases keep their share of the score.
    """
    from xaudit.models.pytorch.relevance import compute_relevance
    from xaudit.models.pytorch.relevance_rules import build_composite
    from xaudit.models.pytorch.state import copy_uncompiled

    model = get_torch_adapter(task)
    if composite is None:
        composite = "epsilon_gamma" if task.codec.kind in GRID_KINDS else "epsilon"
    rules = build_composite(composite, epsilon, gamma, bounds)
    check_gradients(task)
    model = model.adapt_clone(copy_uncompiled(model.module))

    def compute_batch_relevance(batch: slice) -> FloatArray:
        return compute_relevance(model, task.inputs[batch], task.target.select_rows(batch), rules)

    batches = model.get_batches(task.inputs)
    relevance = np.concatenate(model.map_batches(compute_batch_relevance, batches))
    return task.build_explanation(
        task.feature_mask.base.aggregate(relevance),
        error=0,
        reference=None if task.codec.kind == "text" else "zeros",
        settings={"composite": composite},
    )
