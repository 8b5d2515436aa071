"""Building an executor from the user's arguments."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from xaudit.errors import InputError
from xaudit.execution.cache import CacheWriteError, ResultCache, lock_output_directory
from xaudit.execution.executor import Executor


@contextmanager
def open_executor(
    output_directory: str | os.PathLike[str] | None, process_count: int | None, client: Any
) -> Iterator[Executor]:
    """Open an executor, and release its lock, temporary files and connection on exit.

    After an exit without an exception, the cache holds no result that may contain training rows.

    Args:
        output_directory: The directory to lock and cache results in, or None for no cache.
        process_count: The number of local worker processes, or None.
        client: A `dask.distributed.Client`, a scheduler's address, or None.
    """
    with ExitStack() as exit_stack:
        cache = pool = None
        if output_directory is not None:
            exit_stack.enter_context(lock_output_directory(Path(output_directory)))
            cache = ResultCache(Path(output_directory))
        if process_count is not None or client is not None:
            from xaudit.execution.processes import ProcessPool

            pool = ProcessPool(process_count, client, exit_stack)
        try:
            yield Executor(pool, cache)
        except CacheWriteError as error:
            raise InputError(
                f"{error} Finished units are cached. Free some disk space, and run the same audit "
                "to resume."
            ) from None
        if cache is not None:
            cache.delete_private_results()
