"""Running work units, with a result cache and a deadline."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.execution.deadline import Deadline
from xaudit.execution.hashing import ContentHasher
from xaudit.execution.native_code import NativeCodeError
from xaudit.execution.threads import RemoteMap, WorkUnit, map_in_threads

if TYPE_CHECKING:
    from xaudit.execution.cache import ResultCache
    from xaudit.execution.processes import ProcessPool

# Part of every cache key. Increment it when cached results change within one xaudit version.
_CACHE_VERSION = 5


class Executor:
    """Runs work units on threads, local processes or a Dask cluster.

    Args:
        pool: The worker processes. By default units run in this process.
        cache: The store of finished units. By default nothing is cached.

    Attributes:
        deadline: The time limit, which is checked after every unit.
        key_prefix: A part of every cache key: the fingerprint of the audited model.
        is_fully_cached: False once a unit bypassed the cache because it couldn't be hashed.
        has_left_cluster: True once `detach_cluster` moved the remaining work to this process.
    """

    def __init__(self, pool: ProcessPool | None = None, cache: ResultCache | None = None) -> None:
        self._pool = pool
        self._cache = cache
        self._hasher = ContentHasher(rejects_native_code=True)
        self.deadline = Deadline()
        self._written_keys: set[str] = set()
        self._reused_keys: set[str] = set()
        self._native_sources: set[str] = set()
        self.key_prefix: str | None = None
        self.is_fully_cached = True
        self.has_left_cluster = False

    @property
    def has_cache(self) -> bool:
        return self._cache is not None

    @property
    def reused_unit_count(self) -> int:
        """The number of results that were read from an earlier run's cache."""
        return len(self._reused_keys)

    @property
    def unhashed_sources(self) -> list[str]:
        """The sources that kept some results out of the cache, since a change wouldn't show."""
        if self._cache is None:
            return []
        return sorted(self._native_sources | self._cache.unhashed_sources)

    @property
    def remote_map(self) -> RemoteMap | None:
        """`run_units` without the cache, or None if there are no worker processes."""
        return None if self._pool is None else partial(self.run_units, use_cache=False)

    @property
    def slot_count(self) -> int:
        """The number of units that worker processes run at once, or 1 if there are none."""
        return 1 if self._pool is None else self._pool.slot_count

    def run_units[Result](
        self,
        function: Callable[..., Result],
        units: Sequence[WorkUnit],
        is_thread_safe: bool,
        *,
        thread_count: int = 1,
        use_cache: bool = True,
        unit_keys: Sequence[object] | None = None,
    ) -> list[Result]:
        """Call `function(*unit)` for every unit whose result isn't cached.

        Args:
            function: The function to call. With a unit, it must fully determine the result.
            units: The positional arguments of each call.
            is_thread_safe: Whether a worker process may run several units at once.
            thread_count: The number of threads to use if there are no worker processes.
            use_cache: Whether to read and write the cache, if there is one.
            unit_keys: For each unit, further values that determine its result.

        Returns:
            One result per unit, in the order of `units`.
        """
        function_key = self._compute_key(function) if use_cache else None
        keys = [
            function_key and self._compute_key((function_key, unit, unit_key))
            for unit, unit_key in zip(units, unit_keys or [None] * len(units), strict=True)
        ]
        results: list[Any] = [self._read_result(key) for key in keys]
        pending_units = {index: unit for index, unit in enumerate(units) if results[index] is None}

        def store_result(index: int, result: Result) -> None:
            results[index] = result
            self._write_result(keys[index], result)
            self.deadline.raise_if_expired()

        if self._pool is not None:
            self._pool.run_units(function, pending_units, is_thread_safe, store_result)
        else:
            # With fewer units than threads, they run in turn so that each can use all threads.
            map_in_threads(
                lambda index: store_result(index, function(*units[index])),
                pending_units,
                thread_count if len(pending_units) >= thread_count else 1,
            )
        return results

    def get_or_compute[Result](self, compute: Callable[[], Result], *key_values: object) -> Result:
        """Return a cached result, or compute it in this thread and cache it.

        Args:
            compute: The function that computes the result. It isn't hashed.
            *key_values: The values that fully determine the result.
        """
        self.deadline.raise_if_expired()
        key = self._compute_key(key_values)
        result = self._read_result(key)
        if result is None:
            result = compute()
            self._write_result(key, result)
        return result

    def reconcile_probe(
        self, compute: Callable[[], FloatArray], tolerance: float, *key_values: object
    ) -> FloatArray | None:
        """Recompute a sample of some work, to be a part of that work's cache keys.

        Args:
            compute: Returns the sample, of shape (row_count, value_count). It isn't hashed.
            tolerance: The rounding error to allow, relative to each row's largest magnitude.
            *key_values: The values that identify the work. They are hashed before `compute` runs.

        Returns:
            An earlier run's sample if it agrees, so that the keys stay the same, and otherwise
            the new one. None if the work isn't cached.
        """
        key = self._compute_key(("probe", key_values))
        if key is None or self._cache is None:
            return None
        actual = compute()
        stored = self._cache.read_result(key)
        if stored is not None and stored.shape == actual.shape:
            max_errors = tolerance * np.abs(actual).max(axis=1, keepdims=True, initial=0)
            if (np.abs(actual - stored) <= max_errors).all():
                return stored
        self._cache.write_result(key, actual)
        return actual

    def detach_cluster(self) -> None:
        """Stop using Dask after a timeout: it can't cancel running units, which block new ones."""
        if self._pool is not None and self._pool.is_cluster:
            self._pool = None
            self.has_left_cluster = True

    def _compute_key(self, value: object) -> str | None:
        if self._cache is None:
            return None
        try:
            return self._hasher.compute_hash((_CACHE_VERSION, self.key_prefix, value))
        except NativeCodeError as error:
            self._native_sources.add(f"native code ({error})")
        except Exception:  # without a hash, a stale result couldn't be detected
            self.is_fully_cached = False
        return None

    def _read_result(self, key: str | None) -> Any | None:
        if key is None or self._cache is None:
            return None
        result = self._cache.read_result(key)
        if result is not None and key not in self._written_keys:
            self._reused_keys.add(key)
        return result

    def _write_result(self, key: str | None, result: object) -> None:
        if key is not None and self._cache is not None:
            self._written_keys.add(key)
            self._cache.write_result(key, result)
