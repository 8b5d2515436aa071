"""Removal and perturbation of table features, according to each column's type and scale."""

from functools import cached_property
from typing import Literal

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, compute_finite_mean, is_different
from xaudit.data.background import CONDITIONAL_SCHEME, Background, Baselines
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.conditional import ConditionalSampler
from xaudit.data.table.dummies import DummyBlock, find_dummy_blocks
from xaudit.validation import build_unknown_error

type ValueDomain = Literal["real", "integer", "observed"]
"""The values that a perturbed number may take.

"real": all real numbers. "integer": integer columns stay integers. "observed": discrete columns
take only observed values, and non-negative columns stay non-negative.
"""

_MAX_CODE_COUNT = 32  # a column with at most this many distinct values may hold category codes


class TableBackground(Background):
    """The background of a table; `inputs` has shape (background_count, column_count)."""

    schemes = ("background", "typical")
    codec: TableCodec

    def sample_baselines(
        self, scheme: str, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> Baselines:
        if scheme not in (schemes := (*self.schemes, CONDITIONAL_SCHEME)):
            raise build_unknown_error("removal scheme", scheme, schemes)
        if scheme == "typical":
            return Baselines.from_constant(self.typical_row, len(inputs))
        return self.sample_rows(len(inputs), draw_count, rng, scheme)

    def select_baselines(self, row_indices: IntArray, scheme: str = "background") -> Baselines:
        if scheme == CONDITIONAL_SCHEME:
            return Baselines(self.inputs, row_indices, self.conditional_sampler)
        return super().select_baselines(row_indices, scheme)

    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        """Add Gaussian noise to numbers, and resample each category with probability `radius`."""
        row_count, column_count = inputs.shape
        shape = (row_count, neighbor_count, column_count)
        uniform_samples = rng.random(shape)
        noise = radius * rng.standard_normal(shape)
        domain: ValueDomain = "real" if continuous else "observed"
        perturbed = self.perturb(inputs[:, None], noise, uniform_samples, domain)
        # Draws are per feature, so the columns of a group are resampled together.
        feature_ids = self.feature_mask.feature_ids
        feature_shape = (row_count, neighbor_count, self.feature_mask.feature_count)
        source_indices = rng.integers(len(self), size=feature_shape)[..., feature_ids]
        is_resampled = (rng.random(feature_shape) < radius)[..., feature_ids]
        resampled = self.inputs[source_indices, np.arange(column_count)]
        return np.where(is_resampled & self.codec.is_category, resampled, perturbed)

    def perturb(
        self,
        inputs: FloatArray,
        noise: FloatArray,
        uniform_samples: FloatArray,
        domain: ValueDomain,
    ) -> FloatArray:
        """Add noise to numbers and dates. Categories and missing values are unchanged.

        Args:
            inputs: Encoded rows that broadcast to the shape of `noise`.
            noise: Offsets in standard deviations, of shape (..., column_count).
            uniform_samples: Samples from [0, 1) for stochastic rounding, shaped like `noise`.
            domain: The values that the result may take.

        Returns:
            Encoded rows of shape (..., column_count).
        """
        perturbed = inputs + noise * self.column_std
        for index, grid in self.get_value_grids(domain).items():
            values = perturbed[..., index]
            samples = uniform_samples[..., index]
            if domain == "observed" or len(grid) <= _MAX_CODE_COUNT or self._is_date[index]:
                perturbed[..., index] = _round_to_grid(values, inputs[..., index], grid, samples)
            else:
                perturbed[..., index] = np.floor(values + samples)
        if domain == "observed":
            # A preprocessing step such as a logarithm may reject a change of sign.
            minimum = np.minimum(self._column_min, inputs)
            perturbed = np.where((minimum >= 0) & (perturbed <= 0), minimum, perturbed)
        return perturbed

    def compute_displacement(self, inputs: FloatArray, references: FloatArray) -> FloatArray:
        """Subtract numbers; a change of a category, of a group or of missingness counts as 1."""
        with np.errstate(invalid="ignore"):
            differences = inputs - references
        is_nominal = self.codec.is_category | ~np.isfinite(differences)
        differences = np.where(is_nominal, is_different(inputs, references), differences)
        return np.where(
            self.feature_mask.element_counts == 1,
            self.feature_mask.aggregate(differences),
            self.feature_mask.aggregate(differences != 0) > 0,
        )

    def standardize(self, inputs: FloatArray) -> FloatArray:
        """Compute standard scores; a category or a missing value scores 1 minus its frequency."""
        scores = (inputs - self.mean) / np.where(self.column_std > 0, self.column_std, np.inf)
        is_nominal = self.codec.is_category | ~np.isfinite(scores)
        for index in np.flatnonzero(is_nominal.any(axis=0)):
            sorted_values = self._sorted_inputs[:, index]
            starts = np.searchsorted(sorted_values, inputs[:, index])
            stops = np.searchsorted(sorted_values, inputs[:, index], "right")
            frequencies = (stops - starts) / len(self)
            scores[:, index] = np.where(is_nominal[:, index], 1 - frequencies, scores[:, index])
        return self.feature_mask.aggregate(scores)

    def compute_control_values(self, inputs: FloatArray) -> dict[str, FloatArray]:
        magnitudes = np.where(self.codec.is_category | ~np.isfinite(inputs), 0, np.abs(inputs))
        return {
            "input size": self.feature_mask.aggregate(magnitudes),
            "distance from the mean": np.abs(self.standardize(inputs)),
        }

    def get_value_grids(self, domain: ValueDomain) -> dict[int, FloatArray]:
        """Return the sorted distinct values of each column that `domain` restricts, by index."""
        if domain == "real":
            return {}
        return {
            index: grid
            for index, grid in self._grids.items()
            if domain == "observed" or self._is_date[index] or (grid == np.floor(grid)).all()
        }

    def get_finite_values(self, column_index: int) -> FloatArray:
        """Return the sorted finite values of a column."""
        sorted_values = self._sorted_inputs[:, column_index]
        return sorted_values[np.isfinite(sorted_values)]

    @property
    def shift_offset(self) -> FloatArray:
        is_number = ~self.codec.is_category & ~self._is_date
        # A power of two minimizes the rounding error of adding and then subtracting the offset.
        offsets = 2 ** np.ceil(np.log2(np.where(self.column_std > 0, self.column_std, 1)))
        offsets[list(self._grids)] = np.ceil(offsets[list(self._grids)])
        return np.where(is_number, offsets, 0)

    @cached_property
    def mean(self) -> FloatArray:
        """The mean of each column's finite values, or the mode of categories and indices."""
        means = compute_finite_mean(self.inputs)
        for index in np.flatnonzero(self.codec.is_category):
            means[index] = _compute_mode(self.inputs[:, index])
        return means

    @cached_property
    def scale(self) -> FloatArray:
        feature_std = self.feature_mask.aggregate(self.column_std)
        is_single_column = self.feature_mask.element_counts == 1
        return np.where(is_single_column & (feature_std > 0), feature_std, 1.0)

    @cached_property
    def column_std(self) -> FloatArray:
        """Each column's standard deviation; zero for a categorical or constant column."""
        variance = compute_finite_mean((self.inputs - self.mean) ** 2)
        is_varying = np.fmax.reduce(self.inputs, axis=0) > self._column_min
        return np.where(~self.codec.is_category & is_varying, np.sqrt(variance), 0)

    @cached_property
    def typical_row(self) -> FloatArray:
        """Each column's lower median, or its mode if categorical; always an observed value."""
        typical_row = np.full(self.inputs.shape[1], np.nan)
        for index, sorted_values in enumerate(self._sorted_inputs.T):
            if self.codec.is_category[index]:
                typical_row[index] = _compute_mode(sorted_values)
            elif len(finite_values := self.get_finite_values(index)):
                typical_row[index] = finite_values[(len(finite_values) - 1) // 2]
        return typical_row

    @cached_property
    def dummy_blocks(self) -> list[DummyBlock]:
        """The sets of 0/1 columns that each encode one categorical variable."""
        return find_dummy_blocks(self.codec.columns, self.inputs)

    @cached_property
    def conditional_sampler(self) -> ConditionalSampler:
        """The fitted dependence between the columns."""
        return ConditionalSampler(self.inputs, self.codec.is_category, self.dummy_blocks)

    @property
    def max_discrete_values(self) -> int:
        """The largest number of distinct values at which a numeric column counts as discrete."""
        return min(_MAX_CODE_COUNT, len(self) // 4)

    @cached_property
    def sort_indices(self) -> IntArray:
        """The row indices that sort each column in ascending order, with missing values last."""
        return np.argsort(self.inputs, axis=0)

    @cached_property
    def _sorted_inputs(self) -> FloatArray:
        return np.take_along_axis(self.inputs, self.sort_indices, axis=0)

    @cached_property
    def _column_min(self) -> FloatArray:
        return np.fmin.reduce(self.inputs, axis=0)

    @cached_property
    def _is_date(self) -> BoolArray:
        return np.array([column.kind == "date" for column in self.codec.columns])

    @cached_property
    def _grids(self) -> dict[int, FloatArray]:
        """The sorted distinct values of the integer, date and other discrete columns, by index."""
        is_integer = ((np.floor(self.inputs) == self.inputs) | np.isnan(self.inputs)).all(axis=0)
        distinct_counts = 1 + (self._sorted_inputs[1:] > self._sorted_inputs[:-1]).sum(axis=0)
        is_discrete = is_integer | self._is_date | (distinct_counts <= self.max_discrete_values)
        column_indices = np.flatnonzero(is_discrete & (self.column_std > 0)).tolist()
        return {index: np.unique(self.get_finite_values(index)) for index in column_indices}


def _compute_mode(codes: FloatArray) -> float:
    distinct_codes, counts = np.unique(codes, return_counts=True)
    return distinct_codes[counts.argmax()]


def _round_to_grid(
    values: FloatArray, originals: FloatArray, grid: FloatArray, uniform_samples: FloatArray
) -> FloatArray:
    """Round `values` stochastically to `grid` or to `originals`, preserving their expectation."""
    upper_indices = np.searchsorted(grid, values)
    low = grid[(upper_indices - 1).clip(min=0)]
    high = grid[upper_indices.clip(max=len(grid) - 1)]
    low = np.where(originals <= values, np.maximum(low, originals), np.minimum(low, originals))
    high = np.where(originals >= values, np.minimum(high, originals), np.maximum(high, originals))
    return np.where(uniform_samples * (high - low) < values - low, high, low)
