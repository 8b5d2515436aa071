"""Passing scikit-learn's configuration, which is thread-local, to worker threads and processes."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any


def get_sklearn_overrides() -> dict[str, Any]:
    """Return the settings of this thread that differ from scikit-learn's defaults."""
    if (sklearn := sys.modules.get("sklearn")) is None:
        return {}
    defaults = _get_defaults()
    return {name: value for name, value in sklearn.get_config().items() if value != defaults[name]}


def apply_sklearn_overrides(overrides: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Return a context in which the settings hold. Without any, scikit-learn isn't imported."""
    if not overrides:
        return nullcontext()
    from sklearn import config_context

    return config_context(**overrides)


@cache
def _get_defaults() -> dict[str, Any]:
    with ThreadPoolExecutor(1) as pool:  # a new thread starts with the defaults
        return pool.submit(sys.modules["sklearn"].get_config).result()
