"""Segments of inputs that are valid inputs themselves. They are the candidates for concepts."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background import Background
from xaudit.data.grid.images import compute_superpixels

_SEGMENTS_PER_INPUT = (4, 12)  # of an image or a series: coarse, then fine
_WORDS_PER_PHRASE = 3
_MIN_SEGMENTS = 100
_MAX_SEGMENTS = 500
_MAX_ELEMENTS = 2**25


def extract_segments(
    background: Background, inputs: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Extract superpixels of images, windows of series, phrases of texts, or rows of a table.

    Args:
        background: Gives the codec, and the value outside a segment.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        rng: Selects the rows to segment.

    Returns:
        Encoded segments, of shape (segment_count, *input_shape).
    """
    codec = background.codec
    max_count = int(np.clip(_MAX_ELEMENTS // inputs[0].size, _MIN_SEGMENTS, _MAX_SEGMENTS))
    inputs = inputs[rng.permutation(len(inputs))[:max_count]]
    if codec.kind == "table":
        return inputs
    if codec.kind == "text":
        phrases = chain.from_iterable(map(_iter_phrases, codec.decode(inputs)))
        return codec.encode(list(islice(phrases, max_count)))
    channel_means = background.mean.mean(axis=tuple(range(1, inputs.ndim - 1)), keepdims=True)
    iter_segments = _iter_superpixels if codec.kind == "image" else _iter_windows
    segments = chain.from_iterable(iter_segments(row, channel_means) for row in inputs)
    return np.array(list(islice(segments, max_count)))


def _iter_superpixels(image: FloatArray, channel_means: FloatArray) -> Iterator[FloatArray]:
    """Yield each superpixel on the mean color, cropped and resized to the image's shape."""
    from scipy.ndimage import find_objects
    from skimage.transform import resize

    for segment_count in _SEGMENTS_PER_INPUT:
        labels = compute_superpixels(image, segment_count)
        for label, bounding_box in enumerate(find_objects(labels), start=1):
            if bounding_box is not None:
                patch = np.where(labels == label, image, channel_means)[:, *bounding_box]
                yield resize(patch, image.shape, order=1, mode="edge").astype(image.dtype)


def _iter_windows(series: FloatArray, channel_means: FloatArray) -> Iterator[FloatArray]:
    """Keep one range of the last axis at a time: a window of a series, or a slab of a volume."""
    steps = np.arange(series.shape[-1])
    for segment_count in _SEGMENTS_PER_INPUT:
        for window in np.array_split(steps, min(segment_count, len(steps))):
            yield np.where(np.isin(steps, window), series, channel_means)


def _iter_phrases(text: str) -> Iterator[str]:
    words = text.split()
    for start in range(0, len(words), _WORDS_PER_PHRASE):
        yield " ".join(words[start : start + _WORDS_PER_PHRASE])
