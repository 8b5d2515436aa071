"""The grouping of a grid of features into a few named tiles."""

from itertools import product
from math import ceil, prod

import numpy as np

from xaudit.arrays import IntArray, iter_slices
from xaudit.data.feature_mask import FeatureMask

_TILE_COUNT = 16


def compute_tile_shape(feature_shape: tuple[int, ...], data_kind: str) -> list[int]:
    """Return the shape of a tile of which a grid of features has about `_TILE_COUNT`."""
    if data_kind == "series":
        channel_count, step_count = feature_shape
        return [1, ceil(step_count / ceil(_TILE_COUNT / channel_count))]
    tiles_per_axis = round(_TILE_COUNT ** (1 / len(feature_shape)))
    return [ceil(length / tiles_per_axis) for length in feature_shape]


def group_into_tiles(
    feature_mask: FeatureMask, tile_shape: list[int]
) -> tuple[IntArray, tuple[str, ...]]:
    """Group a grid of features into tiles.

    Args:
        feature_mask: A shared mask, whose `shape` is the grid.
        tile_shape: The number of features that a tile spans on each axis.

    Returns:
        Each feature's tile, of shape (feature_count,), and the tiles' names, which give their
        first and last features.
    """
    indices = np.arange(prod(feature_mask.shape)).reshape(feature_mask.shape)
    tile_ids = np.empty(feature_mask.shape, dtype=np.int32)
    names = []
    for tile_id, tile in enumerate(
        product(*map(iter_slices, feature_mask.shape, tile_shape, strict=True))
    ):
        tile_ids[tile] = tile_id
        first, last = (feature_mask.names[indices[tile].flat[end]] for end in (0, -1))
        names.append(f"{first} to {last}")
    return tile_ids.ravel(), tuple(names)
