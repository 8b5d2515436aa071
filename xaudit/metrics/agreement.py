"""Agreement with a ground truth or with another method (Krishna et al. 2022)."""

from functools import partial
from typing import Any

import numpy as np
import scipy
from scipy.special import comb

from xaudit.arrays import FloatArray, IntArray
from xaudit.evaluation.alignment import align_values
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import compute_spearman, resolve_top_k_per_row
from xaudit.metrics.registry import metric

agreement_metric = partial(metric, "agreement", "higher", bounds=(0, 1), cost="values only")


@agreement_metric(name="feature_agreement")
def feature_agreement(case: EvaluationCase, other: Any = None, k: float = 0.25) -> FloatArray:
    """The fraction of the top k features by magnitude that both explanations have in common.

    Args:
        other: The other explanation, or the true values.
        k: A feature count if an integer, else a fraction of the features.
    """
    return _compute_top_k_agreement(case, other, k, match_rank=False, match_sign=False)


@agreement_metric(name="rank_agreement")
def rank_agreement(case: EvaluationCase, other: Any = None, k: float = 0.25) -> FloatArray:
    """The fraction of the top k features by magnitude that have the same rank in both explanations.

    Args:
        other: The other explanation, or the true values.
        k: A feature count if an integer, else a fraction of the features.
    """
    return _compute_top_k_agreement(case, other, k, match_rank=True, match_sign=False)


@agreement_metric(name="sign_agreement")
def sign_agreement(case: EvaluationCase, other: Any = None, k: float = 0.25) -> FloatArray:
    """The fraction of the top k features that both explanations have in common, with equal sign.

    Args:
        other: The other explanation, or the true values.
        k: A feature count if an integer, else a fraction of the features.
    """
    return _compute_top_k_agreement(case, other, k, match_rank=False, match_sign=True)


@agreement_metric(name="signed_rank_agreement")
def signed_rank_agreement(case: EvaluationCase, other: Any = None, k: float = 0.25) -> FloatArray:
    """The fraction of the top k features that have the same rank and sign in both explanations.

    Args:
        other: The other explanation, or the true values.
        k: A feature count if an integer, else a fraction of the features.
    """
    return _compute_top_k_agreement(case, other, k, match_rank=True, match_sign=True)


@agreement_metric(name="rank_correlation", bounds=(-1, 1))
def rank_correlation(case: EvaluationCase, other: Any = None, signed: bool = False) -> FloatArray:
    """The Spearman correlation between two explanations, by default of their magnitudes.

    Args:
        other: The other explanation, or the true values.
        signed: Whether to correlate the signed values instead.
    """
    pair = (case.values, align_values(case.explanation, other))
    return case.apply_unpadded(compute_spearman, *(pair if signed else map(np.abs, pair)))


@agreement_metric(name="ssim", bounds=(-1, 1), kinds=("image",), is_default=True)
def ssim(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The structural similarity index of two maps, each scaled to a maximum magnitude of 1.

    Args:
        other: The other explanation, or the true map.
    """
    return case.compute_similarity(case.values, align_values(case.explanation, other), "ssim")


@agreement_metric(name="hog_similarity", bounds=(-1, 1), kinds=("image",), is_default=True)
def hog_similarity(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The Pearson correlation between two maps' histograms of oriented gradients.

    Args:
        other: The other explanation, or the true map.
    """
    return case.compute_similarity(case.values, align_values(case.explanation, other), "hog")


@agreement_metric(name="pairwise_rank_agreement")
def pairwise_rank_agreement(case: EvaluationCase, other: Any = None) -> FloatArray:
    """The fraction of feature pairs whose order by magnitude is the same in both explanations.

    Args:
        other: The other explanation, or the true values.
    """
    other_magnitudes = np.abs(align_values(case.explanation, other))
    pairs = zip(np.abs(case.values), other_magnitudes, case.lengths, strict=True)
    return np.array(
        [_compute_concordance(left[:length], right[:length]) for left, right, length in pairs]
    )


def _compute_concordance(left: FloatArray, right: FloatArray) -> float:
    """Return the fraction of pairs that are concordant, or tied in both vectors.

    It is derived from Kendall's tau and the tie counts, so the pairs are never enumerated.
    """
    pair_count = comb(len(left), 2)
    if not pair_count:
        return np.nan
    left_ties = _count_tied_pairs(left)
    right_ties = _count_tied_pairs(right)
    joint_ties = _count_tied_pairs(left + 1j * right)
    untied_count = pair_count - left_ties - right_ties + joint_ties
    tau = scipy.stats.kendalltau(left, right)[0] if untied_count else 0
    net_concordant_count = tau * np.sqrt((pair_count - left_ties) * (pair_count - right_ties))
    concordant_count = round((untied_count + net_concordant_count) / 2)
    return float((concordant_count + joint_ties) / pair_count)


def _count_tied_pairs(values: np.ndarray) -> float:
    return comb(np.unique(values, return_counts=True)[1], 2).sum()


def _compute_top_k_agreement(
    case: EvaluationCase, other: Any, k: float, *, match_rank: bool, match_sign: bool
) -> FloatArray:
    """Compare the top k. Ties count fractionally, so the column order has no effect."""
    other_values = align_values(case.explanation, other)
    top_counts = resolve_top_k_per_row(k, case.lengths)
    starts, stops = _compute_rank_intervals(case.values, case.lengths)
    other_starts, other_stops = _compute_rank_intervals(other_values, case.lengths)
    tie_counts = stops - starts
    other_tie_counts = other_stops - other_starts
    if match_rank:
        overlap_stops = np.minimum(np.minimum(stops, other_stops), top_counts)
        overlaps = (overlap_stops - np.maximum(starts, other_starts)).clip(min=0)
        agreement = overlaps / np.maximum(tie_counts, other_tie_counts)
    else:
        membership = (top_counts - starts) / tie_counts
        other_membership = (top_counts - other_starts) / other_tie_counts
        agreement = np.minimum(membership, other_membership).clip(0, 1)
    if match_sign:
        agreement *= np.sign(case.values) == np.sign(other_values)
    return agreement.sum(axis=1) / top_counts[:, 0]


def _compute_rank_intervals(values: FloatArray, lengths: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the half-open interval of ranks by magnitude that each feature and its ties occupy."""
    sort_keys = np.where(np.arange(values.shape[1]) < lengths[:, None], -np.abs(values), np.inf)
    starts = scipy.stats.rankdata(sort_keys, "min", axis=1) - 1
    return starts, scipy.stats.rankdata(sort_keys, "max", axis=1)
