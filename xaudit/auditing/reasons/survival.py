"""How often a reason remains one after the model is retrained on a bootstrap sample."""

from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.auditing.reasons.estimation import compute_contributions
from xaudit.auditing.reasons.ranks import ReasonRanking
from xaudit.data.table.codec import TableCodec
from xaudit.evaluation.model_variants import ModelVariants
from xaudit.execution.executor import Executor
from xaudit.execution.progress import collect_with_eta
from xaudit.explainers.registry import Explainer
from xaudit.models.base import ModelAdapter
from xaudit.models.retraining import LabeledInputs, Retrainer
from xaudit.random_state import create_rng, derive_seed
from xaudit.tasks.task import ExplanationTask


def fit_bootstrap_models(retrainer: Retrainer, model_count: int, seed: int) -> list[ModelAdapter]:
    """Fit one model to each bootstrap sample, after checking that retraining is faithful."""
    training_sets = [
        _restore_categories(retrainer.sample_bootstrap(create_rng(seed, "refit", index)), retrainer)
        for index in range(model_count)
    ]
    variants = ModelVariants(retrainer.model, retrainer, 0, seed, Executor())
    return variants.fit_models(training_sets, derive_seed(seed, "refits"))


def measure_survival(
    task: ExplanationTask, explainer: Explainer, models: list[ModelAdapter], reason_ids: IntArray
) -> FloatArray:
    """Measure the share of models for which each reason is among its row's reasons.

    Args:
        task: The rows, whose targets and background all models share.
        explainer: The method. It runs once for each model, at its own precision.
        models: The retrained models.
        reason_ids: The original model's reasons, of shape (row_count, top_k).

    Returns:
        Shares of shape (row_count, top_k).
    """

    def find_survivors(model: ModelAdapter) -> np.ndarray:
        values = compute_contributions(replace(task, model=model), explainer).flat
        refit_ids = ReasonRanking.from_exact_values(values, reason_ids.shape[1]).reason_ids
        return (reason_ids[..., None] == refit_ids[:, None]).any(axis=2)

    return np.mean(collect_with_eta(map(find_survivors, models), len(models)), axis=0)


def _restore_categories(sample: LabeledInputs, retrainer: Retrainer) -> LabeledInputs:
    """Append a training row for each category that the sample lost, which an encoder may reject."""
    codec = retrainer.model.codec
    assert isinstance(codec, TableCodec)
    is_needed = np.zeros(len(retrainer.inputs), dtype=bool)
    for index in np.flatnonzero(codec.is_category):
        codes, first_indices = np.unique(
            np.nan_to_num(retrainer.inputs[:, index], nan=-1), return_index=True
        )
        is_lost = ~np.isin(codes, np.nan_to_num(sample.inputs[:, index], nan=-1))
        is_needed[first_indices[is_lost]] = True
    weights = sample.sample_weight
    if weights is not None and retrainer.sample_weight is not None:
        weights = np.concatenate([weights, retrainer.sample_weight[is_needed]])
    return LabeledInputs(
        np.concatenate([sample.inputs, retrainer.inputs[is_needed]]),
        np.concatenate([sample.labels, retrainer.labels[is_needed]]),
        weights,
    )
