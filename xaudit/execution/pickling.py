"""Pickling work units so that a shared resource is replaced by a token and unpickled once."""

import pickle
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

from xaudit.errors import InputError
from xaudit.execution.cluster import ScatteredPayload

_MAX_LOADED_RESOURCES = 256

_loaded_resources: dict[str, Any] = {}  # in a worker process, by token, oldest first
_loading_lock = Lock()  # so that a worker's threads don't each fetch the same resource


def dump_payload(value: object, get_token: Callable[[Any], str | None] = lambda _: None) -> bytes:
    """Pickle `value`, replacing each object for which `get_token` returns a token."""

    class Pickler(cloudpickle.Pickler):
        persistent_id = staticmethod(get_token)

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, WeakKeyDictionary):  # a cache, which the worker refills
                return WeakKeyDictionary, ()
            return super().reducer_override(obj)

    stream = BytesIO()
    try:
        Pickler(stream).dump(value)
    except Exception as error:  # the exception type depends on the library
        raise InputError(
            f"The model or method can't be sent to another process ({error}). "
            "Make it picklable, or omit processes= and client=."
        ) from error
    return stream.getvalue()


def load_payload(payload: bytes, resources: Mapping[str, Path | ScatteredPayload]) -> Any:
    """Unpickle `payload`. `resources` maps each of its tokens to a pickle's location."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, token: str) -> Any:
            resource = _loaded_resources.get(token)
            if resource is None:
                resource = pickle.loads(resources[token].read_bytes())
                _loaded_resources[token] = resource
                for old_token in list(_loaded_resources)[:-_MAX_LOADED_RESOURCES]:
                    _loaded_resources.pop(old_token, None)
            return resource

    with _loading_lock:
        return Unpickler(BytesIO(payload)).load()


def make_error_picklable(error: Exception) -> Exception:
    """Return `error` or a substitute; one that fails to unpickle would look like a dead worker."""
    try:
        return pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return InputError(f"{type(error).__name__}: {error}")
