"""The base class of large objects that many work units refer to."""

from functools import cached_property
from typing import Any, ClassVar


class SharedResource:
    """An object that is hashed once per executor and sent to each worker process once.

    Instances are tracked by weak reference, so they must compare and hash by identity. A change
    made after the first use reaches neither the cache keys nor the workers.

    Attributes:
        is_sent_once: If False, the object is pickled with everything that refers to it.
    """

    is_sent_once: ClassVar[bool] = True

    def get_hashed_state(self) -> object:
        """Return the values that, with its class, determine the object's behavior."""
        return get_instance_state(self)


def get_instance_state(instance: object) -> dict[str, Any]:
    """Return the instance attributes sorted by name, without cached properties."""
    return {
        name: value
        for name, value in sorted(vars(instance).items())
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }
