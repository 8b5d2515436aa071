"""Validation of what a user's model returns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError

PROBABILITY_TOLERANCE = 1e-6


def call_user_function(function: Callable[[Any], Any], batch: Any) -> Any:
    """Call a model on a batch, and report its failure as an `InputError`."""
    try:
        with np.errstate(all="ignore"):  # `call_checked` reports non-finite outputs
            return function(batch)
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"The model failed on the rows: {type(error).__name__}: {error}"
        ) from error


def add_negative_class(scores: FloatArray, row_sum: float) -> FloatArray:
    """Expand the positive class's (row_count,) scores to two columns that sum to `row_sum`."""
    return np.column_stack([row_sum - scores, scores])


def are_probabilities(outputs: FloatArray) -> bool:
    """Return whether no output is outside [0, 1], up to rounding."""
    return not (np.abs(outputs - 0.5) > 0.5 + PROBABILITY_TOLERANCE).any()


def is_representable(values: FloatArray, dtype: type) -> bool:
    """Return whether casting to `dtype` leaves every value unchanged."""
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype), values)


def call_checked(function: Callable[[Any], Any], batch: Any) -> FloatArray:
    """Call a model and check that it returns finite numbers for every row.

    Args:
        function: The model.
        batch: Its input, with rows on the first axis.

    Returns:
        float64 outputs of shape (row_count, column_count).
    """
    returned = call_user_function(function, batch)
    try:
        outputs = to_numpy(returned).astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The model must return numbers, not labels, but its {type(returned).__name__} isn't "
            f"numeric ({error}). Return one value per row, or one score per class."
        ) from error
    if len(batch) == 1 and outputs.ndim < 2:  # the model may have squeezed its output
        outputs = outputs.reshape(1, -1)
    if outputs.ndim not in (1, 2) or len(outputs) != len(batch) or not outputs.size:
        raise InputError(
            f"The model returned shape {outputs.shape} for {len(batch)} rows. "
            f"It must return ({len(batch)},) or ({len(batch)}, classes), unless target is a "
            "function that reduces its outputs to one score per row."
        )
    if not np.isfinite(outputs).all():
        raise InputError(
            "The model returned NaN or infinity. It must give a finite output for the rows given "
            "and for mixtures of them; impute missing values inside the model."
        )
    return outputs.reshape(len(batch), -1)
