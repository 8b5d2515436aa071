"""The node arrays that compiled tree kernels read."""

from typing import NamedTuple

from xaudit.arrays import BoolArray, FloatArray, IntArray


class Nodes(NamedTuple):
    """The concatenated nodes of all trees. All but `members` have shape (node_count,).

    Attributes:
        left: Index of the left child; negative at a leaf.
        right: Index of the right child.
        column: The matrix column that the split reads.
        threshold: Values at most this go left.
        missing_left: Whether NaN goes left.
        category_set: A row index into `members`, or -1 for a numeric split.
        members: Whether each category code goes left, of shape (set_count, code_count).
    """

    left: IntArray
    right: IntArray
    column: IntArray
    threshold: FloatArray
    missing_left: BoolArray
    category_set: IntArray
    members: BoolArray
