"""The ranks that follow from contributions with simultaneous confidence intervals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray

NO_REASON = -1
# A smaller difference, relative to a row's largest magnitude, may be a float32 rounding error.
_TIE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class ReasonRanking:
    """Each row's largest positive contributions, and what their intervals prove about them.

    Attributes:
        values: Contributions, of shape (row_count, feature_count).
        margins: The half-widths of their intervals, of the same shape: 0 if exact, and infinite if
            unknown. All of a row's conclusions are right if its intervals cover the true values.
        top_k: The maximum number of reasons, at most feature_count.
    """

    values: FloatArray
    margins: FloatArray
    top_k: int

    @classmethod
    def from_exact_values(cls, values: FloatArray, top_k: int) -> ReasonRanking:
        """Rank (row_count, feature_count) values as they are, with margins of 0."""
        return cls(values, np.zeros_like(values), top_k)

    @cached_property
    def reason_ids(self) -> IntArray:
        """The feature index at each rank, or `NO_REASON`; shape (row_count, top_k)."""
        top_ids = self._order[:, : self.top_k]
        is_positive = np.take_along_axis(self.values, top_ids, axis=1) > self._tolerances
        return np.where(is_positive, top_ids, NO_REASON)

    @cached_property
    def is_certified(self) -> BoolArray:
        """Whether a reason's interval is positive and overlaps no other; (row_count, top_k)."""
        lows = np.take_along_axis(self.values - self.margins, self._order, axis=1)
        highs = np.take_along_axis(self.values + self.margins, self._order, axis=1)
        highs += self._tolerances
        is_certified = np.empty((len(lows), self.top_k), dtype=bool)
        for rank in range(self.top_k):
            is_below_previous = (highs[:, rank, None] < lows[:, :rank]).all(axis=1)
            is_above_next = (lows[:, rank, None] > highs[:, rank + 1 :]).all(axis=1)
            is_positive = lows[:, rank] > self._tolerances[:, 0]
            is_certified[:, rank] = is_below_previous & is_above_next & is_positive
        return is_certified

    def find_undecided_features(self) -> BoolArray:
        """Mark the features that need narrower intervals; shape (row_count, feature_count).

        They overlap an uncertified reason, or may be a reason that a short list lacks.
        """
        top_ids = self._order[:, : self.top_k]
        top_values = np.take_along_axis(self.values, top_ids, axis=1)[..., None]
        top_margins = np.take_along_axis(self.margins, top_ids, axis=1)[..., None]
        gaps = np.abs(top_values - self.values[:, None]) - top_margins - self.margins[:, None]
        is_open = (self.reason_ids != NO_REASON) & ~self.is_certified
        is_overlapping = (is_open[..., None] & (gaps <= self._tolerances[..., None])).any(axis=1)
        # A feature that has had no effect can't be separated from 0 by any number of samples.
        may_be_positive = (self.values < -self._tolerances) & (self.values + self.margins > 0)
        is_short = self.reason_ids[:, -1:] == NO_REASON
        return (is_overlapping | (is_short & may_be_positive)) & (self.margins > 0)

    def compare_reasons(self, other_ids: IntArray) -> tuple[BoolArray, BoolArray]:
        """Compare each row's set of reasons with another. Tied features are interchangeable.

        Args:
            other_ids: The `reason_ids` of another ranking of the same rows.

        Returns:
            Whether the sets match, and whether the intervals prove that answer; (row_count,) each.
        """
        lows = self.values - self.margins
        highs = self.values + self.margins
        is_match = self._is_top_set(other_ids, self.values, self.values)
        is_proven = self._is_top_set(other_ids, lows, highs)
        is_possible = self._is_top_set(other_ids, highs, lows)
        return is_match, is_proven == is_possible

    def _is_top_set(
        self, reason_ids: IntArray, listed_values: FloatArray, omitted_values: FloatArray
    ) -> BoolArray:
        """Return whether the listed features are positive and no omitted one should be listed."""
        tolerances = self._tolerances[:, 0]
        is_listed = (reason_ids[..., None] == np.arange(self.values.shape[1])).any(axis=1)
        lowest_listed = np.where(is_listed, listed_values, np.inf).min(axis=1)
        highest_omitted = np.where(is_listed, -np.inf, omitted_values).max(axis=1)
        cutoffs = np.where(reason_ids[:, -1] == NO_REASON, 0, lowest_listed)
        return (lowest_listed > tolerances) & (highest_omitted <= cutoffs + tolerances)

    @cached_property
    def _order(self) -> IntArray:
        return np.argsort(-self.values, axis=1, kind="stable")

    @cached_property
    def _tolerances(self) -> FloatArray:
        return _TIE_TOLERANCE * np.abs(self.values).max(axis=1, keepdims=True)
