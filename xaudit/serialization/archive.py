"""The output directory and its zip archive, whose checksums detect corruption."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path
from types import UnionType
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np

from xaudit.errors import InputError
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation
from xaudit.serialization.atomic import TEMPORARY_PREFIX, open_atomic
from xaudit.serialization.decoder import Decoder, NewerFormatError
from xaudit.serialization.encoder import Encoder
from xaudit.version import __version__

ARCHIVE_NAME = "xaudit.zip"
CACHE_DIRECTORY_NAME = "work"  # holds completed work units, which are outside the saved format
CACHE_MARKER_NAME = "kept-by-xaudit"
FORMAT_VERSION = 1

_ARCHIVE_ERRORS = (BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_CONTENT_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)
_CORRUPTION_ERRORS = _ARCHIVE_ERRORS + _CONTENT_ERRORS


def save(result: AuditResult | Explanation, directory: str | os.PathLike[str]) -> None:
    """Save an audit or an explanation.

    Args:
        result: The result to save.
        directory: A new or empty directory, or one with a saved result of the same type. That
            result is replaced, and other files are not modified.
    """
    content_type = "audit" if isinstance(result, AuditResult) else "explanation"
    check_output_directory(Path(directory), content_type)
    write_archive(Path(directory, ARCHIVE_NAME), result, content_type)


def load(directory: str | os.PathLike[str]) -> Any:
    """Load a saved audit or explanation. No code from the file is executed.

    Args:
        directory: The directory that it was saved to, or the `xaudit.zip` in it.

    Returns:
        The `AuditResult` or `Explanation`.

    Raises:
        InputError: If the archive is missing, corrupt or in a newer format.
    """
    return read_archive(Path(directory), AuditResult | Explanation)


def write_archive(path: Path, value: object, content_type: str) -> None:
    """Encode a value and write it atomically as a zip archive.

    Args:
        path: Destination file.
        value: Any value that `Encoder` supports.
        content_type: Stored in the header: "audit", "explanation", or "work" for a cache entry.
    """
    encoder = Encoder()
    content = json.dumps(encoder.encode_value(value), allow_nan=False, separators=(",", ":"))
    header = {
        "format": "xaudit",
        "version": FORMAT_VERSION,
        "holds": content_type,
        "by": __version__,
    }
    with (
        open_atomic(path) as stream,
        ZipFile(stream, "w", ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr("format.json", json.dumps(header))
        archive.writestr("content.json", content)
        for member_name, array in encoder.arrays.items():
            with archive.open(member_name, "w", force_zip64=array.nbytes > 2**30) as member:
                np.save(member, array, allow_pickle=False)


def read_archive(path: Path, expected_type: type | UnionType = object) -> Any:
    """Read and decode a zip archive.

    Args:
        path: The archive, or a directory that contains `ARCHIVE_NAME`.
        expected_type: A value of any other type is reported as corruption.

    Returns:
        The decoded value.
    """
    with _open_archive(path) as (archive, _):

        @cache
        def read_array(member_name: str) -> np.ndarray:
            # The checksum is verified only when a member is read to its end.
            return np.load(BytesIO(archive.read(member_name)), allow_pickle=False)

        value = Decoder(read_array).decode_node(json.loads(archive.read("content.json")))
        if not isinstance(value, expected_type):
            raise TypeError(f"it holds a {type(value).__name__}, not an audit or an explanation")
        return value


def check_output_directory(directory: Path, content_type: str) -> None:
    """Raise `InputError` unless a result can be saved without overwriting unrelated data.

    Args:
        directory: The output directory, which need not exist.
        content_type: "audit" or "explanation".
    """
    if (directory / ARCHIVE_NAME).exists():
        with _open_archive(directory) as (_, saved_type):
            pass  # raising in this block would be reported as corruption
        if saved_type != content_type:
            raise InputError(
                f"{directory} holds a saved {saved_type}. "
                f"Save the {content_type} to another directory."
            )
    elif directory.is_dir():
        if not all(map(_is_created_by_xaudit, directory.iterdir())):
            raise InputError(
                f"{directory} has other files and isn't a saved {content_type}, so it was not "
                "modified. Choose a new or empty directory."
            )
    else:
        existing_path = next(path for path in (directory, *directory.parents) if path.exists())
        if existing_path.is_file():
            raise InputError(f"{existing_path} is a file. Choose a new or empty directory.")


def _is_created_by_xaudit(path: Path) -> bool:
    """Return whether `path` is the cache directory or a temporary file of `open_atomic`."""
    if path.name == CACHE_DIRECTORY_NAME and path.is_dir():
        return (path / CACHE_MARKER_NAME).exists() or not any(path.iterdir())
    return path.name.startswith(TEMPORARY_PREFIX)


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[ZipFile, str]]:
    """Yield the archive and its content type, and convert read errors to `InputError`."""
    archive_path = path if path.is_file() else path / ARCHIVE_NAME
    if not archive_path.is_file():
        reason = f"it has no {ARCHIVE_NAME}" if path.exists() else "there is no such directory"
        raise InputError(f"{path} isn't a saved audit or explanation: {reason}.")
    try:
        with ZipFile(archive_path) as archive:
            header = json.loads(archive.read("format.json"))
            if header["format"] != "xaudit" or header["version"] < 1:
                raise ValueError("format.json names another format")
            if header["version"] > FORMAT_VERSION:
                raise NewerFormatError(f"format version {header['version']}")
            yield archive, header["holds"]
    except NewerFormatError as error:
        raise InputError(
            f"{archive_path} was saved by a newer xaudit ({header.get('by')}): it uses {error}, "
            f"which xaudit {__version__} doesn't support. Upgrade xaudit to open it."
        ) from None
    except PermissionError as error:
        raise InputError(f"Can't read {archive_path}: {error.strerror}.") from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(
            f"{archive_path} is corrupt: it was damaged, or wasn't saved by xaudit "
            f"({type(error).__name__}: {error}). Restore it from a backup, or delete it and run "
            "again."
        ) from error
