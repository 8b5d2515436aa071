"""The rows that `audit(sample=)` selects: a sample stratified by predicted class and group."""

import numpy as np

from xaudit.arrays import IntArray
from xaudit.random_state import create_rng
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

_MIN_STRATUM_ROWS = 10


def sample_row_indices(
    task: ExplanationTask, group_labels: np.ndarray | None, sample_size: int | None
) -> IntArray:
    """Select the rows to audit.

    Args:
        task: The task of all rows of X.
        group_labels: Each row's group, shape (row_count,); None without `groups=`.
        sample_size: The `sample` argument of the audit; None for all rows.

    Returns:
        Increasing row indices of shape (min(sample_size, row_count),).
    """
    row_count = len(task.inputs)
    if sample_size is None:
        return np.arange(row_count)
    check_integer("sample", sample_size)
    stratum_ids = get_stratum_ids(task, group_labels)
    return sample_strata(stratum_ids, sample_size, create_rng(task.seed, "sample"))


def get_stratum_ids(task: ExplanationTask, group_labels: np.ndarray | None) -> IntArray:
    """Identify each row's combination of group and predicted class; shape (row_count,).

    For a multilabel model, the class is the highest label and whether the target label is on.
    """
    stratum_ids = np.zeros(len(task.inputs), dtype=int)
    if group_labels is not None:
        stratum_ids = np.unique(group_labels, return_inverse=True)[1]
    if not task.output_spec.is_regression:
        class_indices = task.model.predict_default_targets(task.inputs, task.outputs)
        stratum_ids = stratum_ids * task.output_spec.output_count + class_indices
    if task.output_spec.task == "multilabel":
        label_mask = task.model.predict_decisions(task.inputs, task.outputs)
        stratum_ids = stratum_ids * 2 + (task.target.compute_scores(label_mask.astype(float)) > 0)
    return stratum_ids


def compute_stratum_minimum(stratum_count: int, sample_size: int) -> int:
    """Return the number of rows that a sample takes at least from each stratum.

    It is `_MIN_STRATUM_ROWS`, reduced until the minimums take at most half of the sample, but not
    below one row. With more strata than `sample_size`, it is 0.
    """
    if stratum_count > sample_size:
        return 0
    return int(np.clip(sample_size // (2 * stratum_count), 1, _MIN_STRATUM_ROWS))


def sample_strata(
    stratum_ids: IntArray, sample_size: int, rng: np.random.Generator, min_count: int | None = None
) -> IntArray:
    """Sample rows without replacement, in proportion to their strata and with a minimum of each.

    Args:
        stratum_ids: Each row's stratum, shape (row_count,).
        sample_size: Number of rows to select.
        rng: Random generator.
        min_count: The minimum of each stratum; None for that of `compute_stratum_minimum`.

    Returns:
        Increasing row indices of shape (min(sample_size, row_count),).
    """
    permutation = rng.permutation(len(stratum_ids))
    _, strata, sizes = np.unique(stratum_ids[permutation], return_inverse=True, return_counts=True)
    ranks = np.empty_like(strata)  # of each row within its stratum
    stratum_starts = np.repeat(sizes.cumsum() - sizes, sizes)
    ranks[np.argsort(strata, kind="stable")] = np.arange(len(strata)) - stratum_starts
    if min_count is None:
        min_count = compute_stratum_minimum(len(sizes), sample_size)
    # Each stratum's rows are evenly spaced over (0, 1), so the lowest quantiles are proportional.
    quantiles = (ranks + rng.random(len(sizes))[strata]) / sizes[strata]
    priorities = np.where(ranks < min_count, -1, quantiles)
    return np.sort(permutation[np.argsort(priorities, kind="stable")[:sample_size]])
