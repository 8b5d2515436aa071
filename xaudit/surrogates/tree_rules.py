"""Extraction of rules from scikit-learn's regression trees."""

from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.interpretable.conditions import Rule, SplitCandidates
from xaudit.interpretable.training_set import TrainingSet


class TreeNode(NamedTuple):
    """A node of a tree, with the rule that matches the rows that reach it."""

    rule: Rule
    is_leaf: bool


class RuleExtractor:
    """Fits regression trees to a training set's columns, and converts their nodes to rules."""

    def __init__(self, training_set: TrainingSet) -> None:
        self.training_set = training_set
        self._splits = SplitCandidates(training_set)
        # Trees work in float32, which can merge distinct values but not their ranks.
        self._tree_inputs = self._splits.ranks.astype(np.float32).T

    def extract_nodes(
        self, row_indices: IntArray, targets: FloatArray, max_leaves: int, min_leaf_rows: int
    ) -> list[TreeNode]:
        """Fit one tree to a subset of the training rows.

        Args:
            row_indices: The rows to fit, of shape (row_count,).
            targets: Their targets, of shape (row_count, output_count).
            max_leaves: Maximum number of leaves.
            min_leaf_rows: Minimum number of rows in a leaf.

        Returns:
            The nodes in preorder, starting with the root.
        """
        from sklearn.tree import DecisionTreeRegressor

        regressor = DecisionTreeRegressor(
            max_leaf_nodes=max(max_leaves, 2),
            min_samples_leaf=min_leaf_rows,
            min_impurity_decrease=1e-9,
            random_state=self.training_set.seed,
        )
        scale = targets.std(axis=0).max() or 1
        regressor.fit(self._tree_inputs[row_indices], (targets - targets.mean(axis=0)) / scale)
        tree = regressor.tree_
        nodes = []
        stack = [(0, Rule())]
        while stack:
            node_id, rule = stack.pop()
            is_leaf = max_leaves < 2 or tree.children_left[node_id] < 0
            nodes.append(TreeNode(rule, is_leaf))
            if not is_leaf:
                rank = int(tree.threshold[node_id])
                condition = self._splits.build_condition(tree.feature[node_id], rank)
                stack.append((tree.children_right[node_id], rule & ~condition))
                stack.append((tree.children_left[node_id], rule & condition))
        return nodes
