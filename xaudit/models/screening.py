"""The calls that repeat rows in other batches, to find those whose outputs change."""

from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.base import ModelAdapter
from xaudit.models.outputs import is_representable
from xaudit.models.probe_calls import try_call

REPEAT_TOLERANCE = 1e-4  # of the outputs' range, where only the order of a threaded sum may differ
SCREENED_TABLE_ROWS = 32
MIN_RANGE_ROWS = 8  # fewer distinct rows underestimate the outputs' range
_PADDED_TABLE_ROWS = 200  # a limit of 0.5% on a batch's extreme values then applies to one row
_SCREENED_OTHER_ROWS = 2


class Screening(NamedTuple):
    """One call on rows whose outputs are known from other batches.

    Attributes:
        batch: Its input, of shape (row_count, *input_shape).
        outputs: Its unconverted outputs, of shape (row_count, output_count).
        suspect_indices: The rows whose outputs changed, by decreasing change.
    """

    batch: FloatArray
    outputs: FloatArray
    suspect_indices: IntArray


def screen_rows(
    model: ModelAdapter,
    inputs: FloatArray,
    outputs: FloatArray,
    leading_rows: FloatArray,
    includes_probe_inputs: bool,
) -> Screening | None:
    """Predict some of `inputs` again, in a batch that starts with `leading_rows`.

    A table's batch is padded with the columns' medians. The other rows are then its outliers, so
    they are the ones that a quantile or a rank within the batch affects.

    Args:
        model: The model's adapter.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        outputs: Their outputs in earlier batches, of shape (row_count, output_count).
        leading_rows: Encoded rows whose outputs are unknown.
        includes_probe_inputs: Whether `inputs` are the first `config.probe_inputs`.

    Returns:
        The call, or None if the model rejects its batch.
    """
    is_table = model.codec.kind == "table"
    batch_size = model.get_batch_size(inputs[0].nbytes)
    max_count = SCREENED_TABLE_ROWS if is_table else _SCREENED_OTHER_ROWS
    max_count = min(max_count, batch_size - len(leading_rows))
    row_indices = _select_screened_rows(outputs, max_count)
    needs_companions = not includes_probe_inputs and len(inputs) < max_count
    companion_count = (max_count - len(row_indices) + 1) // 2 if needs_companions else 0
    companions = np.concatenate([leading_rows, model.config.probe_inputs[:companion_count]])
    unpadded_count = len(companions) + len(row_indices)
    padded_count = min(
        _PADDED_TABLE_ROWS if is_custom_table_model(model) else max_count, batch_size
    )
    known_rows = inputs[row_indices]
    padding_count = max(padded_count - unpadded_count, 0) if is_table else 0
    paddings = [(known_rows[:1], padding_count)]
    if padding_count:
        paddings.insert(0, (np.sort(known_rows, axis=0)[[len(known_rows) // 2]], padding_count))
    if needs_zero_row(model) and unpadded_count < batch_size:
        paddings.insert(0, (np.zeros_like(known_rows[:1]), max(padding_count, 1)))
    for padding_row, count in paddings:
        batch = np.concatenate([companions, known_rows, padding_row.repeat(count, axis=0)])
        # A model may reject a synthetic row, and any other failure recurs in the calls that matter.
        if (batch_outputs := try_call(model, batch)) is not None:
            break
    else:
        return None
    actual = model.finalize_outputs(batch_outputs)
    # The copies of the padding row must equal the last one.
    expected = np.concatenate([outputs[row_indices], actual[-1:].repeat(count, axis=0)])
    suspect_indices = _find_changed_rows(actual[len(companions) :], expected, actual)
    return Screening(batch, batch_outputs, len(companions) + suspect_indices)


def changes_when_alone(
    model: ModelAdapter, inputs: FloatArray, outputs: FloatArray, alone_outputs: FloatArray | None
) -> bool:
    """Return whether the first row's outputs change in a batch of its own.

    There it is the maximum and in the top k of every statistic. A larger batch can't replace this
    call, because it often has the same extremes as `inputs`.

    Args:
        model: The model's adapter.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        outputs: Their outputs in an earlier batch, of shape (row_count, output_count).
        alone_outputs: The result of that call, of shape (1, output_count), if it is known.
    """
    if alone_outputs is None:
        if (unconverted := try_call(model, inputs[:1].copy())) is None:
            return False
        alone_outputs = model.finalize_outputs(unconverted)
    return len(_find_changed_rows(alone_outputs, outputs[:1], outputs)) > 0


def find_changed_after_maxima(
    model: ModelAdapter, inputs: FloatArray, outputs: FloatArray
) -> FloatArray:
    """Return the row of a table whose outputs change most after copies of the columns' maxima.

    Unlike the medians, these move the batch's mean and its cumulative statistics.

    Args:
        model: The model's adapter.
        inputs: Encoded rows, of shape (row_count, column_count).
        outputs: Their outputs in earlier batches, of shape (row_count, output_count).

    Returns:
        One row, or none if no output changes or the model rejects the batch.
    """
    row_count = min(len(inputs), SCREENED_TABLE_ROWS, model.get_batch_size(inputs[0].nbytes) // 4)
    if row_count < 2:  # a single row is its own maximum
        return inputs[:0]
    row_indices = np.arange(row_count) * len(inputs) // row_count
    maxima = np.tile(np.fmax.reduce(inputs), (3 * row_count, 1))
    if (unconverted := try_call(model, np.concatenate([maxima, inputs[row_indices]]))) is None:
        return inputs[:0]
    actual = model.finalize_outputs(unconverted[len(maxima) :])
    return inputs[row_indices[_find_changed_rows(actual, outputs[row_indices], outputs)[:1]]]


def is_custom_table_model(model: ModelAdapter) -> bool:
    """Return whether the model takes a table, and may transform it in any way."""
    return model.codec.kind == "table" and model.has_custom_code


def needs_zero_row(model: ModelAdapter) -> bool:
    """Return whether there are too few real rows to form batches of different statistics."""
    min_row_count = {"table": MIN_RANGE_ROWS, "text": 0}.get(model.codec.kind, 2)
    return len(model.config.probe_inputs) < min_row_count


def _select_screened_rows(outputs: FloatArray, max_count: int) -> IntArray:
    """Select the first row and others, but not the extremes, so that batch statistics differ."""
    stride = int(np.ceil(len(outputs) / max_count))
    other_indices = 1 + np.argsort(outputs[1:, -1])[-2:0:-stride]
    return np.concatenate([[0], other_indices])[:max_count]


def _find_changed_rows(actual: FloatArray, expected: FloatArray, reference: FloatArray) -> IntArray:
    """Return the rows that differ on the scale of the outputs `reference`, by decreasing change."""
    relative_error = 1e-6 if is_representable(reference, np.float32) else 1e-9
    tolerance = REPEAT_TOLERANCE * np.ptp(reference) + relative_error * np.abs(reference).max()
    changes = np.abs(actual - expected).max(axis=1)
    return np.argsort(-changes, kind="stable")[: (changes > tolerance).sum()]
