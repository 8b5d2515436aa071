"""LIME's quartile discretization of table features, and sampling from its bins."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.table.background import TableBackground, ValueDomain

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence


@dataclass(frozen=True)
class _QuartileBins:
    """One column's bins, each with the truncated normal distribution that lime samples from."""

    edges: FloatArray
    mean: FloatArray
    std: FloatArray
    low: FloatArray
    high: FloatArray

    @classmethod
    def from_sorted(cls, values: FloatArray) -> _QuartileBins:
        """Fit the bins to a column's sorted finite values."""
        edges = _compute_edges(values)
        bin_ids = np.searchsorted(edges, values)
        counts = np.maximum(np.bincount(bin_ids, minlength=len(edges) + 1), 1)
        mean = np.bincount(bin_ids, values, len(counts)) / counts
        std = np.sqrt(np.bincount(bin_ids, (values - mean[bin_ids]) ** 2, len(counts)) / counts)
        bounds = np.concatenate([values[:1], edges, values[-1:]])
        return cls(edges, mean, std, bounds[:-1], bounds[1:])

    def sample_values(self, bin_ids: IntArray, uniform_samples: FloatArray) -> FloatArray:
        """Sample one value from each of `bin_ids` by the inverse CDF."""
        scale = np.where(self.std > 0, self.std, np.inf)
        low_cdf = ndtr((self.low - self.mean) / scale)
        high_cdf = ndtr((self.high - self.mean) / scale)
        probabilities = low_cdf[bin_ids] + uniform_samples * (high_cdf - low_cdf)[bin_ids]
        return self.mean[bin_ids] + self.std[bin_ids] * ndtri(probabilities.clip(1e-12, 1 - 1e-12))


def _compute_edges(values: FloatArray) -> FloatArray:
    """Return the inclusive upper edges of all bins but the last, for sorted finite values.

    A value that spans two quartiles, such as the zero of a mostly-zero column, is a bin of its
    own, and the remaining values are split by their own quartiles.
    """
    edges = []
    remaining = values
    while len(remaining):
        ranks = np.arange(len(remaining))
        quartiles = np.interp(np.array([1, 2, 3]) / 4 * ranks[-1], ranks, remaining)
        median = quartiles[1]
        if median not in quartiles[::2]:
            edges += quartiles.tolist()
            break
        edges += [np.nextafter(median, -np.inf)] if median > values[0] else []
        edges += [median] if median < values[-1] else []
        remaining = remaining[remaining != median]
    unique_edges = np.unique(edges)
    if len(remaining) == len(values):
        return unique_edges
    # Edges with no value between them would leave empty bins, so the lowest is used.
    first_indices = np.unique(np.searchsorted(values, unique_edges, "right"), return_index=True)[1]
    return unique_edges[first_indices]


class Discretizer:
    """Bins numbers and dates by quartile.

    Each category, each index, each value of a two-valued column, and the missing value is a
    separate bin.

    Args:
        background: The rows that define the quartiles and the sampling distribution.
        is_index: Whether each column's numbers are unordered indices, of shape (column_count,).
    """

    def __init__(self, background: TableBackground, is_index: BoolArray | None = None) -> None:
        self.background = background
        self._feature_mask = background.codec.feature_mask
        self._bins_by_column: dict[int, _QuartileBins] = {}
        is_ordered = background.column_std > 0
        if is_index is not None:
            is_ordered &= ~is_index
        for column_index in np.flatnonzero(is_ordered).tolist():
            values = background.get_finite_values(column_index)
            if ((values > values[0]) & (values < values[-1])).any():
                self._bins_by_column[column_index] = _QuartileBins.from_sorted(values)

    def compute_bin_codes(
        self, samples: FloatArray, inputs: FloatArray
    ) -> tuple[IntArray, IntArray, IntArray]:
        """Assign each feature to a bin. A group has one bin per combination of its columns' bins.

        Args:
            samples: Encoded rows of shape (sample_count, column_count).
            inputs: Encoded rows of shape (row_count, column_count).

        Returns:
            The codes of `samples`, of shape (feature_count, sample_count); the codes of `inputs`,
            of shape (row_count, feature_count); and the number of samples with each of the latter.
        """
        columns = np.concatenate([samples, inputs]).T
        codes = np.zeros((self._feature_mask.feature_count, columns.shape[1]), dtype=np.intp)
        for column_index, feature_id in enumerate(self._feature_mask.feature_ids):
            bin_ids = self._assign_bins(column_index, np.ascontiguousarray(columns[column_index]))
            is_first_column = not codes[feature_id].any()
            joint_codes = codes[feature_id] * (bin_ids.max() + 1) + bin_ids
            codes[feature_id] = joint_codes if is_first_column else pd.factorize(joint_codes)[0]
        sample_codes, input_codes = np.split(codes, [len(samples)], axis=1)
        match_counts = [
            np.bincount(sample_ids, minlength=input_ids.max() + 1)[input_ids]
            for sample_ids, input_ids in zip(sample_codes, input_codes, strict=True)
        ]
        dtype = np.min_scalar_type(codes.max())
        return sample_codes.astype(dtype), input_codes.T.astype(dtype), np.array(match_counts).T

    def get_numeric_values(self, samples: FloatArray) -> FloatArray:
        """Return, for each feature, a column that varies within its bins.

        Args:
            samples: Encoded rows of shape (sample_count, column_count).

        Returns:
            Values of shape (feature_count, sample_count); zero for a non-finite value or a
            feature without quartile bins.
        """
        numeric_values = np.zeros((self._feature_mask.feature_count, len(samples)))
        for column_index in self._bins_by_column:
            values = samples[:, column_index]
            feature_id = self._feature_mask.feature_ids[column_index]
            numeric_values[feature_id] = np.where(np.isfinite(values), values, 0)
        return numeric_values

    def sample_inputs(
        self, sample_count: int, rng: np.random.Generator, domain: ValueDomain = "observed"
    ) -> FloatArray:
        """Sample features independently, stratified across and within their bins.

        Args:
            sample_count: Number of rows to sample.
            rng: Random generator.
            domain: The values that a number may take.

        Returns:
            Encoded rows of shape (sample_count, column_count).
        """
        background = self.background
        feature_ids = self._feature_mask.feature_ids
        columns = np.empty((feature_ids.size, sample_count))
        strata = np.arange(sample_count)
        lattice = strata * _GOLDEN_RATIO % 1
        for feature_id in range(self._feature_mask.feature_count):
            column_indices = np.flatnonzero(feature_ids == feature_id)
            first_index = column_indices[0]
            ranks = ((strata + rng.random()) * (len(background) / sample_count)).astype(np.intp)
            row_indices = background.sort_indices[ranks.clip(max=len(background) - 1), first_index]
            values = background.inputs[row_indices, column_indices[:, None]]
            if len(column_indices) == 1 and first_index in self._bins_by_column:
                shifted = lattice + rng.random()
                uniform_samples = shifted - (shifted >= 1)
                values[0] = self._resample_in_bins(first_index, values[0], uniform_samples, domain)
            columns[column_indices] = values[:, rng.permutation(sample_count)]
        return np.ascontiguousarray(columns.T)

    def _assign_bins(self, column_index: int, values: FloatArray) -> IntArray:
        """Return the bin id of each value of one column."""
        if column_index not in self._bins_by_column:
            return pd.factorize(values, use_na_sentinel=False)[0]
        edges = self._bins_by_column[column_index].edges
        return np.where(np.isnan(values), len(edges) + 1, (values > edges[:, None]).sum(axis=0))

    def _resample_in_bins(
        self,
        column_index: int,
        values: FloatArray,
        uniform_samples: FloatArray,
        domain: ValueDomain,
    ) -> FloatArray:
        """Replace each finite value with a sample from its bin, unless rounding changes the bin."""
        bins = self._bins_by_column[column_index]
        bin_ids = np.searchsorted(bins.edges, values)
        samples = bins.sample_values(bin_ids, uniform_samples)
        grid = self.background.get_value_grids(domain).get(column_index)
        if grid is not None:
            samples = grid[np.searchsorted((grid[1:] + grid[:-1]) / 2, samples)]
        is_same_bin = np.searchsorted(bins.edges, samples) == bin_ids
        return np.where(is_same_bin & np.isfinite(values), samples, values)
