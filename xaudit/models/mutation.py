"""Detection of changes that a user's method or `fit` function makes to a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import InputError, ModelChangedError
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable, HasEmbeddings
from xaudit.models.probe_calls import call_unconverted, estimate_rounding
from xaudit.models.target import OutputIndexTarget

_MAX_TABLE_ROWS = 256
_MAX_OTHER_ROWS = 2
_MAX_REPEATS = 30
_RELATIVE_TOLERANCE = 1e-6


def check_unchanged(model: ModelAdapter) -> None:
    """Raise a `ModelChangedError` if a change to the model or one of its clones was detected."""
    if model.config.change_messages:
        raise ModelChangedError(model.config.change_messages[0])


@contextmanager
def record_remote_change(model: ModelAdapter) -> Iterator[None]:
    """Record a change that the block detects in a worker process's copy of the model."""
    try:
        yield
    except ModelChangedError as error:
        model.config.change_messages.append(str(error))
        raise


@contextmanager
def detect_change(
    model: ModelAdapter, inputs: FloatArray, subject: str, remedy: str
) -> Iterator[None]:
    """Raise and record a `ModelChangedError` if the block changes the outputs or the gradients.

    Args:
        model: The model that the block can reach.
        inputs: Encoded rows to compare on besides the probe inputs: (row_count, *input_shape).
        subject: What runs in the block, as the subject of the error message.
        remedy: The last sentence of the error message.
    """
    check_unchanged(model)
    batch = inputs[:_MAX_OTHER_ROWS]
    if model.codec.kind == "table":
        batch = np.concatenate([model.config.probe_inputs, inputs[:_MAX_TABLE_ROWS]])
    batch = batch[: model.get_batch_size(batch[0].nbytes)]
    probes = {"outputs": lambda: call_unconverted(model, batch)}
    expected = {"outputs": probes["outputs"]()}
    if model.supports(Differentiable) and not model.supports(HasEmbeddings):
        # A backward hook that is left behind changes nothing else.
        target = OutputIndexTarget(np.zeros(len(batch), dtype=int))
        probes["gradients"] = lambda: model.require(Differentiable).compute_gradients(batch, target)
        with suppress(InputError):
            expected["gradients"] = probes["gradients"]()
    try:
        yield
    finally:
        for name, values in expected.items():
            if change := _describe_change(model, probes[name], values):
                message = f"{subject} changed the model in place: its {name} {change}. {remedy}"
                model.config.change_messages.append(message)
                raise ModelChangedError(message)


def _describe_change(
    model: ModelAdapter, compute_values: Callable[[], FloatArray], expected: FloatArray
) -> str | None:
    """Describe how the values differ from `expected`, or return None if only rounding does."""
    expected = np.nan_to_num(expected)
    tolerance = _RELATIVE_TOLERANCE * np.ptp(expected) + estimate_rounding(model, expected)
    min_differences = np.full(len(expected), np.inf)
    max_differences = np.zeros(len(expected))
    # Threaded rounding can flip a tree's threshold, but then the earlier value recurs.
    for _ in range(_MAX_REPEATS):
        try:
            actual = np.nan_to_num(compute_values())
        except InputError as error:
            return f"can no longer be computed ({error})"
        if actual.shape != expected.shape:
            return f"have shape {actual.shape}, but had {expected.shape}"
        differences = np.abs(actual - expected).reshape(len(expected), -1).max(axis=1)
        min_differences = np.minimum(min_differences, differences)
        max_differences = np.maximum(max_differences, differences)
        if min_differences.max() <= tolerance:
            return None
    # A row on several thresholds may not return to its earlier value within these repeats.
    has_flips = (max_differences - min_differences > tolerance).any()
    if has_flips and (min_differences > tolerance).mean() <= 0.5:
        return None
    return f"differ from before by up to {min_differences.max():.3g}"
