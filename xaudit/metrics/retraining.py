"""Fidelity by removing the top features from the training set and retraining."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import compute_ranks, resolve_top_k
from xaudit.metrics.registry import metric
from xaudit.models.retraining import compute_losses
from xaudit.tasks.task import ExplanationTask


@metric("fidelity", "higher", name="remove_and_retrain", cost="retrains", is_row_separable=False)
def remove_and_retrain(case: EvaluationCase, k: float = 0.3) -> FloatArray:
    """The loss after retraining without each row's top k features, minus that without a random k.

    It requires `train=` and `y=`.

    Args:
        k: A feature count if an integer, else a fraction of the features.
    """
    context = case.context
    task = context.task
    retrainer = context.model_variants.require_retrainer()
    retrainer.check_can_train()
    if context.labels is None:
        raise NotApplicableError(
            "remove_and_retrain scores the retrained model on X, but y is None. Pass the labels y."
        )
    if task.lengths is not None:
        raise NotApplicableError(
            "remove_and_retrain needs the same features in every row, but these differ between "
            "rows, as words and superpixels do."
        )
    [training_explanation] = case.explain_tasks([task.with_new_inputs(retrainer.inputs)])
    values = case.normalize_units(np.concatenate([training_explanation.flat, case.values]))
    inputs = np.concatenate([retrainer.inputs, task.inputs])
    rng = context.create_rng("remove and retrain")
    ablations = _remove_top_and_random(task, inputs, values, k, rng)
    training_count = len(retrainer.inputs)
    training_sets = [
        retrainer.training_set._replace(inputs=ablated[:training_count]) for ablated in ablations
    ]
    models = context.model_variants.fit_models(training_sets, task.seed)
    top_losses, random_losses = (
        compute_losses(model, ablated[training_count:], context.labels)
        for model, ablated in zip(models, ablations, strict=True)
    )
    return top_losses - random_losses


def _remove_top_and_random(
    task: ExplanationTask,
    inputs: FloatArray,
    values: FloatArray,
    k: float,
    rng: np.random.Generator,
) -> list[FloatArray]:
    """Return `inputs` without each row's top k features by magnitude, and without a random k."""
    # Sampled baselines, unlike a constant, don't reveal to the new model which were removed.
    baselines = task.background.sample_baselines(task.background.schemes[0], inputs, 1, rng)
    baseline_inputs = baselines.values[baselines.indices[:, 0]]
    ablations = []
    for priorities in (np.abs(values), rng.random(values.shape)):
        is_removed = compute_ranks(priorities) < resolve_top_k(k, values.shape[1])
        is_replaced = task.feature_mask.base.expand(is_removed, False)
        ablations.append(np.where(is_replaced, baseline_inputs, inputs))
    return ablations
