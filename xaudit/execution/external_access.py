"""Recording what an audit reads from outside the process, which no hash of an object covers.

A change to a file invalidates the cache. Other sources, such as a service, can't be compared later.
"""

import hashlib
import os
import site
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from xaudit.execution.hashing import INSTALL_DIRECTORIES

# Installed code is hashed by version, and the system's pseudo-files change constantly.
_IGNORED_PREFIXES = tuple(
    f"{directory}{os.sep}"
    for directory in (
        *INSTALL_DIRECTORIES,
        *site.getsitepackages(),
        Path(__file__).parent.parent,
        *("/dev", "/proc", "/sys"),
    )
)

_SOURCES_BY_EVENT = {
    **dict.fromkeys(
        ("socket.connect", "socket.sendto", "socket.sendmsg", "http.client.send"),
        "a network connection",
    ),
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"),
        "a subprocess",
    ),
    "sqlite3.connect": "an SQLite database",
    "ctypes.dlopen": "a native library",
}
# These start workers, inspect the machine or compile code, none of which is a model's state.
_INFRASTRUCTURE_PACKAGES = {
    *("joblib", "threadpoolctl", "distributed", "tornado", "numba", "llvmlite", "torch", "triton"),
    *("ipykernel", "IPython"),
}

_active_records: list[
    AccessRecord
] = []  # of all running audits, since any thread may read for them
_current_record: ContextVar[AccessRecord | None] = ContextVar("access_record", default=None)
_thread_state = threading.local()


class AccessRecord:
    """What Python code in this process read from outside it during one audit.

    Args:
        output_directory: The audit's directory, whose files are ignored.

    Attributes:
        hashes: Each file's hash when it was first opened, by the path that it was opened with.
        unhashed_sources: The other kinds of source, such as "a subprocess".
    """

    def __init__(self, output_directory: str | os.PathLike[str]) -> None:
        self.hashes: dict[str, str] = {}
        self.unhashed_sources: set[str] = set()
        self.output_directory = output_directory
        output_prefix = os.path.join(os.path.abspath(output_directory), "")
        self._ignored_prefixes = (*_IGNORED_PREFIXES, output_prefix)

    def add_file(self, path: str) -> None:
        """Hash the file at `path`, unless it is already recorded, ignored or unreadable."""
        if path in self.hashes or os.path.abspath(path).startswith(self._ignored_prefixes):
            return
        if file_hash := compute_file_hash(path):
            self.hashes[path] = file_hash
        with suppress(OSError, ValueError):
            if stat.S_ISFIFO(os.stat(path).st_mode):
                self.unhashed_sources.add("a named pipe")

    def merge_remote(self, hashes: dict[str, str], unhashed_sources: set[str]) -> None:
        """Add the attributes of a worker process's record."""
        self.unhashed_sources |= unhashed_sources
        for path, file_hash in hashes.items():
            self.add_file(path)
            if self.hashes.get(path) != file_hash:
                self.unhashed_sources.add("a file that only a worker has")

    def get_existing_hashes(self) -> dict[str, str]:
        """Return `hashes` without the temporary files, which no longer exist."""
        return {path: value for path, value in self.hashes.copy().items() if os.path.exists(path)}


def record_accesses[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Record what is read during each call of `function` that has the keyword argument `out`."""

    @wraps(function)
    def call_recorded(*args: Any, **kwargs: Any) -> Result:
        if kwargs.get("out") is None:
            return function(*args, **kwargs)
        with open_record(kwargs["out"]) as record, _current_record.set(record):
            return function(*args, **kwargs)

    return call_recorded


@contextmanager
def collect_file_hashes() -> Iterator[dict[str, str]]:
    """Yield a dict that receives the hashes of the files that an audit reads within the block."""
    audit_record = _current_record.get()
    if audit_record is None:
        yield {}
        return
    with open_record(audit_record.output_directory) as record:
        yield record.hashes


def get_current_record() -> AccessRecord | None:
    """Return the running audit's live record, or None outside of an audit with `out`."""
    return _current_record.get()


def compute_file_hash(path: str) -> str | None:
    """Return the SHA-256 of a regular file, or None if `path` isn't a readable one."""
    if not os.path.isfile(path):  # reading a pipe would consume its data
        return None
    _thread_state.is_hashing = True
    try:
        with open(path, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None
    finally:
        _thread_state.is_hashing = False


@contextmanager
def open_record(output_directory: str | os.PathLike[str]) -> Iterator[AccessRecord]:
    """Yield a record of what any thread reads within the block, outside `output_directory`."""
    _install_hook()
    record = AccessRecord(output_directory)
    _active_records.append(record)
    try:
        yield record
    finally:
        _active_records.remove(record)


@cache
def _install_hook() -> None:
    sys.addaudithook(_handle_event)  # it can't be removed, and is idle between audits


def _handle_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active_records:
        return
    if event == "open" and not getattr(_thread_state, "is_hashing", False):
        _record_open(arguments[0], arguments[2])
    elif event in _SOURCES_BY_EVENT and not _is_infrastructure(sys._getframe().f_back):
        for record in list(_active_records):
            record.unhashed_sources.add(_SOURCES_BY_EVENT[event])


def _is_infrastructure(frame: FrameType | None) -> bool:
    """Return whether an event in `frame` comes from a library's import or from running workers."""
    package_names: list[str] = []
    while frame is not None:
        package_name = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package_name == "xaudit":  # the frames beyond it started the audit
            return not package_names or package_names[0] in _INFRASTRUCTURE_PACKAGES
        is_installed = frame.f_code.co_filename.startswith(_IGNORED_PREFIXES)
        if is_installed and frame.f_code.co_name == "<module>" and package_name != "__main__":
            return True
        if package_name not in sys.stdlib_module_names:
            package_names.append(package_name)
        frame = frame.f_back
    return bool(package_names) and package_names[0] in _INFRASTRUCTURE_PACKAGES


def _record_open(file: Any, flags: int) -> None:
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_TRUNC):
        return
    path = os.fsdecode(file)
    if path.endswith(".pyc"):  # bytecode is rewritten only after its source has changed
        with suppress(ValueError):
            path = source_from_cache(path)
    for record in list(_active_records):
        record.add_file(path)
