"""Interpolation of coarse maps to the resolution of images and series."""

import numpy as np

from xaudit.arrays import FloatArray


def upsample_maps(
    maps: FloatArray, spatial_shape: tuple[int, ...], conserves_sum: bool = False
) -> FloatArray:
    """Interpolate linearly between cell centers, along each spatial axis.

    Args:
        maps: Values of shape (row_count, *grid_shape).
        spatial_shape: The size of each grid axis in the result.
        conserves_sum: Whether a cell's value is divided among its positions, and not repeated.

    Returns:
        Values of shape (row_count, 1, *spatial_shape).
    """
    for size in spatial_shape:
        cell_count = maps.shape[1]
        centers = ((np.arange(size) + 0.5) * cell_count / size - 0.5).clip(0, cell_count - 1)
        weights = (1 - np.abs(np.arange(cell_count)[:, None] - centers)).clip(min=0)
        if conserves_sum:
            weights /= weights.sum(axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
        maps = np.moveaxis(maps, 1, -1) @ weights
    return maps[:, None]


def upsample_to_box(
    maps: FloatArray, spatial_shape: tuple[int, ...], box: list[range], conserves_sum: bool = False
) -> FloatArray:
    """Apply `upsample_maps` within `box`, which has one range per axis, with zeros outside it."""
    values = upsample_maps(maps, tuple(map(len, box)), conserves_sum)
    margins = [
        (span.start, size - span.stop) for span, size in zip(box, spatial_shape, strict=True)
    ]
    return np.pad(values, [(0, 0), (0, 0), *margins]) if np.any(margins) else values
