"""Sampled Shapley values for a tree ensemble that is too large to solve exactly.

The trees are additive, so a draw needs to traverse only a subset of them. Most of the variance
comes from the choice of baseline, and the same work then covers many more baselines.
"""

import numpy as np
from numba import njit

from xaudit.arrays import FloatArray, IntArray
from xaudit.explainers.sampling import Sampler, average_over_background
from xaudit.explainers.shapley.verified_inputs import encode_for_trees
from xaudit.models.capabilities import find_tree_ensemble
from xaudit.models.trees.kernels import goes_left, is_in_category_set
from xaudit.models.trees.nodes import Nodes
from xaudit.random_state import sample_permutations
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MAX_TREE_GROUPS = 16


def estimate_tree_values(task: ExplanationTask, tolerance: float, samples: int) -> Explanation:
    """Estimate the values with at most the work of `samples` traversals of the whole ensemble."""
    ensemble = find_tree_ensemble(task.model, is_probed=False)
    assert ensemble is not None
    group_count = min(_MAX_TREE_GROUPS, len(ensemble.get_output_trees(0)[0]))

    def build_sampler(task: ExplanationTask, background_indices: IntArray) -> Sampler:
        roots, leaf_values = ensemble.get_output_trees(task.output_indices[0])
        inputs, baselines, node_features = encode_for_trees(task, background_indices)

        def sample_contributions(
            row_indices: IntArray, baseline_indices: IntArray, rng: np.random.Generator
        ) -> FloatArray:
            draw_count = len(baseline_indices)
            ranks = sample_permutations(rng, draw_count, task.feature_count)
            group_ids = (rng.permutation(draw_count) + rng.integers(group_count)) % group_count
            drops = np.zeros((len(row_indices), *ranks.shape))
            for group_id in range(group_count):
                group_roots = roots[group_id::group_count].copy()
                trees = ensemble.nodes, node_features, group_roots, leaf_values
                draws = np.flatnonzero(group_ids == group_id)
                _accumulate_drops(
                    *trees, inputs[row_indices], baselines, baseline_indices, ranks, draws, drops
                )
            return drops * (group_count / 2)

        return sample_contributions

    return average_over_background(task, build_sampler, tolerance, samples, group_count)


@njit(cache=True, nogil=True)
def _accumulate_drops(
    nodes: Nodes,
    node_features: IntArray,
    roots: IntArray,
    leaf_values: FloatArray,
    inputs: FloatArray,
    baselines: FloatArray,
    baseline_indices: IntArray,
    ranks: IntArray,
    draws: IntArray,
    drops: FloatArray,
) -> None:
    """Add each feature's output drop, in a draw's removal order and in its reverse, to `drops`.

    All steps of an order descend a tree together, and split where the row and its baseline
    disagree. `drops` has the shape (row_count, draw_count, feature_count).
    """
    left, right, column, threshold, missing_left, category_set, category_masks = nodes
    feature_count = ranks.shape[1]
    # A node, the first and last step at it, and the features removed just before and after those.
    stack = np.empty((feature_count + 1, 5), np.int64)
    for root in roots:
        for draw in draws:
            baseline = baseline_indices[draw]
            for traversal in range(2 * len(inputs)):
                row = traversal >> 1
                is_reversed = traversal & 1
                stack[0] = root, 0, feature_count, -1, -1
                top = 1
                while top:
                    top -= 1
                    node = stack[top, 0]
                    first_step = stack[top, 1]
                    last_step = stack[top, 2]
                    previous_feature = stack[top, 3]
                    next_feature = stack[top, 4]
                    while left[node] >= 0:
                        feature = node_features[node]
                        set_index = category_set[node]
                        row_value = inputs[row, column[node]]
                        baseline_value = baselines[baseline, column[node]]
                        node_threshold = threshold[node]
                        is_missing_left = missing_left[node]
                        is_row_left = goes_left(row_value, node_threshold, is_missing_left)
                        is_baseline_left = goes_left(
                            baseline_value, node_threshold, is_missing_left
                        )
                        if set_index >= 0:
                            is_row_left = is_in_category_set(
                                row_value, category_masks[set_index], is_missing_left
                            )
                            is_baseline_left = is_in_category_set(
                                baseline_value, category_masks[set_index], is_missing_left
                            )
                        rank = ranks[draw, feature]
                        rank = feature_count - 1 - rank if is_reversed else rank
                        is_in_range = (first_step <= rank) & (rank < last_step)
                        if (is_row_left != is_baseline_left) & is_in_range:
                            child = np.int64(left[node] if is_baseline_left else right[node])
                            stack[top] = child, rank + 1, last_step, np.int64(feature), next_feature
                            last_step = rank
                            next_feature = feature
                            top += 1
                        is_left = is_baseline_left if first_step > rank else is_row_left
                        node = left[node] if is_left else right[node]
                    if previous_feature >= 0:
                        drops[row, draw, previous_feature] -= leaf_values[node]
                    if next_feature >= 0:
                        drops[row, draw, next_feature] += leaf_values[node]
