"""A time limit that can be paused."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

_MIN_ALARM_SECONDS = 1e-3  # a delay of 0 disarms the timer
_MAX_ALARM_SECONDS = 1e8  # setitimer overflows on much larger delays
_ALARM_REPEAT_SECONDS = 1  # the interrupted code may swallow the exception


class DeadlineExceeded(BaseException):
    """Raised at the time limit. Handlers of `Exception` must not treat it as a failed unit."""


class Deadline:
    """A time limit on a block of code.

    `pause_clock` and `run_clock` nest, and any thread may use them. Each thread's innermost block
    counts: the clock stops while at least one thread pauses it and no thread runs it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The open blocks in order of entry, as (thread id, whether it runs the clock).
        self._blocks: dict[object, tuple[int, bool]] = {}
        self._remaining_seconds = math.inf  # as of the latest start or stop of the clock
        self._expiry_time = math.inf  # infinite while the clock is stopped
        self._has_alarm = False

    def raise_if_expired(self) -> None:
        """Raise `DeadlineExceeded` if the clock is running and the time limit has passed."""
        # The signal handler calls this, so it must not acquire the lock.
        if time.monotonic() >= self._expiry_time:
            raise DeadlineExceeded

    def get_remaining_seconds(self) -> float | None:
        """Return the time that is left, outside any pause; None without a limit."""
        return None if self._expiry_time == math.inf else self._expiry_time - time.monotonic()

    @contextmanager
    def limit_time(self, seconds: float | None) -> Iterator[None]:
        """Limit the duration of the block.

        In the main thread of a POSIX process, SIGALRM interrupts code that never returns.
        Elsewhere the limit takes effect only in `raise_if_expired`.

        Args:
            seconds: The time limit, or None for no limit.
        """
        if seconds is None:
            yield
            return
        is_main_thread = threading.current_thread() is threading.main_thread()
        has_alarm = is_main_thread and hasattr(signal, "SIGALRM")
        if has_alarm:
            previous_handler = signal.signal(signal.SIGALRM, lambda *_: self.raise_if_expired())
        try:
            with self._lock:
                self._has_alarm = has_alarm
                self._remaining_seconds = seconds
                self._update_clock()
            yield
        finally:
            self._expiry_time = math.inf  # first, so that no alarm interrupts the cleanup
            with self._lock:
                self._expiry_time = self._remaining_seconds = math.inf
                self._has_alarm = False
                self._blocks.clear()  # an alarm may have interrupted a block's own cleanup
            if has_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, previous_handler)

    def pause_clock(self) -> AbstractContextManager[None]:
        """Exclude the block from the time limit. It isn't entered once the limit has passed."""
        return self._open_block(is_running=False)

    def run_clock(self) -> AbstractContextManager[None]:
        """Count the block toward the time limit, even if an outer block or a thread pauses it."""
        return self._open_block(is_running=True)

    @contextmanager
    def _open_block(self, is_running: bool) -> Iterator[None]:
        self.raise_if_expired()
        token = object()
        try:
            with self._lock:
                self._blocks[token] = (threading.get_ident(), is_running)
                self._update_clock()
            yield
        finally:
            with self._lock:
                self._blocks.pop(token, None)
                self._update_clock()

    def _update_clock(self) -> None:
        """Start or stop the clock and the alarm to match the open blocks. Requires the lock."""
        innermost_states = dict(self._blocks.values()).values()
        should_run = not innermost_states or any(innermost_states)
        is_running = self._expiry_time < math.inf
        if should_run and not is_running:
            self._expiry_time = time.monotonic() + self._remaining_seconds
            self._set_alarm(
                min(max(self._remaining_seconds, _MIN_ALARM_SECONDS), _MAX_ALARM_SECONDS)
            )
        elif is_running and not should_run:
            self._remaining_seconds = self._expiry_time - time.monotonic()
            self._expiry_time = math.inf
            self._set_alarm(0)

    def _set_alarm(self, delay_seconds: float) -> None:
        # Unlike signal.signal, setitimer may be called from any thread.
        if self._has_alarm:
            signal.setitimer(signal.ITIMER_REAL, delay_seconds, _ALARM_REPEAT_SECONDS)
