"""Removal and perturbation of the features of images and time series."""

from functools import cached_property

import numpy as np
import scipy

from xaudit.arrays import FloatArray, iter_slices
from xaudit.data.background import Background, Baselines
from xaudit.data.grid.codec import GridCodec
from xaudit.random_state import create_rng
from xaudit.spooling import compute_mean
from xaudit.validation import build_unknown_error

_RELATIVE_BLUR_SIGMA = 0.1  # as a fraction of the shortest spatial axis
_MAX_SMALL_INPUT_ELEMENTS = 2**15
_MAX_BATCH_ELEMENTS = 2**24
_SCALE_SAMPLE_ELEMENTS = 2**22  # approximate number of elements from which `scale` is estimated


class GridBackground(Background):
    """The background of images or series; `input_shape` is (channel_count, *spatial_shape)."""

    schemes = ("background", "blur", "mean", "neighbours")
    codec: GridCodec

    def scale_draw_count(self, draw_count: int) -> int:
        """Use fewer draws: sampling noise averages out over many elements, and each costs more."""
        is_large = self.feature_mask.feature_ids.size > _MAX_SMALL_INPUT_ELEMENTS
        return max(1, draw_count // (16 if is_large else 4))

    def sample_baselines(
        self, scheme: str, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> Baselines:
        if scheme not in self.schemes:
            raise build_unknown_error("removal scheme", scheme, self.schemes)
        if scheme == "background":
            return self.sample_rows(len(inputs), draw_count, rng)
        if scheme == "blur":
            return Baselines.from_rows(blur_inputs(inputs))
        # `GridCodec.impute_removed` replaces the NaNs of the "neighbours" scheme.
        baseline = self.mean if scheme == "mean" else np.full_like(self.mean, np.nan)
        return Baselines.from_constant(baseline, len(inputs))

    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        """Add Gaussian noise, with one sample for all elements of a feature."""
        shape = (len(inputs), neighbor_count, self.feature_mask.feature_count)
        noise = rng.standard_normal(shape, dtype=np.float32)
        noise *= radius * self.scale
        return inputs[:, None] + noise[..., self.feature_mask.feature_ids]

    def compute_displacement(self, inputs: FloatArray, references: FloatArray) -> FloatArray:
        return self.feature_mask.aggregate(inputs - references) / self.feature_mask.element_counts

    def standardize(self, inputs: FloatArray) -> FloatArray:
        batch_size = _MAX_BATCH_ELEMENTS // self.feature_mask.feature_ids.size
        displacements = [
            self.compute_displacement(inputs[batch], self.mean)
            for batch in iter_slices(len(inputs), batch_size)
        ]
        return np.concatenate(displacements) / self.scale

    def compute_control_values(self, inputs: FloatArray) -> dict[str, FloatArray]:
        noise = create_rng(0, "blind").standard_normal(inputs.shape[1:], dtype=np.float32)
        controls = {
            "input size": np.abs(inputs),
            "distance from the mean": np.abs(inputs - self.mean),
            "edges": compute_edge_magnitudes(inputs),
            "noise × input": np.abs(noise * inputs),
        }
        return {name: self.feature_mask.aggregate(values) for name, values in controls.items()}

    @cached_property
    def mean(self) -> FloatArray:
        return compute_mean(self.inputs, (0,), float).astype(self.inputs.dtype)

    @cached_property
    def scale(self) -> FloatArray:
        """One standard deviation for images, whose pixels share a unit; per channel for series."""
        subsample = self.inputs[:: 1 + self.inputs.size // _SCALE_SAMPLE_ELEMENTS]
        if self.codec.shares_channels:
            return np.array([float(subsample.std()) or 1.0])
        element_std = np.broadcast_to(subsample.std(axis=(0, 2))[:, None], self.codec.input_shape)
        std_sums = self.feature_mask.aggregate(np.where(element_std > 0, element_std, 1))
        return std_sums / self.feature_mask.element_counts


def blur_inputs(inputs: FloatArray) -> FloatArray:
    """Apply a Gaussian blur to the spatial axes of (row_count, channel_count, *spatial_shape)."""
    sigma = max(1, _RELATIVE_BLUR_SIGMA * min(inputs.shape[2:]))
    return scipy.ndimage.gaussian_filter(inputs, sigma, axes=tuple(range(2, inputs.ndim)))


def compute_edge_magnitudes(inputs: FloatArray) -> FloatArray:
    """Compute the spatial gradient norm of (row_count, channel_count, *spatial_shape)."""
    axes = [axis for axis in range(2, inputs.ndim) if inputs.shape[axis] > 1]
    return np.sqrt(sum((np.gradient(inputs, axis=axis) ** 2 for axis in axes), 0 * inputs))
