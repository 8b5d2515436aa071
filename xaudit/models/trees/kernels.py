"""Compiled traversal of a tree ensemble's nodes."""

from typing import Any

import numpy as np
from numba import boolean, njit
from numba.extending import intrinsic

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.models.trees.nodes import Nodes

_ROW_BLOCK_SIZE = 64


def _build_popcount(context: Any, integer_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return integer_type(integer_type), generate_code


def _build_trailing_zero_count(context: Any, integer_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(boolean, False))

    return integer_type(integer_type), generate_code


count_bits: Any = intrinsic(_build_popcount)
count_trailing_zeros: Any = intrinsic(_build_trailing_zero_count)  # of zero, the type's width


@njit(cache=True, nogil=True, inline="always")
def goes_left(value: float, threshold: float, missing_left: bool) -> bool:
    """Evaluate a numeric split. It takes scalars, since passing an array updates a refcount."""
    return (value <= threshold) | (missing_left & np.isnan(value))


@njit(cache=True, nogil=True)
def is_in_category_set(value: float, members: BoolArray, missing_left: bool) -> bool:
    """Evaluate a categorical split, given its row of `Nodes.members`."""
    return missing_left if np.isnan(value) else 0 <= value < len(members) and members[int(value)]


@njit(cache=True, nogil=True)
def split_rows(nodes: Nodes, node: int, values: FloatArray, is_left: BoolArray) -> None:
    """Evaluate one split for many rows.

    Args:
        nodes: The ensemble's nodes.
        node: Index of the split.
        values: The column that the split reads, of shape (row_count,).
        is_left: Output buffer of shape (row_count,), set to whether each row goes left.
    """
    threshold = nodes.threshold[node]
    missing_left = nodes.missing_left[node]
    if nodes.category_set[node] >= 0:
        members = nodes.members[nodes.category_set[node]]
        for row_index in range(len(values)):
            is_left[row_index] = is_in_category_set(values[row_index], members, missing_left)
    else:
        for row_index in range(len(values)):
            is_left[row_index] = goes_left(values[row_index], threshold, missing_left)


@njit(cache=True, nogil=True)
def accumulate_leaves(
    nodes: Nodes,
    roots: IntArray,
    output_indices: IntArray,
    values: FloatArray,
    matrix: FloatArray,
    sums: FloatArray,
) -> None:
    """Add the values of the leaves that each row reaches to `sums`.

    Args:
        nodes: The ensemble's nodes.
        roots: Each tree's root index, of shape (tree_count,).
        output_indices: The first output that each tree adds to, of shape (tree_count,).
        values: Node values, of shape (node_count, outputs_per_tree).
        matrix: The rows, of shape (row_count, column_count).
        sums: Output buffer of shape (row_count, output_count).
    """
    left, right, column, threshold, missing_left, category_set, members = nodes
    active_rows = np.empty(_ROW_BLOCK_SIZE, np.int64)
    active_nodes = np.empty(_ROW_BLOCK_SIZE, np.int64)
    for tree_index, root in enumerate(roots):
        for start in range(0, len(matrix), _ROW_BLOCK_SIZE):
            active_count = min(_ROW_BLOCK_SIZE, len(matrix) - start)
            for index in range(active_count):
                active_rows[index] = start + index
                active_nodes[index] = root
            # A block descends one level at a time, so that the rows' memory reads overlap.
            while active_count:
                next_count = 0
                for index in range(active_count):
                    # Unsigned indices need no test for wraparound.
                    row = np.uint64(active_rows[index])
                    node = np.uint64(active_nodes[index])
                    if left[node] < 0:
                        for offset in range(values.shape[1]):
                            sums[row, output_indices[tree_index] + offset] += values[node, offset]
                        continue
                    value = matrix[row, np.uint64(column[node])]
                    is_left = goes_left(value, threshold[node], missing_left[node])
                    if len(members) and category_set[node] >= 0:
                        is_left = is_in_category_set(
                            value, members[category_set[node]], missing_left[node]
                        )
                    active_rows[next_count] = row
                    active_nodes[next_count] = right[node] + is_left * (left[node] - right[node])
                    next_count += 1
                active_count = next_count
