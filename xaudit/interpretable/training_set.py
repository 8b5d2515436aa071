"""The encoded table that rule models and surrogates are fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.background import MIN_ANONYMOUS_ROWS
from xaudit.data.table.background import TableBackground
from xaudit.data.table.codec import TableCodec

_MAX_COLUMNS = 40
_MAX_LEVELS = 20
_MAX_SCREENING_ROWS = 2000


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The data that an interpretable model is fitted to.

    Attributes:
        codec: The codec of the table.
        inputs: Encoded rows, of shape (row_count, column_count).
        targets: One-hot labels or regression targets, of shape (row_count, output_count).
        classes: The class label of each output; None for a regression.
        is_classification: Whether `targets` are one-hot labels, so that a fitted model outputs
            probabilities. False for a proxy, which regresses on a classifier's outputs.
        seed: The seed of all random draws in fitting.
    """

    codec: TableCodec
    inputs: FloatArray
    targets: FloatArray
    classes: np.ndarray | None
    is_classification: bool
    seed: int

    def select_rows(self, row_indices: IntArray | BoolArray) -> TrainingSet:
        """Return the training set of the rows at these indices, or under this mask."""
        return replace(self, inputs=self.inputs[row_indices], targets=self.targets[row_indices])

    @cached_property
    def background(self) -> TableBackground:
        """The column statistics of `inputs`."""
        return TableBackground(self.codec, self.inputs)

    @cached_property
    def medians(self) -> FloatArray:
        """The value that replaces missing values in each column, of shape (column_count,)."""
        return np.nan_to_num(self.background.typical_row)

    def impute_column(self, column_index: int) -> FloatArray:
        """Return a column of shape (row_count,), with its median in place of missing values."""
        return impute_missing(self.inputs[:, column_index], self.medians[column_index])

    def has_missing_values(self, column_index: int) -> bool:
        """Return whether a column has a NaN or an infinite value."""
        return not np.isfinite(self.inputs[:, column_index]).all()

    def average_targets(self, targets: FloatArray) -> FloatArray:
        """Average the (row_count, output_count) targets of a subset of the rows.

        Labels are smoothed with one pseudo-observation of the class prior, so no probability is 0.
        """
        if not self.is_classification:
            return targets.mean(axis=0)
        return (targets.sum(axis=0) + self.targets.mean(axis=0)) / (len(targets) + 1)

    def find_frequent_levels(self, column_index: int) -> FloatArray:
        """Return the codes of a categorical column's most frequent levels, most frequent first."""
        codes = self.background.get_finite_values(column_index)
        levels, counts = np.unique(codes, return_counts=True)
        order = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
        return levels[order[counts[order] >= MIN_ANONYMOUS_ROWS]]

    def screen_columns(self, max_columns: int = _MAX_COLUMNS) -> list[int]:
        """Return the indices of the `max_columns` most important columns, in increasing order."""
        column_count = self.inputs.shape[1]
        if column_count <= max_columns:
            return list(range(column_count))
        return sorted(self._importance_order[:max_columns].tolist())

    @cached_property
    def _importance_order(self) -> IntArray:
        """Column indices by decreasing impurity importance in an extra-trees ensemble."""
        from sklearn.ensemble import ExtraTreesRegressor

        subsample = slice(None, None, ceil(len(self.inputs) / _MAX_SCREENING_ROWS))
        ranks = pd.DataFrame(impute_missing(self.inputs[subsample], self.medians)).rank().to_numpy()
        ensemble = ExtraTreesRegressor(30, max_leaf_nodes=64, random_state=self.seed)
        ensemble.fit(ranks, self.targets[subsample].squeeze())
        return np.argsort(-ensemble.feature_importances_, kind="stable")


def impute_missing(values: FloatArray, fill_value: FloatArray | float) -> FloatArray:
    """Replace NaN and infinite `values` with `fill_value`, which broadcasts to them."""
    return np.where(np.isfinite(values), values, fill_value)
