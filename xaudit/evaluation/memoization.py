"""Decorators that cache results in memory and on disk."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from threading import Lock
from typing import Any


def memoize[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compute a result once, and store it or the exception in the first argument's `cache`.

    If the first argument's `is_shared` is true, as for an audit's context and its controls, all
    methods use the result. The time limit is then paused while it is computed.

    Args:
        function: A function of a context, case or `ModelVariants`, and of hashable arguments.
    """

    @wraps(function)
    def call_memoized(*args: Any, **kwargs: Any) -> Any:
        cache = args[0].cache
        key = (function, args[1:], tuple(kwargs.items()))
        if key not in cache:
            with _pause_if_shared(args[0]), cache.setdefault((Lock, key), Lock()):
                if key not in cache:  # another thread may have computed it in the meantime
                    try:
                        cache[key] = function(*args, **kwargs)
                    except Exception as error:
                        cache[key] = error
            cache.pop((Lock, key), None)
        if isinstance(cache[key], Exception):
            raise cache[key]
        return cache[key]

    return call_memoized


def cache_on_disk[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Store a result in the executor's disk cache, if it has one, for later runs.

    Args:
        function: A function of a context and further arguments. Its result must depend only on
            the context's `cache_key` and those arguments.
    """

    @wraps(function)
    def call_cached(*args: Any, **kwargs: Any) -> Any:
        context = args[0]
        compute = partial(function, *args, **kwargs)
        key_values = function, context.cache_key, args[1:], kwargs
        return context.executor.get_or_compute(compute, *key_values)

    return call_cached


def _pause_if_shared(instance: Any) -> AbstractContextManager[None]:
    if not instance.is_shared:
        return nullcontext()
    context = getattr(instance, "context", instance)  # a case has no executor attribute
    return context.executor.deadline.pause_clock()
