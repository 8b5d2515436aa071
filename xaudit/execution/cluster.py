"""Fetching scattered payloads on a Dask worker.

A future that is passed to a task is copied to its worker. Dask's memory manager drops that copy
between tasks, even after a broadcast, so it would be sent again and again. A task therefore gets
only the future's key, and a worker fetches the payload when it first needs it.
"""

from dataclasses import dataclass


class PayloadLostError(RuntimeError):
    """Raised when the worker that held a payload has died. The caller sends it again."""


@dataclass(frozen=True)
class ScatteredPayload:
    """A reference to scattered bytes that Dask doesn't treat as a dependency.

    Attributes:
        key: The key of the future, which the client keeps alive.
    """

    key: str

    def read_bytes(self) -> bytes:
        """Fetch the payload. It must be called in a task."""
        from distributed import get_worker
        from distributed.utils import sync

        worker = get_worker()
        response = sync(worker.loop, worker.scheduler.gather, keys=[self.key])
        if response["status"] != "OK":
            raise PayloadLostError(f"No worker holds the payload {self.key}.")
        return bytes(response["data"][self.key])
