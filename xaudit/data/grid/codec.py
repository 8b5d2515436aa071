"""The base codec of images, volumes and series, encoded as (channel_count, *spatial_shape)."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.codec import InputCodec
from xaudit.data.containers import ContainerSpec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.imputation import impute_from_neighbors
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.spooling import compute_mean, find_nonfinite_rows, is_spooled, map_blocks

GRID_KINDS = ("image", "series", "volume")
MAX_INFERRED_CHANNELS = 4


class GridCodec(InputCodec):
    """Encodes channels over a grid of positions.

    Args:
        values: `X` as one array in the user's axis order.
        source: The user data that `values` was stacked from.
        channels: The user's channel axis: "first", "last", or "none" if there is none.

    Attributes:
        spatial_ndim: The number of spatial axes.
        shares_channels: Whether all channels of a position belong to one feature.
        container_spec: The container type of `X`, or of its items if it is a list.
        dtype: The dtype of encoded inputs.
        input_shape: (channel_count, *spatial_shape).
        position_ids: The feature id of each position; broadcasts to `input_shape`.
    """

    spatial_ndim: ClassVar[int]
    shares_channels: ClassVar[bool]
    _is_transformed = False

    def __init__(self, values: np.ndarray, source: Any, channels: str) -> None:
        self.channels = channels
        self.container_spec = ContainerSpec.from_data(
            source[0] if isinstance(source, list | tuple) else source
        )
        self._user_dtype = values.dtype
        self._user_shape = values.shape[1:]
        self.dtype = np.float64 if values.dtype == np.float64 else np.float32
        self.input_shape = self._to_channels_first(values).shape[1:]
        spatial_axes = range(2, 2 + self.spatial_ndim)
        inputs = self._convert_values(values)
        with np.errstate(invalid="ignore"):  # `encode` refuses values that aren't finite
            self._channel_means = compute_mean(inputs, (0, *spatial_axes))

    @property
    @abstractmethod
    def default_tile_size(self) -> int:
        """The default side length of a patch, or length of a window."""

    def compute_tile_ids(self, tile_size: int) -> IntArray:
        """Assign each position to a patch, a block or a window.

        Args:
            tile_size: Length of a tile along each spatial axis.

        Returns:
            Tile ids that broadcast to `input_shape`.
        """
        axis_ids = [compute_block_ids(length, tile_size) for length in self.input_shape[1:]]
        return np.ravel_multi_index(np.ix_(*axis_ids), [ids[-1] + 1 for ids in axis_ids])

    @abstractmethod
    def segment(self, inputs: FloatArray, region_count: int | None = None) -> FeatureMask:
        """Group each row's positions into regions, for methods that remove entire regions.

        Args:
            inputs: Encoded rows of shape (row_count, *input_shape).
            region_count: Approximate number of regions; by default it depends on `input_shape`.

        Returns:
            A per-row mask over `feature_mask`.
        """

    def build_tiles(self, row_count: int, tile_size: int | None = None) -> FeatureMask:
        """Build a per-row mask with the same patches or windows for each of `row_count` rows."""
        tile_ids = self.compute_tile_ids(tile_size or self.default_tile_size)
        row_mask = self.feature_mask.group_per_row(tile_ids[None])
        return row_mask.select_rows(np.zeros(row_count, dtype=int))

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        return self._encode_array(stack_inputs(data, name), name)

    def decode(self, inputs: FloatArray) -> Any:
        values = self.to_user_layout(inputs)
        is_uint8 = self._user_dtype == np.uint8
        if is_uint8:
            values = values.round().clip(0, 255)
        dtype = self._user_dtype if is_uint8 or self._user_dtype.kind == "f" else float
        values = np.array(values, dtype=dtype, order="C")
        is_tensor = self.container_spec.container == "tensor"
        return self.container_spec.from_array(values) if is_tensor else values

    def decode_like(self, inputs: FloatArray, source: Any) -> Any:
        """Decode `inputs`, or share `source` if it is the spooled copy of exactly these rows."""
        is_shared = is_spooled(source) and len(source) == len(inputs) and not self._is_transformed
        return source if is_shared else self.decode(inputs)

    def to_user_layout(self, inputs: Any) -> Any:
        """Convert an array or tensor of shape (row_count, *input_shape) to the user's axes."""
        if self.channels == "none":
            return inputs[:, 0]
        if self.channels == "last":
            for axis in range(1, 1 + self.spatial_ndim):
                inputs = inputs.swapaxes(axis, axis + 1)
        return inputs

    def impute_removed(self, inputs: FloatArray) -> FloatArray:
        """Impute NaNs, which mark elements removed without a baseline, from adjacent positions."""
        if not np.isnan(inputs.max()):
            return inputs
        return np.stack([impute_from_neighbors(row, self._channel_means) for row in inputs])

    def aggregate_gradients(self, gradients: FloatArray) -> FloatArray:
        """Compute the derivative for an equal increase of all elements of a feature."""
        return self.feature_mask.aggregate(gradients)

    def to_element_layout(self, values: FloatArray) -> FloatArray:
        shape = values.shape[1:]
        channel_count = self.input_shape[0]
        spatial_shape = self.input_shape[1:]
        channels_last_shapes = ((*spatial_shape, channel_count), (*spatial_shape, 1))
        if self.channels == "last" and shape in channels_last_shapes:
            values = np.moveaxis(values, -1, 1)
        elif shape == spatial_shape and shape != self.feature_mask.shape:
            values = values[:, None]
        if values.shape[1:] == (1, *spatial_shape):  # a single map, divided among the channels
            return np.broadcast_to(values / channel_count, (len(values), *self.input_shape))
        return values

    def _set_features(self, tile_size: int, names: list[str], shape: tuple[int, ...]) -> None:
        """Set `position_ids` and `feature_mask` to one feature per tile."""
        self.position_ids = self.compute_tile_ids(tile_size)
        feature_ids = np.ascontiguousarray(np.broadcast_to(self.position_ids, self.input_shape))
        self.feature_mask = FeatureMask(feature_ids, tuple(names), shape)

    def _to_channels_first(self, values: np.ndarray) -> np.ndarray:
        if values.ndim == 1 + self.spatial_ndim:
            return values[:, None]
        return np.moveaxis(values, -1, 1) if self.channels == "last" else values

    def _convert_values(self, values: np.ndarray) -> FloatArray:
        """Return a contiguous (row_count, *input_shape) array of `dtype`, as a view if possible."""
        inputs = self._to_channels_first(values)
        if inputs.flags.c_contiguous and inputs.dtype == self.dtype:
            return inputs
        return map_blocks(lambda block: np.ascontiguousarray(block, self.dtype), inputs)

    def _encode_array(self, values: np.ndarray, name: str) -> FloatArray:
        """Validate one row or a batch in the user's axes, and return (row_count, *input_shape)."""
        if values.shape == self._user_shape:
            values = values[None]
        if self._to_channels_first(values).shape[1:] != self.input_shape:
            raise InputError(
                f"The rows of {name} have shape {values.shape[1:]}, but those of X have "
                f"{self._user_shape}. Use the same shape and channel order."
            )
        inputs = self._convert_values(values)
        if not is_spooled(inputs) and np.may_share_memory(inputs, values):
            inputs = inputs.copy()
        invalid_indices = find_nonfinite_rows(inputs)
        if len(invalid_indices):
            raise InputError(
                f"{name} has missing or infinite values in row {format_list(invalid_indices)}, "
                "but all values must be finite. Impute them first."
            )
        return inputs


def stack_inputs(data: Any, name: str) -> np.ndarray:
    """Convert an array, a tensor or a list of them to one numeric array.

    Args:
        data: User input.
        name: Parameter name for error messages.

    Returns:
        A non-empty array in the user's axis order and dtype.
    """
    if isinstance(data, list | tuple):
        arrays = [to_numpy(item) for item in data]
        shapes = dict.fromkeys(array.shape for array in arrays)
        if len(shapes) > 1:
            raise InputError(
                f"The rows of {name} differ in shape: {format_list(shapes, 3)}. Resize them to one "
                "shape, or for images pass the model with its preprocessing, as (model, transform)."
            )
        data = np.array(arrays)
    values = to_numpy(data)
    if not values.size:
        raise InputError(f"{name} is empty: its shape is {values.shape}. Pass at least one row.")
    if values.dtype.kind not in "iufb":
        raise InputError(
            f"{name} must hold numbers, but its dtype is {values.dtype}. Convert it to floats."
        )
    return values


def compute_block_ids(length: int, block_size: int) -> IntArray:
    """Assign `length` positions to consecutive blocks; the last block may be shorter."""
    return np.arange(length) // block_size
