"""LIME's submodular pick: a few rows whose explanations cover the important features."""

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.explainers.registry import EXPLAINERS, register_explainer
from xaudit.results.global_explanations import Picks
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer


@register_explainer("submodular_pick", kinds=("table",), is_sampled=True)
def explain_submodular_pick(task: ExplanationTask, count: int = 5, top: int = 3) -> Picks:
    """Select the rows whose LIME explanations cover the most important features.

    Args:
        task: A table task with a background.
        count: The maximum number of rows to select.
        top: The number of features, by magnitude, that a row's explanation covers.

    Returns:
        Every row's LIME values, with the selection order and cumulative coverage.
    """
    check_integer("count", count)
    check_integer("top", top)
    explanation = EXPLAINERS["lime"](task)
    ranks, coverage = select_greedy_cover(np.abs(explanation.flat), count, top)
    return Picks(**vars(explanation), pick=ranks, coverage=coverage)


def select_greedy_cover(
    magnitudes: FloatArray, max_rows: int, top_count: int
) -> tuple[IntArray, FloatArray]:
    """Select rows greedily, until `max_rows` or until no row adds coverage.

    A feature's importance is the square root of its summed magnitudes in the rows that cover it.

    Args:
        magnitudes: Absolute attributions, of shape (row_count, feature_count).
        max_rows: The maximum number of rows to select.
        top_count: The number of features that a row covers.

    Returns:
        Each row's selection rank from 1, and the fraction of importance covered up to that rank.
        Both have shape (row_count,) and are 0 for unselected rows.
    """
    feature_ranks = np.argsort(np.argsort(-magnitudes, axis=1), axis=1)
    is_covered = (feature_ranks < top_count) & (magnitudes > 0)
    uncovered_importance = np.sqrt((magnitudes * is_covered).sum(axis=0))
    total_importance = uncovered_importance.sum()
    ranks = np.zeros(len(magnitudes), int)
    coverage = np.zeros(len(magnitudes))
    for rank in range(1, max_rows + 1):
        gains = is_covered @ uncovered_importance
        if not gains.any():
            break
        row_index = gains.argmax()
        uncovered_importance[is_covered[row_index]] = 0
        ranks[row_index] = rank
        coverage[row_index] = 1 - uncovered_importance.sum() / total_importance
    return ranks, coverage
