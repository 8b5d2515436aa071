"""The `features=` options for each data kind, and their inference from the input shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_polars_series

from xaudit.arrays import get_package_name
from xaudit.data.text.prompt_layout import Prompts
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.validation import build_unknown_error, check_integer

WORDS = "words"
COMPOSITE = "composite"
_PROMPT_LAYOUTS = ("sentences", "documents")
_SEGMENTATIONS = ("pixels", "patches", "superpixels")
_CHANNEL_POSITIONS = ("first", "last")
_MAX_INSPECTED_ITEMS = 100  # a sequence with no string among these is not text


def _check_channel_position(channels: str) -> None:
    if channels not in _CHANNEL_POSITIONS:
        raise build_unknown_error("position of channels", channels, _CHANNEL_POSITIONS)


@dataclass(frozen=True)
class Images:
    """The segmentation of images into features. A feature spans all channels of its pixels.

    Args:
        by: "pixels", "patches" or "superpixels".
        size: Side length of a patch in pixels; by default a seventh of the shorter image side.
        count: Approximate number of superpixels; by default 16 to 49, depending on the resolution.
        channels: "first" or "last"; by default the axis of length at most four.
    """

    by: str = "pixels"
    size: int | None = None
    count: int | None = None
    channels: str | None = None

    def __post_init__(self) -> None:
        if self.by not in _SEGMENTATIONS:
            raise build_unknown_error("image segmentation", self.by, _SEGMENTATIONS)
        for name, value, segmentation in [
            ("size", self.size, "patches"),
            ("count", self.count, "superpixels"),
        ]:
            if value is None:
                continue
            check_integer(name, value)
            if self.by != segmentation:
                raise InputError(
                    f"{name} is for {segmentation}, but by={self.by!r}. "
                    f"Pass Images({segmentation!r}, {name}={value})."
                )
        _check_channel_position(self.channels or "first")


@dataclass(frozen=True)
class Series:
    """The segmentation of time series into features. Each channel has separate features.

    Args:
        window: Time steps per feature. None gives about 20 windows.
        channels: "first" for (rows, channels, steps), "last" for (rows, steps, channels).
    """

    window: int | None = 1
    channels: str = "first"

    def __post_init__(self) -> None:
        if self.window is not None:
            check_integer("window", self.window)
        _check_channel_position(self.channels)


@dataclass(frozen=True)
class Volumes:
    """The segmentation of volumes into cubic blocks. A feature spans all channels of its voxels.

    Args:
        size: Side length of a block in voxels. None gives at most 64 blocks.
        channels: "first" or "last"; by default "first", unless only the last axis has a length
            of at most four.
    """

    size: int | None = 1
    channels: str | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            check_integer("size", self.size)
        _check_channel_position(self.channels or "first")


type Layout = Images | Series | Volumes | str

_NAMED_LAYOUTS: dict[str, Layout] = {
    **{segmentation: Images(segmentation) for segmentation in _SEGMENTATIONS},
    "steps": Series(),
    "windows": Series(None),
    "voxels": Volumes(),
    "blocks": Volumes(None),
    WORDS: WORDS,
}


def infer_layout(X: Any, features: Any, expects_images: bool = False) -> Layout | None:
    """Infer the data kind and its segmentation.

    Args:
        X: User input.
        features: The user's `features=` argument.
        expects_images: Whether the model takes images, so that a 3-D `X` holds grayscale images
            rather than time series.

    Returns:
        An `Images`, `Series` or `Volumes` layout, `WORDS` for text, or None for a table.
    """
    if isinstance(features, Images | Series | Volumes):
        return features
    if isinstance(features, Prompts) or (isinstance(features, str) and features in _PROMPT_LAYOUTS):
        raise InputError(
            f"features={getattr(features, 'by', features)!r} splits the prompts of a generative "
            "language model, but model isn't one, or target is a function. Omit features=, or "
            "load the model with AutoModelForCausalLM and pass continuations as target=."
        )
    if isinstance(features, str):
        if features not in _NAMED_LAYOUTS:
            raise build_unknown_error("kind of features", features, _NAMED_LAYOUTS)
        return _NAMED_LAYOUTS[features]
    first_row = X[0] if isinstance(X, list | tuple) and len(X) else X
    ndim = getattr(first_row, "ndim", 0) + (first_row is not X)
    if isinstance(first_row, list):
        ndim = _infer_ndim(X)
    layout: Layout
    if is_pil_image(first_row) or ndim == 4 or (ndim == 3 and expects_images):
        layout = Images()
    elif ndim == 3:
        layout = Series()
    elif ndim == 5:
        layout = Volumes()
    elif _is_text(X):
        layout = WORDS
    else:
        return None
    if features is not None:
        raise InputError(
            f"features is a {type(features).__name__}, but column groups are for tables and X is "
            f"not a table. Pass one of {format_list(_NAMED_LAYOUTS)}."
        )
    return layout


def restore_features_argument(kind: str, layout: Mapping[str, Any]) -> Any:
    """Rebuild the `features=` argument of an explanation.

    Args:
        kind: The explanation's data kind.
        layout: The explanation's saved `layout`.

    Returns:
        An `Images`, `Series` or `Volumes` layout, `WORDS`, the options of prompts, a table's
        column groups, a dict of those by input, or None.
    """
    match kind:
        case "image":
            return Images(**layout)
        case "series":
            return Series(**layout)
        case "volume":
            return Volumes(**layout)
        case "composite":
            return {
                name: restore_features_argument(item["data_kind"], item["layout"])
                for name, item in layout["inputs"].items()
                if item["has_user_features"]
            }
        case "text":
            return dict(layout) or WORDS
    return layout.get("groups")


def is_pil_image(value: object) -> bool:
    """Return whether `value` is a PIL image, without importing PIL."""
    return get_package_name(value) == "PIL"


def _is_text(X: Any) -> bool:
    """Return whether `X` is a 1-D sequence whose non-missing items are all strings."""
    is_array = isinstance(X, np.ndarray | pd.Series) or is_polars_series(X)
    if not isinstance(X, list | tuple) and not (is_array and len(X.shape) == 1):
        return False
    if not any(isinstance(item, str) for item in islice(X, _MAX_INSPECTED_ITEMS)):
        return False
    if isinstance(X, pd.Series) and isinstance(X.index[0], str):
        return False  # one table row, indexed by column names
    return all(isinstance(item, str) or (np.ndim(item) == 0 and pd.isna(item)) for item in X)


def _infer_ndim(nested: Any) -> int:
    """Infer the number of axes of nested lists from their first items."""
    return 1 + _infer_ndim(nested[0]) if isinstance(nested, list) and nested else np.ndim(nested)
