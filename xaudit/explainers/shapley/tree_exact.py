"""Exact interventional Shapley values for trees, with any columns grouped as one feature.

A mixture of a row and a baseline reaches a leaf when it takes certain features (`p` of them) from
the row and certain others (`q`) from the baseline. That is a unanimity game: each of the first
gains (p-1)!q!/(p+q)! of the leaf's value, and each of the others loses (q-1)!p!/(p+q)!.
"""

from functools import reduce

import numpy as np
from scipy.special import beta

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.explainers.shapley.tree_kernels import (
    accumulate_by_traversal,
    compute_tree_depths,
)
from xaudit.explainers.shapley.tree_patterns import MAX_PATTERN_BITS, accumulate_by_patterns
from xaudit.explainers.shapley.verified_inputs import encode_for_trees
from xaudit.models.capabilities import find_tree_ensemble
from xaudit.tasks.task import ExplanationTask

_TREE_GROUP_COUNT = 4
_MIN_ROW_BATCH_SIZE = 8192


class ExactTreeSolver:
    """Computes the values of a task whose model has a tree ensemble.

    With the `pair_count` of all features, each row's interaction indices follow its values.
    """

    def __init__(self, task: ExplanationTask, pair_count: int = 0) -> None:
        ensemble = find_tree_ensemble(task.model, is_probed=False)
        assert ensemble is not None
        self._task = task
        self._width = task.feature_count + pair_count
        self._ensemble = ensemble
        self._inputs, self._baselines, self._node_features = encode_for_trees(task)
        self._depths = compute_tree_depths(ensemble.nodes, ensemble.roots)
        counts = np.arange(min(int(self._depths.max()), task.feature_count) + 1)
        # Entry [p, q] is (p-1)!q!/(p+q)!, or zero for p = 0.
        self._weights = np.vstack([np.zeros(len(counts)), beta(counts[1:, None], counts + 1)])

    def compute_values(self) -> FloatArray:
        """Return Shapley values of shape (row_count, feature_count + pair_count)."""
        task = self._task
        values = np.zeros((len(task.inputs), self._width))
        # Each batch reads the whole background again, so it has at least as many rows.
        batch_size = max(_MIN_ROW_BATCH_SIZE, 2 * len(self._baselines))
        for output_index, row_indices, signs in self._ensemble.group_by_output(task.output_indices):
            for batch in iter_slices(len(row_indices), batch_size):
                sums = self._sum_over_baselines(self._inputs[row_indices[batch]], output_index)
                values[row_indices[batch]] = signs[batch, None] * sums
        return values / len(self._baselines)

    def _sum_over_baselines(self, inputs: FloatArray, output_index: int) -> FloatArray:
        """Return the rows' values of one output, by the faster kernel."""
        ensemble = self._ensemble
        feature_count = self._task.feature_count
        roots, leaf_values = ensemble.get_output_trees(output_index)
        depth = int(self._depths[np.searchsorted(ensemble.roots, roots)].max())
        is_traversal_faster = len(inputs) < (10 if depth > 12 else 2)
        is_traversed = is_traversal_faster or min(depth, feature_count) > MAX_PATTERN_BITS
        rows = self._baselines if is_traversed else np.concatenate([inputs, self._baselines])
        columns = np.ascontiguousarray(rows.T)
        widths = list(filter(None, [feature_count, self._width - feature_count]))

        def sum_group(group_roots: IntArray) -> FloatArray:
            trees = ensemble.nodes, self._node_features, group_roots, leaf_values
            if is_traversed:
                buffers = [np.zeros((len(inputs), width)) for width in widths]
                accumulate_by_traversal(*trees, inputs, columns, self._weights, depth, *buffers)
                return np.hstack(buffers)
            buffers = [np.zeros((width, len(inputs))) for width in widths]
            accumulate_by_patterns(*trees, columns, self._weights, depth, *buffers)
            return np.vstack(buffers).T

        tree_groups = np.array_split(roots, min(_TREE_GROUP_COUNT, len(roots)))
        return reduce(np.add, self._task.model.map_batches(sum_group, tree_groups))
