"""Spatial similarities of saliency maps, as in Adebayo et al. (2018)."""

from collections.abc import Callable

import numpy as np

from xaudit.arrays import FloatArray, safe_divide
from xaudit.errors import NotApplicableError
from xaudit.evaluation.similarity import compute_pearson

_SSIM_WINDOW_SIZE = 5
_HOG_GRID_SIZE = 7  # histograms along the shorter side of a map


def _compute_ssim(left: FloatArray, right: FloatArray) -> float:
    """Compute the structural similarity index of two 2-D maps with values from -1 to 1."""
    from skimage.metrics import structural_similarity

    return float(structural_similarity(left, right, win_size=_SSIM_WINDOW_SIZE, data_range=2))


def _compute_hog_similarity(left: FloatArray, right: FloatArray) -> float:
    """Correlate the histograms of oriented gradients of two 2-D maps."""
    from skimage.feature import hog

    side_length = max(2, min(left.shape) // _HOG_GRID_SIZE)
    options = {"pixels_per_cell": (side_length, side_length), "cells_per_block": (2, 2)}
    return float(compute_pearson(hog(left, **options), hog(right, **options)))


MAP_SIMILARITIES: dict[str, Callable[[FloatArray, FloatArray], float]] = {
    "ssim": _compute_ssim,
    "hog": _compute_hog_similarity,
}


def compute_map_similarity(
    left: FloatArray, right: FloatArray, map_shape: tuple[int, ...], similarity: str
) -> FloatArray:
    """Compare flattened maps, after scaling each to a maximum magnitude of 1.

    Args:
        left: Shape (..., feature_count).
        right: Broadcasts with `left`.
        map_shape: The (height, width) that the features form; empty if they aren't an image's.
        similarity: A key of `MAP_SIMILARITIES`.

    Returns:
        Similarities of shape (...).
    """
    if len(map_shape) != 2 or min(map_shape) < _SSIM_WINDOW_SIZE:
        actual = f"each row's values have shape {map_shape}" if map_shape else "X has no images"
        raise NotApplicableError(
            f"{similarity} compares maps of at least {_SSIM_WINDOW_SIZE} × {_SSIM_WINDOW_SIZE} "
            f"pixels or patches, but {actual}."
        )
    left, right = np.broadcast_arrays(_scale_to_unit_max(left), _scale_to_unit_max(right))
    pairs = zip(left.reshape(-1, *map_shape), right.reshape(-1, *map_shape), strict=True)
    return np.reshape([MAP_SIMILARITIES[similarity](*pair) for pair in pairs], left.shape[:-1])


def _scale_to_unit_max(values: FloatArray) -> FloatArray:
    return safe_divide(values, np.abs(values).max(axis=-1, keepdims=True), 0)
