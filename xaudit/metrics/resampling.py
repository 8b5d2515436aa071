"""Stability of an explanation under bootstrap resampling of its background."""

from functools import partial
from math import inf

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, safe_divide
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import (
    compute_mean_tanimoto,
    compute_relative_change,
    find_top_features,
)
from xaudit.metrics.registry import metric
from xaudit.validation import check_integer

resampling_metric = partial(metric, "stability", cost="explains again", pooled=True)


@resampling_metric("lower", name="resample_change", bounds=(0, 2**0.5), is_default=True)
def resample_change(case: EvaluationCase) -> FloatArray:
    """The relative change of the values under a resampled background; about 1 if unrelated."""
    return compute_relative_change(
        case.normalize_units(case.values),
        case.normalize_units(case.explain_with_resampled_background(0)),
    )


@resampling_metric("higher", name="top_k_jaccard", bounds=(0, 1))
def top_k_jaccard(case: EvaluationCase, k: float = 0.25, resamples: int = 5) -> FloatArray:
    """The mean pairwise Jaccard index of the top k features across resampled backgrounds.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        resamples: The number of bootstrap samples of the background.
    """
    is_top = find_top_features(_explain_resamples(case, resamples), k, case.lengths)
    return compute_mean_tanimoto(is_top.astype(float))


@resampling_metric("higher", name="tanimoto", bounds=(-1 / 3, 1))
def tanimoto(case: EvaluationCase, resamples: int = 5) -> FloatArray:
    """The mean pairwise Tanimoto similarity of the values across resampled backgrounds.

    Args:
        resamples: The number of bootstrap samples of the background.
    """
    return compute_mean_tanimoto(_explain_resamples(case, resamples))


@resampling_metric("higher", name="nogueira", bounds=(-inf, 1))
def nogueira(case: EvaluationCase, k: float = 0.25, resamples: int = 5) -> FloatArray:
    """Nogueira's stability index of the top k features across resampled backgrounds; 0 by chance.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        resamples: The number of bootstrap samples of the background.
    """
    is_top = find_top_features(_explain_resamples(case, resamples), k, case.lengths)
    return case.apply_unpadded(compute_nogueira_index, is_top)


def compute_nogueira_index(is_selected: BoolArray) -> FloatArray:
    """Reduce selections of shape (resample_count, ..., feature_count) to indices of shape (...)."""
    selection_rate = is_selected.mean(axis=(0, -1))
    variance = is_selected.var(axis=0, ddof=1).mean(axis=-1)
    return 1 - safe_divide(variance, selection_rate * (1 - selection_rate))


def _explain_resamples(case: EvaluationCase, resample_count: int) -> FloatArray:
    """Return normalized values of shape (resample_count, row_count, feature_count)."""
    check_integer("resamples", resample_count, minimum=2)
    replicates = [case.explain_with_resampled_background(index) for index in range(resample_count)]
    return case.normalize_units(np.array(replicates))
