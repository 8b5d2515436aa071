"""Pausing and resuming a time limit."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from xaudit.execution.deadline import Deadline, DeadlineExceeded

LIMIT_SECONDS = 0.3
OVER_LIMIT_SECONDS = 0.4
HANG_SECONDS = 30

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="Needs SIGALRM")


def sleep_while_paused(deadline):
    with deadline.pause_clock():
        with deadline.pause_clock():
            pass
        time.sleep(OVER_LIMIT_SECONDS)
        deadline.raise_if_expired()


@pytest.mark.parametrize("in_worker_thread", [False, True])
def test_nested_pause_stops_clock_and_alarm_resumes_afterward(in_worker_thread):
    deadline = Deadline()
    has_resumed = False
    with pytest.raises(DeadlineExceeded), deadline.limit_time(LIMIT_SECONDS):
        if in_worker_thread:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(sleep_while_paused, [deadline, deadline]))
        else:
            sleep_while_paused(deadline)
        deadline.raise_if_expired()
        has_resumed = True
        time.sleep(HANG_SECONDS)
    assert has_resumed
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_time_between_pauses_accumulates():
    deadline = Deadline()
    with pytest.raises(DeadlineExceeded), deadline.limit_time(LIMIT_SECONDS):
        for _ in range(10):
            with deadline.pause_clock():
                pass
            time.sleep(LIMIT_SECONDS / 3)


def test_run_clock_overrides_outer_pause():
    deadline = Deadline()
    with (
        pytest.raises(DeadlineExceeded),
        deadline.limit_time(LIMIT_SECONDS),
        deadline.pause_clock(),
        deadline.run_clock(),
    ):
        time.sleep(HANG_SECONDS)


def test_run_clock_overrides_pause_of_another_thread():
    deadline = Deadline()
    has_paused = threading.Event()
    should_stop = threading.Event()

    def wait_while_paused():
        with deadline.pause_clock():
            has_paused.set()
            should_stop.wait(HANG_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        with (
            pytest.raises(DeadlineExceeded),
            deadline.limit_time(LIMIT_SECONDS),
            deadline.run_clock(),
        ):
            future = pool.submit(wait_while_paused)
            has_paused.wait(HANG_SECONDS)
            time.sleep(HANG_SECONDS)
        assert not future.done()
        should_stop.set()
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_pause_is_refused_after_limit_outside_main_thread():
    def pause_after_limit():
        deadline = Deadline()
        with deadline.limit_time(0.01):
            time.sleep(0.02)
            with pytest.raises(DeadlineExceeded), deadline.pause_clock():
                pass

    with ThreadPoolExecutor(1) as pool:
        pool.submit(pause_after_limit).result()
