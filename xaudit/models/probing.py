"""Probes that refuse a model whose output isn't a function of each row alone.

Most models pass the screening, which repeats a few rows in other batches. Only a model that gives
other outputs there is probed further, to tell rounding from randomness and from row interaction.
"""

from itertools import product

import numpy as np

from xaudit.arrays import BoolArray, FloatArray
from xaudit.data.background_factory import build_background
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.probe_calls import call_unconverted, estimate_rounding, try_call
from xaudit.models.screening import (
    MIN_RANGE_ROWS,
    REPEAT_TOLERANCE,
    SCREENED_TABLE_ROWS,
    changes_when_alone,
    find_changed_after_maxima,
    is_custom_table_model,
    needs_zero_row,
    screen_rows,
)
from xaudit.random_state import create_rng

# Tolerances, as fractions of the outputs' range. Rounding depends on a batch's shape and a row's
# index, but not on the other rows' values, so only a change of shape needs a loose tolerance.
_SAME_SHAPE_TOLERANCE = 1e-3  # an iterative solver may stop by the residual of the whole batch
_OTHER_SHAPE_TOLERANCE = 0.02  # a model may use half precision inside, whatever its outputs' dtype

_PROBED_TABLE_ROWS = 64
_PROBED_OTHER_ROWS = 8
_NEIGHBOR_RADIUS = 0.05
_ROWS_PER_THRESHOLD_FLIP = 32  # rounding may move one in this many rows across a tree's threshold
_REPEAT_COUNT = 8  # of the two calls that differ on one row, before the model is refused


def predict_and_probe(
    model: ModelAdapter, inputs: FloatArray, background_inputs: FloatArray | None
) -> FloatArray:
    """Return `model.predict(inputs)` after `check_row_function`, which has the same arguments."""
    probe_outputs = model.get_probe_outputs()
    if model.is_row_function:
        if probe_outputs is None or len(probe_outputs) != len(inputs):
            return model.predict(inputs)
        is_probed = np.array_equal(inputs, model.config.probe_inputs)
        return probe_outputs if is_probed else model.predict(inputs)
    shares_call = (
        probe_outputs is None and is_custom_table_model(model) and len(inputs) < SCREENED_TABLE_ROWS
    )
    if shares_call:
        outputs = model.predict(np.concatenate([inputs, model.config.probe_inputs]))
        outputs, probe_outputs = np.split(outputs, [len(inputs)])
    else:
        outputs = model.predict(inputs)
    check_row_function(model, inputs, outputs, background_inputs, probe_outputs, shares_call)
    return outputs


def check_row_function(
    model: ModelAdapter,
    inputs: FloatArray,
    outputs: FloatArray,
    background_inputs: FloatArray | None = None,
    probe_outputs: FloatArray | None = None,
    shares_call: bool = False,
) -> None:
    """Raise an `InputError` if the model is random, or the rows of a batch affect each other.

    Args:
        model: The model's adapter.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        outputs: `model.predict(inputs)`, of shape (row_count, output_count).
        background_inputs: Encoded background rows, if there are any.
        probe_outputs: The outputs of a table's first `config.probe_inputs`, if they are known.
        shares_call: Whether `outputs` and `probe_outputs` come from one batch.
    """
    encoded_rows = _select_encoded_rows(model, inputs, background_inputs)
    is_single_row = len(inputs) == 1
    alone_outputs = outputs if is_single_row and not shares_call else None
    if probe_outputs is not None:  # both start with the first row of X
        inputs, outputs = model.config.probe_inputs[: len(probe_outputs)], probe_outputs
    is_custom = is_custom_table_model(model)
    has_first_changed = is_custom and changes_when_alone(model, inputs, outputs, alone_outputs)
    first_suspects = inputs[: int(has_first_changed)]
    if is_custom and not has_first_changed and not is_single_row:  # probes dominate one row's cost
        first_suspects = find_changed_after_maxima(model, inputs, outputs)
    # If the first row is a maximum, it doesn't change alone, but the others do without it.
    start = int(is_custom and len(inputs) >= MIN_RANGE_ROWS)
    screening = screen_rows(
        model, inputs[start:], outputs[start:], encoded_rows, probe_outputs is not None
    )
    if screening is None:
        return
    batch, batch_outputs, suspect_indices = screening
    suspects = np.concatenate([first_suspects, batch[suspect_indices]])
    if len(suspects):
        _probe_suspects(model, suspects)
    if model.codec.kind != "table" or not (len(suspects) or len(encoded_rows)):
        return
    tolerance = _compute_batch_tolerances(model, np.vstack([outputs, batch_outputs]))[0]
    for index in range(1, len(encoded_rows)):
        _check_in_uniform_batch(model, index, [(batch, batch_outputs)], tolerance)
    # A cumulative statistic affects a row only through those that precede it, or that follow it.
    for row, index in product(suspects[: len(first_suspects) + 1], (0, -1)):
        other_batches = _build_surrounding_batches(batch, inputs, outputs)
        other_batches[:, index] = row
        calls = [
            (other_batch, other_outputs)
            for other_batch in other_batches
            if (other_outputs := try_call(model, other_batch)) is not None
        ]
        if calls:
            _check_in_uniform_batch(model, index, calls, tolerance)


def _build_surrounding_batches(
    screened_batch: FloatArray, inputs: FloatArray, outputs: FloatArray
) -> FloatArray:
    """Build batches of the shape of `screened_batch`, to place a table's suspect row in.

    The first ones have the rows among which its output differed. The others are copies of one
    extreme row, so that the suspect is at the top of some batches and the bottom of others.
    """
    resampled = inputs[np.arange(len(screened_batch)) * len(inputs) // len(screened_batch)]
    extreme_rows = inputs[[outputs[:, -1].argmin(), outputs[:, -1].argmax()]]
    column_bounds = np.fmin.reduce(inputs), np.fmax.reduce(inputs)
    other_rows = screened_batch, resampled, screened_batch[-1], *extreme_rows, *column_bounds
    return np.stack(np.broadcast_arrays(*other_rows))


def _probe_suspects(model: ModelAdapter, suspect_inputs: FloatArray) -> None:
    """Tell rounding from randomness and from row interaction, given rows whose outputs differed."""
    row_count = _PROBED_TABLE_ROWS if model.codec.kind == "table" else _PROBED_OTHER_ROWS
    row_count = min(row_count, model.get_batch_size(suspect_inputs[0].nbytes))
    # Suspects are at the odd indices, so that each half of the batch has both kinds of row.
    batch = np.empty((row_count, *suspect_inputs.shape[1:]), suspect_inputs.dtype)
    batch[::2] = np.resize(model.config.probe_inputs[::-1], batch[::2].shape)
    batch[1::2] = np.resize(suspect_inputs, batch[1::2].shape)
    # Trees put their thresholds on training values, so real rows flip far more often than these.
    background = build_background(model.codec, model.config.probe_inputs)
    neighbors = background.sample_neighbors(batch, 1, _NEIGHBOR_RADIUS, create_rng(0, "probe"))
    expected = None if model.codec.kind == "text" else try_call(model, neighbors[:, 0])
    if expected is None:
        expected = call_unconverted(model, batch)
    else:
        batch = neighbors[:, 0]
    _check_repeatable(model, batch, expected)
    if row_count > 1:
        _check_rows_independent(model, batch, expected)


def _select_encoded_rows(
    model: ModelAdapter, inputs: FloatArray, background_inputs: FloatArray | None
) -> FloatArray:
    """Select the rows that reveal a model that encodes categories or imputes by its batch.

    Most batches have every category and similar means, so this shows only in a uniform batch.
    The first row of X precedes them, so that a forward fill has a value to copy.
    """
    if not isinstance(model.codec, TableCodec) or not model.has_custom_code:
        return inputs[:0]
    probe_inputs = model.config.probe_inputs
    rows = []
    if model.codec.is_category.any():
        code_sums = np.nansum(probe_inputs[:, model.codec.is_category], axis=1)
        rows = [probe_inputs[code_sums.argmin()], probe_inputs[code_sums.argmax()]]
    for table in (inputs, background_inputs):
        if table is not None and (missing_counts := np.isnan(table).sum(axis=1)).any():
            rows.append(table[missing_counts.argmax()])
    distinct_rows = [inputs[0], *{row.tobytes(): row for row in rows}.values()]
    if not rows or model.get_batch_size(inputs[0].nbytes) <= len(distinct_rows):
        return inputs[:0]
    return np.array(distinct_rows)


def _check_in_uniform_batch(
    model: ModelAdapter, index: int, calls: list[tuple[FloatArray, FloatArray]], tolerance: float
) -> None:
    """Refuse a model whose output for a table's row changes if the other rows are copies of it.

    `calls` are pairs of a batch and its outputs. All have the same size and the same row at
    `index`, so that row has the same rounding in each.
    """
    # The copies are complete, and differ from the last row, which pads the batch and is its median.
    first_batch = calls[0][0]
    row = first_batch[index]
    probe_inputs = model.config.probe_inputs
    maximum = np.fmax.reduce(probe_inputs)
    fill_values = np.where(first_batch[-1] == maximum, np.fmin.reduce(probe_inputs), maximum)
    uniform_batch = np.tile(np.where(np.isnan(row), fill_values, row), (len(first_batch), 1))
    uniform_batch[index] = row
    if (actual := try_call(model, uniform_batch)) is None:
        return
    differences = np.array([np.abs(actual[index] - outputs[index]).max() for _, outputs in calls])
    if differences.max() <= tolerance:
        return
    for batch, outputs in [(uniform_batch, actual), calls[differences.argmax()]] * _REPEAT_COUNT:
        changes = np.abs(call_unconverted(model, batch)[index] - outputs[index])
        if changes.max() > differences.max() / 2:  # threaded rounding flips a tree's threshold
            return
    raise _build_interaction_error("the other rows of its batch", differences)


def _check_repeatable(model: ModelAdapter, batch: FloatArray, expected: FloatArray) -> None:
    differences = np.abs(call_unconverted(model, batch) - expected).max(axis=1)
    tolerance = REPEAT_TOLERANCE * np.ptp(expected) + estimate_rounding(model, expected)
    if (differences > tolerance).sum() > len(batch) // _ROWS_PER_THRESHOLD_FLIP:
        raise InputError(
            f"model returns random outputs: two calls on the same {len(batch)} rows differ by up "
            f"to {differences.max():.3g}, but must be equal for explanations to be reproducible. "
            "Turn off its noise, dropout or sampling, and reset any state between calls."
        )


def _compute_batch_tolerances(model: ModelAdapter, expected: FloatArray) -> tuple[float, float]:
    """Return the tolerances for a batch of the same size, and for one of another size."""
    scale = np.ptp(expected)
    if len(np.unique(model.config.probe_inputs, axis=0)) < MIN_RANGE_ROWS:
        scale = max(scale, np.abs(expected).max())
    rounding = estimate_rounding(model, expected)
    loose_tolerance = _OTHER_SHAPE_TOLERANCE * scale + rounding
    if model.codec.kind == "text":  # the longest text sets the shape of a padded batch
        return loose_tolerance, loose_tolerance
    return _SAME_SHAPE_TOLERANCE * scale + rounding, loose_tolerance


def _check_rows_independent(model: ModelAdapter, batch: FloatArray, expected: FloatArray) -> None:
    tolerance, loose_tolerance = _compute_batch_tolerances(model, expected)

    is_first_half = np.arange(len(batch)) < len(batch) // 2
    extreme_rows = batch[[expected[:, -1].argmin(), expected[:, -1].argmax()]]
    if needs_zero_row(model) and try_call(model, np.zeros_like(extreme_rows)) is not None:
        extreme_rows[0] = 0
    for is_replaced, replacement in zip((is_first_half, ~is_first_half), extreme_rows, strict=True):
        differences = _compare_after_replacing(model, batch, expected, is_replaced, replacement)
        if (differences > tolerance).sum() > len(differences) // _ROWS_PER_THRESHOLD_FLIP:
            raise _build_interaction_error("the other rows of its batch", differences)

    # Here rounding does differ, and may flip thresholds, so the suspects are left out.
    actual = call_unconverted(model, batch[::2][::-1].copy())[::-1]
    differences = np.abs(actual - expected[::2]).max(axis=1)
    if (differences > loose_tolerance).mean() > 0.25:
        raise _build_interaction_error("the size and order of its batch", differences)


def _compare_after_replacing(
    model: ModelAdapter,
    batch: FloatArray,
    expected: FloatArray,
    is_replaced: BoolArray,
    replacement: FloatArray,
) -> FloatArray:
    """Return how much the output of each remaining row changes when the others are replaced."""
    modified = batch.copy()
    modified[is_replaced] = replacement
    return np.abs(call_unconverted(model, modified) - expected)[~is_replaced].max(axis=1)


def _build_interaction_error(cause: str, differences: FloatArray) -> InputError:
    return InputError(
        f"The output of model for a row changes by up to {differences.max():.3g} with {cause}, "
        "but must depend on that row alone, since rows are explained in mixed batches. Scale, "
        "impute and encode with statistics that were fixed during training. Dynamic quantization "
        "scales by the whole batch: quantize statically, or pass a function that calls the model "
        "on one row at a time. A target function must not mix rows either."
    )
