"""Input size limits. They are checked on shapes, before any data is copied."""

from math import prod
from pathlib import Path
from typing import Any

from xaudit.errors import InputError
from xaudit.spooling import is_spooled

MAX_ROWS = 10_000_000
MAX_COLUMNS = 100_000
MAX_ELEMENTS = 500_000_000  # per input, including the zeros of a sparse matrix
MAX_ELEMENTS_PER_ROW = 4096 * 4096 * 3  # per image or series
MAX_CHARACTERS = 200_000  # per text
MAX_FILE_BYTES = 4 * 2**30
MAX_STREAMED_BYTES = 2**35  # per torch dataset; it ends an infinite one


def check_input_size(data: Any, name: str) -> None:
    """Raise `InputError` if the shape of `data`, or a text in it, exceeds a limit.

    Args:
        data: User input in any supported container.
        name: Parameter or file name for the error message.
    """
    shape = _infer_shape(data)
    if len(shape) > 2 and is_spooled(data):  # images and series are then never all in memory
        shape = (1, *shape[1:])
    check_shape_limits(shape, name)
    if len(shape) == 1 and getattr(getattr(data, "dtype", None), "kind", "O") in "OUT":
        max_length = max((len(text) for text in data if isinstance(text, str)), default=0)
        _check_limit(max_length, MAX_CHARACTERS, f"A text in {name}", "characters", "Split it.")


def check_shape_limits(shape: tuple[int, ...], name: str) -> None:
    """Raise `InputError` if `shape` exceeds a limit.

    Args:
        shape: Shape of an input, with rows on the first axis.
        name: Parameter or file name for the error message.
    """
    _check_limit(shape[0] if shape else 0, MAX_ROWS, name, "rows", "Pass a sample of them.")
    if len(shape) == 2:
        _check_limit(shape[1], MAX_COLUMNS, name, "columns", "Select the features first.")
    _check_limit(
        prod(shape[1:]), MAX_ELEMENTS_PER_ROW, f"A row of {name}", "elements", "Downsample it."
    )
    _check_limit(prod(shape), MAX_ELEMENTS, name, "elements", "Pass fewer rows.")


def check_stream_size(row_count: int, byte_count: int, name: str) -> None:
    """Raise `InputError` if the rows that were read so far from a dataset exceed a limit."""
    subject = f"The stream of {name}"
    _check_limit(row_count, MAX_ROWS, subject, "rows", "Pass a subset of them.")
    _check_limit(byte_count, MAX_STREAMED_BYTES, subject, "bytes", "Pass a subset of its rows.")


def check_file_size(path: Path) -> None:
    """Raise `InputError` if the file at `path` exceeds `MAX_FILE_BYTES`."""
    byte_count = path.stat().st_size
    _check_limit(byte_count, MAX_FILE_BYTES, str(path), "bytes", "Pass a sample of its rows.")


def _infer_shape(data: Any) -> tuple[int, ...]:
    """Infer the shape without copying; the first item of a sequence represents all of them."""
    if hasattr(data, "getbands"):  # a PIL image
        return (*data.size, len(data.getbands()))
    if isinstance(data, list | tuple):
        return (len(data), *(_infer_shape(data[0]) if data else ()))
    return tuple(getattr(data, "shape", ()))


def _check_limit(count: int, limit: int, subject: str, unit: str, remedy: str) -> None:
    if count > limit:
        raise InputError(f"{subject} has {count:,} {unit}; the limit is {limit:,}. {remedy}")
