"""The coordinates in which the dependence between a table's columns is modeled as linear."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from xaudit.arrays import BoolArray, FloatArray, is_different

_MAX_LEVELS = 16
_MIN_LEVEL_ROWS = 5
_MIN_ATOM_FRACTION = 0.25  # a value this frequent in a continuous column is a level


@dataclass(frozen=True, eq=False)
class LatentCodec:
    """Encodes one column as a normal score, if it has one, and an indicator for each level.

    Attributes:
        levels: The values that have an indicator, by decreasing frequency. One may be NaN.
        other_values: The sorted background values that aren't levels, with repeats.
        has_score: Whether the first latent is the normal score of a value's rank among
            `other_values`. For a level, that score is unobserved.
    """

    levels: FloatArray
    other_values: FloatArray
    has_score: bool = False

    @classmethod
    def from_values(cls, values: FloatArray, is_category: bool) -> LatentCodec:
        """Choose the levels from a column's background values, of shape (row_count,)."""
        distinct, counts = np.unique(values, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        distinct = distinct[order]
        counts = counts[order]
        max_discrete_count = min(_MAX_LEVELS, len(values) // (2 * _MIN_LEVEL_ROWS))
        is_level = ~np.isfinite(distinct) | (counts >= _MIN_ATOM_FRACTION * len(values))
        has_score = not (is_category or len(distinct) <= max_discrete_count or is_level.all())
        if not has_score:
            is_level = (counts >= _MIN_LEVEL_ROWS) & (np.arange(len(counts)) < _MAX_LEVELS)
            # The values without an indicator take the remaining probability, so they can't be rare.
            is_level[0] &= counts[~is_level].sum() >= counts[0]
        other_values = np.sort(np.repeat(distinct[~is_level], counts[~is_level]))
        return cls(distinct[is_level], other_values, has_score)

    @property
    def latent_count(self) -> int:
        return self.has_score + len(self.levels)

    def encode(self, values: FloatArray, tie_fractions: FloatArray | float = 0.5) -> FloatArray:
        """Convert (row_count,) values to (row_count, latent_count) latents; NaN if unobserved.

        Args:
            values: Encoded cells of the column.
            tie_fractions: Each value's position among equal ones, from 0 to 1.
        """
        indicators = self._match_levels(values)
        if not self.has_score:
            return indicators.astype(float)
        count = len(self.other_values)
        starts = np.searchsorted(self.other_values, values)
        stops = np.searchsorted(self.other_values, values, "right")
        ranks = (starts + stops) / 2 + (tie_fractions - 0.5) * (stops - starts - 1).clip(min=0)
        scores = ndtri(ranks.clip(0.5, count - 0.5) / count)
        scores[indicators.any(axis=1) | np.isnan(values)] = np.nan
        return np.column_stack([scores, indicators])

    def decode(
        self, latents: FloatArray, baseline_values: FloatArray, uniform_samples: FloatArray
    ) -> FloatArray:
        """Convert latents to values that occur in the background.

        Args:
            latents: Shape (pair_count, coalition_count, latent_count).
            baseline_values: Each pair's baseline, of shape (pair_count,). It is the value where
                the latents specify none, unless it is a level.
            uniform_samples: Shape (pair_count,). They select another value in that case.

        Returns:
            Values of shape (pair_count, coalition_count).
        """
        count = len(self.other_values)
        quantiles = ndtr(latents[..., 0]) if self.has_score else uniform_samples[:, None]
        values = self.other_values[(quantiles * count).astype(int).clip(max=count - 1)]
        if not self.has_score:
            is_level = self._match_levels(baseline_values).any(axis=1, keepdims=True)
            values = np.where(is_level, values, baseline_values[:, None])
        for index, level in enumerate(self.levels, start=self.has_score):
            values = np.where(latents[..., index] > 0, level, values)
        return values

    def _match_levels(self, values: FloatArray) -> BoolArray:
        return ~is_different(values[:, None], self.levels)
