"""Arrays that are too large for memory, which are mapped from temporary files.

Only a dataset's rows start out spooled. What is computed from all of them is computed in row
blocks and spooled in turn. For any other array, these functions treat it as a single block.
"""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any
from weakref import WeakKeyDictionary

import numpy as np

from xaudit.arrays import IntArray, is_tensor, iter_slices
from xaudit.errors import InputError

MAX_BUFFERED_BYTES = 2**28
MAX_BLOCK_BYTES = 2**25

_mapped_addresses: WeakKeyDictionary[mmap.mmap, range] = WeakKeyDictionary()


class RowSpool:
    """Concatenates row blocks of one shape and dtype, in a file once they exceed the buffer.

    The file has no name, so the system deletes it with its last array, even after a kill.
    """

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._empty_block = np.empty(0)
        self.row_count = 0
        self.byte_count = 0

    def append(self, block: np.ndarray) -> None:
        """Copy a numeric block of shape (block_row_count, ...) to the end."""
        self._empty_block = np.empty_like(block[:0])
        self._blocks.append(np.array(block, order="C"))
        self.row_count += len(block)
        self.byte_count += block.nbytes
        if self.byte_count > MAX_BUFFERED_BYTES:
            self._write_blocks()

    def to_array(self) -> np.ndarray:
        """Return all rows, and close the spool."""
        if self._file is None:
            return np.concatenate(self._blocks)
        with self._file:
            mapping = mmap.mmap(self._file.fileno(), self.byte_count)
        array = np.frombuffer(mapping, self._empty_block.dtype)
        _mapped_addresses[mapping] = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        return array.reshape(self.row_count, *self._empty_block.shape[1:])

    def _write_blocks(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.writelines(block.data for block in self._blocks)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Can't write {self.byte_count:,} bytes of rows to {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a directory with more space, or pass fewer rows."
            ) from error
        self._blocks.clear()

    def __del__(self) -> None:
        if self._file is not None:  # after an error, the spool is never converted
            self._file.close()


def is_spooled(data: Any) -> bool:
    """Return whether `data` is an array or tensor of several row blocks in a spool's file."""
    if not _mapped_addresses or not (isinstance(data, np.ndarray) or is_tensor(data)):
        return False
    if data.nbytes <= MAX_BLOCK_BYTES or len(data) == 1:
        return False
    address = data.data_ptr() if is_tensor(data) else data.ctypes.data
    return any(address in addresses for addresses in _mapped_addresses.copy().values())


def release_pages() -> None:
    """Remove the spools' pages from the process's resident memory. Their content is unchanged."""
    if _mapped_addresses and hasattr(mmap, "MADV_DONTNEED"):  # Windows trims them by itself
        for mapping in _mapped_addresses.copy():
            mapping.madvise(mmap.MADV_DONTNEED)


def iter_block_slices(array: np.ndarray) -> Iterator[slice]:
    """Yield the slices of a spooled array's row blocks, releasing each one's pages after use."""
    for row_slice in iter_slices(len(array), MAX_BLOCK_BYTES // array[0].nbytes):
        yield row_slice
        release_pages()


def iter_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the row blocks of a spooled array, or else the whole array."""
    if not is_spooled(array):
        return iter([array])
    return (array[row_slice] for row_slice in iter_block_slices(array))


def iter_selected_blocks(array: np.ndarray, row_indices: IntArray) -> Iterator[np.ndarray]:
    """Yield `array[row_indices]`, in row blocks if the array is spooled."""
    block_row_count = MAX_BLOCK_BYTES // array[0].nbytes if is_spooled(array) else len(row_indices)
    for batch in iter_slices(len(row_indices), block_row_count):
        yield array[row_indices[batch]]
        release_pages()


def concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate row blocks through a `RowSpool`."""
    spool = RowSpool()
    for block in blocks:
        spool.append(block)
    return spool.to_array()


def map_blocks(function: Callable[[np.ndarray], Any], array: np.ndarray) -> np.ndarray:
    """Return `function(array)`, for a function that maps each row to one row of its result."""
    if not is_spooled(array):
        return function(array)
    return concatenate_blocks(map(function, iter_blocks(array)))


def compute_mean(array: np.ndarray, axes: tuple[int, ...], dtype: Any = None) -> np.ndarray:
    """Return `array.mean(axes, dtype)`, for `axes` that include the first."""
    if not is_spooled(array):
        return array.mean(axes, dtype)
    total = sum(block.sum(axes, float) for block in iter_blocks(array))
    return np.asarray(total / (array.size / np.size(total)), dtype or array.dtype)


def find_nonfinite_rows(array: np.ndarray) -> IntArray:
    """Return the indices of the rows that hold a NaN or an infinity."""
    row_axes = tuple(range(1, array.ndim))
    return np.flatnonzero(map_blocks(lambda block: ~np.isfinite(block).all(row_axes), array))
