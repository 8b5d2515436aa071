"""The groups of pixels, time steps or words whose effects are measured together."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np

from xaudit.arrays import FloatArray, IntArray, sum_by_id
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.feature_mask import NEVER_REMOVED, FeatureMask
from xaudit.data.grid.tiles import compute_tile_shape, group_into_tiles
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize

MAX_REGIONS = 64

_MIN_OWN_REGIONS = 4
_MIN_RETAINED_VARIANCE = 0.8  # of a smooth map, by its means over tiles


@dataclass(frozen=True)
class Regions:
    """A grouping of a task's features. It is hashable.

    Attributes:
        region_ids: Each feature's region, shape (1 or row_count, feature_count).
        names: One name per region if all rows have the same regions; otherwise None.
        checksum: Identifies `region_ids`.
    """

    region_ids: IntArray = field(compare=False)
    names: tuple[str, ...] | None
    checksum: int

    @classmethod
    def from_ids(cls, region_ids: IntArray, names: tuple[str, ...] | None = None) -> Regions:
        """Build the grouping of ids that count from zero in each row, without gaps."""
        return cls(region_ids, names, zlib.crc32(region_ids.tobytes()))

    @property
    def region_count(self) -> int:
        """The largest number of regions in a row."""
        return int(self.region_ids.max()) + 1

    def aggregate(self, values: FloatArray) -> FloatArray:
        """Sum (row_count, feature_count) values into (row_count, region_count)."""
        if len(self.region_ids) == 1:
            return sum_by_id(values, self.region_ids[0], self.region_count)
        pairs = zip(self.region_ids, values, strict=True)
        return np.array([np.bincount(ids, row, self.region_count) for ids, row in pairs])


@memoize
def get_region_context(context: EvaluationContext, regions: Regions | None) -> EvaluationContext:
    """Return the context whose features are `regions`; for None, `context` itself."""
    if regions is None:
        return context
    feature_mask = context.task.feature_mask
    region_ids = np.broadcast_to(regions.region_ids, context.shape)
    base_ids = feature_mask.expand_to_base(region_ids, NEVER_REMOVED)
    names = regions.names or tuple(f"region {index}" for index in range(regions.region_count))
    region_mask = FeatureMask(base_ids, names, (len(names),), parent=feature_mask.base)
    return context.with_task(replace(context.task, feature_mask=region_mask))


def find_effect_regions(context: EvaluationContext, values: FloatArray) -> Regions | None:
    """Return the regions on which to measure effects; None for the features themselves.

    Args:
        context: The rows and their features.
        values: The explanation, shape (row_count, feature_count). Its own regions are preferred.
    """
    feature_mask = context.task.feature_mask
    if context.data_kind == "table":
        return None
    if isinstance(codec := context.task.codec, CompositeCodec):
        tiles = codec.region_mask
        return None if tiles.is_identity else Regions.from_ids(tiles.feature_ids[None], tiles.names)
    if own_regions := _find_constant_regions(context, values):
        return own_regions
    if feature_mask.feature_count <= MAX_REGIONS:
        return None
    if feature_mask.is_per_row:  # a long row is split into spans of consecutive features
        span_lengths = np.ceil(context.get_lengths() / MAX_REGIONS).astype(int)[:, None]
        indices = np.arange(feature_mask.feature_count).clip(max=context.get_lengths()[:, None] - 1)
        return Regions.from_ids(indices // span_lengths)
    return _build_tiles(feature_mask, compute_tile_shape(feature_mask.shape, context.data_kind))


def find_map_resolution(context: EvaluationContext, values: FloatArray) -> Regions | None:
    """Return the coarsest regions that hold the detail of `values`; None if there are none.

    Args:
        context: The rows and their features.
        values: The explanation, shape (row_count, feature_count).
    """
    if context.task.ungrouped_grid is None:
        return None
    if own_regions := _find_constant_regions(context, values):
        return own_regions
    feature_mask = context.task.feature_mask
    deviations = values - values.mean(axis=1, keepdims=True)
    is_series = context.data_kind == "series"
    resolution = None
    for tile_size in range(2, feature_mask.shape[-1] // _MIN_OWN_REGIONS + 1):
        tile_shape = [tile_size] * len(feature_mask.shape)
        tiles = _build_tiles(feature_mask, [1, tile_size] if is_series else tile_shape)
        retained = (tiles.aggregate(deviations) ** 2 / np.bincount(tiles.region_ids[0])).sum()
        if not retained > _MIN_RETAINED_VARIANCE * (deviations**2).sum():
            continue  # a larger tile may align with the map
        resolution = tiles
    return resolution


def _find_constant_regions(context: EvaluationContext, values: FloatArray) -> Regions | None:
    """Return each row's sets of equal values, if a map spreads a few regions over its pixels."""
    if context.task.ungrouped_grid is None:
        return None
    max_count = min(2 * MAX_REGIONS, values.shape[1] // 2)
    region_ids = np.empty(values.shape, dtype=np.int32)
    for row_ids, row in zip(region_ids, values, strict=True):
        _, first_indices, value_ids = np.unique(row, return_index=True, return_inverse=True)
        if len(first_indices) > max_count:
            return None
        row_ids[:] = np.argsort(np.argsort(first_indices))[value_ids]
    is_detailed = np.median(region_ids.max(axis=1)) + 1 >= _MIN_OWN_REGIONS
    return Regions.from_ids(region_ids) if is_detailed else None


def _build_tiles(feature_mask: FeatureMask, tile_shape: list[int]) -> Regions:
    tile_ids, names = group_into_tiles(feature_mask, tile_shape)
    return Regions.from_ids(tile_ids[None], names)
