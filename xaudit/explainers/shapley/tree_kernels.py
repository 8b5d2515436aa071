"""The compiled kernel for deep trees or few rows. `tree_exact` has the formula and picks a kernel.

A kernel adds to `values` the sum over all baselines and over the trees at `roots`. `node_features`
and `leaf_values` have one entry per node, `weights[p, q]` is the share of a feature taken from the
row, and `depth` is the maximum depth of those trees.
"""

import numpy as np
from numba import njit

from xaudit.arrays import FloatArray, IntArray
from xaudit.explainers.shapley.pair_kernels import add_path_pairs
from xaudit.models.trees.kernels import count_bits, goes_left, is_in_category_set
from xaudit.models.trees.nodes import Nodes

_BASELINE_BATCH_SIZE = 64  # one bit of an integer for each
_UNASSIGNED, _FROM_ROW, _FROM_BASELINE = range(3)


@njit(cache=True, nogil=True)
def compute_tree_depths(nodes: Nodes, roots: IntArray) -> IntArray:
    """Return the depth of each tree, shape (tree_count,)."""
    left = nodes.left
    right = nodes.right
    node_stack = np.empty(len(left), np.int32)
    depth_stack = np.empty(len(left), np.int32)
    depths = np.zeros(len(roots), np.int64)
    for tree, root in enumerate(roots):
        top = 0
        node_stack[0] = root
        depth_stack[0] = 0
        while top >= 0:
            node = node_stack[top]
            if left[node] < 0:
                depths[tree] = max(depths[tree], depth_stack[top])
                top -= 1
            else:
                node_stack[top] = left[node]
                node_stack[top + 1] = right[node]
                depth_stack[top] = depth_stack[top + 1] = depth_stack[top] + 1
                top += 1
    return depths


@njit(cache=True, nogil=True)
def accumulate_by_traversal(
    nodes: Nodes,
    node_features: IntArray,
    roots: IntArray,
    leaf_values: FloatArray,
    inputs: FloatArray,
    baseline_columns: FloatArray,
    weights: FloatArray,
    depth: int,
    values: FloatArray,
    pair_values: FloatArray | None = None,
) -> None:
    """Visit only the leaves that a row can reach. This is faster for deep trees and few rows.

    A row traverses a tree with 64 baselines at once, and branches only where they disagree with
    it. `baseline_columns` has the shape (column_count, baseline_count), and `values`
    (row_count, feature_count). Interaction indices are added to any (row_count, pair_count)
    `pair_values`.
    """
    left, right, column, threshold, missing_left, category_set, category_masks = nodes
    left_bits = np.zeros(len(leaf_values), np.int64)  # the baselines that go left at each node
    cached_starts = np.full(len(leaf_values), -1, np.int32)  # the batch that `left_bits` is for
    sources = np.zeros(values.shape[1], np.int8)
    assigned_features = np.zeros(depth + 1, np.int64)
    stack = np.zeros((3 * depth + 4, 5), np.int64)  # see `_push_frame`
    baseline_count = baseline_columns.shape[1]
    starts = range(0, baseline_count, _BASELINE_BATCH_SIZE)
    for root, start in [(root, start) for root in roots for start in starts]:
        batch_size = min(_BASELINE_BATCH_SIZE, baseline_count - start)
        all_bits = -1 if batch_size == _BASELINE_BATCH_SIZE else (1 << batch_size) - 1
        for row in range(len(inputs)):
            top = _push_frame(stack, 0, root, all_bits, 0, -1, _UNASSIGNED)
            p = q = 0
            while top:
                top -= 1
                node = stack[top, 0]
                active_bits = stack[top, 1]
                source = stack[top, 4]
                while p + q > stack[top, 2]:
                    last_feature = assigned_features[p + q - 1]
                    p -= sources[last_feature] == _FROM_ROW
                    q -= sources[last_feature] == _FROM_BASELINE
                    sources[last_feature] = _UNASSIGNED
                if source != _UNASSIGNED:
                    assigned_features[p + q] = stack[top, 3]
                    sources[stack[top, 3]] = source
                    p += source == _FROM_ROW
                    q += source == _FROM_BASELINE
                while active_bits and left[node] >= 0:
                    column_index = column[node]
                    feature = node_features[node]
                    set_index = category_set[node]
                    is_left = goes_left(
                        inputs[row, column_index], threshold[node], missing_left[node]
                    )
                    if set_index >= 0:
                        is_left = is_in_category_set(
                            inputs[row, column_index], category_masks[set_index], missing_left[node]
                        )
                    row_child = left[node] if is_left else right[node]
                    if sources[feature] != _FROM_ROW:
                        if cached_starts[node] != start:
                            cached_starts[node] = start
                            bits = np.int64(0)
                            node_threshold = threshold[node]
                            is_missing_left = missing_left[node]
                            for bit in range(batch_size if set_index < 0 else 0):
                                value = baseline_columns[column_index, start + bit]
                                is_baseline_left = goes_left(value, node_threshold, is_missing_left)
                                bits |= np.int64(is_baseline_left) << bit
                            for bit in range(0 if set_index < 0 else batch_size):
                                value = baseline_columns[column_index, start + bit]
                                is_baseline_left = is_in_category_set(
                                    value, category_masks[set_index], is_missing_left
                                )
                                bits |= np.int64(is_baseline_left) << bit
                            left_bits[node] = bits
                        diverging = active_bits & (~left_bits[node] if is_left else left_bits[node])
                        sibling = left[node] + right[node] - row_child
                        if diverging and sources[feature] == _UNASSIGNED:
                            top = _push_frame(
                                stack, top, row_child, diverging, p + q, feature, _FROM_ROW
                            )
                            top = _push_frame(
                                stack, top, sibling, diverging, p + q, feature, _FROM_BASELINE
                            )
                        elif diverging:
                            top = _push_frame(
                                stack, top, sibling, diverging, p + q, -1, _UNASSIGNED
                            )
                        active_bits ^= diverging
                    node = row_child
                if active_bits:
                    leaf_total = leaf_values[node] * count_bits(active_bits)
                    gain = leaf_total * weights[p, q]
                    loss = -leaf_total * weights[q, p]
                    for step in range(p + q):
                        player = assigned_features[step]
                        values[row, player] += gain if sources[player] == _FROM_ROW else loss
                    if pair_values is not None:
                        players = assigned_features[: p + q]
                        add_path_pairs(
                            players, sources, _FROM_ROW, p, leaf_total, weights, pair_values[row]
                        )
            for step in range(p + q):
                sources[assigned_features[step]] = _UNASSIGNED


@njit(cache=True, nogil=True)
def _push_frame(
    stack: IntArray,
    top: int,
    node: int,
    active_bits: int,
    assigned_count: int,
    feature: int,
    source: int,
) -> int:
    """Schedule a visit of `node` that first assigns `feature` to `source`; return the new top."""
    stack[top, 0] = node
    stack[top, 1] = active_bits
    stack[top, 2] = assigned_count
    stack[top, 3] = feature
    stack[top, 4] = source
    return top + 1
