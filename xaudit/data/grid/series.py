"""The codec of time series: a feature is a time step or a window of one channel."""

from dataclasses import asdict, replace
from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import GridCodec, compute_block_ids, stack_inputs
from xaudit.data.layouts import Series
from xaudit.errors import InputError

_DEFAULT_WINDOW_COUNT = 20
_MIN_WINDOWS_PER_CHANNEL = 4  # in the default segmentation


class SeriesCodec(GridCodec):
    """Encodes time series as (channel_count, step_count).

    Args:
        X: An array, a tensor, a list of series, or a frame with one column per time step.
        layout: The segmentation into features.
    """

    kind = "series"
    spatial_ndim = 1
    shares_channels = False

    def __init__(self, X: Any, layout: Series) -> None:
        values = stack_inputs(X, "X")
        if values.ndim not in (2, 3):
            raise InputError(
                f"X has shape {values.shape}, but series must have shape (rows, channels, steps) "
                "or (rows, steps)."
            )
        super().__init__(values, X, "none" if values.ndim == 2 else layout.channels)
        self._column_names = X.columns if isinstance(X, pd.DataFrame) else None
        channel_count, step_count = self.input_shape
        window = layout.window or self.default_tile_size
        self.layout = asdict(replace(layout, window=window))
        bounds = [(batch.start, batch.stop - 1) for batch in iter_slices(step_count, window)]
        window_names = [
            f"step {first}" if window == 1 else f"steps {first}-{last}" for first, last in bounds
        ]
        names = [
            f"channel {channel_index} {name}" if channel_count > 1 else name
            for channel_index in range(channel_count)
            for name in window_names
        ]
        self._set_features(window, names, (channel_count, len(window_names)))

    @property
    def default_tile_size(self) -> int:
        return ceil(self.input_shape[1] / _DEFAULT_WINDOW_COUNT)

    def compute_tile_ids(self, tile_size: int) -> IntArray:
        channel_count, step_count = self.input_shape
        window_ids = compute_block_ids(step_count, tile_size)
        return np.arange(channel_count)[:, None] * (window_ids[-1] + 1) + window_ids

    def segment(self, inputs: FloatArray, region_count: int | None = None) -> FeatureMask:
        channel_count, step_count = self.input_shape
        if region_count:
            window_count = max(1, region_count // channel_count)
        else:
            window_count = max(_MIN_WINDOWS_PER_CHANNEL, _DEFAULT_WINDOW_COUNT // channel_count)
        return self.build_tiles(len(inputs), ceil(step_count / window_count))

    def decode(self, inputs: FloatArray) -> Any:
        values = super().decode(inputs)
        if self._column_names is None:
            return values
        return pd.DataFrame(values, columns=self._column_names)
