"""Running independent calls on a thread pool, without nested parallelism."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any

import joblib
from threadpoolctl import ThreadpoolController

from xaudit.execution.progress import collect_with_eta
from xaudit.execution.sklearn_config import apply_sklearn_overrides, get_sklearn_overrides

# The positional arguments of one call.
type WorkUnit = tuple[Any, ...]
# Called as (function, units, is_thread_safe); runs the units in other processes.
type RemoteMap = Callable[[Callable[..., Any], Sequence[WorkUnit], bool], list[Any]]

_thread_state = threading.local()
_warning_registry: dict[Any, Any] = {}


@cache
def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return int(joblib.cpu_count())


def is_worker_thread() -> bool:
    """Return whether this thread runs a unit of a pool, and so must not start threads."""
    return getattr(_thread_state, "is_worker", False)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> list[Result]:
    """Apply `function` to every item, and report the estimated remaining time.

    Args:
        function: The function to apply.
        items: Its arguments. For reproducible results, they must not depend on `workers`.
        workers: The maximum number of threads. A nested call uses only the calling thread.

    Returns:
        One result per item, in the order of `items`.
    """
    items = list(items)
    if len(items) < 2 or workers < 2 or is_worker_thread():
        return collect_with_eta(map(function, items), len(items))

    controller = _get_controller(len(sys.modules))
    sklearn_overrides = get_sklearn_overrides()

    def run_item(item: Item) -> Result:
        with limit_to_one_thread(controller), apply_sklearn_overrides(sklearn_overrides):
            return function(item)

    with _limit_global_threads(controller), _defer_warnings():
        # joblib polls for results, which would add 10 ms to every call.
        pool = ThreadPoolExecutor(min(workers, len(items)))
        try:
            return collect_with_eta(pool.map(run_item, items), len(items), workers)
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def limit_to_one_thread(controller: ThreadpoolController | None = None) -> Iterator[None]:
    """Mark this thread as a worker, and set its thread-local OpenMP and joblib limits to 1."""
    controller = controller or _get_controller(len(sys.modules))
    openmp_limit = controller.limit(limits=1, user_api="openmp")
    was_worker = is_worker_thread()
    _thread_state.is_worker = True
    try:
        with openmp_limit, joblib.parallel_config("sequential"):
            yield
    finally:
        _thread_state.is_worker = was_worker


@lru_cache(maxsize=1)
def _get_controller(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries. That is slow, so it is repeated only if `module_count` changes."""
    return ThreadpoolController()


@contextmanager
def _limit_global_threads(controller: ThreadpoolController) -> Iterator[None]:
    """Set the process-wide thread limits of torch and BLAS to 1."""
    with ExitStack() as exit_stack:
        if torch := sys.modules.get("torch"):
            exit_stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        exit_stack.enter_context(controller.limit(limits=1, user_api="blas"))
        yield


@contextmanager
def _defer_warnings() -> Iterator[None]:
    """Restore the warning filters after the block, then issue each distinct warning once.

    scikit-learn replaces the process-wide filters, and threads that do so concurrently lose them.
    """
    deferred: dict[tuple[str, type[Warning], str, int], None] = {}

    def record_warning(message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
        if "sklearn.utils.parallel.delayed" not in str(message):  # a symptom of the same race
            deferred[str(message), category, filename, lineno] = None

    with warnings.catch_warnings():
        warnings.showwarning = record_warning  # type: ignore[assignment]
        yield
    for warning in deferred:
        warnings.warn_explicit(*warning, registry=_warning_registry)
