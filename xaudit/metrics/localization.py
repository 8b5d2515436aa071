"""Concentration of the values inside a ground-truth mask: an object, or a text's rationale.

A feature is inside the mask if any of its elements is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy

from xaudit.arrays import BoolArray, FloatArray, IntArray, safe_divide
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.evaluation.alignment import align_values
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import resolve_top_k
from xaudit.metrics.registry import metric

localization_metric = partial(
    metric,
    "localisation",
    "higher",
    bounds=(0, 1),
    cost="values only",
    kinds=(*GRID_KINDS, "text"),
    explains=("attribution",),
    is_default=True,
)


@localization_metric(name="pointing_game")
def pointing_game(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The indicator that the highest value is inside the ground-truth mask.

    Args:
        other: One mask per row, or one for all rows.
    """
    return top_k_intersection.evaluate(case, other=other, k=1)


@localization_metric(name="top_k_intersection")
def top_k_intersection(case: EvaluationCase, other: Any = None, k: float = 0.1) -> FloatArray:
    """The fraction of the k highest values that are inside the ground-truth mask.

    Args:
        other: One mask per row, or one for all rows.
        k: A feature count if an integer, else a fraction of the features.
    """
    resolve_top_k(k, case.values.shape[1])  # validates k before it is capped for shorter rows

    def compute_scores(values: FloatArray, mask: BoolArray) -> FloatArray:
        top_count = resolve_top_k(min(k, values.shape[1]), values.shape[1])
        return _compute_top_precision(values, mask, np.full(len(values), top_count))

    return _score_against_mask(case, other, compute_scores)


@localization_metric(name="relevance_rank")
def relevance_rank(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The fraction of the n highest values that are inside a ground-truth mask of n features.

    Args:
        other: One mask per row, or one for all rows.
    """
    return _score_against_mask(
        case, other, lambda values, mask: _compute_top_precision(values, mask, mask.sum(axis=1))
    )


@localization_metric(name="relevance_mass")
def relevance_mass(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The fraction of the total magnitude that is inside the ground-truth mask.

    Args:
        other: One mask per row, or one for all rows.
    """
    return _score_against_mask(
        case, other, lambda values, mask: _compute_mass_fraction(np.abs(values), mask)
    )


@localization_metric(name="focus")
def focus(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The fraction of the total positive attribution that is inside the ground-truth mask.

    Args:
        other: One mask per row, or one for all rows. For mosaics, the target class's tiles.
    """
    return _score_against_mask(
        case, other, lambda values, mask: _compute_mass_fraction(values.clip(min=0), mask)
    )


@localization_metric(name="localisation_auc")
def localisation_auc(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The probability that a feature inside the mask has a higher value than one outside (AUC).

    Args:
        other: One mask per row, or one for all rows.
    """
    return _score_against_mask(case, other, _compute_auc)


def _score_against_mask(
    case: EvaluationCase, other: Any, compute_scores: Callable[[FloatArray, BoolArray], FloatArray]
) -> FloatArray:
    """Apply `compute_scores(values, mask)` without padding. An empty mask scores NaN."""
    # The sign of a sensitivity is a direction, so only its magnitude indicates relevance.
    values = case.values if case.meaning == "contribution" else np.abs(case.values)
    mask = align_values(case.explanation, other) > 0
    return np.where(mask.any(axis=1), case.apply_unpadded(compute_scores, values, mask), np.nan)


def _compute_top_precision(values: FloatArray, mask: BoolArray, top_counts: IntArray) -> FloatArray:
    """Return the fraction of each row's `top_counts` highest values that are inside `mask`.

    Ties at the threshold count fractionally, so the feature order has no effect.
    """
    thresholds = np.take_along_axis(-np.sort(-values), top_counts.clip(min=1)[:, None] - 1, axis=1)
    is_above = values > thresholds
    is_tied = values == thresholds
    tie_weights = (top_counts - is_above.sum(axis=1)) / is_tied.sum(axis=1)
    hit_counts = (is_above & mask).sum(axis=1) + tie_weights * (is_tied & mask).sum(axis=1)
    return safe_divide(hit_counts, top_counts)


def _compute_mass_fraction(magnitudes: FloatArray, mask: BoolArray) -> FloatArray:
    return safe_divide((magnitudes * mask).sum(axis=1), magnitudes.sum(axis=1), 0)


def _compute_auc(values: FloatArray, mask: BoolArray) -> FloatArray:
    """Compute each row's area under the ROC curve from the Mann-Whitney U statistic."""
    inside_counts = mask.sum(axis=1)
    rank_sums = (scipy.stats.rankdata(values, axis=1) * mask).sum(axis=1)
    u_statistics = rank_sums - inside_counts * (inside_counts + 1) / 2
    return safe_divide(u_statistics, inside_counts * (values.shape[1] - inside_counts))
