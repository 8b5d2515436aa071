"""A tree ensemble of any library, as flat arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.models.trees.nodes import Nodes

if TYPE_CHECKING:  # it imports numba
    from xaudit.models.trees.leaf_table import LeafTable

MIN_LEAF_TABLE_ROWS = 2048  # fewer rows are traversed in less time than the tables take to build


@dataclass
class Tree:
    """One decision tree. Its arrays have shape (node_count,), and node 0 is the root.

    Attributes:
        left: Index of the left child; negative at a leaf.
        right: Index of the right child.
        column: The matrix column that the split reads.
        threshold: Values at most this go left.
        missing_left: Whether NaN goes left.
        value: Leaf values; of shape (node_count, output_count) if the tree scores every output.
        output_index: The output that the tree adds to, if it scores only one.
        categories: The category codes that go left, by index of a categorical node.
    """

    left: IntArray
    right: IntArray
    column: IntArray
    threshold: FloatArray
    missing_left: BoolArray
    value: FloatArray
    output_index: int = 0
    categories: dict[int, Sequence[int] | IntArray] = field(default_factory=dict)


class TreeEnsemble:
    """A sum of decision trees.

    Args:
        trees: The trees, with values already weighted.
        to_matrix: Converts a split's transformed inputs to the (row_count, column_count) matrix
            that the nodes read.
        is_margin: Whether the sum is the second class's score, and its negative the first's.

    Attributes:
        nodes: The nodes of all trees.
        roots: The index of each tree's root in `nodes`, of shape (tree_count,).
        output_count: Number of output columns.
    """

    def __init__(
        self,
        trees: Sequence[Tree],
        to_matrix: Callable[[FloatArray], FloatArray],
        is_margin: bool = False,
    ) -> None:
        self.to_matrix = to_matrix
        self._is_margin = is_margin
        node_counts = np.array([len(tree.left) for tree in trees])
        self.roots = np.cumsum(node_counts) - node_counts
        self._output_indices = np.array([tree.output_index for tree in trees])
        values = np.concatenate([tree.value for tree in trees], dtype=float)
        self._values = np.ascontiguousarray(values.reshape(node_counts.sum(), -1))
        self.output_count = max(
            self._values.shape[1] + self._output_indices.max(), 2 if is_margin else 1
        )
        self.nodes = _concatenate_nodes(trees, self.roots, node_counts)

    def get_output_trees(self, output_index: int) -> tuple[IntArray, FloatArray]:
        """Select the trees that add to one output.

        Args:
            output_index: The output column.

        Returns:
            Their root indices, and every node's value for that output, of shape (node_count,).
        """
        if self._values.shape[1] > 1:
            return self.roots, np.ascontiguousarray(self._values[:, output_index])
        values = self._values[:, 0]
        if self._is_margin:
            return self.roots, values if output_index else -values
        return self.roots[self._output_indices == output_index], values

    @cached_property
    def leaf_tables(self) -> list[LeafTable]:
        """The table of each output, or of a margin's second; none if the trees are too large."""
        from xaudit.models.trees.leaf_table import build_leaf_table

        tables = []
        for output_index in [1] if self._is_margin else range(self.output_count):
            table = build_leaf_table(self.nodes, *self.get_output_trees(output_index))
            if table is None:
                return []
            tables.append(table)
        return tables

    def group_by_output(self, output_indices: IntArray) -> list[tuple[int, IntArray, FloatArray]]:
        """Group rows by the output to evaluate. Two complementary outputs both use output 1.

        Args:
            output_indices: Each row's target output, of shape (row_count,).

        Returns:
            For each group, the output index, the row indices, and the sign for each of those rows.
        """
        if self._has_complementary_outputs():
            return [(1, np.arange(len(output_indices)), 2.0 * output_indices - 1)]
        groups: list[tuple[int, IntArray, FloatArray]] = []
        for output_index in np.unique(output_indices):
            row_indices = np.flatnonzero(output_indices == output_index)
            groups.append((int(output_index), row_indices, np.ones(len(row_indices))))
        return groups

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Sum the trees' leaf values.

        Args:
            inputs: A split's transformed inputs, of shape (row_count, column_count).

        Returns:
            Outputs without the model's intercept, of shape (row_count, output_count).
        """
        return self.predict_matrix(self.to_matrix(inputs))

    def predict_matrix(self, matrix: FloatArray) -> FloatArray:
        """Predict as `predict` does, from the (row_count, column_count) result of `to_matrix`."""
        from xaudit.models.trees.kernels import accumulate_leaves

        if len(matrix) >= MIN_LEAF_TABLE_ROWS and (tables := self.leaf_tables):
            sums = np.column_stack(
                [table.sum_leaves(table.compute_bins(matrix)) for table in tables]
            )
            return sums * [-1, 1] if self._is_margin else sums
        sums = np.zeros((len(matrix), self.output_count))
        matrix = np.ascontiguousarray(matrix, dtype=float)
        accumulate_leaves(self.nodes, self.roots, self._output_indices, self._values, matrix, sums)
        return sums[:, :1] * [-1, 1] if self._is_margin else sums

    def _has_complementary_outputs(self) -> bool:
        """Return whether there are two outputs with a constant sum, as in a binary classifier."""
        if self._values.shape[1] != 2:
            return self._is_margin
        leaf_values = self._values[self.nodes.left < 0]
        return bool(np.ptp(leaf_values.sum(axis=1)) <= 1e-12 * np.ptp(leaf_values))


def _concatenate_nodes(trees: Sequence[Tree], roots: IntArray, node_counts: IntArray) -> Nodes:
    """Concatenate the trees' arrays, offsetting child indices by each tree's root index."""
    offsets = np.repeat(roots.astype(np.int32), node_counts)
    codes_by_node = {
        root + node: codes
        for root, tree in zip(roots, trees, strict=True)
        for node, codes in tree.categories.items()
    }
    category_set = np.full(len(offsets), -1, dtype=np.int32)
    category_set[list(codes_by_node)] = np.arange(len(codes_by_node))
    code_counts = [len(codes) for codes in codes_by_node.values()]
    codes = np.concatenate([[], *codes_by_node.values()]).astype(int)
    members = np.zeros((len(code_counts), codes.max(initial=0) + 1), dtype=bool)
    members[np.repeat(np.arange(len(code_counts)), code_counts), codes] = True

    def concatenate_field(name: str, dtype: type) -> np.ndarray:
        return np.concatenate([getattr(tree, name) for tree in trees]).astype(dtype, copy=False)

    left = concatenate_field("left", np.int32)
    return Nodes(
        np.where(left < 0, left, left + offsets),
        concatenate_field("right", np.int32) + offsets,
        np.where(left < 0, 0, concatenate_field("column", np.int32)),
        concatenate_field("threshold", float),
        concatenate_field("missing_left", bool),
        category_set,
        members,
    )
