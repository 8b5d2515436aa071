"""The codec of volumes: a feature is a voxel or a block, across all channels."""

from dataclasses import asdict, replace
from itertools import product
from math import cbrt, ceil, prod
from typing import Any

from xaudit.arrays import FloatArray
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import MAX_INFERRED_CHANNELS, GridCodec, stack_inputs
from xaudit.data.layouts import Volumes
from xaudit.errors import InputError

_DEFAULT_BLOCK_COUNT = 64
_DEFAULT_REGION_COUNT = 27


class VolumeCodec(GridCodec):
    """Encodes volumes as (channel_count, depth, height, width).

    Args:
        X: An array, a tensor, or a list of volumes.
        layout: The segmentation into features.
    """

    kind = "volume"
    spatial_ndim = 3
    shares_channels = True

    def __init__(self, X: Any, layout: Volumes) -> None:
        values = stack_inputs(X, "X")
        if values.ndim not in (4, 5):
            raise InputError(
                f"X has shape {values.shape}, but volumes must have shape (rows, channels, depth, "
                "height, width), with channels first, last or absent."
            )
        is_last = values.shape[-1] <= MAX_INFERRED_CHANNELS < values.shape[1]
        channels = layout.channels or ("last" if is_last else "first")
        super().__init__(values, X, "none" if values.ndim == 4 else channels)
        size = layout.size or self.default_tile_size
        starts = [range(0, length, size) for length in self.input_shape[1:]]
        names = [f"z{z} y{y} x{x}" for z, y, x in product(*starts)]
        self._set_features(size, names, tuple(map(len, starts)))
        self.layout = asdict(replace(layout, size=size, channels=channels))

    @property
    def default_tile_size(self) -> int:
        return max(2, self._compute_block_size(_DEFAULT_BLOCK_COUNT))

    def segment(self, inputs: FloatArray, region_count: int | None = None) -> FeatureMask:
        block_size = self._compute_block_size(region_count or _DEFAULT_REGION_COUNT)
        return self.build_tiles(len(inputs), block_size)

    def _compute_block_size(self, max_block_count: int) -> int:
        """Return the shortest side length that gives at most `max_block_count` blocks."""
        spatial_shape = self.input_shape[1:]
        size = max(1, int(cbrt(prod(spatial_shape) / max_block_count)))
        while prod(ceil(length / size) for length in spatial_shape) > max_block_count:
            size += 1
        return size
