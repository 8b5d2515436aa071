"""The codec of images: a feature is a pixel, a patch or a superpixel, across all channels."""

from collections.abc import Callable
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, to_numpy
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import MAX_INFERRED_CHANNELS, GridCodec, stack_inputs
from xaudit.data.grid.image_files import load_image_directory
from xaudit.data.layouts import Images, is_pil_image
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.spooling import iter_blocks

_DEFAULT_PATCH_COUNT = 7  # along the shorter side
_SLIC_COMPACTNESS = 0.3  # for values in [0, 1]


class ImageCodec(GridCodec):
    """Encodes images as (channel_count, height, width).

    Args:
        X: An array or tensor of images, a list of images, a PIL image, or a directory path.
        layout: The segmentation into features.
        transform: The model's preprocessing of one PIL image. It is applied once to raw images,
            so that the encoded rows are the model's inputs.
    """

    kind = "image"
    spatial_ndim = 2
    shares_channels = True

    def __init__(
        self, X: Any, layout: Images, transform: Callable[[Any], Any] | None = None
    ) -> None:
        self._transform = transform
        self._layout = layout
        X = _to_image_batch(X)
        source = self._preprocess_images(X)
        values = stack_inputs(source, "X")
        is_transformed = transform is not None and is_raw_image_input(X)
        self._decodes_to_pil = is_pil_image(_get_first_item(X)) and not is_transformed
        channels = _resolve_channels(values.shape, None if is_transformed else layout.channels)
        super().__init__(values, source, channels)
        self._is_transformed = is_transformed
        extremes = np.array([(block.min(), block.max()) for block in iter_blocks(values)])
        self._value_range = extremes.min(), extremes.max()
        _, height, width = self.input_shape
        if is_transformed:
            self.notes = (
                "The model's preprocessing was applied to the images and may crop them; values "
                f"are for the {height} × {width} pixels of its input.",
            )
        tile_size = layout.size or (self.default_tile_size if layout.by == "patches" else 1)
        y_starts = range(0, height, tile_size)
        x_starts = range(0, width, tile_size)
        names = [f"y{y} x{x}" for y in y_starts for x in x_starts]
        self._set_features(tile_size, names, (len(y_starts), len(x_starts)))
        self.layout = asdict(replace(layout, channels=None if channels == "none" else channels))

    @property
    def default_tile_size(self) -> int:
        return max(2, min(self.input_shape[1:]) // _DEFAULT_PATCH_COUNT)

    def build_feature_mask(self, inputs: FloatArray) -> FeatureMask:
        if self._layout.by == "superpixels":
            return self.segment(inputs, self._layout.count)
        return self.feature_mask

    def segment(self, inputs: FloatArray, region_count: int | None = None) -> FeatureMask:
        pixel_count = self.position_ids.size
        region_count = region_count or int(np.clip(pixel_count // 32, 16, 49))
        region_count = min(region_count, max(1, pixel_count // 4))
        labels = np.array([compute_superpixels(image, region_count) for image in inputs])
        return self.feature_mask.group_per_row(labels)

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        data = _to_image_batch(data)
        if is_raw_image_input(data) and self._transform is None and not self._decodes_to_pil:
            return super().encode(self._rescale_raw_images(data, name), name)
        return super().encode(self._preprocess_images(data), name)

    def decode(self, inputs: FloatArray) -> Any:
        images = super().decode(inputs)
        return [_build_pil_image(image) for image in images] if self._decodes_to_pil else images

    def _rescale_raw_images(self, data: Any, name: str) -> FloatArray:
        """Convert raw images to the axis order and value range of `X`."""
        low, high = self._value_range
        # A maximum just above 1 is ambiguous: a dark image in [0, 255] or a noisy one in [0, 1].
        has_byte_range = self._user_dtype == np.uint8 or (low >= 0 and 4 < high <= 255)
        if not has_byte_range and not 0 <= low <= high <= 1:
            raise InputError(
                f"X holds preprocessed values from {low:.3g} to {high:.3g}, but {name} holds raw "
                "images from 0 to 255. Apply the same preprocessing to both, or pass raw images "
                "for both and the model as (model, transform)."
            )
        divisor = 1 if has_byte_range else 255
        if not is_pil_image(data[0]):
            return stack_inputs(data, name) / divisor
        mode = "L" if self.input_shape[0] == 1 else "RGB"
        values = stack_inputs([np.atleast_3d(image.convert(mode)) for image in data], name)
        return self.to_user_layout(np.moveaxis(values, -1, 1)) / divisor

    def _preprocess_images(self, data: Any) -> Any:
        """Apply the transform to raw images, or without one convert PIL images to arrays."""
        if not is_raw_image_input(data):
            return data
        if self._transform is not None:
            return [self._transform(self._to_pil_image(image)) for image in data]
        if is_pil_image(data[0]):
            return [np.asarray(_normalize_mode(image)) for image in data]
        return data

    def _to_pil_image(self, image: Any) -> Any:
        if is_pil_image(image):
            return _normalize_mode(image)
        values = to_numpy(image)
        channels = _resolve_channels((1, *values.shape), self._layout.channels)
        return _build_pil_image(np.moveaxis(values, 0, -1) if channels == "first" else values)


def compute_superpixels(image: FloatArray, region_count: int) -> IntArray:
    """Segment an image with SLIC.

    Args:
        image: Shape (channel_count, height, width).
        region_count: Approximate number of superpixels.

    Returns:
        Labels of shape (height, width), numbered from 1.
    """
    from skimage.segmentation import slic

    return slic(
        image, region_count, compactness=_SLIC_COMPACTNESS, convert2lab=False, channel_axis=0
    )


def is_raw_image_input(data: Any) -> bool:
    """Return whether `data` is not preprocessed: PIL images, uint8 values or a directory path."""
    first_item = _get_first_item(data)
    is_uint8 = str(getattr(first_item, "dtype", "")).endswith("uint8")
    return is_uint8 or is_pil_image(first_item) or isinstance(data, str | PathLike)


def mosaics(
    images: Any, labels: Any, target: Any, count: int = 20, seed: int = 0
) -> tuple[Any, BoolArray]:
    """Build 2 × 2 mosaics for the `focus` metric, each with two images of class `target`.

    Args:
        images: Images in any form that `xaudit.explain` accepts.
        labels: One class label per image.
        target: The class to localize.
        count: Number of mosaics.
        seed: Random seed.

    Returns:
        The mosaics in the container type of `images`, and masks of the two target tiles, of shape
        (count, 2 * height, 2 * width).
    """
    codec = ImageCodec(images, Images())
    inputs = codec.encode(images)
    labels = to_numpy(labels)
    is_target = labels == target
    if is_target.shape != (len(inputs),):
        raise InputError(
            f"labels has shape {labels.shape}, but there are {len(inputs)} images. "
            "Pass one label per image."
        )
    if is_target.all() or not is_target.any():
        raise InputError(
            f"labels holds the classes {format_list(dict.fromkeys(labels))}, but mosaics need "
            f"class {target!r} and another. Pass images of both."
        )
    rng = np.random.default_rng(seed)
    is_target_tile = rng.permuted(np.tile([True, True, False, False], (count, 1)), axis=1)
    target_indices = rng.choice(np.flatnonzero(is_target), (count, 4))
    other_indices = rng.choice(np.flatnonzero(~is_target), (count, 4))
    tiles = inputs[np.where(is_target_tile, target_indices, other_indices)]
    mosaic_inputs = np.block([[tiles[:, 0], tiles[:, 1]], [tiles[:, 2], tiles[:, 3]]])
    masks = np.kron(is_target_tile.reshape(count, 2, 2), np.ones(codec.input_shape[1:], bool))
    return codec.decode(mosaic_inputs), masks


def _get_first_item(data: Any) -> Any:
    """Return the first item of a non-empty list or tuple, or else `data`."""
    return data[0] if isinstance(data, list | tuple) and data else data


def _to_image_batch(data: Any) -> Any:
    """Load a directory path or wrap a single PIL image in a list; return other data as is."""
    if isinstance(data, str | PathLike):
        return load_image_directory(Path(data)).images
    return [data] if is_pil_image(data) else data


def _resolve_channels(shape: tuple[int, ...], channels: str | None) -> str:
    """Validate or infer the channel axis of a batch of `shape`: "first", "last" or "none"."""
    if len(shape) not in (3, 4):
        raise InputError(
            f"X has shape {shape}, but images must have shape (rows, channels, height, width), "
            "with channels first, last or absent."
        )
    if len(shape) == 3:
        return "none"
    lengths = {"first": shape[1], "last": shape[3]}
    has_short_axis = min(lengths.values()) <= MAX_INFERRED_CHANNELS
    if channels is None:
        if not has_short_axis:
            raise InputError(
                f"The channel axis of images of shape {shape[1:]} can't be inferred, because both "
                f"the first and the last axis are longer than {MAX_INFERRED_CHANNELS}. "
                "Pass features=xaudit.Images(channels='first'), or 'last'."
            )
        return "first" if lengths["first"] <= MAX_INFERRED_CHANNELS else "last"
    if has_short_axis and lengths[channels] > MAX_INFERRED_CHANNELS:
        raise InputError(
            f"With channels={channels!r}, images of shape {shape[1:]} would have "
            f"{lengths[channels]} channels. Omit channels, or pass the other position."
        )
    return channels


def _normalize_mode(image: Any) -> Any:
    """Convert a PIL image with a palette or transparency to RGB; those are not input channels."""
    return image if image.mode in ("L", "RGB", "F", "I", "I;16") else image.convert("RGB")


def _build_pil_image(values: np.ndarray) -> Any:
    """Build a PIL image from (height, width) or (height, width, channel_count)."""
    from PIL import Image

    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)
