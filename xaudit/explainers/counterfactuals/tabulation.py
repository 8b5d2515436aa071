"""Lookup tables in place of column-wise preprocessing, whose cost per call is high in pandas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different

MAX_COVERED_VALUES = 64  # of one column
MIN_AFFINE_VALUES = 5  # fewer distinct values may be collinear by chance
AFFINE_TOLERANCE = 1e-12  # of the largest output


def find_covering_rows(inputs: FloatArray) -> IntArray:
    """Return the indices of rows that have each column's extremes, NaN, and all of few values."""
    row_indices = []
    for column in inputs.T:
        indices = np.unique(column, return_index=True)[1]  # NaN is last
        row_indices.append(indices if len(indices) <= MAX_COVERED_VALUES else indices[[0, -2, -1]])
    return np.unique(np.concatenate(row_indices))


class TabulatedTransform:
    """Reproduces a transform from its results on some rows, and calls it for what they lack.

    Args:
        transform: Maps (row_count, column_count) inputs to (row_count, output_count) in float64.
        inputs: The rows to tabulate.
        column_indices: The one input column of each output column, of shape (output_count,).
    """

    def __init__(
        self,
        transform: Callable[[FloatArray], FloatArray],
        inputs: FloatArray,
        column_indices: IntArray,
    ) -> None:
        self._transform = transform
        outputs = transform(inputs)
        self._output_masks = np.arange(inputs.shape[1])[:, None] == column_indices
        self._tables = [
            _ColumnTable.from_values(column, outputs[:, is_output])
            for column, is_output in zip(inputs.T, self._output_masks, strict=True)
        ]

    def __call__(self, inputs: FloatArray) -> FloatArray:
        """Transform (row_count, column_count) inputs."""
        outputs = np.empty((len(inputs), self._output_masks.shape[1]))
        is_known = np.ones(len(inputs), dtype=bool)
        for table, column, mask in zip(self._tables, inputs.T, self._output_masks, strict=True):
            outputs[:, mask], is_in_table = table.look_up_values(column)
            is_known &= is_in_table
        if not is_known.all():
            outputs[~is_known] = self._transform(inputs[~is_known])
        return outputs


class _ColumnTable(NamedTuple):
    """One input column's distinct values, with their outputs.

    Attributes:
        knots: The sorted values, of shape (knot_count,).
        outputs: Shape (knot_count, output_count).
        slopes: If the outputs are affine in the finite knots, their (output_count,) slopes.
    """

    knots: FloatArray
    outputs: FloatArray
    slopes: FloatArray | None

    @classmethod
    def from_values(cls, values: FloatArray, outputs: FloatArray) -> _ColumnTable:
        knots, indices = np.unique(values, return_index=True)
        outputs = outputs[indices]
        is_finite = np.isfinite(knots)
        if is_finite.sum() < MIN_AFFINE_VALUES:
            return cls(knots, outputs, None)
        offsets = knots[is_finite] - knots[is_finite][0]
        changes = outputs[is_finite] - outputs[is_finite][0]
        slopes = changes[-1] / offsets[-1]
        tolerances = AFFINE_TOLERANCE * np.abs(outputs[is_finite]).max(axis=0)
        is_affine = (np.abs(changes - offsets[:, None] * slopes) <= tolerances).all()
        return cls(knots, outputs, slopes if is_affine else None)

    def look_up_values(self, values: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Return the outputs, and whether each value is a knot or is interpolated between two."""
        indices = np.minimum(self.knots.searchsorted(values), len(self.knots) - 1)
        outputs = self.outputs[indices]
        knots = self.knots[indices]
        is_known = ~is_different(values, knots)
        if self.slopes is None or is_known.all():
            return outputs, is_known
        is_inside = (values < knots) & (indices > 0) & np.isfinite(knots)
        outputs[is_inside] += (values[is_inside] - knots[is_inside])[:, None] * self.slopes
        return outputs, is_known | is_inside
