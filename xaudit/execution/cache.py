"""The disk cache of finished work units, from which an interrupted audit resumes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

from xaudit.errors import InputError
from xaudit.execution.external_access import AccessRecord, compute_file_hash, get_current_record
from xaudit.results.explanation import Explanation
from xaudit.serialization.archive import (
    CACHE_DIRECTORY_NAME,
    CACHE_MARKER_NAME,
    check_output_directory,
    read_archive,
    write_archive,
)
from xaudit.serialization.atomic import TEMPORARY_PREFIX

_MANIFEST_KEY = "files"
_PRIVATE_SUFFIX = ".private"  # of the key of a result that may contain training rows


class CacheWriteError(BaseException):
    """Raised when the disk refuses a write. Handlers of `Exception` would blame the method."""


class ResultCache:
    """Results of work units by key, one archive each, under `output_directory`.

    A manifest lists the files that had been read when the results were computed. If one of them
    has changed, or the model has read another, all results are deleted on opening.
    """

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory / CACHE_DIRECTORY_NAME
        self._record = get_current_record() or AccessRecord(output_directory)
        self._manifest_lock = Lock()
        self._manifest: dict[str, str] = self.read_result(_MANIFEST_KEY) or {}
        if self._is_outdated():
            manifest_path = self._get_path(_MANIFEST_KEY)
            # The manifest goes last, so that an interrupted deletion is completed by the next run.
            for path in sorted(self._directory.glob("*.zip"), key=manifest_path.__eq__):
                path.unlink()
            self._manifest = {}

    @property
    def unhashed_sources(self) -> set[str]:
        """What this run has read that a later one can't compare, such as "a subprocess"."""
        return self._record.unhashed_sources

    def read_result(self, key: str) -> Any | None:
        """Return the result stored under `key`, or None if it is missing or damaged."""
        private_path = self._get_path(key + _PRIVATE_SUFFIX)
        try:
            return read_archive(private_path if private_path.exists() else self._get_path(key))
        except InputError:
            return None

    def write_result(self, key: str, result: object) -> None:
        """Store `result` under `key`. It is skipped if it can't be serialized or verified."""
        if self.unhashed_sources:  # results from before the first such read don't depend on it
            return
        with self._manifest_lock:
            manifest = self._record.get_existing_hashes() | self._manifest
            if manifest != self._manifest:
                self._write_archive(_MANIFEST_KEY, manifest)
                self._manifest = manifest
        self._write_archive(key + _PRIVATE_SUFFIX if _may_contain_rows(result) else key, result)

    def delete_private_results(self) -> None:
        """Delete the results that may contain training rows, also those of interrupted runs."""
        for pattern in (f"*{_PRIVATE_SUFFIX}.zip", f"{TEMPORARY_PREFIX}*"):
            for path in self._directory.glob(pattern):
                path.unlink(missing_ok=True)

    def _is_outdated(self) -> bool:
        """Return whether the manifest is damaged, lacks a file of this run or has a changed one."""
        current_hashes = self._record.get_existing_hashes()
        if not current_hashes.keys() <= self._manifest.keys():
            return True
        if not self._manifest:
            return self._get_path(_MANIFEST_KEY).exists()
        return any(
            (current_hashes.get(path) or compute_file_hash(path)) != file_hash
            for path, file_hash in self._manifest.items()
        )

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{key}.zip"

    def _write_archive(self, key: str, value: object) -> None:
        try:
            write_archive(self._get_path(key), value, "work")
        except InputError as error:
            if isinstance(error.__cause__, OSError):
                raise CacheWriteError(str(error)) from error


def _may_contain_rows(result: object) -> bool:
    """Return whether a result has input values: counterfactuals, rules, examples or its rows."""
    if isinstance(result, tuple | list):
        return any(map(_may_contain_rows, result))
    if not isinstance(result, Explanation):
        return False
    has_only_scores = result.kind in ("attribution", "summary", "neuron") and result.data is None
    # An option such as a baseline may be a training row.
    return not has_only_scores or any(
        getattr(value, "shape", ()) or (isinstance(value, list | Mapping) and value)
        for value in result.settings.values()
    )


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the operating system releases if the process dies.

    Args:
        output_directory: The directory of an audit. It is created if missing.

    Raises:
        InputError: If the directory is locked, isn't writable or holds unrelated files.
    """
    from filelock import FileLock, Timeout

    check_output_directory(output_directory, "audit")
    cache_directory = output_directory / CACHE_DIRECTORY_NAME
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        (cache_directory / CACHE_MARKER_NAME).touch()
        lock_path = (cache_directory / "lock").resolve()
        lock = FileLock(lock_path, timeout=0, is_singleton=True).acquire()
    except Timeout:
        raise InputError(
            f"Another audit is writing to {output_directory}. "
            "Wait for it to finish, or pass another directory as out=."
        ) from None
    except OSError as error:
        raise InputError(
            f"Can't write to {output_directory}: {error.strerror}. "
            "Pass a writable directory as out=."
        ) from error
    with lock:
        yield
