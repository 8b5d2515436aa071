"""Running work units in other processes through joblib."""

import secrets
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakKeyDictionary

import joblib

from xaudit.errors import InputError
from xaudit.execution.cluster import PayloadLostError, ScatteredPayload
from xaudit.execution.external_access import get_current_record, open_record
from xaudit.execution.pickling import dump_payload, load_payload, make_error_picklable
from xaudit.execution.progress import collect_with_eta
from xaudit.execution.shared import SharedResource
from xaudit.execution.sklearn_config import apply_sklearn_overrides, get_sklearn_overrides
from xaudit.execution.threads import WorkUnit, limit_to_one_thread
from xaudit.optional import import_optional
from xaudit.validation import check_integer

_MAX_ATTEMPTS = 3

_serial_lock = threading.Lock()  # in a worker process, held by units that aren't thread-safe


class ProcessPool:
    """Local worker processes or a Dask cluster.

    Args:
        process_count: The number of local processes, or None if `client` is passed.
        client: A `dask.distributed.Client`, a scheduler's address, or None.
        exit_stack: Receives the cleanup of the temporary directory or the connection.
    """

    def __init__(self, process_count: int | None, client: Any, exit_stack: ExitStack) -> None:
        if process_count is not None and client is not None:
            raise InputError(
                f"Got processes={process_count!r} and client={client!r}. "
                "Pass processes= or client=, not both."
            )
        self._record = get_current_record()
        self._tokens: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._handles: dict[str, Any] = {}  # by token: a path or a Dask future
        self._client = _connect_client(client, exit_stack) if isinstance(client, str) else client
        if client is None:
            check_integer("processes", process_count)
            self._directory = Path(exit_stack.enter_context(TemporaryDirectory(prefix="xaudit-")))
            self._joblib_options: dict[str, Any] = {"backend": "loky", "n_jobs": process_count}
        elif hasattr(self._client, "scatter"):
            self._joblib_options = {"backend": "dask", "n_jobs": -1, "client": self._client}
        else:
            raise InputError(
                "client must be a dask.distributed.Client or a scheduler's address, "
                f"but is {client!r}. For local processes, pass processes= instead."
            )

    @property
    def is_cluster(self) -> bool:
        return self._client is not None

    @property
    def slot_count(self) -> int:
        if self._client is None:
            return self._joblib_options["n_jobs"]
        # With one slot, as while a worker restarts, joblib would run the units in this process.
        return max(2, sum(self._client.nthreads().values()))

    def run_units(
        self,
        function: Callable[..., Any],
        units: Mapping[int, WorkUnit],
        is_thread_safe: bool,
        store_result: Callable[[int, Any], None],
    ) -> None:
        """Call `function(*unit)` for each unit, and `store_result(index, result)` as it ends."""

        def store_outcome(indexed_outcome: tuple[int, Any]) -> None:
            index, outcome = indexed_outcome
            if isinstance(outcome, Exception):
                raise outcome
            store_result(index, outcome)

        outcomes = self._iter_outcomes(function, units, is_thread_safe)
        collect_with_eta(map(store_outcome, outcomes), len(units), self.slot_count)

    def _iter_outcomes(
        self, function: Callable[..., Any], units: Mapping[int, WorkUnit], is_thread_safe: bool
    ) -> Iterator[tuple[int, Any]]:
        """Yield each unit's index with its result or exception, retrying after a worker dies."""
        pending_units = dict(units)
        for _ in range(_MAX_ATTEMPTS):
            # joblib would consume a generator on Dask's event loop, where scatter deadlocks.
            calls = [
                joblib.delayed(_run_unit)(index, is_thread_safe, *self._pack_unit(function, unit))
                for index, unit in pending_units.items()
            ]
            try:
                for index, outcome, accesses in self._build_parallel()(calls):
                    if self._record is not None and accesses is not None:
                        self._record.merge_remote(*accesses)
                    del pending_units[index]
                    yield index, outcome
                return
            except Exception as error:  # a unit's exception is returned, so this is the backend's
                backend_error = error
                self._handles.clear()
        raise RuntimeError(
            f"Worker processes failed in all {_MAX_ATTEMPTS} attempts: {backend_error}"
        ) from backend_error

    def _build_parallel(self) -> joblib.Parallel:
        with joblib.parallel_config(**self._joblib_options) as config:
            if self._client is not None:
                slot_count = self.slot_count
                config["backend"].effective_n_jobs = lambda n_jobs: slot_count
            return joblib.Parallel(return_as="generator_unordered", batch_size=1)

    def _pack_unit(
        self, function: Callable[..., Any], unit: WorkUnit
    ) -> tuple[bytes, list[str], list[Any]]:
        """Return the pickled call, and the tokens and handles of the resources that it uses."""
        handles: dict[str, Any] = {}

        def get_token(value: object) -> str | None:
            is_sent_once = isinstance(value, SharedResource) and value.is_sent_once
            if not is_sent_once and value is not function:
                return None
            token = self._tokens.setdefault(value, secrets.token_hex(12))
            is_lost = getattr(self._handles.get(token), "status", "finished") != "finished"
            if token not in self._handles or is_lost:
                self._handles[token] = self._send_payload(token, dump_payload(value))
            handle = self._handles[token]
            handles[token] = handle if self._client is None else ScatteredPayload(handle.key)
            return token

        output_directory = self._record and self._record.output_directory
        call = (function, unit, get_sklearn_overrides(), output_directory)
        payload = dump_payload(call, get_token)
        return payload, list(handles), list(handles.values())

    def _send_payload(self, token: str, payload: bytes) -> Any:
        """Make `payload` available to all workers, and return its handle."""
        if self._client is not None:
            return self._client.scatter(payload, hash=False)
        path = self._directory / token
        path.write_bytes(payload)
        return path


def _run_unit(
    index: int, is_thread_safe: bool, payload: bytes, tokens: list[str], resources: list[Any]
) -> tuple[int, Any, tuple[dict[str, str], set[str]] | None]:
    """Run one unit in a worker process.

    Returns:
        `index`, the result or the exception, and if the audit has a cache, what the unit read.
    """
    try:
        resources_by_token = dict(zip(tokens, resources, strict=True))
        function, unit, sklearn_overrides, directory = load_payload(payload, resources_by_token)
        with ExitStack() as exit_stack:
            if not is_thread_safe:  # user code, whose prints must not corrupt the caller's stdout
                exit_stack.enter_context(_serial_lock)
                exit_stack.enter_context(redirect_stdout(sys.stderr))
            exit_stack.enter_context(limit_to_one_thread())
            exit_stack.enter_context(apply_sklearn_overrides(sklearn_overrides))
            if directory is None:
                return index, function(*unit), None
            record = exit_stack.enter_context(open_record(directory))
            result = function(*unit)
            return index, result, (record.get_existing_hashes(), record.unhashed_sources)
    except PayloadLostError:
        raise  # not the unit's error, so it is retried
    except Exception as error:
        return index, make_error_picklable(error), None


def _connect_client(address: str, exit_stack: ExitStack) -> Any:
    distributed = import_optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
        return exit_stack.enter_context(client)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at client={address!r} ({error}). "
            "Pass the address of a running scheduler."
        ) from error
