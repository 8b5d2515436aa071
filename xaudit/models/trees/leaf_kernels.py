"""The compiled loops of a `LeafTable`, whose attributes `masks` and `values` they take.

`row_bins` and `baseline_bins` have the shape (pair_count, column_count). Every kernel adds the
leaves in the same order, so inputs that reach the same leaves get exactly the same sum.
"""

import numpy as np
from numba import njit

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.models.trees.kernels import count_trailing_zeros, split_rows
from xaudit.models.trees.nodes import Nodes

WORD_BITS = 32
_ALL_BITS = 2**WORD_BITS - 1


@njit(cache=True, nogil=True)
def number_leaves(nodes: Nodes, roots: IntArray) -> tuple[IntArray, IntArray, int]:
    """Give each leaf a bit, depth first. Each tree starts a new word.

    Returns:
        The start and stop of the bits below each node, both of shape (node_count,) and zero for
        nodes of other trees; and the number of words.
    """
    starts = np.zeros(len(nodes.left), np.int64)
    stops = np.zeros(len(nodes.left), np.int64)
    stack = np.zeros(len(nodes.left) + 1, np.int64)
    word_count = 0
    for root in roots:
        bit = word_count * WORD_BITS
        stack[0] = root
        top = 0
        while top >= 0:
            node = stack[top]
            if nodes.left[node] >= 0 and not stops[nodes.left[node]]:
                starts[node] = bit
                stack[top + 1] = nodes.right[node]
                stack[top + 2] = nodes.left[node]
                top += 2
                continue
            if nodes.left[node] < 0:
                starts[node] = bit
                bit += 1
            stops[node] = bit
            top -= 1
        word_count = (bit + WORD_BITS - 1) // WORD_BITS
    return starts, stops, word_count


@njit(cache=True, nogil=True)
def clear_unreachable(
    nodes: Nodes,
    splits: IntArray,
    starts: IntArray,
    stops: IntArray,
    bin_values: FloatArray,
    first_bin: int,
    masks: IntArray,
) -> None:
    """Clear the leaves that one column's `splits` exclude, in (word_count, bin_count) `masks`."""
    is_left = np.zeros(len(bin_values), np.bool_)
    for node in splits:
        split_rows(nodes, node, bin_values, is_left)
        for child in (nodes.left[node], nodes.right[node]):
            is_left_child = child == nodes.left[node]
            for word in range(starts[child] // WORD_BITS, (stops[child] - 1) // WORD_BITS + 1):
                start = max(starts[child] - word * WORD_BITS, 0)
                stop = min(stops[child] - word * WORD_BITS, WORD_BITS)
                other_bits = ~((1 << stop) - (1 << start))
                column_masks = masks[word, first_bin:]
                for index in range(len(is_left)):
                    column_masks[index] &= -1 if is_left[index] == is_left_child else other_bits


@njit(cache=True, nogil=True, inline="always")
def _sum_values(values: FloatArray, leaves: IntArray) -> float:
    """Add the value of each word's set bit, in four chains so that the additions overlap."""
    first = second = third = fourth = 0.0
    one = np.uint64(1)
    for group in range(len(leaves) // 4):
        word = np.uint64(4 * group)
        first += values[word, count_trailing_zeros(leaves[word])]
        word += one
        second += values[word, count_trailing_zeros(leaves[word])]
        word += one
        third += values[word, count_trailing_zeros(leaves[word])]
        word += one
        fourth += values[word, count_trailing_zeros(leaves[word])]
    for index in range(len(leaves) // 4 * 4, len(leaves)):
        first += values[index, count_trailing_zeros(leaves[index])]
    return (first + second) + (third + fourth)


@njit(cache=True, nogil=True)
def sum_rows(masks: IntArray, values: FloatArray, row_bins: IntArray) -> FloatArray:
    """Return each row's sum, of shape (row_count,)."""
    sums = np.empty(len(row_bins))
    leaves = np.empty(len(values), np.uint32)
    for row in range(len(row_bins)):
        for word in range(len(leaves)):
            leaves[word] = _ALL_BITS
        for column in range(row_bins.shape[1]):
            bin_index = row_bins[row, column]
            for word in range(len(leaves)):
                leaves[word] &= masks[bin_index, word]
        sums[row] = _sum_values(values, leaves)
    return sums


@njit(cache=True, nogil=True)
def sum_coalitions(
    masks: IntArray,
    values: FloatArray,
    row_bins: IntArray,
    baseline_bins: IntArray,
    feature_ids: IntArray,
    coalitions: BoolArray,
) -> FloatArray:
    """Return the sums of (pair_count, coalition_count, feature_count) `coalitions`.

    `feature_ids` has each column's feature. A column whose id is negative is never removed.
    """
    sums = np.empty(coalitions.shape[:2])
    bins = np.empty((coalitions.shape[1], len(feature_ids)), np.uint32)
    for pair in range(len(row_bins)):
        for index in range(len(bins)):
            for column, feature in enumerate(feature_ids):
                row_bin = row_bins[pair, column]
                baseline_bin = baseline_bins[pair, column]
                is_present = coalitions[pair, index, feature] | (feature < 0)
                bins[index, column] = row_bin if is_present else baseline_bin
        for index, total in enumerate(sum_rows(masks, values, bins)):
            sums[pair, index] = total
    return sums


@njit(cache=True, nogil=True)
def sum_removals(
    masks: IntArray,
    values: FloatArray,
    row_bins: IntArray,
    baseline_bins: IntArray,
    removal_steps: IntArray,
    step_count: int,
) -> FloatArray:
    """Return the (pair_count, step_count) sums while columns are replaced by the baseline's.

    `removal_steps` has each column's first step at the baseline, in the shape of `row_bins`. A step
    takes one AND of the removed columns' mask with the remaining columns' mask.
    """
    word_count = len(values)
    sums = np.empty((len(row_bins), step_count))
    # The columns of each step, as linked lists that end in -1.
    first_columns = np.empty(step_count + 1, np.int64)
    next_columns = np.empty(row_bins.shape[1], np.int64)
    remaining = np.empty((step_count, word_count), np.uint32)
    running = np.empty(word_count, np.uint32)
    leaves = np.empty(word_count, np.uint32)
    for pair in range(len(row_bins)):
        for step in range(step_count + 1):
            first_columns[step] = -1
        for column in range(len(next_columns)):
            is_equal = row_bins[pair, column] == baseline_bins[pair, column]
            step = step_count if is_equal else removal_steps[pair, column]
            next_columns[column] = first_columns[step]
            first_columns[step] = column
        for word in range(word_count):
            running[word] = _ALL_BITS
        for step in range(step_count - 1, -1, -1):
            column = first_columns[step + 1]
            while column >= 0:
                bin_index = row_bins[pair, column]
                for word in range(word_count):
                    running[word] &= masks[bin_index, word]
                column = next_columns[column]
            if step == 0 or first_columns[step] >= 0:
                for word in range(word_count):
                    remaining[np.uint64(step), word] = running[word]
        for word in range(word_count):
            running[word] = _ALL_BITS
        total = 0.0
        for step in range(step_count):
            column = first_columns[step]
            if step == 0 or column >= 0:
                while column >= 0:
                    bin_index = baseline_bins[pair, column]
                    for word in range(word_count):
                        running[word] &= masks[bin_index, word]
                    column = next_columns[column]
                for word in range(word_count):
                    leaves[word] = running[word] & remaining[np.uint64(step), word]
                total = _sum_values(values, leaves)
            sums[pair, step] = total
    return sums
