"""The mapping from input elements to features."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, sum_by_id

NEVER_REMOVED = -1
"""The feature id of an element that belongs to no feature, such as padding."""


@dataclass(frozen=True, eq=False)
class FeatureMask:
    """Assigns each element of an input to a feature. Ids count from zero, without gaps.

    A shared mask applies to all rows: column groups, pixels, patches. A per-row mask (superpixels,
    the words of padded texts) maps the features of a shared mask, its `base`, for each row.

    Attributes:
        feature_ids: Shape (*input_shape) for a shared mask, and (row_count, base.feature_count)
            for a per-row mask. `NEVER_REMOVED` marks an element outside all features.
        names: One name per feature.
        shape: Shape of one row's feature values; its product is the feature count.
        parent: The base of a per-row mask; None for a shared mask.
    """

    feature_ids: IntArray
    names: tuple[Any, ...]
    shape: tuple[int, ...]
    parent: FeatureMask | None = None

    @classmethod
    def from_ids(cls, feature_ids: IntArray, names: Iterable[Any] | None = None) -> FeatureMask:
        """Build a shared mask with a flat feature shape. `names` defaults to the ids."""
        names = tuple(range(int(feature_ids.max()) + 1) if names is None else names)
        return cls(feature_ids, names, (len(names),))

    def group_per_row(self, labels: IntArray) -> FeatureMask:
        """Group this mask's features into regions that differ between rows.

        Args:
            labels: Any integer label per row and feature, of shape (row_count, *shape).

        Returns:
            A per-row mask with each row's labels renumbered from zero.
        """
        renumbered = [np.unique(row.ravel(), return_inverse=True)[1] for row in labels]
        region_ids = np.array(renumbered, dtype=np.int32)
        names = tuple(f"region {index}" for index in range(int(region_ids.max()) + 1))
        return FeatureMask(region_ids, names, (len(names),), parent=self)

    def truncate_per_row(self, lengths: IntArray) -> FeatureMask:
        """Return a per-row mask in which row i has only the first `lengths[i]` features."""
        indices = np.arange(self.feature_count, dtype=np.int32)
        feature_ids = np.where(indices < lengths[:, None], indices, NEVER_REMOVED)
        return replace(self, feature_ids=feature_ids, parent=self)

    @property
    def base(self) -> FeatureMask:
        """The shared mask under this one; itself if it is shared."""
        return self.parent or self

    @property
    def feature_count(self) -> int:
        """The number of features; for a per-row mask, the largest over all rows."""
        return len(self.names)

    @property
    def is_per_row(self) -> bool:
        """Whether rows differ in their features."""
        return self.parent is not None

    @property
    def has_regions(self) -> bool:
        """Whether features are groups of the base features."""
        return self.feature_count != self.base.feature_count

    @cached_property
    def lengths(self) -> IntArray | None:
        """Each row's feature count, of shape (row_count,); None for a shared mask."""
        return self.feature_ids.max(axis=1) + 1 if self.is_per_row else None

    @cached_property
    def is_identity(self) -> bool:
        """Whether element i of a flattened input is feature i."""
        return np.array_equal(self.feature_ids.ravel(), np.arange(self.feature_count))

    @cached_property
    def element_counts(self) -> IntArray:
        """The number of elements in each base feature."""
        return np.bincount(self.base.feature_ids.ravel() + 1)[1:]

    def select_rows(self, row_indices: IntArray | slice) -> FeatureMask:
        """Return the mask of these rows. The feature count doesn't change."""
        if not self.is_per_row:
            return self
        return replace(self, feature_ids=self.feature_ids[row_indices])

    def get_row_mask(self, row_index: int) -> FeatureMask:
        """Return one row's features as a shared mask over the input elements."""
        if not self.is_per_row:
            return self
        feature_ids = self.base.expand(self.feature_ids[row_index], NEVER_REMOVED)
        return FeatureMask.from_ids(feature_ids, self.names[: feature_ids.max() + 1])

    def aggregate(self, element_values: FloatArray) -> FloatArray:
        """Sum element values into features.

        Args:
            element_values: Shape (..., *input_shape). For a per-row mask, rows are the first axis.

        Returns:
            Sums of shape (..., feature_count).
        """
        if self.is_per_row:
            return self.aggregate_base(self.base.aggregate(element_values))
        leading_shape = element_values.shape[: element_values.ndim - self.feature_ids.ndim]
        if self._constant_axis is not None:
            sums = element_values.sum(axis=self._constant_axis, dtype=float)
            return sums.reshape(*leading_shape, self.feature_count)
        flattened = element_values.reshape(*leading_shape, self.feature_ids.size)
        if self.is_identity:
            return flattened
        # NEVER_REMOVED indexes the extra, last column.
        return sum_by_id(flattened, self.feature_ids.ravel(), self.feature_count + 1)[..., :-1]

    def expand(self, feature_values: np.ndarray, default: Any) -> np.ndarray:
        """Give each element its feature's value.

        Args:
            feature_values: Shape (..., feature_count). For a per-row mask, rows are the first axis.
            default: Value of the elements that are never removed.

        Returns:
            Values of shape (..., *input_shape).
        """
        base_values = self.expand_to_base(feature_values, default)
        return self.base._append_default(base_values, default).take(self.base.feature_ids, axis=-1)

    def aggregate_base(self, base_values: FloatArray) -> FloatArray:
        """Sum (row_count, ..., base.feature_count) into (row_count, ..., feature_count).

        Values that already have one column per feature are returned unchanged.
        """
        if not self.has_regions or base_values.shape[-1] == self.feature_count:
            return base_values
        row_count, *middle_shape, base_count = base_values.shape
        matrices = base_values.reshape(row_count, prod(middle_shape), base_count)
        sums = [
            [np.bincount(row_ids + 1, vector, self.feature_count + 1)[1:] for vector in matrix]
            for row_ids, matrix in zip(self.feature_ids, matrices, strict=True)
        ]
        return np.reshape(sums, (row_count, *middle_shape, self.feature_count))

    def average_base(self, base_values: FloatArray) -> FloatArray:
        """Average (row_count, ..., base.feature_count) into (row_count, ..., feature_count)."""
        if not self.has_regions:
            return base_values
        counts = self.aggregate_base(np.ones(self.feature_ids.shape)).clip(min=1)
        middle_axes = tuple(range(1, base_values.ndim - 1))
        return self.aggregate_base(base_values) / np.expand_dims(counts, middle_axes)

    def expand_to_base(self, feature_values: np.ndarray, default: Any = 0) -> np.ndarray:
        """Expand (row_count, ..., feature_count) to (row_count, ..., base.feature_count)."""
        if not self.is_per_row:
            return feature_values
        feature_ids = np.expand_dims(self.feature_ids, tuple(range(1, feature_values.ndim - 1)))
        return np.take_along_axis(self._append_default(feature_values, default), feature_ids, -1)

    def _append_default(self, feature_values: np.ndarray, default: Any) -> np.ndarray:
        """Add the last column that `NEVER_REMOVED` indexes, if any element has that id."""
        if self.feature_ids.min() != NEVER_REMOVED:
            return feature_values
        column = np.full((*feature_values.shape[:-1], 1), default, feature_values.dtype)
        return np.concatenate([feature_values, column], axis=-1)

    @cached_property
    def _constant_axis(self) -> int | None:
        """The negative axis that each feature spans exactly, such as an image's channels."""
        for axis in (-self.feature_ids.ndim, -1) if self.feature_ids.ndim > 1 else ():
            slices = np.moveaxis(self.feature_ids, axis, 0)
            if slices[0].size != self.feature_count:
                continue
            if (slices.reshape(len(slices), -1) == np.arange(self.feature_count)).all():
                return axis
        return None
