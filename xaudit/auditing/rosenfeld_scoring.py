"""The default scorer of D: accuracy, unless a constant prediction would be competitive on it."""

from math import ceil

import numpy as np
from scipy.special import logsumexp, stdtrit

from xaudit.arrays import BoolArray, FloatArray
from xaudit.auditing.statistics import ALPHA
from xaudit.errors import NotApplicableError
from xaudit.models.base import ModelAdapter
from xaudit.surrogates.base import MAX_ROWS
from xaudit.surrogates.performance import Predictions, Scorer, normalize_labels
from xaudit.tasks.task import ExplanationTask

_MAX_MAJORITY_SHARE = 2 / 3
_MIN_RELATIVE_CLASS_SIZE = 0.5  # as a fraction of the mean class size
_MIN_MEAN_CLASS_SIZE = 30  # below this, a class may be that small by chance
_MIN_ERROR_REDUCTION = 0.25  # the fraction of the best constant's errors that the model avoids
_MIN_CLASS_ROWS = 2
_DECIMALS = 10  # of a score, so that rounding errors don't break ties


def select_default_scorer(task: ExplanationTask, labels: np.ndarray | None) -> Scorer:
    """Select R², accuracy or the area under the ROC curve.

    Args:
        task: The model and all rows of X.
        labels: The user's labels of X, of shape (row_count,), if any.

    Returns:
        The AUC if the classes are imbalanced or the model's accuracy is near a constant's.
    """
    default = Scorer(None, task.model)
    if labels is None or task.output_spec.is_regression:
        return default
    subsample = slice(None, None, ceil(len(labels) / MAX_ROWS))
    try:
        labels = normalize_labels(task.model, labels[subsample])
    except NotApplicableError:
        return default
    counts = np.unique(labels, return_counts=True)[1]
    if len(counts) < 2:
        return default
    shares = counts / len(labels)
    has_rare_class = counts.min() < _MIN_RELATIVE_CLASS_SIZE * counts.mean()
    has_rare_class &= counts.mean() >= _MIN_MEAN_CLASS_SIZE
    if shares.max() > _MAX_MAJORITY_SHARE or has_rare_class:
        return AucScorer(task.model)
    predictions = Predictions.from_model(task.model, task.inputs[subsample])
    accuracy = np.mean(predictions.labels == labels)
    # The constants' accuracies range from the smallest share to the largest.
    low = shares.min() * (1 - _MIN_ERROR_REDUCTION)
    high = shares.max() + _MIN_ERROR_REDUCTION * (1 - shares.max())
    return AucScorer(task.model) if low < accuracy < high else default


class AucScorer(Scorer):
    """The area under the ROC curve, averaged over the classes, each against the rest.

    Every constant prediction scores 0.5. Unlike scikit-learn's scorer, it takes raw scores of many
    classes, and skips a class with fewer than two rows.
    """

    def __init__(self, model: ModelAdapter) -> None:
        super().__init__("roc_auc" if model.output_spec.output_count == 2 else "roc_auc_ovr", model)

    def __call__(self, predictions: Predictions, inputs: FloatArray, labels: np.ndarray) -> float:
        placements, is_positive = _compute_placements(predictions, labels)
        return (
            float(placements.mean(axis=0, where=is_positive).mean()) if placements.size else np.nan
        )

    def compute_gap_margin(
        self, first: Predictions, second: Predictions, labels: np.ndarray
    ) -> float:
        """Compute the half-width of the paired interval of DeLong et al. (1988).

        Args:
            first: One predictor's predictions.
            second: Another's, for the same rows.
            labels: True labels from `normalize_labels`, of shape (row_count,).

        Returns:
            The margin of the difference in score; infinite if the score is undefined.
        """
        placements, is_positive = _compute_placements(first, labels)
        if not placements.size:
            return np.inf
        differences = placements - _compute_placements(second, labels)[0]
        counts = is_positive.sum(axis=0)
        side_counts = np.where(is_positive, counts, len(labels) - counts)
        gaps = differences.mean(axis=0, where=is_positive)
        influences = ((differences - gaps) / side_counts).mean(axis=1)
        # One pseudo-observation per class keeps a few tied rows from giving a width of zero.
        variances = (influences**2 @ is_positive + 0.5 / counts**2 / len(counts)) / (1 - 1 / counts)
        variance = variances.sum() + (influences[~is_positive.any(axis=1)] ** 2).sum()
        degrees_of_freedom = variance**2 / (variances**2 / (counts - 1)).sum()  # Welch's
        return float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2) * np.sqrt(variance))


def _compute_log_odds(predictions: Predictions) -> FloatArray:
    """Return each class's log-odds against the rest, which keep extreme probabilities apart."""
    logits = predictions.outputs
    if predictions.are_probabilities:
        logits = np.log(logits.clip(min=np.finfo(float).tiny))
    rest = [logsumexp(np.delete(logits, index, axis=1), axis=1) for index in range(logits.shape[1])]
    return logits - np.column_stack(rest)


def _compute_placements(
    predictions: Predictions, labels: np.ndarray
) -> tuple[FloatArray, BoolArray]:
    """Compute the fraction of rows on the other side of a class that each row is ordered with.

    Returns:
        The fractions and the class membership, each of shape (row_count, scored_class_count).
    """
    scores = _compute_log_odds(predictions)
    is_positive = labels[:, None] == predictions.classes
    counts = is_positive.sum(axis=0)
    is_scored = np.minimum(counts, len(labels) - counts) >= _MIN_CLASS_ROWS
    scores = scores[:, is_scored].round(_DECIMALS)
    is_positive = is_positive[:, is_scored]
    placements = np.empty(scores.shape)
    for index, (class_scores, in_class) in enumerate(zip(scores.T, is_positive.T, strict=True)):
        for side, signed_scores in ((in_class, class_scores), (~in_class, -class_scores)):
            others = np.sort(signed_scores[~side])
            lower_counts = np.searchsorted(others, signed_scores[side])
            upper_counts = np.searchsorted(others, signed_scores[side], "right")
            placements[side, index] = (lower_counts + upper_counts) / (2 * len(others))
    return placements, is_positive
