"""Run a removal method on the regions of images, the windows of series, or the words of texts.

Each group of rows with the same regions becomes a subtask whose features are those regions. The
value of a region is then divided evenly over its pixels or time steps.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.background import Background
from xaudit.data.background_factory import build_background
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import GridCodec
from xaudit.data.reference import Reference
from xaudit.data.text.background import get_removal_schemes, remove_all_words
from xaudit.data.text.codec import TextCodec
from xaudit.errors import InputError
from xaudit.execution.threads import map_in_threads
from xaudit.explainers.baselines import resolve_baseline, resolve_baseline_reference
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

_MAX_UNGROUPED_FEATURES = 32  # this many pixels or time steps need no regions


def build_segment_mask(task: ExplanationTask, region_count: int | None) -> FeatureMask:
    """Segment the inputs for the `regions` option; the task's mask if they need no grouping."""
    grid = _find_grid_to_group(task, "regions", region_count)
    if grid is None or (region_count or 0) >= grid.feature_mask.feature_count:
        return task.tiled_inputs or task.feature_mask
    return grid.segment(task.inputs, region_count)


def build_tile_mask(task: ExplanationTask, tile_size: int | None) -> FeatureMask:
    """Tile the inputs for the `size` option; the task's mask if they need no grouping."""
    grid = _find_grid_to_group(task, "size", tile_size)
    if grid is None:
        return task.tiled_inputs or task.feature_mask
    return grid.build_tiles(len(task.inputs), tile_size)


def explain_by_regions(
    task: ExplanationTask,
    region_mask: FeatureMask,
    fill: Any,
    explain_subtask: Callable[[ExplanationTask], Explanation],
    *,
    averages_background: bool = False,
    uses_threads: bool = True,
) -> Explanation:
    """Explain each group of rows on its regions, and combine the results.

    Args:
        task: An image, series or text task.
        region_mask: The regions to remove; the task's mask, or a grouping of its features.
        fill: The user's option for what replaces a removed region.
        explain_subtask: Explains rows with a shared mask, against their background.
        averages_background: Whether the default `fill` is the whole background, if there is one.
        uses_threads: Whether subtasks may run concurrently.

    Returns:
        Contributions of the task's features.
    """
    baselines, reference = _resolve_fill(task, fill, averages_background)
    row_groups = _group_rows(task, region_mask, baselines)
    if isinstance(baselines, Background):
        task.model.predict_background(baselines)  # cached once, before every thread needs it
    results = map_in_threads(
        lambda group: explain_subtask(_build_subtask(task, group, region_mask, baselines)),
        row_groups,
        task.model.thread_count if uses_threads else 1,
    )
    values = np.zeros((len(task.inputs), task.feature_count))
    errors = np.zeros(values.shape)
    base_values = np.zeros(len(task.inputs))
    for row_indices, result in zip(row_groups, results, strict=True):
        region_ids = None
        if region_mask is not task.feature_mask:
            region_ids = region_mask.feature_ids[row_indices[0]]
        _fill_rows(values, row_indices, result.flat, region_ids)
        if result.error is not None and result.error.any():
            _fill_rows(errors, row_indices, result.error.reshape(result.flat.shape), region_ids)
        if result.base_values is not None:
            base_values[row_indices] = result.base_values
    return task.build_explanation(
        values,
        base_values=None if results[0].base_values is None else base_values,
        error=None if any(result.error is None for result in results) else errors,
        reference=reference,
    )


def resolve_fill_reference(
    task: ExplanationTask, fill: Any = None, averages_background: bool = False, **_: Any
) -> Reference:
    """Return the `Reference` of a region method, from the arguments of `explain_by_regions`."""
    background = task.background
    if fill is None and (averages_background or isinstance(task.codec, TextCodec)):
        fill = background.schemes[0]
    if isinstance(fill, str):
        return Reference.from_scheme(background, fill)
    return resolve_baseline_reference(task, fill)


def _fill_rows(
    output: FloatArray, row_indices: IntArray, values: FloatArray, region_ids: IntArray | None
) -> None:
    """Write one group's (row_count, region_count) values, divided among any `region_ids`."""
    if region_ids is not None:
        values = (values / np.bincount(region_ids)).take(region_ids, axis=1)
    output[row_indices, : values.shape[1]] = values


def _find_grid_to_group(
    task: ExplanationTask, option_name: str, option_value: int | None
) -> GridCodec | None:
    """Return the codec if the features are single pixels or time steps that are to be grouped."""
    if option_value is None:
        return task.ungrouped_grid if task.feature_count > _MAX_UNGROUPED_FEATURES else None
    check_integer(option_name, option_value)
    if task.codec.kind == "composite":
        raise InputError(
            f"{option_name}={option_value} applies to one input, but X has several. Group an "
            "input by its name in features=, such as {name: xaudit.Images('patches', size=4)}."
        )
    if task.ungrouped_grid is None:
        raise InputError(
            f"{option_name}={option_value} groups single pixels or time steps, but the features "
            f"are already words, regions or windows. Leave out its {option_name}=."
        )
    return task.ungrouped_grid


def _resolve_fill(
    task: ExplanationTask, fill: Any, averages_background: bool
) -> tuple[FloatArray | Background, str]:
    """Return the background, one baseline or one baseline per row, with a description."""
    codec = task.codec
    if isinstance(codec, TextCodec):
        scheme = get_removal_schemes(codec)[0] if fill is None else fill
        noun = codec.layout.get("by", "words")
        reference = f"every word as {codec.mask_token}" if scheme == "mask" else f"no {noun}"
        return remove_all_words(codec, task.inputs, scheme), reference
    if averages_background and fill is None and task.optional_background is not None:
        return task.background, str(task.background)
    if isinstance(fill, str) and fill == "neighbours" and isinstance(codec, GridCodec):
        return np.full_like(task.inputs[:1], np.nan), "their neighbours' values"
    return resolve_baseline(task, fill, "fill")


def _group_rows(
    task: ExplanationTask, region_mask: FeatureMask, baselines: FloatArray | Background
) -> list[IntArray]:
    """Return the indices of each group of rows with the same regions and the same baselines."""
    keys: Iterable[Hashable]
    if isinstance(task.codec, TextCodec):
        assert task.lengths is not None
        assert isinstance(baselines, np.ndarray)
        keys = zip(task.lengths.tolist(), map(np.ndarray.tobytes, baselines), strict=True)
    elif isinstance(baselines, np.ndarray) and len(baselines) > 1:
        keys = range(len(task.inputs))
    elif region_mask.is_per_row:
        keys = [region_ids.tobytes() for region_ids in region_mask.feature_ids]
    else:
        return [np.arange(len(task.inputs))]
    groups: dict[Hashable, list[int]] = {}
    for row_index, key in enumerate(keys):
        groups.setdefault(key, []).append(row_index)
    return [np.array(row_indices) for row_indices in groups.values()]


def _build_subtask(
    task: ExplanationTask,
    row_indices: IntArray,
    region_mask: FeatureMask,
    baselines: FloatArray | Background,
) -> ExplanationTask:
    """Build the task of one group, with its regions as features and its baselines as background."""
    inputs = task.inputs if len(row_indices) == len(task.inputs) else task.inputs[row_indices]
    first_index = row_indices[0]
    feature_mask = region_mask.get_row_mask(first_index)
    if isinstance(task.codec, TextCodec):  # drop the padding
        inputs = inputs[:, : feature_mask.feature_count]
        feature_mask = FeatureMask.from_ids(np.arange(inputs.shape[1]), feature_mask.names)
    if not isinstance(baselines, Background):
        baseline = baselines[[first_index % len(baselines)], : inputs.shape[1]]
        baselines = build_background(task.codec, baseline)
    subtask = ExplanationTask(
        task.model,
        inputs,
        task.target.select_rows(row_indices),
        feature_mask,
        baselines.select_rows(slice(None), feature_mask),
        task.seed,
        relative_tolerance=task.relative_tolerance,
    )
    return subtask.with_inputs(inputs, task.outputs[row_indices])
