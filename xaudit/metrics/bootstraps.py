"""Stability over bootstrap samples of the data with small added noise: Rosenfeld's S."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.data.background_factory import build_background
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import compute_mean_tanimoto, compute_ranks
from xaudit.evaluation.standalone import to_explanation
from xaudit.metrics.registry import metric
from xaudit.metrics.sparsity import features_needed
from xaudit.models.base import ModelAdapter
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, check_integer

SIMILARITIES = ("tanimoto", "jaccard")

_MAX_EXPLAINED_ROWS = 50
_MAX_BACKGROUND_ROWS = 20_000
_MAX_TRAINING_ROWS = 20_000  # with more, retraining requires retrain=True
_RETRAINING_REQUIRED_MESSAGE = (
    "The method doesn't depend on the background, so the model must be retrained. Pass "
    "train=(X_train, y_train), and also retrain=True unless it is a table of at most "
    f"{_MAX_TRAINING_ROWS:,} rows."
)


class BootstrapReplicates(NamedTuple):
    """One method's explanations on bootstrap samples.

    Attributes:
        tasks: The task of each sample.
        row_indices: The explained rows of the case, of shape (row_count,).
        values: Shape (bootstrap_count, row_count, feature_count).
    """

    tasks: list[ExplanationTask]
    row_indices: IntArray
    values: FloatArray


@metric(
    "stability",
    "higher",
    name="bootstrap_similarity",
    bounds=(0, 1),
    cost="retrains",
    is_row_separable=False,
)
def bootstrap_similarity(
    case: EvaluationCase,
    similarity: str = "tanimoto",
    bootstraps: int = 5,
    retrain: bool | None = None,
) -> FloatArray:
    """The mean pairwise similarity of the values across noisy bootstrap samples of the data.

    Args:
        similarity: "tanimoto" for the values, or "jaccard" for the sets of features that account
            for 90% of the total magnitude.
        bootstraps: The number of bootstrap samples.
        retrain: Whether to retrain the model on each. By default it is retrained if `train=` is a
            table of at most 20,000 rows.
    """
    if similarity not in SIMILARITIES:
        raise build_unknown_error("similarity", similarity, SIMILARITIES)
    check_integer("bootstraps", bootstraps, minimum=2)
    _, row_indices, values = explain_bootstraps(case, bootstraps, retrain)
    values = case.normalize_units(values)
    if similarity == "jaccard":
        values = np.array([_find_needed_features(replicate) for replicate in values], dtype=float)
    scores = np.full(len(case.values), np.nan)
    scores[row_indices] = compute_mean_tanimoto(values).clip(0, 1)
    return scores


@memoize
def explain_bootstraps(
    case: EvaluationCase, bootstrap_count: int, retrain: bool | None
) -> BootstrapReplicates:
    """Explain a sample of the rows with each of the tasks that `get_bootstrap_tasks` returns."""
    context = case.context
    explainer = case.explainer
    tasks = get_bootstrap_tasks(context, bootstrap_count, retrain)
    is_retrained = has_retrained_models(tasks, context)
    if not is_retrained and not explainer.uses_background:
        raise NotApplicableError(_RETRAINING_REQUIRED_MESSAGE)
    row_indices = np.arange(len(case.values))
    if not explainer.is_external:  # an external explainer always gets the original row count
        permutation = context.create_rng("bootstrap rows").permutation(row_indices)
        row_indices = np.sort(permutation[:_MAX_EXPLAINED_ROWS])
    explanations = case.explain_tasks([task.select_rows(row_indices) for task in tasks])
    values = np.array([explanation.flat for explanation in explanations])
    if not is_retrained and (values == values[0]).all():
        raise NotApplicableError(_RETRAINING_REQUIRED_MESSAGE)
    return BootstrapReplicates(tasks, row_indices, values)


@memoize
def get_bootstrap_tasks(
    context: EvaluationContext, bootstrap_count: int, retrain: bool | None
) -> list[ExplanationTask]:
    """Return the context's task for each noisy bootstrap sample of the background.

    Args:
        context: The task and its training data.
        bootstrap_count: The number of bootstrap samples.
        retrain: Whether each task gets a model that is trained on a noisy bootstrap sample of the
            training set. None retrains if that is possible and the table is small.

    Returns:
        `bootstrap_count` tasks.
    """
    task = context.task
    models = [task.model] * bootstrap_count
    if retrain:
        models = _fit_bootstrap_models(context.root, bootstrap_count)
    elif retrain is None and _has_small_training_table(context):
        with suppress(NotApplicableError):
            models = _fit_bootstrap_models(context.root, bootstrap_count)
    background_inputs = task.background.inputs
    row_count = min(len(background_inputs), _MAX_BACKGROUND_ROWS)
    tasks = []
    for index, model in enumerate(models):
        rng = context.create_rng("bootstrap background", index)
        inputs = _add_noise(context, rng.choice(background_inputs, row_count), rng)
        background = build_background(task.codec, inputs)
        tasks.append(replace(task, model=model, optional_background=background))
    return tasks


def has_retrained_models(tasks: list[ExplanationTask], context: EvaluationContext) -> bool:
    """Return whether `get_bootstrap_tasks` retrained the context's model for `tasks`."""
    return tasks[0].model is not context.task.model


def _has_small_training_table(context: EvaluationContext) -> bool:
    if context.retrainer is None or context.task.codec.kind != "table":
        return False
    return len(context.retrainer.inputs) <= _MAX_TRAINING_ROWS


@memoize
def _fit_bootstrap_models(context: EvaluationContext, model_count: int) -> list[ModelAdapter]:
    model_variants = context.model_variants
    training_sets = []
    for index in range(model_count):
        rng = context.create_rng("bootstrap training", index)
        sample = model_variants.require_retrainer().sample_bootstrap(rng)
        training_sets.append(sample._replace(inputs=_add_noise(context, sample.inputs, rng)))
    return model_variants.fit_models(training_sets, context.derive_seed("bootstrap models"))


def _add_noise(
    context: EvaluationContext, inputs: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Add small noise to each row of `inputs`, unless it changes the row's predicted class."""
    model = context.task.model
    noisy_batches = []
    for batch in iter_slices(len(inputs), model.get_batch_size(inputs[0].nbytes)):
        original = inputs[batch]
        noisy = context.task.background.sample_neighbors(original, 1, context.radius, rng)[:, 0]
        if not model.output_spec.is_regression:
            decisions = model.predict_decisions(original, model.predict(original))
            is_flipped = (decisions != model.predict_decisions(noisy, model.predict(noisy))).any(1)
            noisy[is_flipped] = original[is_flipped]
        noisy_batches.append(noisy)
    return np.concatenate(noisy_batches)


def _find_needed_features(values: FloatArray) -> BoolArray:
    """Mark the features that `features_needed` counts; shape (row_count, feature_count)."""
    needed_counts = features_needed.evaluate(EvaluationCase(to_explanation(values), None))
    return compute_ranks(np.abs(values)) < needed_counts[:, None]
