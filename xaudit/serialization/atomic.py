"""Atomic file replacement: readers see the old content or the new, never a partial write."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xaudit.errors import InputError

TEMPORARY_PREFIX = ".xaudit-unfinished-"


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block exits without an exception.

    Args:
        path: Destination file. Missing parent directories are created.

    Yields:
        A binary stream to write to.

    Raises:
        InputError: If writing fails. Its `__cause__` is the `OSError`.
    """
    temporary_path = path.parent / f"{TEMPORARY_PREFIX}{secrets.token_hex(6)}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("xb") as stream:
            if path.is_file():
                shutil.copymode(path, temporary_path)  # preserves restrictive permissions
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
