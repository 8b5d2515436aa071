"""Size limits, decompression and error translation for all file readers."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

from xaudit.data import limits
from xaudit.errors import InputError

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@contextmanager
def guard_read(path: Path | str, format_name: str) -> Iterator[None]:
    """Check the size limits of a file, and convert library-specific read errors to InputError."""
    try:
        if isinstance(path, Path):
            limits.check_file_size(path)
            check_decompressed_size(path, _measure_decompressed_size(path))
        yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"Can't read {path} as {format_name}: {cause}") from error


def check_decompressed_size(path: Path, byte_count: int) -> None:
    """Raise InputError if `byte_count` exceeds the file size limit."""
    if byte_count > limits.MAX_FILE_BYTES:
        raise InputError(
            f"{path} decompresses to at least {byte_count:,} bytes, more than the limit of "
            f"{limits.MAX_FILE_BYTES:,}. Pass a sample of its rows."
        )


def read_decompressed(path: Path) -> bytes:
    """Read an uncompressed file, a compressed file or the only member of a zip archive."""
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with _DECOMPRESSORS.get(suffix, open)(path, "rb") as stream:
            return stream.read()
    with ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and not member.filename.startswith("__MACOSX/")
        ]
        if len(members) != 1:
            raise InputError(
                f"{path} contains {len(members)} files, but one is expected. "
                "Extract the table first."
            )
        return archive.read(members[0])


def _measure_decompressed_size(path: Path) -> int:
    """Count decompressed bytes in constant memory, stopping one byte past the limit."""
    if open_compressed := _DECOMPRESSORS.get(path.suffix.lower()):
        with open_compressed(path, "rb") as stream:
            return stream.seek(limits.MAX_FILE_BYTES + 1)
    if is_zipfile(path):  # includes xlsx, npz, skops and torch files
        with ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    return 0
