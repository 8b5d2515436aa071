"""Verification that a model's gradients account for the changes of its output.

By the mean value theorem, the slope of a chord lies between the gradients along it. On a short
chord those are close to the gradients at its ends, unless the output jumps or autograd misses a
term.
"""

from contextlib import suppress
from itertools import compress
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.errors import InputError
from xaudit.explainers.baselines import get_differentiable_model, is_torch_adapter
from xaudit.formatting import format_list
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.spooling import iter_blocks
from xaudit.tasks.task import ExplanationTask

_MAX_TABLE_GROUPS = 64  # sets of columns that are varied separately
_MAX_GRID_GROUPS = 3
_TABLE_PROBE_ROW_COUNT = 4
_INTERVAL_COUNT = 16  # per line, before bisection
_RELATIVE_TOLERANCE = 0.05  # of a line's mean absolute slope
_SLOPE_MARGIN = 2  # in differences between the gradients at an interval's ends
_SLOPE_DEPTH = 5  # bisections after which a remaining mismatch of slopes is a missing term
_JUMP_DEPTH = 16  # bisections after which a mismatch that hasn't shrunk is a jump
_MAX_BATCH_ELEMENTS = 2**22

_MAY_BLOCK: WeakKeyDictionary[ModelAdapter, bool] = WeakKeyDictionary()
_VERIFIED_MODELS: WeakSet[ModelAdapter] = WeakSet()


def check_gradients(
    task: ExplanationTask, baselines: FloatArray | None = None, is_varied: BoolArray | None = None
) -> None:
    """Raise an `InputError` if the output depends on an element in a way that its gradient misses.

    A torch module whose forward pass autograd records in full is accepted after one call.

    Args:
        task: A task with a differentiable model.
        baselines: The ends of the method's paths from the rows, which broadcast to the inputs. By
            default, both ends of each element's range.
        is_varied: Whether the method varies each element, of shape (*input_shape); by default all.
    """
    get_differentiable_model(task)
    model = task.model
    is_general = baselines is None and is_varied is None
    if not _may_block_gradients(task) or (is_general and model in _VERIFIED_MODELS):
        return
    groups = _build_element_groups(task)
    is_blocked = np.zeros(len(groups), dtype=bool)
    for endpoints in _compute_range_ends(task) if baselines is None else [baselines]:
        endpoints = task.codec.restore_fixed(endpoints, task.inputs)
        if is_varied is not None:
            endpoints = np.where(is_varied, endpoints, task.inputs)
        is_blocked |= _find_blocked_groups(task, groups, endpoints)
        if is_blocked.any():
            raise _build_blocked_error(task, groups[is_blocked], is_varied is not None)
    if is_general:
        _VERIFIED_MODELS.add(model)


def _may_block_gradients(task: ExplanationTask) -> bool:
    model = task.model
    if not is_torch_adapter(model):
        return True
    if model not in _MAY_BLOCK:
        from xaudit.models.pytorch.graph_breaks import may_block_gradients

        _MAY_BLOCK[model] = may_block_gradients(model, task.inputs[:1])
    return _MAY_BLOCK[model]


def _build_element_groups(task: ExplanationTask) -> BoolArray:
    """Split the elements into columns or channels: (group_count, *input_shape) masks."""
    channel_ids = task.codec.channel_ids
    channel_count = channel_ids.max() + 1
    has_columns = task.codec.kind in ("table", "series", "composite")
    max_groups = _MAX_TABLE_GROUPS if has_columns else _MAX_GRID_GROUPS
    group_count = 1 if task.model.is_large else min(channel_count, max_groups)
    group_ids = channel_ids * group_count // channel_count
    return np.equal.outer(np.arange(group_count), group_ids)


def _compute_range_ends(task: ExplanationTask) -> list[FloatArray]:
    """Return each element's minimum and maximum; for a constant element 0, or 1 if it is 0."""
    datasets = [task.inputs]
    if task.optional_background is not None:
        datasets.append(task.background.inputs)
    extremes = [
        (np.fmin.reduce(block), np.fmax.reduce(block))
        for inputs in datasets
        for block in iter_blocks(inputs)
    ]
    low = np.fmin.reduce([block_low for block_low, _ in extremes])
    high = np.fmax.reduce([block_high for _, block_high in extremes])
    return [low, high, np.where(low == high, low == 0, task.inputs)]


def _find_blocked_groups(
    task: ExplanationTask, groups: BoolArray, endpoints: FloatArray
) -> BoolArray:
    """Move each group from some rows to `endpoints`, and return the (group_count,) mismatches."""
    offsets = np.nan_to_num(endpoints - task.inputs, posinf=0, neginf=0)
    probe_count = _TABLE_PROBE_ROW_COUNT if task.codec.kind == "table" else 1
    lines = []
    for group_index, in_group in enumerate(groups):
        lengths = np.abs(offsets[:, in_group]).sum(axis=1)
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        # The longest line comes first, so that an element that is rarely nonzero is tested.
        lines += [(group_index, row) for row in order[:: len(order) // probe_count + 1]]
    group_indices, row_indices = np.array(lines, dtype=int).reshape(-1, 2).T
    is_blocked = np.zeros(len(groups), dtype=bool)

    def test_lines(indices: IntArray) -> None:
        rows = row_indices[indices]
        probe = _Lines(task.select_rows(rows), offsets[rows] * groups[group_indices[indices]])
        is_blocked[group_indices[indices][_find_mismatches(probe)]] = True

    batch_size = _MAX_BATCH_ELEMENTS // (_INTERVAL_COUNT * groups[0].size)
    for batch in iter_slices(len(lines), batch_size):
        indices = np.arange(batch.start, batch.stop)
        try:
            test_lines(indices)
        except InputError:  # the model rejects some points, such as zero under a logarithm
            for index in indices:
                with suppress(InputError):
                    test_lines(np.array([index]))
    return is_blocked


class _Lines(NamedTuple):
    """The lines `task.inputs + position * offsets`, for positions in [0, 1]."""

    task: ExplanationTask
    offsets: FloatArray

    def evaluate(self, line_indices: IntArray, positions: FloatArray) -> FloatArray:
        """Return the positions, scores and slopes as (3, line_count, position_count)."""
        indices = line_indices.repeat(positions.shape[1])
        offsets = self.offsets[indices]
        points = self.task.inputs[indices] + (offsets.T * positions.ravel()).T
        target = self.task.target.select_rows(indices)
        scores = self.task.model.predict_scores(points, target)
        gradients = self.task.model.require(Differentiable).compute_gradients(points, target)
        slopes = (gradients * offsets).reshape(len(points), -1).sum(axis=1)
        return np.array([positions.ravel(), scores, slopes]).reshape(3, *positions.shape)


def _find_mismatches(lines: _Lines) -> BoolArray:
    """Bisect each line's worst interval, and return whether its mismatch persists."""
    line_count = len(lines.offsets)
    active = np.arange(line_count)
    nodes = lines.evaluate(active, np.tile(np.linspace(0, 1, _INTERVAL_COUNT + 1), (line_count, 1)))
    max_scores = np.abs(nodes[1]).max(axis=1)
    model = lines.task.model.require(Differentiable)
    rounding_errors = model.estimate_rounding_error(max_scores, max_scores)
    slope_tolerances = _RELATIVE_TOLERANCE * np.abs(np.diff(nodes[1])).sum(axis=1)
    is_mismatch = np.zeros(line_count, dtype=bool)
    first_errors = None
    for depth in range(_JUMP_DEPTH + 1):
        errors = _compute_chord_errors(nodes, slope_tolerances[active])
        worst = errors.argmax(axis=1)[:, None]
        errors = errors.max(axis=1)
        first_errors = errors if first_errors is None else first_errors
        persists = errors > rounding_errors[active]
        has_shrunk = errors < first_errors[active] / 4
        if depth == _SLOPE_DEPTH:
            is_mismatch[active[persists & has_shrunk]] = True
        if depth >= _SLOPE_DEPTH:
            persists &= ~has_shrunk
        ends = np.take_along_axis(nodes, (worst + np.arange(2))[None], axis=2)[:, persists]
        active = active[persists]
        if not len(active):
            break
        middles = lines.evaluate(active, ends[0].mean(axis=1, keepdims=True))
        nodes = np.concatenate([ends[..., :1], middles, ends[..., 1:]], axis=2)
    is_mismatch[active] = True
    return is_mismatch


def _compute_chord_errors(nodes: FloatArray, slope_tolerances: FloatArray) -> FloatArray:
    """Return the change of score on each interval that the slopes at its ends can't explain."""
    positions, scores, slopes = nodes
    widths = np.diff(positions)
    expected = widths * (slopes[:, 1:] + slopes[:, :-1]) / 2
    margins = (0.5 + _SLOPE_MARGIN) * np.abs(np.diff(slopes)) + slope_tolerances[:, None]
    return np.nan_to_num(np.abs(np.diff(scores) - expected) - widths * margins)


def _build_blocked_error(task: ExplanationTask, groups: BoolArray, can_fix: bool) -> InputError:
    """Build the error for these (group_count, *input_shape) masks; `can_fix` offers immutable=."""
    subject = "its input"
    remedy = "Use 'counterfactual'" if can_fix else "Use 'shap' or 'lime', which need no gradient"
    if task.codec.kind == "table":
        names = format_list(dict.fromkeys(compress(task.codec.element_names, groups.any(axis=0))))
        subject = names if (groups.sum(axis=1) == 1).all() else f"some of {names}"
        remedy += ", or list the columns in immutable=" if can_fix else ""
    return InputError(
        f"The model's output changes with {subject}, but all or part of that change has no "
        "gradient: the output jumps, as after an integer cast, an Embedding or a threshold, or a "
        f"term is under detach or no_grad. {remedy}."
    )
