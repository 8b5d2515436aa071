"""The L1 distance between rows, in median absolute deviations."""

import numpy as np

from xaudit.arrays import FloatArray, is_different, iter_slices, sum_by_id
from xaudit.data.background import Background
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.table.background import TableBackground

PAIR_BATCH_SIZE = 2**21


class Distance:
    """A scaled L1 distance between flattened rows.

    A change of category, or to or from a missing value, has distance 1.

    Args:
        background: The rows that determine the scales.

    Attributes:
        is_category: Whether each element is categorical, of shape (element_count,).
        scales: Each element's median absolute deviation, of shape (element_count,).
    """

    def __init__(self, background: Background) -> None:
        self._feature_mask = background.codec.feature_mask
        element_count = self._feature_mask.feature_ids.size
        if isinstance(background, TableBackground):
            self.is_category = background.codec.is_category
            columns = map(background.get_finite_values, range(element_count))
            self.scales = np.array([_compute_scale(values) for values in columns])
        else:  # pixels and time steps share one scale
            self.is_category = np.zeros(element_count, dtype=bool)
            self.scales = np.full(element_count, _compute_scale(background.inputs.ravel()))

    def __call__(self, inputs: FloatArray, others: FloatArray) -> FloatArray:
        """Return the (...) distances between broadcastable (..., element_count) arrays."""
        return self._compute_per_element(inputs, others).sum(axis=-1)

    def compute_per_feature(
        self, inputs: FloatArray, others: FloatArray, feature_mask: FeatureMask | None = None
    ) -> FloatArray:
        """Split the distance by feature.

        Args:
            inputs: Flattened rows, of shape (..., element_count).
            others: Flattened rows that broadcast with `inputs`.
            feature_mask: The features; by default the user's.

        Returns:
            Distances of shape (..., feature_count).
        """
        distances = self._compute_per_element(inputs, others)
        feature_mask = feature_mask or self._feature_mask
        if feature_mask.is_identity:
            return distances
        return sum_by_id(distances, feature_mask.feature_ids.ravel(), feature_mask.feature_count)

    def compute_pairwise(self, inputs: FloatArray, others: FloatArray) -> FloatArray:
        """Compute the distance between all pairs of rows.

        Args:
            inputs: Flattened rows, of shape (row_count, element_count).
            others: Flattened rows, of shape (other_count, element_count).

        Returns:
            Distances of shape (row_count, other_count).
        """
        from scipy.spatial.distance import cdist

        is_complete = np.isfinite(inputs).all(axis=0) & np.isfinite(others).all(axis=0)
        is_numeric = is_complete & ~self.is_category
        is_category = is_complete & self.is_category
        distances = np.zeros((len(inputs), len(others)))
        if is_numeric.any():
            scales = self.scales[is_numeric]
            distances += cdist(
                inputs[:, is_numeric] / scales, others[:, is_numeric] / scales, "cityblock"
            )
        if is_category.any():
            mismatch_rates = cdist(inputs[:, is_category], others[:, is_category], "hamming")
            distances += (mismatch_rates * is_category.sum()).round()
        for index in np.flatnonzero(~is_complete).tolist():
            distances += self._compute_per_element(inputs[:, index, None], others[:, index], index)
        return distances

    def compute_nearest(self, inputs: FloatArray, others: FloatArray) -> FloatArray:
        """Compute each row's distance to its nearest neighbor in `others`.

        Args:
            inputs: Flattened rows, of shape (row_count, element_count).
            others: Flattened rows, of shape (other_count, element_count).

        Returns:
            Distances of shape (row_count,); NaN if `others` is empty.
        """
        distances = np.full(len(inputs), np.nan)
        if len(others):
            for batch in iter_slices(len(inputs), PAIR_BATCH_SIZE // len(others)):
                distances[batch] = self.compute_pairwise(inputs[batch], others).min(axis=1)
        return distances

    def _compute_per_element(
        self, inputs: FloatArray, others: FloatArray, index: slice | int = slice(None)
    ) -> FloatArray:
        """Return the elementwise distances between values of the elements at `index`."""
        with np.errstate(invalid="ignore"):
            distances = np.abs(inputs - others) / self.scales[index]
        is_binary = self.is_category[index] | ~np.isfinite(distances)
        return np.where(is_binary, is_different(inputs, others), distances)


def _compute_scale(values: FloatArray) -> float:
    """Return the median absolute deviation; if that is zero, the median of the nonzero ones."""
    if not len(values):
        return 1.0
    deviations = np.abs(values - np.median(values))
    if not deviations.any():
        return 1.0
    return float(np.median(deviations) or np.median(deviations[deviations > 0]))
