"""Reporting progress and the estimated remaining time on standard error."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

_MIN_LOGGED_SECONDS = 10  # without a bar, steps are logged only after this time
_MIN_ETA_SECONDS = 20  # shorter estimates aren't reported
_ETA_GROWTH_FACTOR = 3  # a step's estimate is reported again only if it grows by this factor
_MIN_MEASURED_SECONDS = 1  # an estimate needs a measurement at least this long

_active_reporter: ContextVar[_Reporter | None] = ContextVar("reporter", default=None)


class _Reporter:
    """Shows steps as a bar in a terminal or notebook, and otherwise as log lines."""

    def __init__(self, step_count: int, description: str) -> None:
        self._step_count = step_count
        self._started_step_count = 0
        self._start_time = time.monotonic()
        self._description = description
        self._eta_threshold: float = _MIN_ETA_SECONDS

    @cached_property
    def bar(self) -> Progress:
        """Built on first use, which a quick `explain` never reaches."""
        # In a notebook, rich writes to the cell's display, which only the bar needs.
        bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            console=Console(stderr=True, force_jupyter=None if self._step_count else False),
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task("", total=self._step_count)
        return bar

    @property
    def has_bar(self) -> bool:
        return self._step_count > 0 and (
            self.bar.console.is_terminal or self.bar.console.is_jupyter
        )

    def start_step(self, description: str, eta_seconds: float = 0) -> None:
        self.bar.update(
            self.bar.task_ids[0], description=description, completed=self._started_step_count
        )
        self._started_step_count += 1
        self._description = description
        self._eta_threshold = _MIN_ETA_SECONDS
        if not self.has_bar and time.monotonic() - self._start_time > _MIN_LOGGED_SECONDS:
            self._print_line(
                f"xaudit [{self._started_step_count}/{self._step_count}] {description}"
            )
        self.report_eta(eta_seconds)

    def report_eta(self, seconds: float) -> None:
        if seconds > self._eta_threshold:
            self._eta_threshold = _ETA_GROWTH_FACTOR * seconds
            self._print_line(
                f"xaudit: {self._description} needs about {_format_duration(seconds)} more."
            )

    def _print_line(self, text: str) -> None:
        self.bar.console.out(text, highlight=False)


@contextmanager
def track_progress(
    step_count: int, is_enabled: bool, description: str = "the audit"
) -> Iterator[Callable[..., None]]:
    """Report the steps of the block, and the estimates that `collect_with_eta` makes in it.

    Args:
        step_count: The number of steps. With 0, only estimates are reported.
        is_enabled: Whether to report anything.
        description: The name of the work until the first step starts.

    Yields:
        The function `start_step(description, eta_seconds=0)`, to call as each step starts.
    """
    reporter = _Reporter(step_count, description) if is_enabled else None
    with _active_reporter.set(reporter):
        if reporter is None:
            yield lambda description, eta_seconds=0: None
        elif reporter.has_bar:
            with reporter.bar:
                yield reporter.start_step
        else:
            yield reporter.start_step


def collect_with_eta[Result](
    results: Iterable[Result], result_count: int, batch_size: int = 1
) -> list[Result]:
    """Collect lazily computed results, and estimate the remaining time from their rate.

    Args:
        results: An iterable that computes the results as it is consumed.
        result_count: The number of results.
        batch_size: The number of results that are computed concurrently.
    """
    reporter = _active_reporter.get()
    if reporter is None or result_count <= batch_size:
        return list(results)
    collected = []
    start_time = 0.0
    for result in results:
        collected.append(result)
        measured_count = len(collected) - batch_size
        if measured_count == 0:  # the first batch may have loaded or compiled code
            start_time = time.monotonic()
        elif measured_count > 0 and measured_count % batch_size == 0:
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds > _MIN_MEASURED_SECONDS:
                remaining_count = result_count - len(collected)
                reporter.report_eta(elapsed_seconds * remaining_count / measured_count)
    return collected


def _format_duration(seconds: float) -> str:
    if seconds > 90 * 60:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
