"""A sum of small trees as bit masks, which evaluates mixtures of rows without traversal.

Each leaf is one bit. For each column and each bin between its thresholds, a mask has the leaves
that such a value can reach. The AND of a row's masks leaves one bit in each tree. This is the idea
of QuickScorer (Lucchese et al. 2015), with the masks of a column combined in advance.
"""

from dataclasses import dataclass

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.trees import leaf_kernels
from xaudit.models.trees.nodes import Nodes

_MAX_WORDS_PER_TREE = 8  # larger trees are faster to traverse
_MAX_MASK_BYTES = 2**25
_MAX_NODE_COUNT = 2**20


@dataclass(frozen=True)
class LeafTable:
    """The trees of one output.

    Attributes:
        columns: The matrix columns that the trees read, of shape (column_count,).
        edges: For each of those, the upper edge of each bin. NaN has one more bin.
        masks: The reachable leaves of every column's bins, of shape (bin_count, word_count).
        values: Leaf values by word and bit, of shape (word_count, WORD_BITS + 1). The last entry
            is zero, for a word with no bit set.
    """

    columns: IntArray
    edges: list[FloatArray]
    masks: IntArray
    values: FloatArray

    def compute_bins(self, matrix: FloatArray) -> IntArray:
        """Return each value's index in `masks`, of shape (row_count, column_count)."""
        bins = np.empty((len(matrix), len(self.columns)), np.uint32)
        offset = 0
        for index, (column, edges) in enumerate(zip(self.columns, self.edges, strict=True)):
            bins[:, index] = offset + edges.searchsorted(matrix[:, column])
            offset += len(edges) + 1
        return bins

    def sum_leaves(self, bins: IntArray) -> FloatArray:
        """Return the (row_count,) sums of the trees, given `compute_bins` of the rows."""
        return leaf_kernels.sum_rows(self.masks, self.values, bins)


def build_leaf_table(nodes: Nodes, roots: IntArray, node_values: FloatArray) -> LeafTable | None:
    """Build the table of the trees at `roots`; None if they are too large to gain from one."""
    if len(nodes.left) > _MAX_NODE_COUNT:
        return None
    starts, stops, word_count = leaf_kernels.number_leaves(nodes, roots)
    is_used = stops > 0
    splits = np.flatnonzero(is_used & (nodes.left >= 0))
    if not len(splits) or word_count > _MAX_WORDS_PER_TREE * len(roots):
        return None
    splits = splits[np.argsort(nodes.column[splits])]
    columns, first_indices = np.unique(nodes.column[splits], return_index=True)
    splits_by_column = np.split(splits, first_indices[1:])
    edges = [_compute_edges(nodes, column_splits) for column_splits in splits_by_column]
    offsets = np.cumsum([0, *(len(column_edges) + 1 for column_edges in edges)])
    if offsets[-1] * word_count * 4 > _MAX_MASK_BYTES:
        return None
    leaves = np.flatnonzero(is_used & (nodes.left < 0))
    words, bits = np.divmod(starts[leaves], leaf_kernels.WORD_BITS)
    values = np.zeros((word_count, leaf_kernels.WORD_BITS + 1))
    values[words, bits] = node_values[leaves]
    masks = np.zeros((word_count, offsets[-1]), np.uint32)
    masks += np.bincount(words, 2.0**bits).astype(np.uint32)[:, None]
    for offset, column_splits, column_edges in zip(offsets, splits_by_column, edges, strict=False):
        bin_values = np.append(column_edges, np.nan)
        leaf_kernels.clear_unreachable(
            nodes, column_splits, starts, stops, bin_values, offset, masks
        )
    return LeafTable(columns, edges, np.ascontiguousarray(masks.T), values)


def _compute_edges(nodes: Nodes, splits: IntArray) -> FloatArray:
    """Return increasing edges, such that each split treats a bin's values as it treats its edge."""
    is_numeric = nodes.category_set[splits] < 0
    edges = [nodes.threshold[splits[is_numeric]], np.array([np.inf])]
    if not is_numeric.all():  # a value is truncated to its category code
        edges.append(np.arange(nodes.members.shape[1] + 1) - 1e-9)
    return np.unique(np.concatenate(edges))
