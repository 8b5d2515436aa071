"""Models whose output is a nonlinear function of sums of trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.outputs import add_negative_class

if TYPE_CHECKING:  # it imports numba
    from xaudit.models.trees.leaf_table import LeafTable

type ArrayFunction = Callable[[FloatArray], FloatArray]


@dataclass(frozen=True)
class LinkedMember:
    """One booster or forest. Its functions map arrays of shape (row_count, len(tables)).

    Attributes:
        to_matrix: Converts encoded inputs to the matrix that the trees read.
        feature_ids: The feature of each column of that matrix.
        tables: The trees of each margin. Two classes have one margin, the second class's.
        inverse_link: Maps sums of leaves to the estimator's own predictions, with its intercept.
        postprocess: Maps those to outputs, by a calibration or a target's inverse transform.
        precision: The relative rounding error of the estimator's own predictions.
    """

    to_matrix: ArrayFunction
    feature_ids: IntArray
    tables: Sequence[LeafTable]
    inverse_link: ArrayFunction
    postprocess: ArrayFunction
    precision: float


class LinkedTrees:
    """The mean of its members' outputs. Its `sums` have the shape (len(tables), row_count).

    Args:
        members: The folds of a calibrated classifier, or else one member.
        is_binary: Whether the members give the probability of the second of two classes.

    Attributes:
        tables: The tables of all members, in order.
        feature_ids: For each table, the feature of each of its columns.
    """

    def __init__(self, members: Sequence[LinkedMember], is_binary: bool) -> None:
        self._members = members
        self._is_binary = is_binary
        self.tables = [table for member in members for table in member.tables]
        self.feature_ids = [
            member.feature_ids[table.columns].astype(np.int64)
            for member in members
            for table in member.tables
        ]

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, output_count) outputs for encoded inputs."""
        return self.compute_outputs(self.sum_leaves(self.compute_bins(inputs)))

    def compute_bins(self, inputs: FloatArray) -> list[IntArray]:
        """Return each table's bins for encoded inputs of shape (row_count, element_count)."""
        bins = []
        for member in self._members:
            matrix = np.asarray(member.to_matrix(inputs), dtype=float)
            bins += [table.compute_bins(matrix) for table in member.tables]
        return bins

    def sum_leaves(self, bins: Sequence[IntArray]) -> FloatArray:
        """Return the `sums` of rows, given their `compute_bins`."""
        pairs = zip(self.tables, bins, strict=True)
        return np.array([table.sum_leaves(table_bins) for table, table_bins in pairs])

    def compute_outputs(self, sums: FloatArray) -> FloatArray:
        """Return the model's outputs, of shape (row_count, output_count)."""
        outputs = [member.postprocess(predictions) for member, predictions in self._predict(sums)]
        mean = np.mean(outputs, axis=0) if len(outputs) > 1 else outputs[0]
        return add_negative_class(mean[:, 0], row_sum=1) if self._is_binary else mean

    def estimate_rounding_error(self, sums: FloatArray) -> FloatArray:
        """Bound how far the model's own rounding moves its outputs, as (row_count, 1).

        A steep segment of an isotonic calibration amplifies a float32 booster's rounding.
        """
        errors = np.zeros((sums.shape[1], 1))
        for member, predictions in self._predict(sums):
            for offset in np.diag(member.precision * np.abs(predictions).max(axis=0)):
                upper = member.postprocess(predictions + offset)
                lower = member.postprocess(predictions - offset)
                errors += np.abs(upper - lower).max(axis=1, keepdims=True)
        return np.nan_to_num(errors / len(self._members), posinf=0)

    def _predict(self, sums: FloatArray) -> list[tuple[LinkedMember, FloatArray]]:
        """Return each member with its estimator's own predictions."""
        pairs = zip(self._members, np.split(sums, len(self._members)), strict=True)
        return [(member, member.inverse_link(member_sums.T)) for member, member_sums in pairs]
