"""The box of input positions that a layer's grid covers, if a module crops its input.

A zero gradient only suggests that a position isn't read, since ReLUs, max pooling and masks give
zeros too. NaN propagates through all of those, so it confirms a suspected crop or padding.
"""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.models.outputs import call_user_function
from xaudit.models.pytorch.feature_maps import FeatureMapProbe, ForcedGradientMode, force_gradients
from xaudit.models.pytorch.hooks import get_main_output
from xaudit.models.pytorch.layouts import Layout
from xaudit.random_state import create_rng


def find_input_box(probe: FeatureMapProbe, layer_name: str, layout: Layout) -> list[range]:
    """Find the input positions that a layer reads, and refuse a module that pads its input.

    Args:
        probe: The probe of the module.
        layer_name: The name of a layer in `probe.layers`.
        layout: The layout of that layer's output.

    Returns:
        One range per spatial axis. It is the whole axis unless at least a cell's length is unread.
    """
    _check_padding(probe, layout.grid_shape)
    gradients = _compute_input_gradients(probe, layer_name, layout)

    def find_range(axis: int, cell_count: int) -> range:
        size = gradients.shape[axis]

        def is_cropped(positions: range) -> bool:
            return size - len(positions) >= len(positions) / cell_count

        def reads_positions(start: int, stop: int) -> bool:
            row = probe.noise_row.copy()
            row.swapaxes(0, axis)[start:stop] = np.nan
            return bool(_compute_nan_mask(probe, layer_name, layout, row).any())

        positions = _find_nonzero_range(gradients, axis) or range(size)
        if is_cropped(positions):
            start = bisect_left(
                range(positions.start), True, key=lambda i: reads_positions(0, i + 1)
            )
            stop = bisect_left(
                range(size), True, positions.stop, key=lambda i: not reads_positions(i, size)
            )
            positions = range(start, stop)
        return positions if is_cropped(positions) else range(size)

    return [find_range(axis, count) for axis, count in enumerate(layout.grid_shape, start=2)]


def _check_padding(probe: FeatureMapProbe, grid_shape: tuple[int, ...]) -> None:
    """Raise an `InputError` if constant padding fills a cell's length of a map of `grid_shape`."""
    names = (name for name in probe.activations if list(probe.layers[name].parameters()))
    first_name = next(names, "")
    layout = probe.find_layout(first_name)
    if layout is None:
        return

    def has_padding(is_dependent: np.ndarray) -> bool:
        return any(
            0
            < len(_find_nonzero_range(is_dependent, axis)) * count
            <= is_dependent.shape[axis] * (count - 1)
            for axis, count in enumerate(grid_shape, start=2)
        )

    maps = layout.to_feature_maps(probe.activations[first_name].detach())
    nan_row = np.full_like(probe.noise_row, np.nan)
    if has_padding(to_numpy(maps != maps[:1])) and has_padding(
        _compute_nan_mask(probe, first_name, layout, nan_row)
    ):
        raise InputError(
            f"model pads or shifts its input: the border of layer {first_name!r} doesn't depend on "
            "X, so a layer's map doesn't align with X. Apply the padding to X and pass the model "
            "without it, or use method 'occlusion'."
        )


def _compute_input_gradients(probe: FeatureMapProbe, layer_name: str, layout: Layout) -> FloatArray:
    """Differentiate a weighted sum of a layer's grid at `probe.noise_row`; zeros if that fails."""
    # A module may convert its input to NumPy, or modify a saved activation in place.
    with suppress(RuntimeError), probe.model.enable_gradients():
        row = probe.model.to_tensor(probe.noise_row).requires_grad_()
        with ForcedGradientMode():
            maps = _compute_feature_maps(probe, layer_name, layout, row.clone())
        # The weights are random, because a normalized output has a constant sum.
        weights = torch.tensor(create_rng(0, "input box").normal(size=maps.shape)).to(maps)
        return to_numpy(torch.autograd.grad(maps, row, weights)[0])
    return np.zeros_like(probe.noise_row)


def _compute_nan_mask(
    probe: FeatureMapProbe, layer_name: str, layout: Layout, row: FloatArray
) -> np.ndarray:
    """Return where a layer is NaN for one row, of shape (1, channel_count, *grid_shape)."""
    with torch.no_grad():
        maps = call_user_function(
            lambda tensor: _compute_feature_maps(probe, layer_name, layout, tensor),
            probe.model.to_tensor(row),
        )
    return to_numpy(maps.isnan())


def _compute_feature_maps(
    probe: FeatureMapProbe, layer_name: str, layout: Layout, inputs: Tensor
) -> Tensor:
    """Return a layer's last output for `inputs`, as (row_count, channel_count, *grid_shape)."""
    recorded: list[Tensor] = []

    def record_output(_layer: Any, _args: Any, output: Any) -> None:
        with force_gradients():
            recorded.append(get_main_output(output).clone())

    with probe.layers[layer_name].register_forward_hook(record_output):
        probe.model.call_module(probe.model.module, inputs)
    return layout.to_feature_maps(recorded[-1])


def _find_nonzero_range(values: np.ndarray, axis: int) -> range:
    """Return the smallest range of indices on `axis` that holds all nonzero values."""
    indices = np.flatnonzero(values.any(axis=tuple({*range(values.ndim)} - {axis})))
    return range(indices[0], indices[-1] + 1) if len(indices) else range(0)
