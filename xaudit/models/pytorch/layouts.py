"""Detection of the axes of a layer's output that hold rows, channels and input positions.

Each half of a noise input is replaced in turn. A position of a feature map changes more with the
half that it covers than with the opposite half, and only the true layout shows that on every axis.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xaudit.arrays import FloatArray, to_numpy
from xaudit.random_state import create_rng

MAX_SPECIAL_TOKENS = 16  # class, distillation and register tokens
MAX_CELL_ASPECT_RATIO = 1.5  # in a grid of tokens that no convolution has
MIN_CORRELATION = 0.5  # between the positions' contrasts and their halves
# A correlation may be due to chance if both of these are lower.
MIN_COVARIANCE = 0.1
MIN_POSITION_COUNT = 32
# The mean squared contrast of the wrong sign in a convolution's output, from this many positions.
MAX_CONFLICT = 0.1
MIN_CONFLICT_POSITION_COUNT = 16


@dataclass(frozen=True)
class Layout:
    """The location of a grid of input positions within a layer's output.

    Attributes:
        row_axis: The axis over rows.
        channel_axis: The axis over channels. The remaining axes are flattened to positions.
        grid_shape: The size of the grid on each spatial axis of the input.
        first_position: The index of the grid's first cell, after any special tokens.
    """

    row_axis: int
    channel_axis: int
    grid_shape: tuple[int, ...]
    first_position: int = 0

    def flatten_positions(self, activations: Tensor) -> Tensor:
        """Convert a layer's output to shape (row_count, channel_count, position_count)."""
        return activations.movedim((self.row_axis, self.channel_axis), (0, 1)).flatten(2)

    def select_grid[Values: (Tensor, np.ndarray)](self, values: Values) -> Values:
        """Convert (..., position_count) values to (..., *grid_shape), without special tokens."""
        stop = self.first_position + math.prod(self.grid_shape)
        return values[..., self.first_position : stop].reshape(*values.shape[:-1], *self.grid_shape)

    def to_feature_maps(self, activations: Tensor) -> Tensor:
        """Convert a layer's output to shape (row_count, channel_count, *grid_shape)."""
        return self.select_grid(self.flatten_positions(activations))


def build_probe_inputs(inputs: FloatArray) -> FloatArray:
    """Build noise in the range of `inputs`, then one copy per half in which that half differs.

    Args:
        inputs: Encoded rows, of shape (row_count, channel_count, *spatial_shape).

    Returns:
        Rows of shape (1 + 2 * len(spatial_shape), channel_count, *spatial_shape).
    """
    low = inputs.min()
    high = inputs.max() if inputs.max() > low else low + 1
    original, replacement = create_rng(0, "layout").uniform(low, high, (2, *inputs.shape[1:]))
    probes = [original]
    for indices in np.indices(original.shape, sparse=True)[1:]:
        sides = _compute_sides(indices)
        probes += [np.where(sides == side, replacement, original) for side in (-1, 1)]
    return np.array(probes)


class LayoutDetector(TorchFunctionMode):
    """Finds layouts. Enter it during the module's forward pass on `build_probe_inputs`.

    Args:
        spatial_shape: The shape of an input without its channels.
    """

    def __init__(self, spatial_shape: tuple[int, ...]) -> None:
        super().__init__()
        self._spatial_shape = spatial_shape
        self._is_input_aligned: bool | None = None  # at the first convolution
        self._convolution_shapes: set[tuple[int, ...]] = set()
        self._cell_ranges: dict[int, range] = {}  # the tokens that aren't special, by token count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not isinstance(result, Tensor):
            return result
        name = getattr(func, "__name__", "")
        if name in ("cat", "concat", "concatenate") and result.ndim == 3 and args:
            self._record_concatenation(args[0], result)
        # On three axes, batch normalization is also applied to transposed tokens.
        is_image_norm = name == "batch_norm" and result.ndim > 3
        is_spatial = name.startswith(("conv", "interpolate")) or "pool" in name or is_image_norm
        if is_spatial and result.ndim == 2 + len(self._spatial_shape):
            self._record_convolution(result)
        return result

    def _record_convolution(self, output: Tensor) -> None:
        """Record the shape of an output that is channels first by definition."""
        # After a dense layer or a transposition, a convolution's positions aren't the input's.
        if self._is_input_aligned is None:
            self._is_input_aligned = self.detect_layout(output) == Layout(0, 1, output.shape[2:])
        if self._is_input_aligned:
            self._convolution_shapes.add(tuple(output.shape))

    def _record_concatenation(self, parts: Sequence[Tensor], output: Tensor) -> None:
        """Record where a few special tokens are joined to a longer sequence."""
        parts = [part for part in parts if part.ndim == output.ndim]  # torch allows empty vectors
        axis = int(np.argmax(np.not_equal(parts[0].shape, output.shape)))
        sizes = [part.shape[axis] for part in parts]
        size = max(sizes)
        if sizes.count(size) == 1 and 0 < sum(sizes) - size <= MAX_SPECIAL_TOKENS:
            start = sum(sizes[: sizes.index(size)])
            cells = self._cell_ranges.get(size, range(size))
            self._cell_ranges[sum(sizes)] = range(start + cells.start, start + cells.stop)

    def detect_layout(self, activations: Tensor) -> Layout | None:
        """Return the layout that fits a layer's output on the probes best, or None if none fits.

        An output in the shape of a convolution's is channels first unless the probes contradict
        that, since its receptive fields may cover the whole input.
        """
        shape = tuple(activations.shape)
        is_convolutional = shape in self._convolution_shapes
        covariances: dict[Layout, float] = {}
        default_layout = None
        for layout in self._iter_layouts(shape):
            is_channels_first = layout == Layout(0, 1, shape[2:])
            is_degenerate = 1 in layout.grid_shape or shape[layout.channel_axis] == 1
            axes = np.flatnonzero(np.minimum(layout.grid_shape, self._spatial_shape) > 1)
            if not len(axes) or (is_degenerate and not is_channels_first):
                continue
            if is_convolutional and layout.grid_shape != shape[2:]:
                continue
            contrasts = _compute_contrasts(layout.to_feature_maps(activations.detach()))
            covariance, correlation, conflict = np.transpose(
                [_compare_with_halves(contrasts[axis], axis) for axis in axes.tolist()]
            )
            position_count = math.prod(layout.grid_shape)
            is_correlated = correlation >= MIN_CORRELATION
            is_significant = (covariance >= MIN_COVARIANCE) | (position_count >= MIN_POSITION_COUNT)
            if (is_correlated & is_significant).all():
                covariances[layout] = covariance.sum()
            is_consistent = (is_correlated | (conflict <= MAX_CONFLICT)).all()
            is_small = position_count < MIN_CONFLICT_POSITION_COUNT
            if is_convolutional and is_channels_first and (is_consistent or is_small):
                default_layout = layout
        return max(covariances, key=covariances.__getitem__, default=default_layout)

    def _iter_layouts(self, shape: tuple[int, ...]) -> Iterator[Layout]:
        """Yield every layout that an output of this shape could have."""
        spatial_ndim = len(self._spatial_shape)
        row_count = 1 + 2 * spatial_ndim
        is_grid = len(shape) > 3 or shape in self._convolution_shapes
        if is_grid and len(shape) == 2 + spatial_ndim and shape[0] == row_count:
            yield Layout(0, 1, shape[2:])
            yield Layout(0, len(shape) - 1, shape[1:-1])
        if is_grid or len(shape) != 3:
            return
        convolution_grids = {shape[2:] for shape in self._convolution_shapes}
        for row_axis, channel_axis, token_axis in ((0, 1, 2), (0, 2, 1), (1, 2, 0)):
            if shape[row_axis] != row_count:
                continue
            cells = self._cell_ranges.get(shape[token_axis], range(shape[token_axis]))
            for grid_shape in _iter_factorizations(len(cells), spatial_ndim):
                cell_shape = np.divide(self._spatial_shape, grid_shape)
                is_square = cell_shape.max() <= MAX_CELL_ASPECT_RATIO * cell_shape.min()
                if is_square or grid_shape in convolution_grids:
                    yield Layout(row_axis, channel_axis, grid_shape, cells.start)


def _iter_factorizations(product: int, factor_count: int) -> Iterator[tuple[int, ...]]:
    """Yield every tuple of `factor_count` positive integers with this product."""
    if factor_count == 1:
        yield (product,)
        return
    for factor in range(1, product + 1):
        if product % factor == 0:
            for factors in _iter_factorizations(product // factor, factor_count - 1):
                yield factor, *factors


def _compute_contrasts(activations: Tensor) -> FloatArray:
    """Rate each position from -1 to 1, by how much more it changes with an axis's second half.

    Args:
        activations: Outputs on the probes, of shape (probe_count, channel_count, *grid_shape).

    Returns:
        Contrasts of shape (spatial_ndim, *grid_shape).
    """
    changes = np.square(to_numpy(activations[1:] - activations[:1]), dtype=float).sum(axis=1)
    first_changes = changes[0::2]
    second_changes = changes[1::2]
    totals = (first_changes + second_changes).clip(min=np.finfo(float).tiny)
    return (second_changes - first_changes) / totals


def _compare_with_halves(contrasts: FloatArray, axis: int) -> tuple[float, float, float]:
    """Compare a grid of contrasts with the halves of one axis.

    Returns:
        Their covariance, their correlation, and the mean squared contrast of the wrong sign.
    """
    sides = _compute_sides(np.indices(contrasts.shape)[axis])
    products = contrasts * sides
    covariance = products.mean()
    correlation = covariance / max(contrasts.std() * sides.std(), np.finfo(np.float32).eps)
    return covariance, correlation, np.square(products.clip(max=0)).mean()


def _compute_sides(indices: np.ndarray) -> FloatArray:
    """Return -1 for indices in the first half of their axis, 1 in the second, 0 at its center."""
    return np.sign(indices - indices.max() / 2)
