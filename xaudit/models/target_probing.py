"""A probe that refuses a target function whose score for a row depends on its batch."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.probe_calls import call_unconverted, estimate_rounding

_MAX_TABLE_ROWS = 16
_MAX_OTHER_ROWS = 4
_RELATIVE_TOLERANCE = 0.02  # of the scores' magnitude, for rounding that depends on the batch


def check_target_function(
    model: ModelAdapter, inputs: FloatArray, background_inputs: FloatArray | None
) -> None:
    """Raise an `InputError` if a row's score changes with its index, or with the first row.

    `check_row_function` may miss `y[range(len(y)), labels[:len(y)]]` and `y[:, y[0].argmax()]`.

    Args:
        model: The adapter of a model with a target function.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        background_inputs: Encoded background rows, if there are any.
    """
    max_count = _MAX_TABLE_ROWS if model.codec.kind == "table" else _MAX_OTHER_ROWS
    row_count = min(max_count, model.get_batch_size(inputs[0].nbytes))
    if row_count == 1:
        return
    others = inputs[1:max_count]
    if len(inputs) < max_count and background_inputs is not None and model.codec.kind != "text":
        others = background_inputs[-max_count:]
    copies = inputs[:1].repeat(min(row_count, len(inputs)), axis=0)
    copy_scores = call_unconverted(model, copies)
    pair_scores = [call_unconverted(model, np.stack([row, inputs[0]])) for row in others]
    scores = np.concatenate([copy_scores, *(pair[1:] for pair in pair_scores)])
    magnitude = np.abs(np.concatenate([copy_scores, *pair_scores])).max()
    if np.ptp(scores) > _RELATIVE_TOLERANCE * magnitude + estimate_rounding(model, scores):
        raise InputError(
            f"target scores row 0 from {scores.min():.3g} to {scores.max():.3g}, depending on its "
            "index and the other rows in a batch, but must treat all rows alike. Compute any class "
            "or position outside the function, and call explain once per row if they differ."
        )
