"""Batches of candidate counterfactuals for several rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray


class Candidates(NamedTuple):
    """Flattened encoded rows, each proposed as a counterfactual of one of a task's rows.

    Attributes:
        row_indices: The index of each candidate's row in the task, of shape (candidate_count,).
        values: Shape (candidate_count, element_count).
    """

    row_indices: IntArray
    values: FloatArray

    def select(self, indices: IntArray | BoolArray) -> Candidates:
        """Return the candidates at these indices, or in this mask."""
        return Candidates(self.row_indices[indices], self.values[indices])

    @classmethod
    def concatenate(cls, batches: Sequence[Candidates]) -> Candidates:
        """Concatenate one or more batches, in order."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*batches, strict=True)))


def flatten_rows(inputs: np.ndarray) -> FloatArray:
    """Convert (row_count, *input_shape) rows to float64 of shape (row_count, element_count)."""
    return inputs.reshape(len(inputs), -1).astype(float, copy=False)


def find_lowest_per_group(group_ids: IntArray, costs: FloatArray, count: int) -> IntArray:
    """Return the indices of each group's `count` lowest finite costs, by group and then by cost."""
    order = np.lexsort((costs, group_ids))
    ranks = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
    return order[(ranks < count) & (costs[order] < np.inf)]
