"""The compiled kernel for many rows. Its arguments are as in `tree_kernels`.

At a node, an input is reduced to its pattern: the bit set of the path's features whose splits it
violates. A row and a baseline are compatible if their patterns are disjoint, since only then can a
mixture of them reach the node. Indices are unsigned, which spares numba's test for negative ones.
"""

import numpy as np
from numba import njit

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.explainers.shapley.pair_kernels import add_pair_shares, compute_pair_shares
from xaudit.models.trees.kernels import count_bits, count_trailing_zeros, split_rows
from xaudit.models.trees.nodes import Nodes

MAX_PATTERN_BITS = 32
_TABLE_BITS = 16
_ALL_BITS = 2**MAX_PATTERN_BITS - 1


@njit(cache=True, nogil=True)
def accumulate_by_patterns(
    nodes: Nodes,
    node_features: IntArray,
    roots: IntArray,
    leaf_values: FloatArray,
    columns: FloatArray,
    weights: FloatArray,
    depth: int,
    values: FloatArray,
    pair_values: FloatArray | None = None,
) -> None:
    """Visit every reachable leaf once for all rows, and compute equal patterns once.

    `columns` has the shape (column_count, row_count + baseline_count), and `values`
    (feature_count, row_count). Interaction indices are added to any (pair_count, row_count)
    `pair_values`.
    """
    row_count = values.shape[1]
    input_count = columns.shape[1]
    pattern_stack = np.zeros((depth + 2, input_count), np.uint32)
    path_features = np.zeros((depth + 2, depth + 1), np.int64)
    path_lengths = np.zeros(depth + 2, np.int64)
    node_stack = np.zeros(depth + 2, np.int64)
    is_left = np.zeros(input_count, np.bool_)
    pattern_table = np.zeros(2**_TABLE_BITS, np.uint32)
    active_rows = np.zeros(row_count + 1, np.uint32)
    slots = np.zeros(row_count, np.uint32)
    row_patterns = np.zeros(row_count, np.uint32)
    baseline_patterns = np.zeros(input_count - row_count + 1, np.uint32)
    baseline_counts = np.zeros(len(baseline_patterns), np.uint32)
    compatible_slots = np.zeros(len(baseline_patterns), np.uint32)
    shares = np.zeros((min(depth, MAX_PATTERN_BITS), row_count))
    for root in roots:
        top = 0
        node_stack[0] = root
        path_lengths[0] = 0
        for index in range(input_count):
            pattern_stack[0, index] = 0
        while top >= 0:
            node = node_stack[top]
            path_length = path_lengths[top]
            patterns = pattern_stack[top]
            shared_bits = _intersect_patterns(patterns[row_count:])
            if shared_bits and shared_bits & _intersect_patterns(patterns[:row_count]):
                top -= 1  # no pair is compatible
                continue
            if nodes.left[node] >= 0:
                bit = 0
                while bit < path_length and path_features[top, bit] != node_features[node]:
                    bit += 1
                path_features[top, bit] = node_features[node]
                path_lengths[top] = path_lengths[top + 1] = max(path_length, bit + 1)
                for step in range(path_lengths[top]):
                    path_features[top + 1, step] = path_features[top, step]
                split_rows(nodes, node, columns[nodes.column[node]], is_left)
                _split_patterns(patterns, pattern_stack[top + 1], is_left, np.uint32(1 << bit))
                node_stack[top] = nodes.right[node]
                node_stack[top + 1] = nodes.left[node]
                top += 1
                continue
            has_table = path_length <= _TABLE_BITS  # the patterns of long paths rarely repeat
            baseline_pattern_count = _count_patterns(
                patterns[row_count:], has_table, pattern_table, baseline_patterns, baseline_counts
            )
            active_count = 0
            for row in range(row_count):
                active_rows[np.uint64(active_count)] = row
                active_count += patterns[row] & shared_bits == 0
            rows = active_rows[:active_count]
            slot_count = _assign_slots(
                patterns, rows, has_table, pattern_table, row_patterns, slots
            )
            _compute_shares(
                row_patterns[:slot_count],
                baseline_patterns[:baseline_pattern_count],
                baseline_counts,
                leaf_values[node],
                weights,
                compatible_slots,
                shares[:path_length],
            )
            for step in range(path_length):
                feature = np.uint64(path_features[top, step])
                if active_count == row_count:
                    for row in range(row_count):
                        values[feature, row] += shares[step, slots[row]]
                else:
                    for index in range(active_count):
                        values[feature, rows[index]] += shares[step, slots[index]]
            if pair_values is not None:
                pair_shares = compute_pair_shares(
                    row_patterns[:slot_count],
                    baseline_patterns[:baseline_pattern_count],
                    baseline_counts,
                    path_length,
                    weights,
                )
                features = path_features[top, :path_length]
                add_pair_shares(pair_shares, leaf_values[node], features, rows, slots, pair_values)
            top -= 1


@njit(cache=True, nogil=True)
def _intersect_patterns(patterns: IntArray) -> int:
    """Return the bits that all patterns have."""
    shared_bits = _ALL_BITS
    for pattern in patterns:
        shared_bits &= pattern
        if not shared_bits:
            break
    return shared_bits


@njit(cache=True, nogil=True)
def _split_patterns(
    right_patterns: IntArray, left_patterns: IntArray, is_left: BoolArray, bit_mask: np.uint32
) -> None:
    """Write both children's patterns. On entry, `right_patterns` holds the parent's."""
    for row in range(len(is_left)):
        right_bit = bit_mask if is_left[row] else np.uint32(0)
        pattern = right_patterns[row]
        left_patterns[row] = pattern | (right_bit ^ bit_mask)
        right_patterns[row] = pattern | right_bit


@njit(cache=True, nogil=True)
def _count_patterns(
    patterns: IntArray,
    has_table: bool,
    pattern_table: IntArray,
    unique_patterns: IntArray,
    counts: IntArray,
) -> int:
    """Write the unique patterns and their counts, and return how many. The table stays zero."""
    if not has_table:
        for index in range(len(patterns)):
            unique_patterns[index] = patterns[index]
            counts[index] = 1
        return len(patterns)
    unique_count = 0
    for index in range(len(patterns)):
        pattern = patterns[index]
        count = pattern_table[pattern]
        unique_patterns[np.uint64(unique_count)] = pattern
        unique_count += count == 0
        pattern_table[pattern] = count + 1
    for slot in range(unique_count):
        counts[slot] = pattern_table[unique_patterns[slot]]
        pattern_table[unique_patterns[slot]] = 0
    return unique_count


@njit(cache=True, nogil=True)
def _assign_slots(
    patterns: IntArray,
    rows: IntArray,
    has_table: bool,
    pattern_table: IntArray,
    unique_patterns: IntArray,
    slots: IntArray,
) -> int:
    """Write the unique patterns of `rows` and each one's index among them; return how many."""
    if not has_table:
        for index in range(len(rows)):
            unique_patterns[index] = patterns[rows[index]]
            slots[index] = index
        return len(rows)
    slot_count = 0
    for index in range(len(rows)):
        pattern = patterns[rows[index]]
        if not pattern_table[pattern]:
            unique_patterns[slot_count] = pattern
            slot_count += 1
            pattern_table[pattern] = slot_count
        slots[index] = pattern_table[pattern] - 1
    for slot in range(slot_count):
        pattern_table[unique_patterns[slot]] = 0
    return slot_count


@njit(cache=True, nogil=True)
def _compute_shares(
    row_patterns: IntArray,
    baseline_patterns: IntArray,
    baseline_counts: IntArray,
    leaf_value: float,
    weights: FloatArray,
    compatible_slots: IntArray,
    shares: FloatArray,
) -> None:
    """Write the (path_length, slot_count) shares of a leaf's value, summed over baselines."""
    for slot in range(len(row_patterns)):
        from_baseline = row_patterns[slot]
        compatible_count = 0
        for baseline_slot in range(len(baseline_patterns)):
            compatible_slots[np.uint64(compatible_count)] = baseline_slot
            compatible_count += (from_baseline & baseline_patterns[baseline_slot]) == 0
        for step in range(len(shares)):
            shares[step, slot] = 0
        q = count_bits(from_baseline)
        loss = 0.0
        for index in range(compatible_count):
            total = leaf_value * baseline_counts[compatible_slots[index]]
            from_row = np.uint64(baseline_patterns[compatible_slots[index]])
            p = count_bits(from_row)
            loss += total * weights[q, p]
            gain = total * weights[p, q]
            while from_row:
                shares[count_trailing_zeros(from_row), slot] += gain
                from_row &= from_row - np.uint64(1)
        for step in range(len(shares)):
            shares[step, slot] -= loss * (np.int64(from_baseline) >> step & 1)
