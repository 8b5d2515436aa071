"""The values that each feature of a counterfactual may take, before and after preprocessing."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.counterfactuals.constraints import Constraints
from xaudit.counterfactuals.distance import Distance
from xaudit.data.background import Background
from xaudit.data.feature_mask import NEVER_REMOVED
from xaudit.errors import NotApplicableError

MAX_ENUMERATED_INTEGERS = 2048
PROBE_COUNT = 1024

type ValuesAndTransformed = tuple[FloatArray, FloatArray]


class FeatureOptions(NamedTuple):
    """The values that one feature may take in one row, by increasing cost.

    Attributes:
        feature_id: The feature.
        column_indices: Its columns, of shape (column_count,).
        values: Shape (option_count, column_count).
        costs: Distances from the row, of shape (option_count,).
        transformed: Preprocessed rows, of shape (option_count, transformed_count). Only the
            columns derived from this feature are meaningful.
    """

    feature_id: int
    column_indices: IntArray
    values: FloatArray
    costs: FloatArray
    transformed: FloatArray


class ValueDomain:
    """Describes each feature as either a finite set of values or an interval.

    Args:
        background: The rows that supply the values of feature groups, and probe values.
        inputs: The rows to explain, of shape (row_count, column_count).
        constraints: The allowed changes.
        distance: The cost of a change.
        transform: Maps encoded rows to the inputs of the model's final estimator.

    Attributes:
        intervals: By id of an interval feature, sorted probe values of shape (probe_count,) that
            span it, and their preprocessed rows, of shape (probe_count, transformed_count).
    """

    def __init__(
        self,
        background: Background,
        inputs: FloatArray,
        constraints: Constraints,
        distance: Distance,
        transform: Callable[[FloatArray], FloatArray],
    ) -> None:
        self.constraints = constraints
        self.distance = distance
        self.intervals: dict[int, ValuesAndTransformed] = {}
        self._codec = background.codec
        self._transform = transform
        self._template_row = background.inputs[0]
        self._finite_sets: dict[int, FloatArray] = {}
        row_lows, row_highs = constraints.compute_bounds(inputs)
        lows = np.fmin.reduce(row_lows)
        highs = np.fmax.reduce(row_highs)
        probes = {}
        for feature_id in range(constraints.feature_mask.feature_count):
            column_indices = self.get_column_indices(feature_id)
            index = column_indices[0]
            low = lows[index]
            high = highs[index]
            values = constraints.levels.get(index, constraints.discrete_values.get(index))
            if len(column_indices) > 1:
                group_values = background.inputs[:, column_indices]
                self._finite_sets[feature_id] = np.unique(group_values, axis=0)
            elif values is not None:
                self._finite_sets[feature_id] = values[:, None]
            elif constraints.is_immutable[index] or not -np.inf < low <= high < np.inf:
                self._finite_sets[feature_id] = np.empty((0, 1))
            else:
                grid = np.linspace(low, high, PROBE_COUNT)
                grid = grid.round() if constraints.is_integer[index] else grid
                observed = [*background.inputs[:PROBE_COUNT, index], *inputs[:, index]]
                values = np.unique([*grid, 0, *observed])
                probes[feature_id] = values[(values >= low) & (values <= high), None]
        for feature_id, (values, transformed) in self.transform_values(probes).items():
            self.intervals[feature_id] = (values[:, 0], transformed)

    def get_column_indices(self, feature_id: int) -> IntArray:
        """Return the indices of a feature's columns."""
        return np.flatnonzero(self.constraints.feature_mask.feature_ids == feature_id)

    def convert_feature_ids(self, user_feature_ids: IntArray) -> IntArray:
        """Convert ids of the user's features to this domain's, in which dummies are merged."""
        user_mask = self._codec.feature_mask
        merged_ids = np.full(user_mask.feature_count + 1, NEVER_REMOVED)
        merged_ids[user_mask.feature_ids] = self.constraints.feature_mask.feature_ids
        return merged_ids[user_feature_ids]

    def is_integer(self, feature_id: int) -> bool:
        """Return whether an interval feature takes only integers."""
        return bool(self.constraints.is_integer[self.get_column_indices(feature_id)[0]])

    def has_finite_value(self, feature_id: int, row: FloatArray) -> bool:
        """Return whether an interval feature is finite in `row`, and so can change."""
        return bool(np.isfinite(row[self.get_column_indices(feature_id)[0]]))

    def discretize_interval(self, feature_id: int, values: FloatArray) -> None:
        """Replace a feature's interval by the finite set of these (value_count,) values."""
        del self.intervals[feature_id]
        self._finite_sets[feature_id] = np.unique(values)[:, None]

    def enumerate_integers(self, feature_id: int, missing_property: str) -> None:
        """Replace an interval by its integers, because its preprocessing lacks a property."""
        low, high = self.intervals[feature_id][0][[0, -1]]
        if not self.is_integer(feature_id) or high - low > MAX_ENUMERATED_INTEGERS:
            name = self.constraints.feature_mask.names[feature_id]
            raise NotApplicableError(
                f"A proof needs the pipeline's encoding of {name!r} to be {missing_property}. "
                "Make the column immutable, or use 'counterfactual'."
            )
        self.discretize_interval(feature_id, np.arange(np.ceil(low), np.floor(high) + 1))

    def transform_values(
        self, feature_values: dict[int, FloatArray]
    ) -> dict[int, ValuesAndTransformed]:
        """Preprocess the values of several features in one call.

        Args:
            feature_values: Values of shape (value_count, column_count), by feature id.

        Returns:
            By feature id, the values rounded to their columns' dtypes, and their preprocessed
            rows, of shape (value_count, transformed_count).
        """
        batch = np.tile(self._template_row, (max([1, *map(len, feature_values.values())]), 1))
        for feature_id, values in feature_values.items():
            batch[: len(values), self.get_column_indices(feature_id)] = values
        batch = self.round_to_dtypes(batch)
        transformed = np.asarray(self._transform(batch), dtype=float)
        return {
            feature_id: (
                batch[: len(values), self.get_column_indices(feature_id)],
                transformed[: len(values)],
            )
            for feature_id, values in feature_values.items()
        }

    def round_to_dtypes(self, inputs: FloatArray) -> FloatArray:
        """Round (row_count, column_count) rows to the precision of each column."""
        return self._codec.encode(self._codec.decode(inputs))

    def iter_options(self, row: FloatArray, max_cost: float) -> Iterator[FeatureOptions]:
        """Yield the options of each finite-set feature, and of each number missing from `row`.

        Args:
            row: The row to explain, of shape (column_count,). Missing values stay missing.
            max_cost: The highest cost of an option.
        """
        low, high = self.constraints.compute_bounds(row)
        feature_values = {
            feature_id: row[None, self.get_column_indices(feature_id)]
            for feature_id in self.intervals
            if not self.has_finite_value(feature_id, row)
        }
        for feature_id, values in self._finite_sets.items():
            indices = self.get_column_indices(feature_id)
            is_outside = (values < low[indices]) | (values > high[indices])
            is_excluded = is_outside & ~self.distance.is_category[indices]
            is_excluded |= np.isfinite(values) != np.isfinite(row[indices])
            is_alternative = ~is_excluded.any(axis=1) & (values != row[indices]).any(axis=1)
            feature_values[feature_id] = np.vstack([row[indices], values[is_alternative]])
        for feature_id, (values, transformed) in self.transform_values(feature_values).items():
            indices = self.get_column_indices(feature_id)
            candidates = np.tile(row, (len(values), 1))
            candidates[:, indices] = values
            costs = self.distance(row, candidates)
            is_allowed = ~self.constraints.find_violations(row, candidates)[:, indices].any(axis=1)
            order = np.argsort(costs, kind="stable")
            order = order[(is_allowed & (costs <= max_cost))[order]]
            yield FeatureOptions(
                feature_id, indices, values[order], costs[order], transformed[order]
            )
