"""Global feature importance: by permutation, or as the mean magnitude of local attributions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.explainers.api import method
from xaudit.explainers.registry import register_explainer
from xaudit.random_state import create_rng
from xaudit.results.global_explanations import Summary
from xaudit.surrogates.performance import Predictions, Scorer, normalize_labels
from xaudit.tasks.labels import read_labeled_rows
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer


class _PermutationLoss(NamedTuple):
    """The rows to permute, the loss of a permuted copy of them, and a description of both."""

    inputs: FloatArray
    compute: Callable[[FloatArray], float]
    reference: str


@register_explainer("permutation_importance", kinds=("table",))
def explain_permutation_importance(
    task: ExplanationTask,
    repeats: int = 5,
    rows: int = 500,
    labelled: Any = None,
    scorer: Any = None,
) -> Summary:
    """Measure the output's mean absolute change when a feature is permuted among background rows.

    Args:
        task: A table task.
        repeats: The number of permutations per feature.
        rows: The maximum number of background rows to use.
        labelled: A pair `(X, y)`. If set, the importance is the decrease in the model's score on
            these rows instead, or 0 if the score increases.
        scorer: The score for `labelled`.

    Returns:
        One importance per feature, with standard errors.
    """
    check_integer("repeats", repeats, minimum=2)
    if labelled is not None:
        loss = _build_score_loss(task, labelled, scorer)
    elif scorer is None:
        loss = _build_output_loss(task, rows)
    else:
        raise InputError("scorer needs rows to score, but labelled is None. Pass labelled=(X, y).")
    rng = create_rng(task.seed, "permutation importance")
    losses = np.empty((repeats, task.feature_count))
    for repeat in range(repeats):
        permuted = rng.permutation(loss.inputs)
        losses[repeat] = [
            loss.compute(np.where(task.feature_mask.feature_ids == feature, permuted, loss.inputs))
            for feature in range(task.feature_count)
        ]
    return _build_summary(task, losses, loss.reference)


# It is external because `of` may be third-party code.
@register_explainer("mean_attribution", kinds=("table",), is_external=True)
def explain_mean_attribution(task: ExplanationTask, of: Any = "shap", rows: int = 100) -> Summary:
    """Average the magnitude of a local method's values over background rows.

    Args:
        task: A table task with a background.
        of: The local method, in any form that `xaudit.method` accepts.
        rows: The maximum number of background rows to explain.

    Returns:
        One importance per feature, with standard errors.
    """
    explanation = method(of)(_build_background_task(task, rows))
    explanation.check_output_scale(task.output_spec.scale)
    magnitudes = np.abs(explanation.reorder_features(task.feature_names).flat)
    if explanation.meaning == "sensitivity":
        magnitudes = magnitudes * task.background.scale
    reference = f"{len(magnitudes)} background rows, by {explanation.method}"
    return _build_summary(task, magnitudes, reference)


def _build_output_loss(task: ExplanationTask, max_rows: int) -> _PermutationLoss:
    sample = _build_background_task(task, max_rows)

    def compute_loss(permuted: FloatArray) -> float:
        return np.abs(sample.predict_scores(permuted) - sample.prediction).mean()

    return _PermutationLoss(sample.inputs, compute_loss, f"{len(sample.inputs)} background rows")


def _build_score_loss(task: ExplanationTask, labeled_data: Any, scoring: Any) -> _PermutationLoss:
    model, inputs, labels = read_labeled_rows(task.model, labeled_data)
    scorer = Scorer(scoring, model)
    labels = normalize_labels(model, labels)
    baseline_score = scorer(Predictions.from_model(model, inputs), inputs, labels)

    def compute_loss(permuted: FloatArray) -> float:
        return baseline_score - scorer(Predictions.from_model(model, permuted), permuted, labels)

    return _PermutationLoss(inputs, compute_loss, f"{len(inputs)} labelled rows, by {scorer.name}")


def _build_background_task(task: ExplanationTask, max_rows: int) -> ExplanationTask:
    """Sample background rows, targeting the user's single class or else each predicted class."""
    check_integer("rows", max_rows, minimum=2)
    background = task.background
    if len(background) < 2:
        raise InputError(
            f"background has {len(background)} row, but a summary over it needs two rows or more. "
            "Pass background=, usually the training rows."
        )
    row_indices = create_rng(task.seed, "summary rows").permutation(len(background))[:max_rows]
    has_single_target = task.has_explicit_target and len(set(task.output_indices)) == 1
    output_index = task.output_indices[0] if has_single_target else None
    return task.with_new_inputs(background.inputs[row_indices], output_index)


def _build_summary(task: ExplanationTask, samples: FloatArray, reference: str) -> Summary:
    """Give every row the non-negative mean of (sample_count, feature_count) samples."""
    values = np.tile(samples.mean(axis=0).clip(min=0), (len(task.inputs), 1))
    errors = samples.std(axis=0, ddof=1) / len(samples) ** 0.5
    explanation = task.build_explanation(values, "importance", error=errors, reference=reference)
    return Summary(**vars(explanation))
