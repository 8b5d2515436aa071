"""Measurement of the time, error, model rows and memory of xaudit and of peer libraries."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks.markdown import EMPTY_CELL, print_header, print_row

_COLUMN_NAMES = (
    *("Work", "Setting", "Peer", "Seconds", "Speed-up", "Target"),
    *("Error", "Model rows", "Peak MB"),
)
_MIN_TOTAL_SECONDS = 1.5
_MAX_REPEATS = 25
_MAX_REPEATED_SECONDS = 15  # a slower workload runs only once
_MEMORY_POLL_SECONDS = 0.01


@dataclass
class Comparison:
    """One workload, run by xaudit and by its peers.

    Attributes:
        workload: Description of the workload.
        setting: Description of the data and the model.
        run_xaudit: Runs the workload with xaudit and returns its values.
        peers: By peer name, a function like `run_xaudit` and the target speed-up (0 for none).
        compute_error: Maps the returned values to an error; lower is better.
        row_counter: Counts the rows that the model receives.
        peer_fraction: Fraction of the rows on which the peers run. Their time and row count are
            extrapolated to all rows.
        peer_setups: By peer name, a function whose time is its fixed cost, which isn't scaled up.
    """

    workload: str
    setting: str
    run_xaudit: Callable
    peers: dict
    compute_error: Callable | None = None
    row_counter: RowCounter | None = None
    peer_fraction: float = 1
    peer_setups: dict | None = None


class RowCounter:
    """Counts the rows passed to the named methods of a model's class."""

    def __init__(self, model, *method_names):
        self.row_count = 0
        self._lock = threading.Lock()
        self._model_class = type(model)
        self._method_names = method_names

    @contextmanager
    def count_rows(self):
        """Reset `row_count`, and patch the methods for the duration of the context."""
        self.row_count = 0
        model_class = self._model_class
        originals = {name: vars(model_class).get(name) for name in self._method_names}
        for name in self._method_names:
            setattr(model_class, name, self._wrap_method(getattr(model_class, name)))
        try:
            yield
        finally:
            for name, original in originals.items():
                if original is None:  # inherited
                    delattr(model_class, name)
                else:
                    setattr(model_class, name, original)

    def _wrap_method(self, method):
        def count_and_call(model, X, *args, **kwargs):
            with self._lock:
                self.row_count += len(X)
            return method(model, X, *args, **kwargs)

        return count_and_call


def time_call(function):
    """Call `function`, and return its result, the elapsed seconds and the CPU seconds."""
    cpu_start = time.process_time()
    start = time.perf_counter()
    result = function()
    seconds = time.perf_counter() - start
    return result, seconds, time.process_time() - cpu_start


def compute_relative_error(values, expected):
    """Compute the L2 error relative to the norm of `expected`, on the rows that both have."""
    row_count = min(len(values), len(expected))
    expected = expected[:row_count]
    return np.linalg.norm(values[:row_count] - expected) / np.linalg.norm(expected)


def format_row_count(row_count):
    """Format a count as "1 row" or "1,000 rows"."""
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def run_comparisons(comparisons):
    """Print a Markdown table with one row per peer. A paired cell reads "xaudit / peer"."""
    warnings.simplefilter("ignore")
    print_header(_COLUMN_NAMES)
    for comparison in comparisons:
        seconds, statistics = _measure_function(comparison.run_xaudit, comparison, 1)
        for peer_name, (run_peer, target_speedup) in comparison.peers.items():
            peer_seconds, peer_statistics = _measure_function(
                run_peer, comparison, comparison.peer_fraction
            )
            if comparison.peer_setups and comparison.peer_fraction < 1:
                setup_seconds = _measure_function(comparison.peer_setups[peer_name], comparison, 1)[
                    0
                ]
                peer_seconds -= setup_seconds * (1 / comparison.peer_fraction - 1)
            speedup = peer_seconds / seconds
            suffix = "" if speedup >= target_speedup else " missed"
            paired_statistics = [
                text if text == EMPTY_CELL else f"{text} / {peer_text}"
                for text, peer_text in zip(statistics, peer_statistics, strict=True)
            ]
            print_row(
                [
                    comparison.workload,
                    comparison.setting,
                    peer_name,
                    f"{seconds:.3g} / {peer_seconds:.3g}",
                    f"**{speedup:.1f}×**",
                    f"{target_speedup}×{suffix}" if target_speedup else EMPTY_CELL,
                    *paired_statistics,
                ]
            )


def _measure_function(function, comparison, row_fraction):
    """Return the minimum seconds, and the first run's formatted error, row count and memory."""
    counter = comparison.row_counter or RowCounter(None)
    with counter.count_rows(), _sample_memory() as memory_samples:
        values, seconds, _ = time_call(function)
    durations = [seconds]
    while len(durations) < _MAX_REPEATS and (
        sum(durations) < _MIN_TOTAL_SECONDS
        or (len(durations) == 1 and durations[0] < _MAX_REPEATED_SECONDS)
    ):
        durations.append(time_call(function)[1])
    statistics = [
        f"{comparison.compute_error(values):.2g}" if comparison.compute_error else EMPTY_CELL,
        f"{counter.row_count / row_fraction:.2g}" if comparison.row_counter else EMPTY_CELL,
        f"{max([0, *memory_samples]):.0f}",
    ]
    return min(durations) / row_fraction, statistics


@contextmanager
def _sample_memory():
    """Yield a list to which a thread appends the growth of resident memory, in MiB."""
    process = psutil.Process()
    stop_event = threading.Event()
    samples = []
    initial_bytes = process.memory_info().rss

    def poll_memory():
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            samples.append((process.memory_info().rss - initial_bytes) / 2**20)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield samples
    finally:
        stop_event.set()
        thread.join()
