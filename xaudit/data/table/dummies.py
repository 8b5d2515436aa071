"""Detection of dummy columns: sets of 0/1 columns that encode one categorical variable."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.table.columns import Column

_SEPARATOR = re.compile(r"[_=:.\-\[ ]")
_MIN_ROWS = 10  # for a set without a common name, in which exactly one column is always 1
# Independent columns that would overlap in this many rows never do with probability e^-10.
_MIN_EXPECTED_OVERLAPS = 10


class DummyBlock(NamedTuple):
    """Columns of which at most one is 1.

    Attributes:
        column_indices: Shape (dummy_count,).
        is_complete: Whether exactly one is 1, because no level was dropped.
    """

    column_indices: IntArray
    is_complete: bool

    @property
    def patterns(self) -> FloatArray:
        """The valid values, of shape (level_count, dummy_count). A dropped level is last."""
        dummy_count = len(self.column_indices)
        return np.eye(dummy_count if self.is_complete else dummy_count + 1, dummy_count)

    def is_valid(self, inputs: FloatArray) -> BoolArray:
        """Return whether each of the (..., column_count) rows holds one of `patterns`."""
        values = inputs[..., self.column_indices]
        counts = values.sum(axis=-1)
        is_binary = ((values == 0) | (values == 1)).all(axis=-1)
        return is_binary & (counts <= 1) & (counts >= self.is_complete)

    def compute_levels(self, inputs: FloatArray) -> IntArray:
        """Return the index in `patterns` of each valid row of (..., column_count) `inputs`."""
        values = inputs[..., self.column_indices]
        return np.where(values.any(axis=-1), values.argmax(axis=-1), len(self.column_indices))


def find_dummy_blocks(columns: Sequence[Column], inputs: FloatArray) -> list[DummyBlock]:
    """Find the sets of 0/1 columns that are never 1 together.

    Such a set counts if its names share a prefix, as those of `get_dummies` and `OneHotEncoder`
    do, or if its columns are adjacent and chance can't explain their exclusivity.

    Args:
        columns: The table's columns.
        inputs: Encoded rows, of shape (row_count, column_count).

    Returns:
        Disjoint blocks of at least two columns.
    """
    is_one = inputs == 1
    is_free = (is_one | (inputs == 0)).all(axis=0) & ~is_one.all(axis=0)
    is_free &= [column.kind == "number" for column in columns]
    index_sets: list[list[int]] = []
    if is_free.sum() > 1:
        is_one = np.asfortranarray(is_one)
        for indices in _iter_index_sets(columns, is_one, is_free):
            index_sets.append(indices)
            is_free[indices] = False
    return [
        DummyBlock(np.array(indices), bool(is_one[:, indices].any(axis=1).all()))
        for indices in index_sets
    ]


def _iter_index_sets(
    columns: Sequence[Column], is_one: BoolArray, is_free: BoolArray
) -> Iterator[list[int]]:
    """Yield blocks, those with the strongest evidence first. The caller updates `is_free`."""
    indices_by_prefix = defaultdict(list)
    for index in np.flatnonzero(is_free).tolist():
        name = str(columns[index].name)
        for separator in _SEPARATOR.finditer(name):
            indices_by_prefix[name[: separator.end()]].append(index)
    index_sets = [indices_by_prefix[prefix] for prefix in sorted(indices_by_prefix, key=len)]
    index_sets = [indices for indices in index_sets if len(indices) > 1]
    # Short prefixes come first, because a level may contain a separator. The second pass finds
    # "job_" once the columns of "job_type_" and "job_grade_" are taken.
    for indices in 2 * index_sets:
        yield from _split_prefix_set([i for i in indices if is_free[i]], index_sets, is_one)
    for requires_complete in (True, False):
        for start in np.flatnonzero(is_free).tolist():
            indices = _extend_exclusive_run(is_one, is_free, start)
            counts = is_one[:, indices].sum(axis=0)
            expected_overlaps = (counts.sum() ** 2 - counts @ counts) / (2 * len(is_one))
            if requires_complete:
                is_block = counts.sum() == len(is_one) >= _MIN_ROWS
            else:
                is_block = expected_overlaps >= _MIN_EXPECTED_OVERLAPS
            if is_block:
                yield indices


def _split_prefix_set(
    indices: list[int], index_sets: list[list[int]], is_one: BoolArray
) -> list[list[int]]:
    """Split the columns of one prefix into one block, or two such as "job_" and "job_type_"."""
    counts = is_one[:, indices].sum(axis=1)
    max_count = counts.max()
    if max_count == 1 and len(indices) > 1:
        return [indices]
    for nested in index_sets if max_count == 2 else ():
        if set(nested) < set(indices):
            nested_counts = is_one[:, nested].sum(axis=1)
            if nested_counts.max() == (counts - nested_counts).max() == 1:
                others = [index for index in indices if index not in nested]
                return [nested, others] if len(others) > 1 else [nested]
    return []


def _extend_exclusive_run(is_one: BoolArray, is_free: BoolArray, start: int) -> list[int]:
    """Return the longest run of free, mutually exclusive columns from `start`."""
    is_covered = np.zeros(len(is_one), dtype=bool)
    indices = []
    for index in range(start, len(is_free)):
        if not is_free[index] or is_covered.all() or (is_covered & is_one[:, index]).any():
            break
        is_covered |= is_one[:, index]
        indices.append(index)
    return indices
