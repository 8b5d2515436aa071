"""Expected gradients (Erion et al. 2021): integrated gradients averaged over the background."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xaudit.arrays import IntArray, to_numpy
from xaudit.data.grid.codec import GRID_KINDS
from xaudit.explainers.fixed_inputs import explain_by_fixed_values
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.gradients.backends import PathBackend, select_path_backend
from xaudit.explainers.registry import is_small_model, register_explainer
from xaudit.explainers.sampling import (
    DEFAULT_TOLERANCE,
    MAX_STRATIFIED_BACKGROUND_ROWS,
    Sampler,
    average_over_background,
    get_default_sample_count,
)
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_NODE_COUNT = 4  # per sampled path, one in each quarter
# With many baselines of an image or series, the choice of baseline has most of the variance. Two
# baselines with one node each then have the error of one with four nodes.
_SINGLE_NODE_DRAWS_PER_SAMPLE = 2


@register_explainer(
    "expected_gradients",
    kinds=("table", *GRID_KINDS, "composite"),
    is_default=is_small_model,
    needs_gradients=True,
    is_sampled=True,
)
def explain_expected_gradients(
    task: ExplanationTask, tolerance: float = DEFAULT_TOLERANCE, samples: int | None = None
) -> Explanation:
    """Average integrated gradients over baselines drawn from the background.

    Args:
        task: A task with a background and a differentiable model.
        tolerance: A row stops when its error is under this fraction of its values' magnitude.
        samples: The maximum number of samples per row; the default depends on the data kind. One
            is a path, or for many baselines of an image or series, one point on each of two paths.

    Returns:
        Contributions with standard errors.
    """
    sample_count = get_default_sample_count(task) if samples is None else samples
    check_gradients(task)
    backend = select_path_backend(task)
    node_count = _NODE_COUNT
    draws_per_sample = 1
    if task.codec.kind != "table" and len(task.background) > MAX_STRATIFIED_BACKGROUND_ROWS:
        node_count = 1
        draws_per_sample = _SINGLE_NODE_DRAWS_PER_SAMPLE

    def average_paths(subtask: ExplanationTask) -> Explanation:
        background_inputs = backend.upload(subtask.background.inputs)
        build_sampler = partial(_build_path_sampler, backend, background_inputs, node_count)
        return average_over_background(
            subtask, build_sampler, tolerance, sample_count, draws_per_sample
        )

    return replace(explain_by_fixed_values(task, average_paths), settings={"samples": sample_count})


def _build_path_sampler(
    backend: PathBackend,
    background_inputs: Any,
    node_count: int,
    task: ExplanationTask,
    background_indices: IntArray,
) -> Sampler:
    """Return a sampler that integrates one stratified path per row and baseline."""

    def sample_attributions(
        row_indices: IntArray, baseline_indices: IntArray, rng: np.random.Generator
    ) -> Any:
        row_count = len(row_indices)
        draw_count = len(baseline_indices)
        offsets = (rng.permutation(draw_count) + rng.random(draw_count)) / draw_count
        positions = (np.arange(node_count) + offsets[:, None]) / node_count
        values = backend.attribute_paths(
            background_inputs[np.tile(background_indices[baseline_indices], row_count)],
            backend.upload(task.inputs[row_indices])[np.arange(row_count).repeat(draw_count)],
            task.target.select_rows(np.repeat(row_indices, draw_count)),
            np.tile(positions, (row_count, 1)),
            np.full(node_count, 1 / node_count),
        )
        values = values.reshape(row_count, draw_count, -1)
        if task.feature_mask.has_regions:
            return task.feature_mask.select_rows(row_indices).aggregate_base(to_numpy(values))
        return values

    return sample_attributions
