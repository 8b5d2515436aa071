"""One of a model's several inputs."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray, is_tensor, to_numpy
from xaudit.data.containers import ContainerSpec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import GridCodec
from xaudit.data.grid.images import ImageCodec
from xaudit.data.grid.series import SeriesCodec
from xaudit.data.grid.tiles import compute_tile_shape, group_into_tiles
from xaudit.data.grid.volumes import VolumeCodec
from xaudit.data.layouts import Images, Series, Volumes, infer_layout
from xaudit.data.table.codec import ExpectedColumns, TableCodec
from xaudit.errors import InputError

_MAX_UNTILED_FEATURES = 32
_MIN_IMAGE_NDIM = 4  # of a uint8 array that holds pixels, and not indices


class InputPart:
    """Encodes one input with the codec of its own data kind, and restores its shape and dtype.

    Frames, integers and fixed inputs are encoded as tables, whatever their shape.

    Args:
        datasets: This input in each dataset by parameter name, starting with "X".
        features: Its entry in `features=`. With None, each element is a feature.
        is_fixed: Whether it is never removed or perturbed.
        expects_images: Whether three axes are grayscale images, and not series.

    Attributes:
        codec: The codec of its data kind.
        row_shape: The shape of one row as the user passed it.
        integer_dtype: Its dtype if it is an array of integers or booleans, otherwise None.
        tensor_dtype: Its torch dtype if it is a tensor of floats, otherwise None.
        feature_mask: Its features, numbered from zero.
    """

    codec: TableCodec | GridCodec

    def __init__(
        self, datasets: Mapping[str, Any], features: Any, is_fixed: bool, expects_images: bool
    ) -> None:
        self.is_fixed = is_fixed
        self.has_user_features = features is not None
        self.integer_dtype: np.dtype | None = None
        has_float_tensor = is_tensor(datasets["X"]) and datasets["X"].is_floating_point()
        self.tensor_dtype = datasets["X"].dtype if has_float_tensor else None
        self._container_spec = ContainerSpec.from_data(datasets["X"])
        self._is_frame = hasattr(datasets["X"], "columns")
        if self._is_frame:
            self.row_shape: tuple[int, ...] = datasets["X"].shape[1:]
            self.codec = TableCodec(datasets, ExpectedColumns(), features)
        else:
            arrays = {name: to_numpy(data) for name, data in datasets.items()}
            self.row_shape = arrays["X"].shape[1:]
            self.codec = self._build_array_codec(arrays, features, expects_images)
        self.feature_mask = self.codec.feature_mask
        if features is None and not self._is_frame:
            names = tuple(", ".join(map(str, index)) for index in np.ndindex(self.row_shape))
            feature_ids = self.from_user_layout(np.arange(len(names))[None]).reshape(self.shape)
            self.feature_mask = FeatureMask.from_ids(feature_ids, names)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row in the encoding of `codec`."""
        return self.codec.feature_mask.feature_ids.shape

    def encode(self, data: Any, name: str) -> FloatArray:
        """Validate user data, and convert it to shape (row_count, element_count)."""
        if not self._is_frame:
            data = self._reshape_for_codec(to_numpy(data), name, isinstance(self.codec, TableCodec))
        inputs = self.codec.encode(data, name)
        return inputs.reshape(len(inputs), -1)

    def decode(self, elements: FloatArray) -> Any:
        """Convert shape (row_count, element_count) to the container, shape and dtype in `X`."""
        data = self.codec.decode(elements.reshape(-1, *self.shape))
        if self._is_frame:
            return data
        return self._container_spec.from_array(data.reshape(-1, *self.row_shape))

    def to_user_layout(self, elements: Any) -> Any:
        """Convert an array or tensor of shape (row_count, element_count) to the user's axes."""
        if isinstance(self.codec, GridCodec):
            elements = self.codec.to_user_layout(elements.reshape(-1, *self.shape))
        return elements.reshape(-1, *self.row_shape)

    def from_user_layout(self, values: np.ndarray) -> np.ndarray:
        """Invert `to_user_layout`."""
        element_indices = self.to_user_layout(np.arange(prod(self.shape))).ravel()
        return values.reshape(len(values), -1)[:, np.argsort(element_indices)]

    def find_regions(self) -> tuple[IntArray, tuple[Any, ...]]:
        """Return each feature's region, and the regions' names. Only single pixels are grouped."""
        codec = self.codec
        positions = codec.feature_mask
        feature_count = self.feature_mask.feature_count
        is_ungrouped = isinstance(codec, GridCodec) and (
            positions.feature_count == codec.position_ids.size
        )
        if not is_ungrouped or feature_count <= _MAX_UNTILED_FEATURES:
            return np.arange(feature_count), self.feature_mask.names
        tile_shape = compute_tile_shape(positions.shape, codec.kind)
        tile_ids, names = group_into_tiles(positions, tile_shape)
        region_ids = np.empty(feature_count, dtype=int)
        region_ids[self.feature_mask.feature_ids] = tile_ids[positions.feature_ids]
        return region_ids, names

    def _build_array_codec(
        self, arrays: Mapping[str, np.ndarray], features: Any, expects_images: bool
    ) -> TableCodec | GridCodec:
        values = arrays["X"]
        is_pixels = values.dtype == np.uint8 and values.ndim >= _MIN_IMAGE_NDIM
        is_integer = all(array.dtype.kind in "iub" for array in arrays.values())
        if is_integer and not is_pixels:
            self.integer_dtype = np.result_type(*arrays.values())
        is_grid = not self.is_fixed and self.integer_dtype is None and values.ndim > 1
        match infer_layout(values, features, expects_images) if is_grid else None:
            case Images(by="superpixels"):
                raise InputError(
                    "features is 'superpixels', which differ between rows, but several inputs need "
                    "the same features in every row. Pass 'patches'."
                )
            case Images() as images:
                return ImageCodec(values, images)
            case Series() as series:
                return SeriesCodec(values, series)
            case Volumes() as volumes:
                return VolumeCodec(values, volumes)
        tables = {
            name: self._reshape_for_codec(array, name, is_table=True)
            for name, array in arrays.items()
        }
        codec = TableCodec(tables, ExpectedColumns(), features)
        if self.integer_dtype is not None:
            codec.mark_indices(np.ones(len(codec.columns), dtype=bool))
        return codec

    def _reshape_for_codec(self, values: np.ndarray, name: str, is_table: bool) -> np.ndarray:
        if values.shape[1:] != self.row_shape:
            raise InputError(
                f"The rows of {name} have shape {values.shape[1:]}, but those of X have "
                f"{self.row_shape}. Pass the same shape, with rows on the first axis."
            )
        return values.reshape(len(values), prod(self.row_shape)) if is_table else values
